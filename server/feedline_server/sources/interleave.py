"""Interleaves the rows of splits that are read sequentially.

The cycle has `cycle_length` slots, each of which reads one split at a time. The slots produce one row each in
round-robin order, and a slot whose split has ended takes the next unopened one. interleave_order.py computes the same
order for indexed sources. If the splits form several groups, each group is finished before the next begins.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.v1.store_pb2 import CursorState
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import pack_state, unpack_state
from feedline_server.execution.origins import UNKNOWN_ROW, make_origins
from feedline_server.execution.scan import Scan
from feedline_server.formats.base import END_OFFSET, MAX_COALESCED_SPLITS, ReadResult, SplitReader
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.scheduler import Task
from feedline_server.sources.skipped_rows import SkippedRowCounter

_MIN_READ_BYTES = 1 << 20
_MAX_PREFETCHED_SPLITS = 4
_INITIAL_COALESCED_SPLITS = 16
_END_OF_SPLIT = ReadResult(EMPTY_BLOCK, END_OFFSET)


class InterleaveLayout(NamedTuple):
    #: The split indices of each group, in the order in which this epoch opens them.
    split_orders: Sequence[Int64Array]
    cycle_length: int
    #: The target size of a block from all slots together.
    block_bytes: int


@dataclass
class _Slot:
    """Its position is `consumed_rows` rows after `offset`, in the split at `order_index` of the split order."""

    order_index: int = 0
    offset: int = END_OFFSET
    consumed_rows: int = 0
    #: The index within its file of the row at `offset`.
    first_row: int = 0
    results: Iterator[ReadResult] | None = None
    result: ReadResult | None = None


class InterleaveScan(Scan):
    """State: the number of opened splits, the number of skipped rows, and each slot's position.

    A nested state, which format 1 lacks, has the bytes lost to corruption and each slot's `first_row`.
    """

    def __init__(
        self,
        source_index: int,
        reader: SplitReader,
        layout: InterleaveLayout,
        complete_block: Callable[[Block, Int64Array], Block],
        skipped: SkippedRowCounter,
        context: ExecutionContext,
        position: int,
        state: bytes,
    ) -> None:
        """`complete_block` takes the reader's rows and each row's file index, and returns the source's rows."""
        self._source_index, self._reader, self._complete_block = source_index, reader, complete_block
        self._skipped, self._tracks_origins = skipped, context.tracks_origins
        split_orders, cycle_length, block_bytes = layout
        self._all_splits, self._cycle_length = np.concatenate(split_orders), cycle_length
        self._group_stops: list[int] = np.cumsum([*map(len, split_orders)]).tolist()
        self._read_bytes = max(block_bytes // cycle_length, min(block_bytes, _MIN_READ_BYTES))
        self.position = self._initial_position = position

        saved = CursorState.FromString(state)
        numbers = [*saved.numbers] or [0, 0, *(0, END_OFFSET, 0) * min(cycle_length, self._group_stops[0])]
        (lost_bytes, *first_rows), _ = unpack_state(b"".join(saved.parts), 1 + len(numbers) // 3, 0)
        if saved.numbers and not saved.parts:
            first_rows = [UNKNOWN_ROW] * len(first_rows)
        self._opened_count = numbers[0]
        #: The order up to the end of the current group.
        self._split_order = self._all_splits[: self._find_group_stop(self._opened_count)]
        skipped.set_counts(numbers[1], lost_bytes)
        self._slots = [
            _Slot(*fields) for fields in zip(numbers[2::3], numbers[3::3], numbers[4::3], first_rows, strict=True)
        ]

        # The splits that follow the opened ones are first those in `_coalesced`, and then those in `_prefetcher`.
        environment = context.environment
        self._coalesced: deque[Block] = deque()
        self._prefetcher = environment.create_prefetcher(min(environment.settings.threads - 1, _MAX_PREFETCHED_SPLITS))
        self._prefetcher.task_bytes = self._read_bytes
        self._reservation = environment.reserve_memory("the parts that it reads at once")
        self._reserve_memory()
        #: The splits before this index of the order have been considered for coalescing, or have been prefetched.
        self._coalesce_start, self._max_coalesced = 0, _INITIAL_COALESCED_SPLITS

    def save_state(self) -> bytes:
        positions = (number for slot in self._slots for number in (slot.order_index, slot.offset, slot.consumed_rows))
        nested = pack_state([self._skipped.lost_bytes, *(slot.first_row for slot in self._slots)])
        return pack_state([self._opened_count, self._skipped.skipped_rows, *positions], [nested])

    def read_block(self) -> Block | None:
        if [slot.offset for slot in self._slots] == [END_OFFSET] and (coalesced := self._read_coalesced()):
            block, row_counts = coalesced
            splits, self._opened_count = (
                self._split_order[self._opened_count : self._coalesce_start],
                self._coalesce_start,
            )
            block = self._complete_block(
                block, file_indices := np.repeat(self._reader.split_file_indices[splits], row_counts)
            )
            if self._tracks_origins:
                row_indices = np.arange(block.row_count) - np.repeat(lengths_to_offsets(row_counts)[:-1], row_counts)
                block = block.with_origins(make_origins(self._source_index, file_indices, row_indices))
            return block
        # Earlier slots must get the earlier splits, so each slot is filled before the next is examined.
        for slot in self._slots.copy():
            if slot.result is None and not self._fill_slot(slot):
                return EMPTY_BLOCK
        if self._slots:
            return self._interleave_slots()
        if self._opened_count < len(self._all_splits):
            self._start_next_group()
            return EMPTY_BLOCK
        self._skipped.finish_pass(self.position)
        return None

    def _find_group_stop(self, split_count: int) -> int:
        """Returns the first end of a group at or after `split_count` splits."""
        return next((stop for stop in self._group_stops if stop >= split_count), split_count)

    def _start_next_group(self) -> None:
        self._split_order = self._all_splits[: self._find_group_stop(self._opened_count + 1)]
        self._slots = [_Slot() for _ in range(min(self._cycle_length, len(self._split_order) - self._opened_count))]
        self._reserve_memory()

    def _reserve_memory(self) -> None:
        self._reservation.resize(2 * self._read_bytes * (len(self._slots) + self._prefetcher.max_tasks))

    def _interleave_slots(self) -> Block:
        """Returns as many whole rounds as the slots have rows for."""
        blocks = [(slot.consumed_rows, slot.result.block) for slot in self._slots if slot.result]
        round_count = min(block.row_count - start for start, block in blocks)
        rows = concat_blocks([block.slice(start, start + round_count) for start, block in blocks])
        if len(blocks) > 1:
            rows = rows.take(np.arange(rows.row_count).reshape(-1, round_count).T.ravel())
        splits = self._split_order[[slot.order_index for slot in self._slots]]
        file_indices = np.tile(self._reader.split_file_indices[splits], round_count)
        block = self._complete_block(rows, file_indices)
        if self._tracks_origins:
            first_rows = [slot.first_row + slot.consumed_rows for slot in self._slots]
            row_indices = np.add.outer(np.arange(round_count), first_rows).ravel()
            block = block.with_origins(make_origins(self._source_index, file_indices, row_indices))
        for slot in self._slots:
            slot.consumed_rows += round_count
            self._release_consumed_result(slot, block.row_count)
        return block

    def _fill_slot(self, slot: _Slot) -> bool:
        """Makes at most one read for `slot`, and returns whether it then has rows."""
        if slot.offset == END_OFFSET:
            if self._opened_count == len(self._split_order):
                self._slots = [other for other in self._slots if other is not slot]
                return False
            self._open_next_split(slot)
        if slot.results is None:
            slot.results = self._reader.read_split(
                int(self._split_order[slot.order_index]), slot.offset, self._read_bytes
            )
        self._prefetch_splits()
        slot.result = next(slot.results, _END_OF_SPLIT)
        self._release_consumed_result(slot)
        return slot.result is not None

    def _open_next_split(self, slot: _Slot) -> None:
        if coalesced := self._read_coalesced():
            block, row_counts = coalesced
            self._coalesced.extend(block.slice(*span) for span in pairwise(lengths_to_offsets(row_counts).tolist()))
        slot.order_index, slot.offset = self._opened_count, 0
        slot.first_row = self._reader.get_first_row(int(self._split_order[slot.order_index]))
        if self._coalesced:
            slot.results = iter([ReadResult(self._coalesced.popleft(), END_OFFSET)])
        else:
            slot.results = _iterate_prefetched(self._prefetcher.pop_task()) if len(self._prefetcher) else None
        self._opened_count += 1

    def _read_coalesced(self) -> tuple[Block, Int64Array] | None:
        """Reads the next splits together if they are small. Their number starts low, for a fast first block."""
        if self._opened_count < self._coalesce_start:
            return None
        candidates = self._split_order[self._opened_count :][: self._max_coalesced]
        count = self._reader.count_small_splits(candidates, self._read_bytes)
        self._coalesce_start = self._opened_count + count
        self._max_coalesced = min(2 * self._max_coalesced, MAX_COALESCED_SPLITS)
        return self._reader.read_coalesced(candidates[:count]) if count > 1 else None

    def _prefetch_splits(self) -> None:
        """After the first block, starts the first read of the next splits, unless they will be coalesced."""
        while self.position > self._initial_position and self._prefetcher.has_capacity:
            queued_count = len(self._coalesced) + len(self._prefetcher)
            splits = self._split_order[self._opened_count + queued_count :][:1]
            if (
                queued_count >= self._prefetcher.max_tasks
                or not len(splits)
                or self._reader.count_small_splits(splits, self._read_bytes)
            ):
                return
            self._prefetcher.submit(_read_first_result, self._reader.read_split(int(splits[0]), 0, self._read_bytes))
            self._coalesce_start = max(self._coalesce_start, self._opened_count + queued_count + 1)

    def _release_consumed_result(self, slot: _Slot, pending_rows: int = 0) -> None:
        """After a resume with a smaller read size, `consumed_rows` can exceed the result's row count."""
        if (result := slot.result) and slot.consumed_rows >= result.block.row_count:
            if result.skipped:
                self._skipped.record_ranges(result.skipped, self.position + pending_rows)
            slot.first_row += result.block.row_count
            slot.consumed_rows -= result.block.row_count
            slot.offset, slot.result = result.next_offset, None


def _read_first_result(results: Iterator[ReadResult]) -> tuple[ReadResult, Iterator[ReadResult]]:
    return next(results, _END_OF_SPLIT), results


def _iterate_prefetched(task: Task[tuple[ReadResult, Iterator[ReadResult]]]) -> Iterator[ReadResult]:
    first_result, results = task.result()
    del task
    yield first_result
    del first_result
    yield from results
