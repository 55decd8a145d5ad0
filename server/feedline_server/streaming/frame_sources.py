"""Decides which steps go into each frame, and which cursor states. There is one class for each access pattern."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from feedline.v1.service_pb2 import TAIL_DROP
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS
from feedline_server.execution.cursor import StateHistory, is_time_slice_expired
from feedline_server.execution.properties import PlanProperties, Volatility
from feedline_server.streaming.cursor_cache import CursorRecorder
from feedline_server.streaming.element_reader import ElementReader

_FRAMES_PER_READ = 16


class FrameContents(NamedTuple):
    #: One row for each element.
    elements: Block
    #: A cursor state that is valid from the first element on.
    state: bytes = b""
    #: For a volatile plan, the cursor state after each element.
    element_states: Sequence[bytes] = ()


class FrameSource(ABC):
    def __init__(self, reader: ElementReader) -> None:
        self._reader = reader
        #: The first step that has not been assigned to a frame.
        self._next_step = 0

    @property
    def is_exhausted(self) -> bool:
        step_count = self._reader.step_count
        return step_count is not None and self._next_step >= step_count

    @abstractmethod
    def schedule_read(self, max_steps: int) -> Callable[[], FrameContents]:
        """Returns a function that reads the next frame's contents. This call itself never blocks."""

    def _clip_step_count(self, max_steps: int, first_step: int) -> int:
        step_count = self._reader.step_count
        return max_steps if step_count is None else min(max_steps, step_count - first_step)


def create_frame_source(
    reader: ElementReader, properties: PlanProperties, start_state: bytes, recorder: CursorRecorder | None = None
) -> FrameSource:
    if properties.is_indexed:
        return IndexedFrameSource(reader)
    if properties.volatility & (Volatility.ROWS | Volatility.DELETES):
        return VolatileFrameSource(reader)
    return SequentialFrameSource(reader, start_state, recorder)


