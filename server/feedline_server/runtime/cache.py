"""The LRU cache behind all of the server's caches of decoded data."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from feedline_server.runtime.memory_pool import MemoryPool
from feedline_server.runtime.single_flight import SingleFlight
from feedline_server.runtime.task_context import get_context

#: A cache borrows memory only for entries that have been used this recently.
_BORROW_TIMEOUT_SECONDS = 30.0


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


@dataclass(slots=True)
class _Entry:
    value: Any
    nbytes: int
    #: The names of the datasets that have used it.
    datasets: set[str]
    last_used: float


class Cache:
    def __init__(self, capacity: int, pool: MemoryPool | None = None, can_borrow: bool = False) -> None:
        """Holds up to `capacity` bytes, charged to `pool`. With `can_borrow`, it also uses the pool's free memory."""
        self.capacity = capacity
        self._lender = pool if can_borrow else None
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._loads = SingleFlight()
        self._nbytes = 0
        if pool:
            pool.add_cache(self)

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def find(self, key: Hashable) -> Any:
        """Returns the value for `key`, or None."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            entry.datasets.add(get_context().group.dataset)
            entry.last_used = time.monotonic()
            return entry.value

    def get_or_load[V: Sized](self, key: Hashable, load: Callable[[], V]) -> V:
        """Returns the value for `key`. On a miss, concurrent callers share one call of `load`."""

        def load_if_absent() -> V:
            value: V | None = self.find(key)
            if value is None:
                self.put(key, value := load())
            return value

        value: V | None = self.find(key)
        return self._loads.load(key, load_if_absent) if value is None else value

    def put(self, key: Hashable, value: Sized) -> None:
        entry = _Entry(value, value.nbytes, {get_context().group.dataset}, time.monotonic())
        with self._lock:
            self._remove_entry(key)
            self._entries[key] = entry
            self._nbytes += entry.nbytes
        self.evict_to_fit(0)

    def pop(self, key: Hashable) -> Any:
        """Removes and returns the value for `key`, or returns None."""
        with self._lock:
            return self._remove_entry(key)

    def evict_to_fit(self, nbytes: int) -> None:
        """Evicts entries until `nbytes` more fit. With `nbytes=0`, the newest entry stays whatever its size."""
        min_entry_count = 0 if nbytes else 1
        with self._lock:
            while len(self._entries) > min_entry_count and (excess := self._nbytes + nbytes - self.capacity) > 0:
                key, entry = next(iter(self._entries.items()))
                is_recent = time.monotonic() - entry.last_used < _BORROW_TIMEOUT_SECONDS
                if self._lender and is_recent and excess <= self._lender.borrowable_bytes:
                    return
                self._remove_entry(key)

    def release_dataset(self, dataset: str) -> None:
        """Evicts the entries that only `dataset` has used."""
        with self._lock:
            for key, entry in [*self._entries.items()]:
                entry.datasets.discard(dataset)
                if not entry.datasets:
                    self._remove_entry(key)

    def _remove_entry(self, key: Hashable) -> Any:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._nbytes -= entry.nbytes
        return entry.value
