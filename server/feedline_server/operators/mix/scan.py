"""The scan of a sequential mix."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.execution.block_sizer import BlockSizer
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, check_index, pack_state, unpack_state
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.operator import Operator
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import require_not_declared_infinite
from feedline_server.operators.mix.timeline import MixTimeline
from feedline_server.plan.node import Node


class InputPosition(NamedTuple):
    #: The number of rows that the mix has taken from an input.
    row: int = 0
    #: The input's cursor state, which is valid from that row on.
    state: bytes = b""

    def move_to(self, row: int) -> InputPosition:
        return InputPosition(row, self.state if self.row <= row else b"")


class MixNode(Operator, Protocol):
    """`operator.Mix` implements it, and documents its members."""

    inputs: tuple[Node[Any], ...]
    timeline: MixTimeline
    stops_when_exhausted: bool
    seekable_row_count: int

    def conform_input(self, input_index: int, block: Block) -> Block: ...

    def list_saved_inputs(self, position: int) -> Sequence[int]: ...


def read_input_positions(node: MixNode, position: int, state: bytes) -> list[InputPosition]:
    """Returns the position of each input in a scan's state that was saved at row `position`."""
    positions, saved_inputs = [InputPosition()] * len(node.inputs), node.list_saved_inputs(position)
    for index, reader_state in zip(saved_inputs, unpack_state(state, 0, len(saved_inputs))[1], strict=True):
        (row,), (cursor_state,) = unpack_state(reader_state, 1, 1)
        positions[index] = InputPosition(row, cursor_state)
    return positions


def pack_input_positions(slot: int, has_ended: bool, positions: Sequence[InputPosition]) -> bytes:
    return pack_state([slot, has_ended], [pack_state([row], [state]) for row, state in positions])


