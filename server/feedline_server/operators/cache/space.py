"""The entries of the cache store: which datasets and servers use them, and which are deleted to make room.

An entry is a directory:

    KEY/manifest               once the input has been read to its end. It survives eviction, and with it the length.
    KEY/datasets/NAME_DIGEST   for each dataset that has this cache
    KEY/data/readers/SERVER    for each server that has used it, rewritten while it does
    KEY/data/PARTITION/        chunks, and the lease for writing them
"""

import logging
import math
import re
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

from feedline.errors import ResourceExhaustedError
from feedline_server.common import logs
from feedline_server.common.digest import compute_digest
from feedline_server.common.settings import Settings
from feedline_server.operators.cache.chunks import get_data_directory
from feedline_server.operators.cache.storage import Storage
from feedline_server.runtime.concurrent_io import map_concurrently
from feedline_server.runtime.scheduler import TaskLock

log = logging.getLogger(__name__)

#: How often a server rewrites its reader marker. After three such intervals, other servers may evict the entry.
MARKER_INTERVAL_SECONDS = 20.0
#: How long a server relies on its own count of the store's size, which lacks what other servers write.
_MEASUREMENT_INTERVAL_SECONDS = 60.0
#: Nothing in the store is deleted unless its directory has such a name.
_KEY_PATTERN = re.compile(r"[0-9a-f]{32}\.cache")


def compute_key(*values: str) -> str:
    return compute_digest(None, *values) + ".cache"


class _Usage(NamedTuple):
    last_use_time: float
    key: str
    nbytes: int
    has_remote_reader: bool


class SpaceManager:
    def __init__(self, storage: Storage, settings: Settings, is_in_use: Callable[[str], bool]) -> None:
        """`is_in_use(key)` tells whether this server is reading or filling an entry."""
        self.storage, self._settings, self._is_in_use = storage, settings, is_in_use
        self._reader_marker = f"readers/{uuid.uuid4().hex}"
        self._lock = TaskLock()
        self._total_bytes, self._measurement_time = 0, -math.inf

    def write_chunk(self, name: str, data: bytes) -> None:
        """Evicts unused entries until the chunk fits. Raises ResourceExhaustedError if it does not."""
        while True:
            try:
                self._add_bytes(len(data))
                self.storage.write(name, data)
                return
            except ResourceExhaustedError:
                if not self._make_room():
                    raise

    def mark_reader(self, key: str) -> None:
        self.storage.write(f"{get_data_directory(key)}/{self._reader_marker}", b"")

    def mark_dataset(self, key: str, dataset: str) -> None:
        self.storage.write(_get_dataset_marker(key, dataset), b"")

    def has_dataset(self, key: str, dataset: str) -> bool:
        return self.storage.read(_get_dataset_marker(key, dataset)) is not None

    def release_dataset(self, dataset: str) -> list[str]:
        """Removes the dataset's markers, and returns the keys of the entries that no dataset has any more."""

        def remove_marker(key: str) -> bool:
            if not self.has_dataset(key, dataset):
                return False
            self.storage.delete(_get_dataset_marker(key, dataset))
            return not self.is_referenced(key)

        keys = self._list_keys()
        return [key for key, is_unused in zip(keys, map_concurrently(remove_marker, keys), strict=True) if is_unused]

    def is_referenced(self, key: str) -> bool:
        return any(self.storage.list_objects(f"{key}/datasets"))

    def delete_entry(self, key: str) -> None:
        self.storage.clear(key)
        self._measurement_time = -math.inf

    def _add_bytes(self, nbytes: int) -> None:
        with self._lock:
            exceeds_limit = self._total_bytes + nbytes > self._settings.cache_store_bytes
            if exceeds_limit or time.monotonic() > self._measurement_time + _MEASUREMENT_INTERVAL_SECONDS:
                self._measure_entries()
            description = f"the caches that are in use would bring the cache store {self.storage.location} to"
            self._settings.enforce_limit("cache_store_bytes", self._total_bytes + nbytes, description)
            self._total_bytes += nbytes

    def _make_room(self) -> bool:
        """Evicts the least recently used entry that is not in use. Returns False if there is none."""
        with self._lock:
            for usage in sorted(self._measure_entries()):
                if usage.nbytes and not usage.has_remote_reader and not self._is_in_use(usage.key):
                    self.storage.clear(get_data_directory(usage.key))
                    if self._measure_entry(usage.key).nbytes < usage.nbytes:  # The server may lack the permission.
                        self._total_bytes -= usage.nbytes
                        logs.log_event(log, "cache_evicted", logs.NOTICE, key=usage.key, bytes=usage.nbytes)
                        return True
            return False

    def _measure_entries(self) -> list[_Usage]:
        usages = map_concurrently(self._measure_entry, self._list_keys())
        self._total_bytes, self._measurement_time = sum(usage.nbytes for usage in usages), time.monotonic()
        return usages

    def _measure_entry(self, key: str) -> _Usage:
        last_use_time, nbytes, remote_read_time = 0.0, 0, 0.0
        for name, size, modification_time in self.storage.list_objects(get_data_directory(key)):
            last_use_time, nbytes = max(last_use_time, modification_time), nbytes + size
            if name.startswith("readers/") and name != self._reader_marker:
                remote_read_time = max(remote_read_time, modification_time)
        return _Usage(last_use_time, key, nbytes, time.time() < remote_read_time + 3 * MARKER_INTERVAL_SECONDS)

    def _list_keys(self) -> list[str]:
        return [*filter(_KEY_PATTERN.fullmatch, self.storage.list_directories())]


def _get_dataset_marker(key: str, dataset: str) -> str:
    return f"{key}/datasets/{compute_digest(None, dataset)}"
