"""feedline migrate"""

import sys
from typing import Annotated, TextIO

import typer

from feedline import Client
from feedline._migration_calls import MigrationReport, migrate_snapshot, migrate_state, parse_report
from feedline.errors import InvalidArgumentError
from feedline_server.cli.options import DatasetNameArgument, JsonOption, VersionOption, create_option, with_client
from feedline_server.cli.output import print_json
from feedline_server.cli.state_file import read_state_file
from feedline_server.common.terminal import escape_control_characters


@with_client
def migrate(
    client: Client,
    name: DatasetNameArgument,
    state: Annotated[
        typer.FileBinaryRead | None,
        create_option("state", "The JSON of a state_dict(); - is standard input. The result is printed."),
    ] = None,
    consumer: Annotated[str | None, create_option("consumer", "Migrate this consumer's commit instead.")] = None,
    label: Annotated[str | None, create_option("label", "The commit's label. Default: the last commit.")] = None,
    dry_run: Annotated[bool, create_option("dry-run", "Only print what changed.")] = False,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Continue a state or a commit on another version of its dataset. It first prints what changed."""
    if (state is None) == (consumer is None) or (label and state):
        raise InvalidArgumentError("give either --state, or --consumer with an optional --label")
    if state is not None:
        report = client.call(migrate_state(name, read_state_file(state), version, parse_report))
    else:
        report = client.call(migrate_snapshot(name, consumer or "", label, version, parse_report, dry_run=True))
    if not as_json:  # Standard output is reserved for the new state.
        _print_changes(report, sys.stderr if state and not dry_run else sys.stdout)
    if consumer is not None and not dry_run:
        report = client.call(migrate_snapshot(name, consumer, label, report.to_version, parse_report))
    if as_json:
        print_json(report._asdict())
    elif state and not dry_run:
        print_json(report.state)
    elif not dry_run and report.from_version != report.to_version:
        print(f"Committed row {report.state['row']:,} on version {report.to_version}")


def _print_changes(report: MigrationReport, file: TextIO) -> None:
    if report.from_version == report.to_version:
        print(f"The state is already on version {report.to_version}", file=file)
        return
    source = f"version {report.from_version}" if report.from_version else "an unknown version"
    print(f"From {source} to version {report.to_version}:", file=file)
    for change in report.changes or ["no row changes"]:
        print(f"  {escape_control_characters(change)}", file=file, flush=True)
