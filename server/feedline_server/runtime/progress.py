"""Progress reports of long tasks, for the log and for ListStreams."""

import itertools
import logging
import time
import weakref
from collections.abc import Iterable, Iterator, Sized
from typing import Self

from feedline_server.common import logs
from feedline_server.runtime.task_context import get_context

log = logging.getLogger(__name__)

#: A task is logged after this long, and then at this interval.
LOG_INTERVAL_SECONDS = 5.0

_task_ids = itertools.count()
_running_tasks: weakref.WeakValueDictionary[int, ProgressTask] = weakref.WeakValueDictionary()


class ProgressTask:
    """Is listed until it is closed or dropped. Its public attributes are the fields of the `Task` message."""

    def __init__(self, what: str, unit: str, total: int = 0, start_time: float | None = None) -> None:
        """`what` must contain no row data. A `total` of 0 is unknown. `start_time` is a time.monotonic()."""
        self.what, self.unit, self.total, self.done = what, unit, total, 0
        self.dataset = get_context().group.dataset
        self._start_time = self._log_time = start_time or time.monotonic()
        self._id = next(_task_ids)
        _running_tasks[self._id] = self

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    def set_progress(self, done: int) -> None:
        self.done = done
        if (now := time.monotonic()) >= self._log_time + LOG_INTERVAL_SECONDS:
            self._log_time = now
            self._log_event("task_progress")

    def close(self) -> None:
        if _running_tasks.pop(self._id, None) and self._log_time > self._start_time:
            self._log_event("task_ended")

    def _log_event(self, event: str) -> None:
        fields = {"what": self.what, "done": self.done, "total": self.total or None, "unit": self.unit}
        logs.log_event(log, event, logs.NOTICE, dataset=self.dataset, **fields, seconds=round(self.seconds, 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def list_running_tasks() -> list[ProgressTask]:
    """Returns the running tasks, oldest first."""
    return [task for reference in _running_tasks.valuerefs() if (task := reference())]


def track_progress[T](what: str, unit: str, items: Iterable[T]) -> Iterator[T]:
    """Yields `items` within a `ProgressTask`. An item counts as done when the next one is requested."""
    with ProgressTask(what, unit, len(items) if isinstance(items, Sized) else 0) as task:
        for done, item in enumerate(items, 1):
            yield item
            task.set_progress(done)


class ReplayProgress:
    """Reports a `ProgressTask` while a sequential node computes rows only to reach a later one."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._task: ProgressTask | None = None

    def set_progress(self, row: int, target_row: int) -> None:
        if row < target_row:
            self._task = self._task or ProgressTask(f"replaying {self._label}", "rows")
            self._task.total = target_row
            self._task.set_progress(row)
        elif self._task:
            self._task.done = target_row
            self._task.close()
            self._task = None
