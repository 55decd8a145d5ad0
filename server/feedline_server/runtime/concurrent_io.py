"""Concurrent calls of a function that mostly waits for the network."""

from collections.abc import Callable, Iterator, Sequence

from feedline_server.runtime.prefetch import OrderedPrefetcher
from feedline_server.runtime.scheduler import io_pool

MAX_CONCURRENT_REQUESTS = 32


def iterate_concurrently[I, T](function: Callable[[I], T], items: Sequence[I]) -> Iterator[T]:
    """Yields `function(item)` for each item, in order. Calls may nest."""
    # The queue is longer than the pool's limit for a group, so that one slow request does not stall the others.
    max_tasks = 0 if len(items) < 2 else 8 * MAX_CONCURRENT_REQUESTS
    return OrderedPrefetcher[T](io_pool, max_tasks).map_items(function, items)


def map_concurrently[I, T](function: Callable[[I], T], items: Sequence[I]) -> list[T]:
    return [*iterate_concurrently(function, items)]
