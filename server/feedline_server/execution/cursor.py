"""Cursors, which execute a plan's nodes. A plan is immutable; only cursors have state."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from feedline.errors import FeedlineError, ResourceExhaustedError
from feedline.v1.store_pb2 import CursorState
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.metrics import measure_call
from feedline_server.runtime.task_context import TaskContext, get_context, use_context

MAX_INDEX = 2**63 - 1
#: How long a sequential task searches for rows before it returns a partial result. Only `time_slice` reads it.
TIME_SLICE_SECONDS = 0.05


class Cursor(ABC):
    """Returns one node's rows in one epoch.

    The cursor of an *indexed* node has no state: it takes any indices below its length, from any thread.

    The cursor of a *sequential* node takes strictly ascending indices and may return only a prefix of the rows.
    Then either it has ended, and `length` is set, or its time slice has expired and the caller requests the rest
    again. So a selective filter cannot occupy a thread indefinitely, or withhold the rows that it has found.
    """

    def __init__(self, label: str) -> None:
        self.label = label

    @property
    @abstractmethod
    def length(self) -> int | None:
        """The number of rows, once it is known. None before that, and if there is no end."""

    @abstractmethod
    def fetch_rows(self, indices: Int64Array) -> Block:
        """Implements `take`. `indices` is not empty, and contains no index that is known to be past the end."""

    def save_state(self) -> bytes:
        """Returns a state from which the first row not yet returned, and any later one, can be reached.

        A state only speeds up a resume: an earlier one, or none, produces the same rows.
        """
        return b""

    def take(self, indices: Int64Array) -> Block:
        if len(indices) and self.is_past_end(int(indices[-1])):
            indices = indices[: np.searchsorted(indices, self.length or 0)]
        if not len(indices):
            return EMPTY_BLOCK
        try:
            return measure_call(self.label, self.fetch_rows, indices)
        except FeedlineError:
            with annotate_errors(self.label):
                raise

    def is_past_end(self, index: int) -> bool:
        """Returns whether row `index` is known not to exist."""
        length = self.length
        return length is not None and index >= length


class UnaryCursor(Cursor):
    """A cursor that has one input and no state of its own."""

    def __init__(self, label: str, source: Cursor) -> None:
        super().__init__(label)
        self.source = source

    @property
    def length(self) -> int | None:
        return self.source.length

    def save_state(self) -> bytes:
        return self.source.save_state()


class StridedCursor(UnaryCursor):
    """Returns the source's rows first, first + stride and so on. Only an indexed source may have `max_rows`."""

    def __init__(
        self, label: str, source: Cursor, first: int = 0, stride: int = 1, max_rows: int | None = None
    ) -> None:
        super().__init__(label, source)
        self._first, self._stride, self._max_rows = first, stride, max_rows
        self._cached_length: int | None = None

    @property
    def length(self) -> int | None:
        if self._cached_length is None and (row_count := self.source.length) is not None:
            self._cached_length = count_strided_rows(row_count, self._first, self._stride, self._max_rows)
        return self._max_rows if self._cached_length is None else self._cached_length

    def fetch_rows(self, indices: Int64Array) -> Block:
        if self._first or self._stride > 1:
            check_index(self._first + int(indices.max()) * self._stride)
            indices = self._first + (indices * self._stride if self._stride > 1 else indices)
        return self.source.take(indices)


def count_strided_rows(row_count: int, first: int, stride: int, max_rows: int | None = None) -> int:
    count = max(-((first - row_count) // stride), 0)
    return count if max_rows is None else min(count, max_rows)


class StateHistory:
    """A sequence of states, each of which is valid from some index on."""

    def __init__(self, state: bytes) -> None:
        self._state = state
        self._later_states: list[tuple[int, bytes]] = []

    def add(self, index: int, state: bytes) -> None:
        if self._later_states and self._later_states[-1][0] == index:
            self._later_states.pop()
        self._later_states.append((index, state))

    def get_state(self, index: int) -> bytes:
        """Returns the latest state that is valid at `index`, which must not decrease between calls."""
        while self._later_states and self._later_states[0][0] <= index:
            self._state = self._later_states.pop(0)[1]
        return self._state


def pack_state(numbers: Iterable[int] = (), parts: Iterable[bytes] = ()) -> bytes:
    return CursorState(numbers=map(int, numbers), parts=parts).SerializeToString()


def unpack_state(state: bytes, number_count: int, part_count: int) -> tuple[list[int], list[bytes]]:
    """Returns the numbers and the nested states. Missing ones are 0 and empty, which means the start of the rows."""
    message = CursorState.FromString(state)
    return [*message.numbers, *[0] * number_count][:number_count], [*message.parts, *[b""] * part_count][:part_count]


def check_index(index: int) -> None:
    """Raises ResourceExhaustedError if `index` is too large. Call it before int64 arithmetic could overflow."""
    if index >= MAX_INDEX:
        raise ResourceExhaustedError(f"row {index:,} is out of reach: positions end at 2^63 - 2")


@contextmanager
def annotate_errors(label: str) -> Iterator[None]:
    """Sets `label` as the node of any FeedlineError that has none yet."""
    try:
        yield
    except FeedlineError as error:
        error.node = error.node or label
        raise


def time_slice(seconds: float | None = None) -> AbstractContextManager[None]:
    """Within this, sequential cursors return partial results after `seconds`, by default `TIME_SLICE_SECONDS`."""
    group, _, timer, running_task = get_context()
    deadline = time.monotonic() + (TIME_SLICE_SECONDS if seconds is None else seconds)
    return use_context(TaskContext(group, deadline, timer, running_task))


def is_time_slice_expired() -> bool:
    return time.monotonic() >= get_context().deadline


def is_in_time_slice() -> bool:
    """Returns whether this task belongs to a sequential stream, which computes one block at a time."""
    return get_context().deadline < math.inf
