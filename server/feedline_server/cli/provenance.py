"""feedline trace and progress"""

from typing import Annotated, Any

import typer

from feedline import Client
from feedline_server.cli.options import DatasetNameArgument, JsonOption, VersionOption, create_option, with_client
from feedline_server.cli.output import print_json, print_table
from feedline_server.cli.progress import show_task_progress
from feedline_server.cli.state_file import read_state_file

StateOption = Annotated[
    typer.FileBinaryRead | None, create_option("state", "A file with the JSON of a state_dict(); - is standard input.")
]
ConsumerOption = Annotated[str | None, create_option("consumer", "Use this consumer's last commit as the state.")]
LabelOption = Annotated[str | None, create_option("label", "Use the consumer's commit with this label instead.")]


@with_client
def trace(
    client: Client,
    name: DatasetNameArgument,
    index: Annotated[int, typer.Argument(min=0, help="The zero-based index of the element, counted from the state.")],
    state: StateOption = None,
    consumer: ConsumerOption = None,
    label: LabelOption = None,
    epoch: Annotated[int | None, create_option("epoch", "The epoch. Default: the state's, or 0.")] = None,
    global_batch_size: Annotated[
        int | None, create_option("global-batch-size", "Count the steps of a stream with this global batch size.")
    ] = None,
    version: VersionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the source, file and row of every input row in one element."""
    start_state = _load_state(client, name, state, consumer, label)
    with show_task_progress(client, name):
        origins = client.get_provenance(
            name, index, state=start_state, epoch=epoch, version=version, global_batch_size=global_batch_size
        )
    if as_json:
        print_json([origin._asdict() for origin in origins])
    else:
        rows = ((origin.source, origin.path or "-", origin.row_index) for origin in origins)
        print_table(("SOURCE", "FILE", "ROW"), rows, right_aligned={"ROW"})


@with_client
def progress(
    client: Client,
    name: DatasetNameArgument,
    state: StateOption = None,
    consumer: ConsumerOption = None,
    label: LabelOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each source's rows, tokens and epoch at a state or a commit."""
    if (loaded_state := _load_state(client, name, state, consumer, label)) is None:
        raise typer.BadParameter("it needs a position; pass --state or --consumer")
    with show_task_progress(client, name):
        sources = client.get_progress(name, loaded_state)
    if as_json:
        print_json({source: item._asdict() for source, item in sources.items()})
        return
    row_count = sum(item.row_count for item in sources.values())
    token_count = sum(item.token_count or 0 for item in sources.values())
    rows = (
        (source, *_format_count(item.row_count, row_count), *_format_count(item.token_count, token_count), item.epoch)
        for source, item in sources.items()
    )
    header = "SOURCE", "ROWS", "SHARE", "TOKENS", "SHARE", "EPOCH"
    print_table(header, rows, right_aligned=header[1:])


def _format_count(count: int | None, total: int) -> tuple[str, str]:
    """Returns the count and its share of `total`."""
    return ("-", "-") if count is None else (f"{count:,}", f"{count / total:.1%}" if total else "-")


def _load_state(
    client: Client, name: str, file: typer.FileBinaryRead | None, consumer: str | None, label: str | None
) -> Any:
    """Returns the state that the options select, or None if they select none."""
    if file and consumer:
        raise typer.BadParameter("--state and --consumer each select the position; pass only one of them")
    if label and not consumer:
        raise typer.BadParameter("--label selects one of a consumer's commits; pass --consumer too")
    if not file:
        return client.export_snapshot(name, consumer, label) if consumer else None
    return read_state_file(file)
