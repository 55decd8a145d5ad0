"""Reports stage calls that do not return, and interrupts them once their stream has closed."""

import ctypes
import logging
import threading
import time
from typing import Self

from feedline_server.common import logs
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.metrics import get_current_label
from feedline_server.runtime.progress import ProgressTask
from feedline_server.runtime.task_context import TaskCancelledError, get_context

log = logging.getLogger(__name__)

#: A call is reported once it has run for this long. Blocks are sized to take a fraction of a second.
STALL_SECONDS = 10.0
#: How often a thread that waits for another process calls `WatchedCall.poll`.
POLL_INTERVAL_SECONDS = 0.5

_stalled_calls: set[WatchedCall] = set()


def count_stalled_calls() -> int:
    """Returns the number of calls that have been reported and are still running."""
    return len(_stalled_calls)


class WatchedCall:
    """A context manager around one call of a stage.

    If the stage runs on this thread, call `watch_current_thread`. If it runs elsewhere, call `poll` while waiting.
    Entering raises TaskCancelledError if the stream has closed.
    """

    def __init__(self, description: str, indices: Int64Array) -> None:
        """`description` names the stage, and `indices` are those of its input rows."""
        self._description, self._indices, self._label = description, indices, get_current_label()
        self._context, self._start_time = get_context(), time.monotonic()
        self._lock = threading.Lock()
        self._report: ProgressTask | None = None
        #: The thread to interrupt. None once it has been interrupted.
        self._thread_id: int | None = None
        self._is_running = True

    def __enter__(self) -> Self:
        self._context.group.raise_if_interrupted()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._finish()
        except TaskCancelledError:  # It is raised only once, so the second attempt completes.
            self._finish()
            raise

    def watch_current_thread(self) -> None:
        """Has the scheduler's monitor watch the call. It has no effect outside a scheduler's task."""
        if running_task := self._context.running_task:
            self._thread_id, running_task.on_tick = threading.get_ident(), self._check_progress

    def poll(self) -> None:
        """Reports the call if it has stalled. Raises TaskCancelledError if its stream has closed."""
        self._check_progress()
        self._context.group.raise_if_interrupted()

    def _check_progress(self) -> None:
        if time.monotonic() < self._start_time + STALL_SECONDS:
            return
        with self._lock:
            if self._is_running and self._report is None:
                self._report_stall()
            if self._is_running and self._thread_id is not None and self._context.group.is_interrupted:
                # Like KeyboardInterrupt, it takes effect when the thread next runs Python code.
                _set_async_exception(self._thread_id, TaskCancelledError)
                self._thread_id = None

    def _report_stall(self) -> None:
        description = f"{self._description} in {self._label}" if self._label else self._description
        with self._context.group.activate():
            self._report = ProgressTask(f"waiting for {description}", "rows", len(self._indices), self._start_time)
            fields = {"first_row": int(self._indices[0]), "rows": len(self._indices)}
            logs.log_event(log, "stage_stalled", logging.WARNING, stage=description, **fields, seconds=STALL_SECONDS)
        _stalled_calls.add(self)

    def _finish(self) -> None:
        with self._lock:
            self._is_running = False
        if running_task := self._context.running_task:
            running_task.on_tick = None
        if self._report:
            _set_async_exception(threading.get_ident(), None)  # Discards one that has not been raised yet.
            _stalled_calls.discard(self)
            self._report.close()


def _set_async_exception(thread_id: int, exception_type: type[BaseException] | None) -> None:
    exception = None if exception_type is None else ctypes.py_object(exception_type)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), exception)
