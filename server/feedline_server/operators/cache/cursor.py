"""Reads rows from a cache, and waits for those that are not stored yet."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from feedline.errors import DataLossError, FeedlineError
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.execution.cursor import Cursor
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.operators.cache import chunks
from feedline_server.operators.cache.chunks import ChunkId, DamagedChunksError
from feedline_server.operators.cache.filler import CacheFiller
from feedline_server.operators.cache.index import ChunkTable
from feedline_server.operators.cache.partition_writer import CacheInput
from feedline_server.operators.cache.records import decode_buffers
from feedline_server.runtime.task_context import get_context

#: A sequential cursor waits this long past its time slice, without a slot. Its frames then have a constant size, so
#: they can be decoded directly into shared memory.
_EXTRA_WAIT_SECONDS = 0.4
_MAX_READ_ATTEMPTS = 4


class CursorOptions(NamedTuple):
    source: CacheInput
    get_filler: Callable[[], CacheFiller]
    #: Takes a row count and the stored buffers.
    build_block: Callable[[int, Iterator[ByteArray]], Block]
    #: Takes the number of rows that on_error="skip" has dropped from the input.
    report_skipped_rows: Callable[[int], None]
    #: None for a sequential cursor.
    length: int | None


class CacheCursor(Cursor):
    """It has no state in either mode. A sequential one may return a prefix, and learns its length from the fill."""

    def __init__(self, options: CursorOptions) -> None:
        super().__init__(options.source.label)
        self._options, self._length, self._start_time = options, options.length, time.monotonic()
        self._failure_counts = Counter[ChunkId]()

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        deadline = get_context().deadline if self._options.length is None else math.inf
        order = np.argsort(indices, kind="stable") if (indices[1:] < indices[:-1]).any() else None
        indices = indices if order is None else indices[order]
        while True:
            filler = self._options.get_filler()
            length = filler.entry.index.length  # It is read first, so that the table then has all rows.
            table = filler.entry.get_table()
            chunk_indices = table.find_chunks(indices)
            missing = np.flatnonzero(chunk_indices < 0)
            row_count = int(missing[0]) if len(missing) else len(indices)
            self._length = length if self._length is None else self._length
            if length not in (None, self._length):
                raise filler.entry.make_nondeterminism_error()
            is_complete = row_count == len(indices) or self.is_past_end(int(indices[row_count]))
            if not is_complete and (timeout := deadline + _EXTRA_WAIT_SECONDS - time.monotonic()) > 0:
                try:
                    self._wait_for_rows(filler, indices[row_count:], timeout)
                    continue
                except FeedlineError:
                    if not row_count or deadline == math.inf:
                        raise  # Otherwise the rows before the failure come first, and the next call raises.
            if skipped_rows := filler.entry.index.skipped_rows:
                self._options.report_skipped_rows(sum(skipped_rows.values()))
            if not row_count:
                return EMPTY_BLOCK
            try:
                return self._read_rows(filler, table, indices[:row_count], chunk_indices[:row_count], order)
            except DamagedChunksError as error:
                damaged_ids = error.chunk_ids
            self._wait_for_repair(filler, damaged_ids)

    def _read_rows(
        self,
        filler: CacheFiller,
        table: ChunkTable,
        indices: Int64Array,
        chunk_indices: Int64Array,
        order: Int64Array | None,
    ) -> Block:
        """`indices` are ascending. `order` has the index of each in the result."""
        entry, rows = filler.entry, table.locate_rows(indices, chunk_indices)
        filler.record_use()
        data, offsets = chunks.read_records(entry.storage, entry.key, rows, len(table.starts) * chunks.CHUNK_BYTES)
        if self._failure_counts:
            self._failure_counts = Counter()
        starts = offsets[:-1]
        if order is not None:
            starts = np.empty_like(starts)
            starts[order] = offsets[:-1]
        return self._options.build_block(len(starts), decode_buffers(data, starts))

    def _wait_for_rows(self, filler: CacheFiller, indices: Int64Array, timeout: float) -> None:
        """With a finite `timeout`, returns at the first change. Every chunk that is written wakes the reader."""
        index = filler.entry.index
        find_partitions = partial(index.find_missing_partitions, index.select_last_rows(indices))
        while filler.wait_for_partitions(find_partitions, self._options.source, self._start_time, timeout):
            if timeout < math.inf or self._options.get_filler() is not filler:
                return

    def _wait_for_repair(self, filler: CacheFiller, chunk_ids: list[ChunkId]) -> None:
        entry = filler.entry
        failure_counts = self._failure_counts = self._failure_counts + Counter(chunk_ids)
        for chunk_id, count in failure_counts.most_common(1):
            if count >= _MAX_READ_ATTEMPTS:
                raise DataLossError(
                    f"{entry.storage.location}/{chunk_id.get_name(entry.key)} is missing or corrupt each time that it "
                    "has been written again; check the server's --cache-store"
                )
        entry.report_damage(chunk_ids)

        def find_partitions() -> list[int]:
            damaged_chunks = entry.index.damaged_chunks
            return sorted({partition for partition, chunk in chunk_ids if chunk in damaged_chunks.get(partition, ())})

        while find_partitions() and self._options.get_filler() is filler:
            filler.wait_for_partitions(find_partitions, self._options.source, self._start_time, math.inf)
