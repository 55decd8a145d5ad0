"""Shows a command's progress on standard error: progress bars on a terminal, otherwise a line every few seconds."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from feedline import Client
from feedline._transport import calls
from feedline._wire.activity import Activity, TaskInfo
from feedline.errors import FeedlineError
from feedline_server.cli.number_format import format_byte_count, format_count, format_duration
from feedline_server.common.terminal import escape_control_characters

if TYPE_CHECKING:
    from rich.live import Live

    from feedline_server.cli.profiling.trial import Trial

_POLL_INTERVAL_SECONDS = 0.5
_LINE_INTERVAL_SECONDS = 2.0


class ProgressItem(NamedTuple):
    description: str
    #: From 0 to 1, or None if it is not known.
    fraction: float | None
    detail: str

    def format_line(self) -> str:
        percentage = "" if self.fraction is None else f"{self.fraction:.0%}, "
        return escape_control_characters(f"{self.description}: {percentage}{self.detail}")


class ProgressDisplay:
    def __init__(self) -> None:
        self._live: Live | None = None
        self._last_print_time = time.monotonic()

    def show(self, items: Sequence[ProgressItem]) -> None:
        if sys.stderr.isatty():
            self._draw(items)
        elif items and time.monotonic() >= self._last_print_time + _LINE_INTERVAL_SECONDS:
            self._last_print_time = time.monotonic()
            for item in items:
                print(item.format_line(), file=sys.stderr, flush=True)

    def show_trial(self, trial: Trial, activity: Activity) -> None:
        """Shows a trial's progress towards the nearest of its time limit, its element limit and the dataset's end."""
        element_limits = [limit for limit in (trial.limit, trial.info.cardinality) if isinstance(limit, int) and limit]
        fraction = min(
            max([trial.seconds / trial.max_seconds, *(trial.element_count / limit for limit in element_limits)]), 1
        )
        if trial.seconds:
            detail = f"{trial.element_count:,} elements, {format_count(trial.element_count / trial.seconds)} per second"
            item = ProgressItem(f"reading {trial.info.name}", fraction, detail)
        else:
            item = ProgressItem(f"opening {trial.info.name}", None, "waiting for the server")
        self.show([item, *_describe_dataset_tasks(activity, trial.info.name)])

    def _draw(self, items: Sequence[ProgressItem]) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        grid = Table.grid(padding=(0, 2))
        for description, fraction, detail in items:
            bar = ProgressBar(None if fraction is None else 1, fraction or 0, width=24)
            grid.add_row(
                Text(escape_control_characters(description)),
                bar,
                "" if fraction is None else f"{fraction:4.0%}",
                Text(detail),
            )
        if self._live is None and items:
            self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        if self._live:
            self._live.update(grid, refresh=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()


def describe_task(task: TaskInfo) -> ProgressItem:
    format_amount = format_byte_count if task.unit == "bytes" else "{:,}".format
    amount = " of ".join(format_amount(value) for value in (task.done, task.total) if value is not None)
    amount += "" if task.unit == "bytes" else f" {task.unit}"
    detail = f"{amount} in " * bool(task.unit) + format_duration(task.seconds)
    return ProgressItem(task.what, min(task.done / task.total, 1) if task.total else None, detail)


def _describe_dataset_tasks(activity: Activity, name: str) -> list[ProgressItem]:
    return [
        describe_task(task)
        for task in activity.tasks
        if task.dataset == name and task.seconds >= _POLL_INTERVAL_SECONDS
    ]


@contextlib.contextmanager
def show_task_progress(client: Client, name: str) -> Iterator[None]:
    """Shows the server's long-running tasks for the dataset `name` while the block runs, if it takes long enough."""
    done_event = threading.Event()

    def poll() -> None:
        # The command's call reports any failure. gRPC raises ValueError once the command has closed the channel.
        with contextlib.suppress(FeedlineError, ValueError):
            while not done_event.wait(_POLL_INTERVAL_SECONDS):
                activity = client.call(calls.get_activity(nodes=False))
                if not done_event.is_set():
                    display.show(_describe_dataset_tasks(activity, name))

    with ProgressDisplay() as display:
        (poller := threading.Thread(target=poll, name="tasks", daemon=True)).start()
        try:
            yield
        finally:
            done_event.set()
            poller.join(1)
