"""feedline ls, describe, create, repin, rm and head"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from google.protobuf import json_format

from feedline import Client
from feedline._spec import yaml_loader
from feedline._wire.info import DatasetInfo
from feedline.errors import FailedPreconditionError
from feedline_server.cli.decoding import TokenDecoder, format_decoded_element
from feedline_server.cli.options import (
    DatasetNameArgument,
    EpochOption,
    JsonOption,
    VersionOption,
    create_option,
    with_client,
)
from feedline_server.cli.output import print_json, print_table
from feedline_server.cli.progress import show_task_progress
from feedline_server.common.terminal import escape_control_characters


@with_client
def ls(client: Client, as_json: JsonOption = False) -> None:
    """List the datasets."""
    infos = client.list()
    if as_json:
        print_json([_to_json(info) for info in infos])
    else:
        rows = ((info.name, info.version, info.cardinality, ", ".join(info.schema)) for info in infos)
        print_table(("NAME", "VERSION", "ELEMENTS", "COLUMNS"), rows)


@with_client
def describe(
    client: Client,
    name: DatasetNameArgument,
    pinned: Annotated[bool, create_option("pinned", "Print only the spec, listing the files that it pinned.")] = False,
    plan: Annotated[bool, create_option("plan", "Print only the optimized plan that the server executes.")] = False,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a dataset's columns, size and spec."""
    if pinned and plan:
        raise typer.BadParameter("--pinned and --plan each select the whole output; pass only one of them")
    info = client.describe(name, version=version, pinned=pinned, plan=plan)
    if plan:
        _print_plan(info, as_json)
        return
    description = _to_json(info)
    if as_json:
        print_json(description["spec"] if pinned else description)
        return
    if not pinned:
        properties = [
            "indexed" if info.indexed else "sequential",
            *["depends on external state"] * info.external_state,
        ]
        print(f"{info.name}, version {info.version}: {info.cardinality} elements, {', '.join(properties)}\n")
        print_table(("COLUMN", "TYPE"), info.schema.items())
        print()
        if info.classes:
            print_table(("LABEL", "CLASS"), enumerate(info.classes))
            print()
    print(
        yaml_loader.dump_yaml(description["spec"])
        if info.spec
        else "The spec is over 1 MiB; use --pinned to print it.\n",
        end="",
    )


@with_client
def create(
    client: Client,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[NAME] SPEC_FILE", help="The dataset's name (default: the file's stem), and a YAML or JSON spec."
        ),
    ],
    replace: Annotated[bool, create_option("replace", "Create a new version if the name is taken.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Create a dataset from a spec file. The spec's paths are resolved on the server, under its data roots."""
    if len(arguments) > 2:
        raise typer.BadParameter(f"got {len(arguments)} arguments; pass [NAME] SPEC_FILE")
    spec = Path(arguments[-1])
    name = arguments[0] if len(arguments) == 2 else spec.stem
    with show_task_progress(client, name):
        info = client.create(name, spec, replace)
    if as_json:
        print_json(_to_json(info))
    else:
        print(f"{info.name}, version {info.version}: {info.cardinality} elements")


@with_client
def repin(
    client: Client, name: DatasetNameArgument, version: VersionOption = None, as_json: JsonOption = False
) -> None:
    """Accept the new modification times of a dataset's files. Use it only if their contents are unchanged."""
    with show_task_progress(client, name):
        info = client.repin(name, version=version)
    if as_json:
        print_json(_to_json(info))
    else:
        print(f"Repinned {info.name}, version {info.version}")


@with_client
def rm(
    client: Client,
    name: DatasetNameArgument,
    force: Annotated[bool, typer.Option("--force", help="Delete it even if it has commits or open streams.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete a dataset, with all its versions and commits."""
    client.delete(name, force)
    print(json.dumps({"deleted": name}) if as_json else f"Deleted {name}")


@with_client
def head(
    client: Client,
    name: DatasetNameArgument,
    limit: Annotated[int, typer.Option("--limit", "-n", envvar="FEEDLINE_LIMIT", help="The number of elements.")] = 5,
    at: Annotated[int, create_option("at", "The zero-based index of the first element.")] = 0,
    epoch: EpochOption = 0,
    node: Annotated[str | None, create_option("node", "Show the output of this node, given by id or index.")] = None,
    column: Annotated[list[str] | None, create_option("column", "Show only this column. Repeatable.")] = None,
    full: Annotated[bool, create_option("full", "Print every value, for up to about 2 MiB of elements.")] = False,
    decode: Annotated[
        Path | None,
        create_option("decode", "Print token ids as text, with this local tokenizer.json.", metavar="TOKENIZER"),
    ] = None,
    global_batch_size: Annotated[
        int | None, create_option("global-batch-size", "Show the steps of a stream with this global batch size.")
    ] = None,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a dataset's first elements. Large tensors are summarized and long values truncated, unless --full is set."""
    decoder = TokenDecoder(decode) if decode else None
    with show_task_progress(client, name):
        elements = client.peek(
            name,
            columns=None if decoder else column,  # Other columns delimit the documents.
            limit=limit,
            start=at,
            epoch=epoch,
            node=node,
            version=version,
            summarize=not as_json,
            full=full or decoder is not None,
            global_batch_size=global_batch_size,
        )
    if decoder:
        elements = [decoder.decode_element(element, column or ()) for element in elements]
    if as_json:
        print_json(elements)
        return
    if limit and not elements:
        print(f"There is no element {at}: the dataset ends before it.", file=sys.stderr)
    for index, element in enumerate(elements, at):
        lines = (
            format_decoded_element(index, element)
            if decoder
            else [f"{index}: {json.dumps(element, ensure_ascii=False)}"]
        )
        print(*map(escape_control_characters, lines), sep="\n")


def _print_plan(info: DatasetInfo, as_json: bool) -> None:
    if info.plan is None:
        raise FailedPreconditionError("the server did not return a plan; upgrade it to use --plan")
    if as_json:
        print_json({"name": info.name, "version": info.version, "plan": info.plan})
    else:
        print(*map(escape_control_characters, info.plan.rstrip("\n").split("\n")), sep="\n")


def _to_json(info: DatasetInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "version": info.version,
        "columns": {name: dataclasses.asdict(column) for name, column in info.schema.items()},
        "cardinality": info.cardinality if isinstance(info.cardinality, int) else str(info.cardinality),
        "classes": info.classes,
        "indexed": info.indexed,
        "external_state": info.external_state,
        "fingerprint": dict(zip(("spec", "data"), info.fingerprint, strict=True)),
        "spec": info.spec and json_format.MessageToDict(info.spec, preserving_proto_field_name=True),
    }
