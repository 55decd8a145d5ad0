"""Ordered read-ahead: tasks run concurrently, and their results are consumed in submission order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline_server.runtime.scheduler import Task, TaskPool


class OrderedPrefetcher[T]:
    """A queue of tasks for one consumer, bounded by their number and by the size of their results.

    Tasks that have not started are cancelled when the prefetcher is dropped.
    """

    def __init__(self, pool: TaskPool, max_tasks: int, max_bytes: int | None = None) -> None:
        self._pool, self.max_tasks, self.max_bytes = pool, max_tasks, max_bytes
        #: The expected size of a task's result. The consumer updates it as it sees results.
        self.task_bytes = 0
        self._tasks: deque[Task[T]] = deque()

    def __len__(self) -> int:
        return len(self._tasks)

    @property
    def has_capacity(self) -> bool:
        """Whether another task is within the limits. `max_bytes` never excludes the first one."""
        count = len(self._tasks)
        fits = not count or self.max_bytes is None or (count + 1) * self.task_bytes <= self.max_bytes
        return count < self.max_tasks and fits

    def submit(self, function: Callable[..., T], /, *arguments: Any) -> None:
        """Appends a task. The caller checks `has_capacity`."""
        self._tasks.append(self._pool.submit(function, *arguments))

    def submit_first(self, function: Callable[..., T], /, *arguments: Any) -> None:
        """As `submit`, for a task whose result precedes those of all queued tasks."""
        self._tasks.appendleft(self._pool.submit(function, *arguments))

    def peek_task(self) -> Task[T]:
        return self._tasks[0]

    def pop_task(self) -> Task[T]:
        return self._tasks.popleft()

    def pop_result(self) -> T:
        """Removes the first task, and returns its result or raises its exception. An unstarted task runs inline."""
        return self._tasks.popleft().result()

    def cancel_tasks(self) -> None:
        """Empties the queue. Running tasks finish, and their results are discarded."""
        while self._tasks:
            self._tasks.pop().cancel()

    __del__ = cancel_tasks

    def map_items[I](self, function: Callable[[I], T], items: Iterable[I]) -> Iterator[T]:
        """Yields `function(item)` for each item, in order. With `max_tasks=0`, all calls run on the calling thread.

        `items` is iterated on the calling thread. If that raises, the results of the earlier items are yielded first.
        """
        if not self.max_tasks:
            yield from map(function, items)
            return
        try:
            for item in _capture_error(items, errors := list[Exception]()):
                self.submit(function, item)
                while self._tasks and not self.has_capacity:
                    yield self.pop_result()
            while self._tasks:
                yield self.pop_result()
            if errors:
                raise errors.pop()
        finally:
            self.cancel_tasks()


def _capture_error[I](items: Iterable[I], errors: list[Exception]) -> Iterator[I]:
    try:
        yield from items
    except Exception as error:
        errors.append(error)
