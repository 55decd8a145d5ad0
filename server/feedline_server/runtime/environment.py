"""The resources that all streams of a server share."""

from collections.abc import Callable, Mapping
from typing import Any

from feedline_server.common.settings import Settings
from feedline_server.runtime.cache import Cache
from feedline_server.runtime.disk_cache import DiskCache
from feedline_server.runtime.memory_pool import MemoryPool
from feedline_server.runtime.prefetch import OrderedPrefetcher
from feedline_server.runtime.reservation import Reservation
from feedline_server.runtime.scheduler import Scheduler, TaskPool
from feedline_server.runtime.stage_executor import StageExecutor
from feedline_server.runtime.usage import UsageTable

#: Takes the settings and the compute pool, and returns `executor` and `isolated_executor`.
type ExecutorFactory = Callable[[Settings, TaskPool], tuple[StageExecutor, StageExecutor]]

#: One prefetcher holds at most this many times --block-bytes, and at most this fraction of --max-memory.
_MAX_PREFETCHED_BLOCKS, _MAX_PREFETCHED_MEMORY_FRACTION = 64, 1 / 16


class RuntimeEnvironment:
    def __init__(
        self,
        settings: Settings,
        functions: Mapping[str, Any],
        create_executors: ExecutorFactory,
        usage: UsageTable | None = None,
    ) -> None:
        """`functions` maps names to the `PluginFunction`s that specs may call. Workers share the table `usage`."""
        self.settings, self.functions, self.usage = settings, functions, usage or UsageTable()
        #: The functions that a reload has replaced, newest first. Existing datasets may still call them.
        self.retired_functions: list[Any] = []
        self.scheduler = Scheduler(settings.threads)
        #: Stages run on `executor`, except those that must run outside the server's process.
        self.executor, self.isolated_executor = create_executors(settings, self.scheduler.compute)
        self.memory_pool = MemoryPool(settings, self.usage)
        self.memory_cache = Cache(settings.memory_cache_bytes, self.memory_pool)
        #: It is separate, so that one fast stream's rows cannot evict the decoders of slower streams.
        self.decoder_cache = Cache(2 * settings.memory_cache_bytes, self.memory_pool, can_borrow=True)
        self.array_cache = Cache(settings.array_cache_bytes, self.memory_pool)
        self.disk_cache = DiskCache(settings, self.scheduler.compute, self.usage)
        self._shared_objects: dict[object, Any] = {}

    def get_shared[T](self, create: Callable[[RuntimeEnvironment], T]) -> T:
        """Returns the server's one result of `create(self)`, for a resource that a higher layer defines."""
        shared: T = self._shared_objects.get(create) or self._shared_objects.setdefault(create, create(self))
        return shared

    def close(self) -> None:
        self.executor.close()
        self.isolated_executor.close()
        self.scheduler.close()

    def reserve_memory(self, description: str) -> Reservation:
        """Returns an empty share of --max-memory. `description` names its purpose in errors, as in "its window"."""
        return self.memory_pool.reserve(description)

    def create_prefetcher(self, max_tasks: int | None = None) -> OrderedPrefetcher[Any]:
        """Returns a prefetcher on the compute pool. By default it has two tasks for each of --threads."""
        settings = self.settings
        max_bytes = min(
            _MAX_PREFETCHED_BLOCKS * settings.block_bytes, int(_MAX_PREFETCHED_MEMORY_FRACTION * settings.max_memory)
        )
        max_tasks = 2 * settings.threads if max_tasks is None else max_tasks
        return OrderedPrefetcher(self.scheduler.compute, max_tasks, max_bytes)

    def release_dataset(self, dataset: str) -> None:
        """Evicts the cache entries that only `dataset` has used. Call it when the dataset is deleted."""
        for cache in (self.memory_cache, self.decoder_cache, self.array_cache, self.disk_cache):
            cache.release_dataset(dataset)
