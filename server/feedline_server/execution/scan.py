"""The interface of scans: the stateful operators, which produce one block after another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS
from feedline_server.execution.context import ExecutionContext


class Scan(ABC):
    """Produces a node's rows in order."""

    #: The index of the next row. `read_chunk` advances it; a subclass sets it when it starts or seeks.
    position: int = 0
    #: For a scan that arranges windows of its input, the maximum number of windows in one block.
    max_window_count: int = MAX_BLOCK_ROWS
    # The next three attributes matter only if the rows can change: see volatile_cursor.py.
    #: The number of rows that the reader still needs.
    max_rows: int = MAX_BLOCK_ROWS
    #: Whether `read_block` returns at most `max_rows` rows, and a resume from `save_state` then reads no row twice.
    honors_row_limit: bool = False
    #: Whether a resume from `save_state` reads no row twice, although `read_block` ignores `max_rows`.
    has_exact_end_state: bool = False

    @abstractmethod
    def read_block(self) -> Block | None:
        """Does a bounded amount of work, and returns the next rows, an empty block, or None at the end.

        At the end, `position` must be the node's length.
        """

    @abstractmethod
    def save_state(self) -> bytes:
        """Returns a state from which the node's `create_scan` can continue at `position`."""

    def seek_forward(self, index: int) -> None:  # noqa: B027
        """Is told that the rows before `index` are not needed. It may advance `position`, at most to `index`."""

    def read_chunk(self, index: int) -> ScanChunk:
        """Returns the next block and the state before it. It may skip rows before `index`."""
        self.seek_forward(index)
        state = self.save_state()
        block = self.read_block()
        start = self.position
        self.position += block.row_count if block else 0
        return ScanChunk(start, block or EMPTY_BLOCK, state, block is None)


class ScanChunk(NamedTuple):
    """A scan's rows from index `start`, and its state before them."""

    start: int
    block: Block
    state: bytes
    is_last: bool = False

    @property
    def stop(self) -> int:
        return self.start + self.block.row_count


#: Takes the context, the epoch, a position and the state that was saved there.
type ScanFactory = Callable[[ExecutionContext, int, int, bytes], Scan]
