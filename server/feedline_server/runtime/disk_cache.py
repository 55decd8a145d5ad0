"""Decoded rows on disk, and the budget for the files in --cache-dir."""

import errno
import functools
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from feedline.errors import ResourceExhaustedError
from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.common.settings import Settings, format_size
from feedline_server.runtime.reservation import Reservation, ReservationLedger
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.single_flight import SingleFlight
from feedline_server.runtime.spill import write_spill_file
from feedline_server.runtime.task_context import get_context
from feedline_server.runtime.usage import Resource, UsageTable


@dataclass
class _Entry:
    #: The names of the datasets that have filled or pinned it.
    datasets: set[str]
    nbytes: int = 0
    #: None while it is being filled.
    block: Block | None = None


def _get_owners() -> set[str]:
    """A task of a closed stream claims no entry, because its dataset may have been deleted already."""
    group = get_context().group
    return set() if group.is_cancelled else {group.dataset}


class DiskCachePin:
    """Protects an entry from eviction until it is dropped."""


class DiskCache:
    """An LRU cache of --disk-cache-bytes. Entries that are pinned or being filled may take twice that together.

    With the reservations of other files, the total stays within 2.125 x --disk-cache-bytes. The bucket range cache
    is a ring of --bucket-cache-bytes beside it.
    """

    def __init__(self, settings: Settings, pool: TaskPool, usage: UsageTable | None = None) -> None:
        """Fills run in `pool`. With `usage`, the files of the server's other workers count against the limits too."""
        self._usage = usage or UsageTable()
        self._settings, self._pool, self.capacity = settings, pool, settings.disk_cache_bytes
        self._max_total_bytes = 2 * self.capacity + self.capacity // 8
        # The garbage collector can release a pin on a thread that holds the lock, so loops iterate over copies.
        self._lock = threading.RLock()
        #: In the order in which they were last filled or pinned.
        self._entries: dict[Hashable, _Entry] = {}
        self._pin_counts = Counter[Hashable]()
        self._ledger = ReservationLedger(self._usage, Resource.RESERVED_DISK_BYTES)
        self._fills = SingleFlight()

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries.copy().values())

    def pin(self, key: Hashable) -> DiskCachePin:
        """Pins the entry for `key`, whether it exists or is filled later. A cursor holds a pin while it is open."""
        with self._lock:
            self._pin_counts[key] += 1
            if entry := self._entries.pop(key, None):
                self._entries[key] = entry
                entry.datasets |= _get_owners()
        weakref.finalize(pin := DiskCachePin(), self._unpin, key).atexit = False
        return pin

    def get_or_fill(self, key: Hashable, iterate_blocks: Callable[[], Iterable[Block]], schema: Schema) -> Block:
        """Returns the rows for `key`. On a miss, concurrent callers share one spill of `iterate_blocks()`.

        Raises ResourceExhaustedError if they exceed --disk-cache-bytes, or do not fit beside the pinned entries.
        """
        if (entry := self._entries.get(key)) and entry.block is not None:
            return entry.block
        fill = functools.partial(self._fill_entry, key, iterate_blocks, schema)
        block = self._fills.load(key, lambda: self._pool.run_task(fill))
        if entry := self._entries.get(key):
            entry.datasets |= _get_owners()
        return block

    def reserve(self, description: str) -> Reservation:
        """Returns an empty reservation for another file in --cache-dir. `description` names it in errors."""

        def check_total(reserved_bytes: int) -> None:
            self._evict_entries(self._max_total_bytes - reserved_bytes)
            if (total_bytes := self._sum_all_entries() + reserved_bytes) > self._max_total_bytes:
                raise ResourceExhaustedError(
                    f"{description} would bring disk use to {format_size(total_bytes)}, over the limit of "
                    f"{format_size(self._max_total_bytes)}; the server's --disk-cache-bytes raises it"
                )

        return Reservation(self._ledger, check_total)

    def evict_to_capacity(self) -> None:
        """Makes room for what the server's other workers have added."""
        self._evict_entries(self.capacity)

    def release_dataset(self, dataset: str) -> None:
        """Evicts the entries that only `dataset` has used. A pinned one is evicted with its last pin."""
        with self._lock:
            for entry in self._entries.copy().values():
                entry.datasets.discard(dataset)
            self._evict_entries(self.capacity)

    def _fill_entry(self, key: Hashable, iterate_blocks: Callable[[], Iterable[Block]], schema: Schema) -> Block:
        with self._lock:
            entry = self._entries.setdefault(key, _Entry(_get_owners()))
        directory = self._settings.cache_dir or None
        try:
            while entry.block is None:
                try:
                    grow = functools.partial(self._grow_entry, entry)
                    entry.block = write_spill_file(iterate_blocks(), schema, directory, grow)
                except OSError as error:
                    entry.nbytes = 0
                    if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._evict_entries(0):
                        raise ResourceExhaustedError(
                            f"cannot write decoded rows to {directory or tempfile.gettempdir()}: {error.strerror}; "
                            "shuffle with window=, or give the server a --cache-dir with more room"
                        ) from None
        except BaseException:
            with self._lock:
                del self._entries[key]
                self._publish_size()
            raise
        if not entry.datasets:  # The dataset was deleted during the fill.
            self._evict_entries(self.capacity)
        return entry.block

    def _grow_entry(self, entry: _Entry, nbytes: int) -> None:
        description = "its decoded rows, which a shuffle with window= would not keep, take at least"
        self._settings.enforce_limit("disk_cache_bytes", entry.nbytes + nbytes, description)
        with self._lock:
            max_bytes = min(2 * self.capacity, self._max_total_bytes - self._ledger.sum_all_sizes())
            self._evict_entries(min(self.capacity, max_bytes) - nbytes)
            if (total_bytes := self._sum_all_entries()) + nbytes > max_bytes:
                raise ResourceExhaustedError(
                    f"the global shuffles of other streams take {format_size(total_bytes - entry.nbytes)} on disk, "
                    "and this one does not fit beside them; close one of them, shuffle with window=, or raise the "
                    f"server's --disk-cache-bytes from {format_size(self.capacity)}"
                )
            entry.nbytes += nbytes
            self._publish_size()

    def _sum_all_entries(self) -> int:
        return self.nbytes + self._usage.sum_other_amounts(Resource.DISK_ENTRY_BYTES)

    def _publish_size(self) -> None:
        self._usage.publish_amount(Resource.DISK_ENTRY_BYTES, lambda: self.nbytes)

    def _unpin(self, key: Hashable) -> None:
        with self._lock:
            self._pin_counts[key] -= 1
            if not self._pin_counts[key]:
                del self._pin_counts[key]
                self._evict_entries(self.capacity)

    def _evict_entries(self, max_bytes: int) -> bool:
        """Evicts unpinned entries of deleted datasets, and others down to `max_bytes`. Returns True if it did."""
        with self._lock:
            entries = self._entries.copy()
            excess_bytes = self._sum_all_entries() - max_bytes
            for key, entry in sorted(entries.items(), key=lambda item: bool(item[1].datasets)):
                if entry.block is not None and key not in self._pin_counts and (excess_bytes > 0 or not entry.datasets):
                    excess_bytes -= entry.nbytes
                    with suppress(KeyError):
                        del self._entries[key]
            self._publish_size()
            return len(self._entries) < len(entries)
