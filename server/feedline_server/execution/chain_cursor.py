"""The cursor that reads sequential parts one after another: the inputs of concatenate, the passes of repeat."""

from abc import abstractmethod

from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.execution.cursor import Cursor, is_time_slice_expired, pack_state, unpack_state
from feedline_server.kernels.jit import Int64Array


class ChainCursor(Cursor):
    """State: the index of the current part, the index of its first row, its cursor's state, and any summary."""

    def __init__(self, label: str, state: bytes) -> None:
        super().__init__(label)
        (self._part_index, self._start), (state, self._summary) = unpack_state(state, 2, 2)
        self._cursor = self.open_part(self._part_index, state)

    @abstractmethod
    def open_part(self, part_index: int, state: bytes) -> Cursor: ...

    @abstractmethod
    def is_last_part(self, part_index: int, row_count: int) -> bool: ...

    def summarize_part(self, summary: bytes, part_index: int, final_state: bytes) -> bytes:
        """Returns what the state keeps about the finished parts, given the `summary` of those before `part_index`."""
        return b""

    @property
    def length(self) -> int | None:
        row_count = self._cursor.length
        return (
            self._start + row_count
            if row_count is not None and self.is_last_part(self._part_index, row_count)
            else None
        )

    def save_state(self) -> bytes:
        return pack_state([self._part_index, self._start], [self._cursor.save_state(), *filter(None, [self._summary])])

    def fetch_rows(self, indices: Int64Array) -> Block:
        blocks = []
        while True:
            blocks.append(self._cursor.take(indices - self._start))
            indices = indices[blocks[-1].row_count :]
            is_part_exhausted = len(indices) and self._cursor.is_past_end(int(indices[0]) - self._start)
            if not is_part_exhausted or self.length is not None:
                return concat_blocks(blocks)
            self._summary = self.summarize_part(self._summary, self._part_index, self._cursor.save_state())
            self._part_index, self._start = self._part_index + 1, self._start + (self._cursor.length or 0)
            self._cursor = self.open_part(self._part_index, b"")
            if is_time_slice_expired():
                return concat_blocks(blocks)