class IndexedFrameSource(FrameSource):
    """Its reads may run concurrently.

    Reading references to resident rows costs about the same for any number of them, so one read serves several frames.
    """

    def __init__(self, reader: ElementReader) -> None:
        super().__init__(reader)
        self._fill_lock, self._has_resident_rows = threading.Lock(), False
        #: The first step of the elements that have been read ahead, and those elements.
        self._buffer = 0, EMPTY_BLOCK
        if stripe := reader.shard.stripe:
            self._next_step = stripe.index * stripe.step_count

    def schedule_read(self, max_steps: int) -> Callable[[], FrameContents]:
        if stripe := self._reader.shard.stripe:
            max_steps = min(max_steps, stripe.step_count - self._next_step % stripe.step_count)
        first_step, step_count = self._next_step, self._clip_step_count(max_steps, self._next_step)
        self._next_step += step_count
        if stripe and not self._next_step % stripe.step_count:
            self._next_step += (stripe.stripe_count - 1) * stripe.step_count
        return lambda: FrameContents(self._read_steps(first_step, step_count))

    def _read_steps(self, first_step: int, step_count: int) -> Block:
        buffer_start, buffer = self._buffer
        if 0 <= (start := first_step - buffer_start) <= buffer.row_count - step_count:
            return buffer.slice(start, start + step_count)
        # While another task fills the buffer, reading this frame separately is faster than leaving a core idle.
        if not (self._has_resident_rows and start > 0 and self._fill_lock.acquire(blocking=False)):
            return self._read_block(first_step, step_count)
        try:
            max_steps = min(_FRAMES_PER_READ * step_count, MAX_BLOCK_ROWS // self._reader.rows_per_step)
            buffer = self._read_block(first_step, self._clip_step_count(max(max_steps, step_count), first_step))
            self._buffer = first_step, buffer
        finally:
            self._fill_lock.release()
        return buffer.slice(0, min(step_count, buffer.row_count))

    def _read_block(self, first_step: int, step_count: int) -> Block:
        elements = self._reader.read_steps(first_step, step_count)
        self._has_resident_rows = elements.is_resident
        return elements


class SequentialFrameSource(FrameSource):
    """A read must return before the next is scheduled. It may return few elements, or none, if its time slice ends."""

    def __init__(self, reader: ElementReader, start_state: bytes, recorder: CursorRecorder | None) -> None:
        super().__init__(reader)
        self._states, self._recorder = StateHistory(start_state), recorder
        #: The elements from `_next_step` on that have been read already.
        self._pending = EMPTY_BLOCK

    def schedule_read(self, max_steps: int) -> Callable[[], FrameContents]:
        return functools.partial(self._read_contents, max_steps)

    def _read_contents(self, max_steps: int) -> FrameContents:
        first_step = self._next_step + self._pending.row_count
        step_count = self._clip_step_count(max_steps, first_step - self._count_lookahead_steps())
        block = self._reader.read_steps(first_step, step_count) if step_count > 0 else EMPTY_BLOCK
        # After a partial read, the cursor may have passed other ranks' rows of the next step.
        is_inside_step = block.row_count < step_count and (block.row_count > 0 or not self._is_before_step())
        self._save_state(first_step + block.row_count + is_inside_step)
        block = concat_blocks([self._pending, block])
        ready_count = self._clip_step_count(max(block.row_count - self._count_lookahead_steps(), 0), self._next_step)
        # An empty slice would still reference the buffers, which may be in a slot of shared memory.
        self._pending = block.slice(ready_count, block.row_count) if ready_count < block.row_count else EMPTY_BLOCK
        state = self._states.get_state(self._next_step)
        self._next_step += ready_count
        return FrameContents(block.slice(0, ready_count), state)

    def _is_before_step(self) -> bool:
        """After a read without elements: whether the cursor is still searching for the first row of the step."""
        reader = self._reader
        return reader.shard.rank == 0 and reader.row_cursor.length is None and not reader.has_partial_batch

    def _save_state(self, step: int) -> None:
        """Saves the cursor's state, which is valid from `step` on. Rank 0 records states for all ranks."""
        reader, state = self._reader, self._reader.row_cursor.save_state()
        if self._recorder:
            state = self._recorder.sign_state(state, step * reader.rows_per_step, may_record=reader.shard.rank == 0)
        self._states.add(step, state)

    def _count_lookahead_steps(self) -> int:
        """Returns 1 if a step is known to be complete only once this rank has its element of the next, else 0."""
        shard = self._reader.shard
        return int(shard.tail == TAIL_DROP and not shard.is_last_rank and self._reader.row_cursor.length is None)


class VolatileFrameSource(FrameSource):
    """As SequentialFrameSource, for a table that changes. A replay would differ, so each element has a state."""

    def __init__(self, reader: ElementReader) -> None:
        super().__init__(reader)
        self._pending = EMPTY_BLOCK

    def schedule_read(self, max_steps: int) -> Callable[[], FrameContents]:
        return functools.partial(self._read_contents, self._clip_step_count(max_steps, self._next_step))

    def _read_contents(self, max_steps: int) -> FrameContents:
        elements: list[Block] = []
        states = []
        while len(elements) < max_steps and not (elements and is_time_slice_expired()):
            if not (element := self._read_element()).row_count:
                break
            self._next_step += 1
            elements.append(element)
            states.append(self._reader.row_cursor.save_state())
        return FrameContents(concat_blocks(elements), states[-1] if states else b"", states)

    def _read_element(self) -> Block:
        """Returns the next element once the cursor has passed all ranks' rows of its step, so a state covers them."""
        if not self._pending.row_count:
            self._pending = self._reader.read_steps(self._next_step, 1)
        cursor, last_row = self._reader.row_cursor, (self._next_step + 1) * self._reader.rows_per_step - 1
        if self._pending.row_count and not self._reader.shard.is_last_rank:
            has_reached_last_row = cursor.take(np.array([last_row])).row_count > 0
            if not has_reached_last_row and not cursor.is_past_end(last_row):
                return EMPTY_BLOCK
        element, self._pending = self._pending, EMPTY_BLOCK
        return EMPTY_BLOCK if self.is_exhausted else element
