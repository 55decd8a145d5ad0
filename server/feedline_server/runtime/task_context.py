"""The context of the running task. It is the only per-thread state of the runtime."""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from feedline_server.common import logs

#: How long a cancelled group's tasks may continue. Most finish by themselves, which keeps shared work intact.
CANCELLATION_GRACE_SECONDS = 1.0


class TaskCancelledError(BaseException):
    """Ends a task whose group was cancelled. It is not an `Exception`, so that a plugin's handlers let it pass."""


class TaskGroup:
    """The tasks of one stream or request. It is the unit of fair scheduling and of cancellation."""

    def __init__(self, dataset: str = "") -> None:
        #: The dataset's name, for the log, for progress reports and for releasing cache entries.
        self.dataset = dataset
        self._interrupt_time: float | None = None
        self._retained_values: list[object] = []

    def retain(self, value: object) -> None:
        """Keeps `value` alive until the group is cancelled. A stream's cursors are shorter-lived than the stream."""
        self._retained_values.append(value)
        if self.is_cancelled:
            self._retained_values.clear()

    def activate(self) -> AbstractContextManager[None]:
        """Makes this the group of the current thread or asyncio task, and so of all tasks that it submits."""
        return use_context(TaskContext(self))

    def cancel(self) -> None:
        """Interrupts the stages that are still running after `CANCELLATION_GRACE_SECONDS`. Call it on close."""
        if self._interrupt_time is None:
            self._interrupt_time = time.monotonic() + CANCELLATION_GRACE_SECONDS
        self._retained_values.clear()

    @property
    def is_cancelled(self) -> bool:
        return self._interrupt_time is not None

    @property
    def is_interrupted(self) -> bool:
        """Whether the group was cancelled and its grace period is over."""
        return self._interrupt_time is not None and time.monotonic() >= self._interrupt_time

    def raise_if_interrupted(self) -> None:
        if self.is_interrupted:
            raise TaskCancelledError


class TaskContext(NamedTuple):
    group: TaskGroup
    #: The time.monotonic() at which the current time slice expires. Infinite outside a time slice.
    deadline: float = math.inf
    #: The `metrics.TaskTimer` of the task, if it is measured.
    timer: Any = None
    #: The `scheduler.RunningTask`, on a scheduler's thread outside `blocking()`.
    running_task: Any = None


current_context: ContextVar[TaskContext] = ContextVar("task_context", default=TaskContext(TaskGroup()))  # noqa: B039
get_context = current_context.get
logs.set_dataset_getter(lambda: get_context().group.dataset)


@contextmanager
def use_context(context: TaskContext) -> Iterator[None]:
    token = current_context.set(context)
    try:
        yield
    finally:
        current_context.reset(token)
