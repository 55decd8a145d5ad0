"""The server's memory budget."""

import weakref
from typing import Protocol

from feedline_server.common.settings import Settings
from feedline_server.runtime.reservation import Reservation, ReservationLedger
from feedline_server.runtime.usage import Resource, UsageTable


class Evictable(Protocol):
    """A cache that is charged to the pool."""

    capacity: int

    @property
    def nbytes(self) -> int: ...

    def evict_to_fit(self, nbytes: int) -> None: ...


class MemoryPool:
    """Accounts for reservations, which --max-memory bounds, and for caches, which each have their own capacity.

    A cache may exceed its capacity by borrowing from the unreserved part of --max-memory. A reservation evicts what
    has been borrowed, so the contents of a cache never cause one to fail.
    """

    def __init__(self, settings: Settings, usage: UsageTable | None = None) -> None:
        """With `usage`, the reservations of the server's other workers count against --max-memory too."""
        self._settings, self.usage = settings, usage or UsageTable()
        self._ledger = ReservationLedger(self.usage, Resource.RESERVED_MEMORY_BYTES)
        self._caches: weakref.WeakSet[Evictable] = weakref.WeakSet()

    @property
    def reserved_bytes(self) -> int:
        return self._ledger.sum_local_sizes()

    @property
    def cached_bytes(self) -> int:
        return sum(cache.nbytes for cache in self._caches)

    @property
    def borrowable_bytes(self) -> int:
        """This worker's share of half the unreserved memory, since the sizes of cached decoders are only estimates."""
        return max(self._settings.max_memory - self._ledger.sum_all_sizes(), 0) // (2 * self.usage.worker_count)

    def add_cache(self, cache: Evictable) -> None:
        self._caches.add(cache)

    def reserve(self, description: str) -> Reservation:
        """Returns an empty reservation. `description` names its purpose in errors, as in "its window"."""

        def check_total(total_bytes: int) -> None:
            self._settings.enforce_limit("max_memory", total_bytes, f"{description} would bring memory use to")

        return Reservation(self._ledger, check_total, self.reclaim_borrowed_memory)

    def reclaim_borrowed_memory(self) -> None:
        for cache in self._caches:
            if cache.nbytes > cache.capacity:
                cache.evict_to_fit(0)
