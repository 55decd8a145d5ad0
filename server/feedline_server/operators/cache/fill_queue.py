"""Decides which partition of a cache is computed next. It does no I/O, and is not thread-safe."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from feedline.errors import FeedlineError
from feedline_server.operators.cache.index import ChunkIndex

#: After finding that another server holds a partition's lease, this one checks again after this long.
LEASE_RETRY_SECONDS = 1.0
#: A reader receives a failure this recent. If it is older its cause may be gone, so the partition is tried again.
_FAILURE_TIMEOUT_SECONDS = 5.0


class _Failure(NamedTuple):
    error: FeedlineError
    #: A time.monotonic().
    time: float


class FillQueue:
    """Partitions that a reader is waiting for come first, then damaged ones, and then the others in order."""

    def __init__(self, index: ChunkIndex) -> None:
        self._index = index
        self._requested: set[int] = set()
        self._claimed: set[int] = set()
        self._retry_times: dict[int, float] = {}
        self.failures: dict[int, _Failure] = {}

    @property
    def has_work(self) -> bool:
        """Whether an unclaimed partition needs chunks, even if another server is computing them."""
        return next(self._iterate_candidates(), None) is not None

    def request_partitions(self, partition_indices: Iterable[int], reader_start_time: float) -> FeedlineError | None:
        """Returns the error of one that has just failed. Earlier failures are retried."""
        min_failure_time = max(reader_start_time, time.monotonic() - _FAILURE_TIMEOUT_SECONDS)
        for partition_index in partition_indices:
            if (failure := self.failures.get(partition_index)) and failure.time >= min_failure_time:
                return failure.error
            self.failures.pop(partition_index, None)
            self._requested.add(partition_index)
        return None

    def claim_partition(self) -> int | None:
        now = time.monotonic()
        partition_index = next(
            (index for index in self._iterate_candidates() if self._retry_times.get(index, 0) <= now), None
        )
        if partition_index is not None:
            self._claimed.add(partition_index)
        return partition_index

    def release_partition(self, partition_index: int) -> None:
        self._claimed.remove(partition_index)

    def postpone_partition(self, partition_index: int) -> None:
        self._retry_times[partition_index] = time.monotonic() + LEASE_RETRY_SECONDS

    def record_failure(self, partition_index: int, error: FeedlineError) -> None:
        self.failures[partition_index] = _Failure(error, time.monotonic())

    def _iterate_candidates(self) -> Iterator[int]:
        """Nothing after a failed partition is computed unless it is requested, since it would probably fail too."""
        index = self._index
        self._requested = {partition for partition in self._requested if index.get_needed_chunk(partition) is not None}
        self.failures = {
            partition: failure
            for partition, failure in self.failures.items()
            if index.get_needed_chunk(partition) is not None
        }
        first_failed = min(self.failures, default=math.inf)
        unfinished = itertools.takewhile(lambda partition: partition < first_failed, index.unfinished_partitions)
        for partition in itertools.chain(sorted(self._requested), index.damaged_chunks, unfinished):
            if partition not in self._claimed and partition not in self.failures:
                yield partition
