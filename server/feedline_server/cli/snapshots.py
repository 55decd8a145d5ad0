"""feedline snapshots"""

import json
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from feedline import Client
from feedline._wire.info import SnapshotInfo
from feedline_server.cli.options import DatasetNameArgument, JsonOption, create_option, with_client
from feedline_server.cli.output import print_json, print_table
from feedline_server.cli.state_file import read_state_file


class _ListByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_command = not args or args[0] in (*self.commands, "--help")
        return super().parse_args(ctx, args if has_command else ["ls", *args])


app = typer.Typer(cls=_ListByDefault, no_args_is_help=True, help="List (the default) and manage a dataset's commits.")

ConsumerArgument = Annotated[str, typer.Argument(help="The name that the job commits under.")]
LabelOption = Annotated[str | None, create_option("label", "The commit's label. Default: the last commit.")]


@app.command()
@with_client
def ls(
    client: Client,
    name: DatasetNameArgument,
    consumer: Annotated[str | None, typer.Argument(help="List only this consumer's commits.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the retained commits, oldest first."""
    _print_snapshots(client.snapshots(name, consumer), as_json)


@app.command()
@with_client
def inspect(
    client: Client,
    name: DatasetNameArgument,
    consumer: ConsumerArgument,
    label: LabelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a commit's position, and the dataset versions on which it can resume."""
    state = client.export_snapshot(name, consumer, label)
    infos = [client.describe(name, version=index + 1) for index in range(client.describe(name).version)]
    fields = {key: state[key] for key in ("epoch", "row", "format", "spec", "data")}
    fields["versions"] = [info.version for info in infos if info.fingerprint == (state["spec"], state["data"])]
    fields["bytes"] = len(json.dumps(state))
    if as_json:
        print_json(fields)
    else:
        print_table(("FIELD", "VALUE"), fields.items())


@app.command()
@with_client
def export(
    client: Client,
    name: DatasetNameArgument,
    consumer: ConsumerArgument,
    label: LabelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a commit as the JSON of its state_dict()."""
    print_json(client.export_snapshot(name, consumer, label))


@app.command("import")
@with_client
def import_(
    client: Client,
    name: DatasetNameArgument,
    consumer: ConsumerArgument,
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="The JSON of a state_dict(); - is standard input.")],
    label: Annotated[str | None, create_option("label", "A label for the commit.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Commit a state from a file. The consumer's open streams can no longer commit."""
    _print_snapshots([client.import_snapshot(name, consumer, read_state_file(file), label)], as_json)


@app.command()
@with_client
def rm(
    client: Client,
    name: DatasetNameArgument,
    consumer: ConsumerArgument,
    label: Annotated[
        str | None, create_option("label", "Delete only the commit with this label. Default: all.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a consumer's commits."""
    count = client.delete_snapshots(name, consumer, label)
    print(json.dumps({"deleted": count}) if as_json else f"Deleted {count} commit{'s' * (count != 1)}")


def _print_snapshots(snapshots: list[SnapshotInfo], as_json: bool) -> None:
    if as_json:
        print_json([*map(vars, snapshots)])
    else:
        rows = (
            (snapshot.consumer, snapshot.label or "-", snapshot.epoch, snapshot.row, f"{snapshot.time:%F %T}Z")
            for snapshot in snapshots
        )
        print_table(("CONSUMER", "LABEL", "EPOCH", "ROW", "TIME"), rows)
