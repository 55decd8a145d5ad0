"""feedline export"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from feedline import Client
from feedline_server.cli.options import (
    DatasetNameArgument,
    EpochOption,
    JsonOption,
    VersionOption,
    create_option,
    with_client,
)
from feedline_server.cli.output import print_json
from feedline_server.common.settings import MIB
from feedline_server.common.terminal import escape_control_characters


@with_client
def export(
    client: Client,
    name: DatasetNameArgument,
    output_directory: Annotated[
        str, typer.Argument(metavar="DIR", help="A new directory on this machine, or an unfinished export.")
    ],
    epoch: EpochOption = 0,
    part_mib: Annotated[
        float,
        create_option(
            "part-mib", "Uncompressed MiB per file. An interruption loses at most one file.", min=0.001, max=1e6
        ),
    ] = 64,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a dataset to files that read_export can read. Run it again to resume an interrupted export."""
    from feedline_server.exports import writing

    def print_progress(element_count: int) -> None:
        print(f"{element_count:,} elements written", file=sys.stderr, flush=True)

    part_bytes = int(part_mib * MIB)
    element_count = writing.export(
        client, name, output_directory, epoch=epoch, version=version, part_bytes=part_bytes, progress=print_progress
    )
    if as_json:
        print_json({"name": name, "folder": str(Path(output_directory).resolve()), "elements": element_count})
    else:
        print(escape_control_characters(f"Exported {element_count:,} elements of {name} to {output_directory}"))