class MixScan(Scan):
    """Fills one span of slots at a time. State: the span's first slot, whether the mix has ended, and each input's.

    An input keeps its state while its weight is 0, and is then not open.
    """

    def __init__(
        self, node: MixNode, context: ExecutionContext, epoch: int, position: int, state: bytes, stop: int = MAX_INDEX
    ) -> None:
        """The scan ends at row `stop` at the latest."""
        self._node, self._context, self._epoch, self._timeline = node, context, epoch, node.timeline
        self.position, self._state, self._stop = position, state, stop
        (self._slot, self._has_ended), _ = unpack_state(state, 2, 0)
        #: The position of each input at the start of the span.
        self.input_positions = read_input_positions(node, position, state)
        self._readers: dict[int, InputReader] = {}
        self._sizer = BlockSizer(context, node, initial_rows=256)
        self._has_started = False
        if self._has_ended and node.properties.is_migrated:
            self._move_to(position)

    def save_state(self) -> bytes:
        return self._state

    def seek_forward(self, index: int) -> None:
        if not self._has_started and (row := min(index, self._node.seekable_row_count)) > self.position:
            self._move_to(row)

    def read_block(self) -> Block | None:
        if not self._has_started and not self._has_ended:
            self._start_span(self.position)
        if self._has_ended:
            return None
        is_incomplete = False
        for index, reader in self._readers.items():
            missing_rows = self._stop_rows[index] - reader.position
            if missing_rows and (block := reader.read_block(missing_rows)) is not None:
                self._blocks[index].append(self._node.conform_input(index, block))
                is_incomplete |= block.row_count < missing_rows
            if reader.cursor.is_past_end(reader.position):
                require_not_declared_infinite(self._node.inputs[index])
        if is_incomplete:
            return EMPTY_BLOCK
        block = self._merge_span()
        self._sizer.record_block(block.row_count, block.nbytes, self._start_time)
        if not self._has_ended:  # Otherwise some inputs have been read past the end, where a migration would continue.
            for index, reader in self._readers.items():
                self.input_positions[index] = InputPosition(reader.position, reader.cursor.save_state())
        if block.row_count or self._has_ended:
            self._update_state(self.position + block.row_count)
        if not self._has_ended:
            self._start_span(self.position + block.row_count)
        return block

    def _move_to(self, row: int) -> None:
        """Sets the position, before which no input may be exhausted."""
        offsets = self._timeline.count_input_rows(row)
        self.input_positions = [*map(InputPosition.move_to, self.input_positions, offsets, strict=True)]
        self.position = self._slot = row
        self._has_ended = False
        self._update_state(row)

    def _update_state(self, position: int) -> None:
        positions = [self.input_positions[index] for index in self._node.list_saved_inputs(position)]
        self._state = pack_input_positions(self._slot, bool(self._has_ended), positions)

    def _start_phase(self, row: int) -> None:
        phase_index = self._timeline.find_phase(row)
        self._phase, self._phase_stop = self._timeline.phases[phase_index], self._timeline.get_stop(phase_index)
        self._schedule = self._timeline.get_schedule(self._phase.quotas)
        if row == self._phase.start:
            self._slot = row
        self._readers = {
            index: self._readers.get(index)
            or InputReader(self._node.inputs[index], self._context, self._epoch, *self.input_positions[index])
            for index in self._phase.input_indices
        }

    def _start_span(self, row: int) -> None:
        """Chooses the slots for the rows from `row` on. A span does not cross the end of a phase."""
        if not self._has_started or row == self._phase_stop:
            self._start_phase(row)
        self._has_started = True
        schedule, readers = self._schedule, self._readers
        limits = [self._phase.row_limits.get(index, MAX_INDEX) for index in readers]
        is_unfinished = np.array(
            [
                reader.position < limit and not reader.cursor.is_past_end(reader.position)
                for reader, limit in zip(readers.values(), limits, strict=True)
            ]
        )
        self._has_ended = row >= self._stop or not is_unfinished.any()
        # With on_exhausted="continue" the slots of an exhausted input are empty, so the span grows to compensate.
        is_counted = is_unfinished | self._node.stops_when_exhausted
        first_slot, rows_per_round = self._slot, max(int(schedule.quotas[is_counted].sum()), 1)
        self._slot += self._sizer.row_count * schedule.round_size // rows_per_round
        check_index(self._slot + schedule.round_size)
        #: For each input of the phase, the number of its slots before the span.
        self._first_ordinals = schedule.count_rows_before(first_slot)
        counts, max_rows = self._count_span_rows(self._slot), min(self._phase_stop, self._stop) - row
        if counts[is_counted].sum() > max_rows:
            self._slot = first_slot + bisect_left(
                range(first_slot, self._slot), max_rows, key=lambda slot: self._count_span_rows(slot)[is_counted].sum()
            )
            counts = self._count_span_rows(self._slot)
        self._stop_rows = {
            index: min(reader.position + count, limit)
            for (index, reader), count, limit in zip(readers.items(), counts.tolist(), limits, strict=True)
        }
        self._blocks: dict[int, list[Block]] = {index: [] for index in readers}
        self._start_time = time.monotonic()

    def _count_span_rows(self, stop_slot: int) -> Int64Array:
        return self._schedule.count_rows_before(stop_slot) - self._first_ordinals

    def _merge_span(self) -> Block:
        schedule, slot_arrays, empty_slots = self._schedule, [], []
        for ordinal, (index, reader) in enumerate(self._readers.items()):
            first = int(self._first_ordinals[ordinal])
            stop = first + reader.position - self.input_positions[index].row
            slot_arrays.append(schedule.get_slots(ordinal, np.arange(first, stop)))
            if reader.position < self._stop_rows[index]:
                empty_slots.append(schedule.get_slot(ordinal, stop))
        slots = np.concatenate(slot_arrays)
        order = np.argsort(slots, kind="stable")
        if empty_slots and self._node.stops_when_exhausted:
            order, self._has_ended = order[slots[order] < min(empty_slots)], True
        return concat_blocks([block for blocks in self._blocks.values() for block in blocks]).take(order)
