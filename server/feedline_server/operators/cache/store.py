"""A server's access to --cache-store."""

import logging
import os
import threading
from collections.abc import Mapping

from feedline.errors import FeedlineError
from feedline_server.common.settings import Settings
from feedline_server.fs.data_roots import is_url
from feedline_server.operators.cache.directory_storage import DirectoryStorage
from feedline_server.operators.cache.filler import CacheFiller
from feedline_server.operators.cache.index import CacheLayout
from feedline_server.operators.cache.partition_writer import CacheInput
from feedline_server.operators.cache.space import SpaceManager
from feedline_server.operators.cache.storage import Storage
from feedline_server.runtime.environment import RuntimeEnvironment

log = logging.getLogger(__name__)

#: How many partitions of one cache a server computes at a time. Each also parallelizes its compute-intensive nodes.
_MAX_WORKERS = 4


class CacheStore:
    """Use `environment.get_shared(CacheStore)`. It accesses the store only when a cache is used."""

    def __init__(self, environment: RuntimeEnvironment) -> None:
        settings = environment.settings
        self._space = SpaceManager(_open_storage(settings), settings, self._is_in_use)
        self._max_workers = min(settings.threads, _MAX_WORKERS)
        self._lock = threading.Lock()
        self._fillers: dict[str, CacheFiller] = {}

    def get_filler(self, layout: CacheLayout) -> CacheFiller:
        """Callers must not keep the result, since deleting a dataset replaces it."""
        with self._lock:
            if layout.key not in self._fillers:
                self._fillers[layout.key] = CacheFiller(layout, self._space, self._max_workers, self._has_turn)
            return self._fillers[layout.key]

    def add_dataset(self, dataset: str, caches: Mapping[CacheLayout, CacheInput], is_newest_version: bool) -> None:
        """Records that a version of `dataset` has `caches`. Only those of the newest are filled without readers."""
        fillers = {self.get_filler(layout): source for layout, source in caches.items()}
        for filler in fillers:
            try:
                if not self._space.has_dataset(filler.entry.key, dataset):
                    self._space.mark_dataset(filler.entry.key, dataset)
            except FeedlineError as error:  # A store that cannot be written may still have all chunks.
                log.warning("cannot record that a cache is in use: %s", error)
            filler.entry.load_manifest()
        if is_newest_version:
            with self._lock:
                for filler in self._fillers.values():
                    filler.owners = filler.owners | {dataset} if filler in fillers else filler.owners - {dataset}
            for filler, source in fillers.items():
                filler.start_worker(source)

    def release_dataset(self, dataset: str) -> None:
        """Stops the dataset's fills, and deletes the entries that no other dataset has."""
        with self._lock:
            for filler in self._fillers.values():
                filler.owners -= {dataset}
        try:
            for key in self._space.release_dataset(dataset):
                with self._lock:
                    deleted_filler = self._fillers.pop(key, None)
                if deleted_filler:
                    deleted_filler.close()
                self._space.delete_entry(key)
        except FeedlineError as error:
            log.warning("the caches of the deleted dataset remain until they are evicted: %s", error)

    def _is_in_use(self, key: str) -> bool:
        filler = self._fillers.get(key)
        return filler is not None and (filler.worker_count > 0 or filler.has_readers)

    def _has_turn(self, filler: CacheFiller) -> bool:
        """Fills without readers run one at a time, so any number of them together have the share of one stream."""
        active_fillers = (other for other in self._fillers.copy().values() if other.worker_count)
        return next((other for other in active_fillers if not other.has_readers), filler) is filler


def _open_storage(settings: Settings) -> Storage:
    location = settings.cache_store or os.path.join(settings.store, "cache")
    if is_url(location):
        from feedline_server.operators.cache.bucket_storage import BucketStorage

        return BucketStorage(location, settings)
    return DirectoryStorage(location)
