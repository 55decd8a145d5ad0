"""feedline report"""

from pathlib import Path
from typing import Annotated

import typer

from feedline import Client
from feedline.errors import FailedPreconditionError
from feedline_server.cli.options import (
    DatasetNameArgument,
    EpochOption,
    JsonOption,
    SecondsOption,
    VersionOption,
    with_client,
)
from feedline_server.cli.output import print_json
from feedline_server.cli.profiling.profile import run_profile
from feedline_server.cli.profiling.trial import Trial
from feedline_server.cli.progress import ProgressDisplay
from feedline_server.common.terminal import escape_control_characters


@with_client
def report(
    client: Client,
    name: DatasetNameArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", envvar="FEEDLINE_OUTPUT", help="The HTML file to write.", dir_okay=False)
    ] = Path("report.html"),
    seconds: SecondsOption = 5,
    epoch: EpochOption = 0,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a self-contained HTML report with each node's cost, the schema, sample rows and histograms."""
    try:
        from feedline_server.cli.reporting.page import render_page
        from feedline_server.cli.reporting.sample import Sample
    except ModuleNotFoundError as error:
        raise FailedPreconditionError(f"{error}. In a checkout of Feedline, run: pip install '.[server]'") from None

    if not output.parent.is_dir():
        raise FailedPreconditionError(f"cannot write {output}: the directory {output.parent} does not exist")
    info = client.describe(name, version=version)
    with ProgressDisplay() as display:
        result = run_profile(client, Trial(client, info, seconds, epoch), display.show_trial)
        # Retaining rows slows the reader down, so the sample comes from a second stream.
        sample = Sample(info)
        Trial(client, info, seconds, epoch).run(display.show_trial, sample.add)
    try:
        output.write_text(render_page(result, sample), encoding="utf-8")
    except OSError as error:
        raise FailedPreconditionError(f"cannot write {output}: {error.strerror}") from None
    if as_json:
        print_json({"name": name, "output": str(output.resolve()), "rows": sample.row_count})
    else:
        print(escape_control_characters(f"Wrote {output}, from {sample.row_count:,} rows of {name}"))
