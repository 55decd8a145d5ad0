"""Fills one cache in the background, and lets its readers wait for rows."""

import logging
import math
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

from feedline.errors import FeedlineError, ResourceExhaustedError, create_error
from feedline_server.common import logs
from feedline_server.operators.cache.chunks import ChunkId, get_partition_directory
from feedline_server.operators.cache.entry import CacheEntry
from feedline_server.operators.cache.fill_queue import LEASE_RETRY_SECONDS, FillQueue
from feedline_server.operators.cache.index import CacheLayout
from feedline_server.operators.cache.partition_writer import CacheInput, PartitionWriter
from feedline_server.operators.cache.space import MARKER_INTERVAL_SECONDS, SpaceManager
from feedline_server.runtime.progress import ProgressTask
from feedline_server.runtime.scheduler import blocking, io_pool
from feedline_server.runtime.task_context import TaskCancelledError, TaskGroup, get_context

log = logging.getLogger(__name__)

#: How often a server whose readers are waiting looks for chunks that another server has written.
_POLL_INTERVAL_SECONDS = 0.2


class CacheFiller:
    """Each worker computes one partition at a time. They are one task group, so a fill has the share of one stream."""

    def __init__(
        self, layout: CacheLayout, space: SpaceManager, max_workers: int, has_turn: Callable[[CacheFiller], bool]
    ) -> None:
        """`has_turn(self)` tells whether it may compute while it has no readers."""
        self.entry, self._space, self._max_workers, self._has_turn = (
            CacheEntry(layout, space),
            space,
            max_workers,
            has_turn,
        )
        #: The datasets for which it fills without readers.
        self.owners: frozenset[str] = frozenset()
        self._marker_time = self._poll_time = -math.inf
        self._is_closed = False
        # The entry's condition guards the attributes below.
        self._condition, self._queue = self.entry.condition, FillQueue(self.entry.index)
        self._readers = weakref.WeakSet[TaskGroup]()
        self.worker_count = 0
        self._group = TaskGroup()
        self._progress: ProgressTask | None = None

    @property
    def has_readers(self) -> bool:
        with self._condition:
            return any(not group.is_cancelled for group in self._readers)

    def add_reader(self, source: CacheInput) -> None:
        """Makes the current task group a reader until it is cancelled or dropped, and starts the fill."""
        with self._condition:
            self._readers.add(get_context().group)
            self.start_worker(source)
            self._condition.notify_all()

    def start_worker(self, source: CacheInput) -> None:
        """Adds a worker, if there is work for one."""
        with self._condition:
            if self._is_closed or self.worker_count == self._max_workers or not self._queue.has_work:
                return
            if not self.worker_count:
                self._group = TaskGroup(get_context().group.dataset)
            self.worker_count += 1
            with self._group.activate():
                io_pool.submit(self._run_worker, source)

    def wait_for_partitions(
        self, find_partitions: Callable[[], Sequence[int]], source: CacheInput, reader_start_time: float, timeout: float
    ) -> bool:
        """Requests the partitions that `find_partitions` returns, and waits until something may have changed.

        Returns whether there were any.

        Raises the error of one that has failed since `reader_start_time`. `find_partitions` runs under the lock.
        """
        group = get_context().group
        group.raise_if_interrupted()
        with self._condition:
            if not (partition_indices := find_partitions()):
                return False
            if error := self._queue.request_partitions(partition_indices, reader_start_time):
                raise _copy_error(error)
            self._readers.add(group)
            self.start_worker(source)
            if should_poll := time.monotonic() > self._poll_time + _POLL_INTERVAL_SECONDS:
                self._poll_time = time.monotonic()
        if should_poll:
            self.entry.refresh_partition(partition_indices[0])
            return True
        with blocking(), self._condition:
            if find_partitions() and not self._queue.failures.keys() & {*partition_indices}:
                self._condition.wait(min(timeout, _POLL_INTERVAL_SECONDS))
        return True

    def list_unfinished_partitions(self) -> list[int]:
        """For `wait_for_partitions`: returns the first unfinished partition, and those that have failed."""
        unfinished = self.entry.index.unfinished_partitions
        return [next(iter(unfinished)), *(self._queue.failures.keys() & unfinished.keys())] if unfinished else []

    def record_use(self) -> None:
        """Protects the entry from eviction by other servers. It never blocks."""
        if (now := time.monotonic()) > self._marker_time + MARKER_INTERVAL_SECONDS and not self._is_closed:
            self._marker_time = now
            io_pool.submit(self._update_markers)

    def close(self) -> None:
        """Stops the fill, because the entry is being deleted."""
        with self._condition:
            self._is_closed = True
            self._group.cancel()
            self._condition.notify_all()

    def _update_markers(self) -> None:
        with suppress(FeedlineError):  # If the store is not usable, reading or writing a chunk reports that.
            for dataset in self.owners:
                if not self._space.has_dataset(self.entry.key, dataset):  # Another server has deleted the dataset.
                    self.owners -= {dataset}
            self._space.mark_reader(self.entry.key)

    def _is_needed(self) -> bool:
        return not self._is_closed and (bool(self.owners) or self.has_readers)

    def _may_compute(self) -> bool:
        return self._is_needed() and (self.has_readers or self._has_turn(self))

    def _run_worker(self, source: CacheInput) -> None:
        while (partition_index := self._claim_partition(source)) is not None:
            error = None
            try:
                self._fill_partition(partition_index, source)
            except TaskCancelledError:
                pass
            except Exception as exception:
                error = _to_feedline_error(exception)
                error.node = error.node or source.label
                logs.log_event(log, "cache_fill_failed", logs.NOTICE, node=source.label, code=error.code.name)
            with self._condition:
                self._queue.release_partition(partition_index)
                if error:
                    self._queue.record_failure(partition_index, error)
                self._condition.notify_all()
        if not self.worker_count:
            self._finish_fill()

    def _finish_fill(self) -> None:
        try:
            # A chunk may have been written after its dataset was deleted.
            if not self._is_needed() and not self._space.is_referenced(self.entry.key):
                self._space.delete_entry(self.entry.key)
            else:
                self.entry.write_manifest()
        except FeedlineError as error:
            log.warning("cannot update the cache store: %s", error)

    def _claim_partition(self, source: CacheInput) -> int | None:
        """Waits for a partition to compute. If it returns None, the calling worker has been removed."""
        while True:
            may_compute = self._may_compute()
            with blocking(), self._condition:
                if not self._is_needed() or not self._queue.has_work:
                    self._remove_worker()
                    return None
                if may_compute and (partition_index := self._queue.claim_partition()) is not None:
                    self._report_progress(source)
                    self.start_worker(source)
                    return partition_index
                self._condition.wait(LEASE_RETRY_SECONDS)

    def _remove_worker(self) -> None:
        self.worker_count -= 1
        if not self.worker_count:
            self._group.cancel()
            if self._progress:
                self._progress.close()
            self._progress = None

    def _report_progress(self, source: CacheInput) -> None:
        index = self.entry.index
        with self._condition:
            self._progress = self._progress or ProgressTask(f"filling {source.label}", "rows", index.layout.length or 0)
            self._progress.set_progress(index.row_count)

    def _fill_partition(self, partition_index: int, source: CacheInput) -> None:
        entry = self.entry

        def should_continue() -> bool:
            self.record_use()
            self._report_progress(source)
            return self._may_compute()

        entry.refresh_partition(partition_index)
        if entry.get_needed_chunk(partition_index) is None:
            return
        if (lease := entry.storage.acquire_lease(get_partition_directory(entry.key, partition_index))) is None:
            with self._condition:
                self._queue.postpone_partition(partition_index)
            return
        try:
            self.record_use()
            entry.refresh_partition(partition_index)  # The lease's last holder may have finished just now.
            if (chunk_index := entry.get_needed_chunk(partition_index)) is not None:
                PartitionWriter(entry, source, lease).write_chunks(
                    ChunkId(partition_index, chunk_index), should_continue
                )
        finally:
            lease.release()


def _to_feedline_error(error: Exception) -> FeedlineError:
    """Returns an error without a traceback, which would keep the fill's cursors in memory."""
    if isinstance(error, FeedlineError):
        return _copy_error(error)
    if isinstance(error, MemoryError):
        return ResourceExhaustedError("the server is out of memory")
    log.exception("filling a cache failed")
    return FeedlineError(f"{type(error).__name__} in the server; its log has the details")


def _copy_error(error: FeedlineError) -> FeedlineError:
    copied = create_error(error.code, str(error).removeprefix(f"{error.node}: "))
    copied.node = error.node
    return copied
