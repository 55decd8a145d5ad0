"""Deduplication of concurrent loads."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, cast

from feedline_server.runtime.scheduler import blocking
from feedline_server.runtime.task_context import TaskCancelledError


class SingleFlight:
    def __init__(self) -> None:
        self._loads: dict[Hashable, Future[Any]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._loads

    def load[V](self, key: Hashable, function: Callable[[], V]) -> V:
        """Calls `function`, unless another thread is loading `key`: then shares that thread's result or exception.

        A waiting task releases its slot. `function` should first check whether a load has just finished.
        """
        future: Future[V] = Future()
        while (running_load := self._loads.setdefault(key, future)) is not future:
            with blocking():
                wait([running_load])
            with suppress(TaskCancelledError):  # The loader's stream was closed, so this thread takes over.
                return cast(V, running_load.result())
        try:
            try:
                value = function()
            finally:
                del self._loads[key]
        except BaseException as error:
            future.set_exception(error)
            del future, running_load  # The exception's traceback must not form a cycle.
            raise
        future.set_result(value)
        return value
