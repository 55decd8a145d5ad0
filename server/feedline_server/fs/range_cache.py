"""A disk cache of byte ranges of objects.

The ranges are stored in one file that is written as a ring buffer, so eviction is FIFO. The file is unlinked, so it
disappears however the server exits, and no other user can read it.
"""

import logging
import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from feedline.errors import FailedPreconditionError
from feedline_server.kernels.jit import ByteArray
from feedline_server.runtime.scheduler import io_pool
from feedline_server.runtime.single_flight import SingleFlight

log = logging.getLogger(__name__)

#: An entry occupies at least this many bytes, which bounds the size of the index.
_MIN_ENTRY_BYTES = 16 << 10


class RangeCache:
    def __init__(self, directory: str, capacity: int) -> None:
        try:
            self._file = tempfile.TemporaryFile(dir=directory or None, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise FailedPreconditionError(
                f"cannot create a cache in {directory or tempfile.gettempdir()}: {error.strerror}; "
                "give the server a writable --cache-dir"
            ) from None
        self.capacity = capacity
        self._lock = threading.Lock()
        #: The (generation, offset) of each entry, oldest first. The generation increases when the ring wraps around.
        self._locations: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()
        self._generation = self._write_offset = 0
        self._fetches = SingleFlight()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._locations

    @property
    def nbytes(self) -> int:
        """The size of the file, which never shrinks."""
        return os.fstat(self._file.fileno()).st_size

    def read_into(self, key: Hashable, start: int, out: ByteArray) -> bool:
        """Fills `out` from offset `start` of an entry. Returns False on a miss."""
        if (location := self._locations.get(key)) is None:
            return False
        try:
            read_size = os.preadv(self._file.fileno(), [out.data], location[1] + start)
        except OSError:
            return False
        # An entry is removed from the index before it is overwritten.
        return read_size == len(out) and self._locations.get(key) == location

    def fetch_entry(self, key: Hashable, load: Callable[[], ByteArray]) -> ByteArray | None:
        """Caches and returns `load()`, or returns None if the entry is cached. Concurrent callers share one load."""

        def load_if_absent() -> ByteArray | None:
            if key in self:
                return None
            self.put(key, data := load())
            return data

        return self._fetches.load(key, load_if_absent)

    def prefetch_entry(self, key: Hashable, load: Callable[[], ByteArray]) -> None:
        """Starts `fetch_entry` in the background. If it fails, the read that needs the entry tries again."""
        if key not in self and key not in self._fetches:
            io_pool.submit(self.fetch_entry, key, load)

    def put(self, key: Hashable, data: ByteArray) -> None:
        with self._lock:
            if key not in self._locations:
                self._write_entry(key, data)

    def _write_entry(self, key: Hashable, data: ByteArray) -> None:
        entry_bytes = max(len(data), _MIN_ENTRY_BYTES)
        if entry_bytes > self.capacity:
            return
        if self._write_offset + entry_bytes > self.capacity:
            self._generation, self._write_offset = self._generation + 1, 0
        oldest_retained = self._generation - 1, self._write_offset + entry_bytes
        while self._locations and next(iter(self._locations.values())) < oldest_retained:
            self._locations.popitem(last=False)
        try:
            if os.pwrite(self._file.fileno(), data.data, self._write_offset) < len(data):
                raise OSError("the disk is full")
        except OSError as error:
            log.warning("the bucket cache stays at %d bytes, since it cannot grow: %s", self._write_offset, error)
            self.capacity = self._write_offset
            return
        self._locations[key] = self._generation, self._write_offset
        self._write_offset += entry_bytes


_caches: dict[tuple[str, int], RangeCache] = {}


def get_range_cache(directory: str, capacity: int) -> RangeCache:
    """Returns the process's cache with these settings, which is created when a bucket is first read."""
    key = directory, capacity
    return _caches.get(key) or _caches.setdefault(key, RangeCache(directory, capacity))


def get_cached_bytes() -> int:
    return sum(cache.nbytes for cache in _caches.copy().values())
