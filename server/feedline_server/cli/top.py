"""feedline top"""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

from feedline import Client
from feedline._transport import calls
from feedline._wire.activity import Activity, StreamInfo
from feedline_server.cli.number_format import format_byte_count, format_count, format_duration
from feedline_server.cli.options import JsonOption, create_option, with_client
from feedline_server.cli.output import format_table, print_json
from feedline_server.cli.progress import describe_task
from feedline_server.common.terminal import escape_control_characters

#: The value of the JSON key "waiting", by bottleneck.
_WAITING_PARTY = {"server": "trainer", "transport": "both", "trainer": "server"}
_HEADER = (
    "DATASET",
    "CONSUMER",
    "RANK",
    "BOTTLENECK",
    "ROWS/S",
    "BYTES/S",
    "EPOCH",
    "ROW",
    "DONE",
    "LAST COMMIT",
    "TRANSPORT",
    "STATE",
)
_LEGEND = "BOTTLENECK trainer: data is ready in time. server or transport: the trainer waits; see `feedline profile`."
_MAX_NAME_LENGTH = 32


@with_client
def top(
    client: Client,
    once: Annotated[bool, create_option("once", "Print the table once, as when the output is not a terminal.")] = False,
    interval: Annotated[float, create_option("interval", "Seconds between updates.", min=0.1, max=3600)] = 1,
    as_json: JsonOption = False,
) -> None:
    """Show the server's open streams: bottleneck, throughput, position and last commit."""
    if as_json:
        print_json(_to_json(client.call(calls.get_activity(nodes=False))))
    elif once or not sys.stdout.isatty():
        print(*_format_lines(client), sep="\n")
    else:
        from rich.live import Live
        from rich.text import Text

        with contextlib.suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as live:
            while True:
                live.update(Text("\n".join(_format_lines(client)), no_wrap=True, overflow="ellipsis"), refresh=True)
                time.sleep(interval)


def _format_lines(client: Client) -> Iterator[str]:
    activity = client.call(calls.get_activity(nodes=False))
    streams = sorted(activity.streams, key=lambda stream: (stream.name, stream.consumer or "", stream.rank, stream.id))
    rate = sum(_compute_rates(stream)["bytes_per_second"] for stream in streams)
    yield escape_control_characters(
        f"{client.address}: {len(streams)} stream{'s' * (len(streams) != 1)}, {format_byte_count(rate)}/s"
    )
    for task in activity.tasks:
        yield f"{escape_control_characters(task.dataset)}: {describe_task(task).format_line()}"
    if streams:
        yield _LEGEND
        yield ""
        header = (*_HEADER, "WORKER") if streams[0].worker else _HEADER
        yield from format_table(
            header, map(_format_row, streams), right_aligned={"ROWS/S", "BYTES/S", "EPOCH", "ROW", "DONE"}
        )


def _format_row(stream: StreamInfo) -> tuple[object, ...]:
    commit = "-"
    if last_commit := stream.last_commit:
        age = max((datetime.now(UTC) - last_commit.time).total_seconds(), 0)
        epoch = f"epoch {last_commit.epoch}, " * (last_commit.epoch != stream.epoch)
        commit = f"{epoch}row {last_commit.row:,}, {format_duration(round(age))} ago"
    return (
        _truncate_name(stream.name),
        _truncate_name(stream.consumer or "-"),
        f"{stream.rank}/{stream.world_size}",
        stream.limit,
        format_count(_compute_rates(stream)["rows_per_second"]),
        format_byte_count(_compute_rates(stream)["bytes_per_second"]),
        stream.epoch,
        f"{stream.row:,}",
        "-" if stream.progress is None else f"{int(100 * stream.progress)}%",
        commit,
        stream.transport if stream.stripe is None else f"{stream.transport} (stripe {stream.stripe})",
        stream.state + f" {format_duration(int(stream.state_seconds))}" * (stream.state_seconds >= 1),
        *([stream.worker] if stream.worker else []),
    )


def _truncate_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"


def _compute_rates(stream: StreamInfo) -> dict[str, float]:
    """Returns this rank's recent elements, rows and bytes per second."""
    span = stream.recent
    rows = span.elements * stream.rows_per_step // stream.world_size
    amounts = {"elements": span.elements, "rows": rows, "bytes": span.bytes}
    return {f"{name}_per_second": amount / (span.seconds or 1) for name, amount in amounts.items()}


def _to_json(activity: Activity) -> dict[str, Any]:
    def stream_to_json(stream: StreamInfo) -> dict[str, Any]:
        fields = dataclasses.asdict(stream)
        for name in ("nodes", "framing_seconds", "sharing_seconds"):
            del fields[name]
        return (
            fields
            | _compute_rates(stream)
            | {"progress": stream.progress, "bottleneck": stream.limit, "waiting": _WAITING_PARTY[stream.limit]}
        )

    return {"streams": [*map(stream_to_json, activity.streams)], "tasks": [*map(vars, activity.tasks)]}
