"""Computes an input's next blocks on other threads, while the scan that reads it processes the current one."""

import time
from collections import deque
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.execution.block_sizer import BlockSizer
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor, time_slice
from feedline_server.execution.operator import Operator
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.prefetch import OrderedPrefetcher


class _PrefetchedRows(NamedTuple):
    start: int
    block: Block
    #: The source's state before and after these rows, and its length as known after them.
    start_state: bytes
    stop_state: bytes
    length: int | None

    @property
    def stop(self) -> int:
        return self.start + self.block.row_count


class PrefetchCursor(Cursor):
    """For a reader that requests contiguous ranges. Like a sequential cursor, it may return only a prefix of one.

    An indexed source computes several blocks concurrently. A sequential one computes one, which its stages parallelize.
    """

    def __init__(self, node: Operator, source: Cursor, context: ExecutionContext, sizer: BlockSizer) -> None:
        super().__init__("")
        self._is_indexed, self._source, self._sizer = node.is_indexed, source, sizer
        self._prefetcher: OrderedPrefetcher[_PrefetchedRows] = context.environment.create_prefetcher(
            None if node.is_indexed else 1
        )
        #: The end of the range of each of the prefetcher's tasks.
        self._pending_stops: deque[int] = deque()
        self._state = source.save_state()
        self._current = _PrefetchedRows(0, EMPTY_BLOCK, self._state, self._state, source.length)

    @property
    def length(self) -> int | None:
        return self._current.length

    def save_state(self) -> bytes:
        return self._state

    def take(self, indices: Int64Array) -> Block:
        """Leaves metrics and error annotation to the source's `take`."""
        return self.fetch_rows(indices) if len(indices) and not self.is_past_end(int(indices[0])) else EMPTY_BLOCK

    def fetch_rows(self, indices: Int64Array) -> Block:
        start = int(indices[0])
        if start >= self._current.stop:
            self._advance_to(start)
        rows = self._current
        stop = min(start + len(indices), rows.stop)
        self._state = rows.start_state if stop < rows.stop else rows.stop_state
        return rows.block.slice(start - rows.start, stop - rows.start) if start < stop else EMPTY_BLOCK

    def _advance_to(self, index: int) -> None:
        while self._pending_stops and self._pending_stops[0] <= index:  # The reader has skipped these rows.
            self._pending_stops.popleft()
            task = self._prefetcher.pop_task()
            if not task.cancel() and not self._is_indexed:
                task.result()
        self._submit_reads(index)
        self._pending_stops.popleft()
        self._current = self._prefetcher.pop_result()
        self._prefetcher.task_bytes = self._current.block.nbytes
        self._submit_reads(max(index, self._current.stop))

    def _submit_reads(self, first_index: int) -> None:
        while self._prefetcher.has_capacity:
            start = self._pending_stops[-1] if self._pending_stops else first_index
            if self.is_past_end(start) or start == MAX_INDEX:
                return
            self._pending_stops.append(stop := min(start + self._sizer.row_count, MAX_INDEX))
            self._prefetcher.submit(_read_rows, self._source, start, stop, self._sizer, self._is_indexed)


def _read_rows(source: Cursor, start: int, stop: int, sizer: BlockSizer, is_indexed: bool) -> _PrefetchedRows:
    start_time, start_state = time.monotonic(), source.save_state()
    with nullcontext() if is_indexed else time_slice():
        block = source.take(np.arange(start, stop))
    sizer.record_block(block.row_count, block.nbytes, start_time)
    return _PrefetchedRows(start, block, start_state, source.save_state(), source.length)
