"""The base scan of operators that rearrange consecutive windows of their input.

Windows do not overlap, so the state is the input's state at a window's start: a reference, never rows.
"""

from abc import abstractmethod

from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.operator import Operator
from feedline_server.execution.properties import Access
from feedline_server.execution.scan import Scan


class WindowScan(Scan):
    has_exact_end_state = True

    def __init__(self, source: Operator, window_size: int, context: ExecutionContext, epoch: int, state: bytes) -> None:
        self.window_size, self._is_volatile = window_size, source.is_volatile_in(context)
        # Prefetching decodes files while a window is arranged. For a large window, its extra memory is minor.
        is_large = (
            min(window_size, source.length or window_size) * source.row_bytes
            >= context.environment.settings.block_bytes
        )
        prefetch = is_large and source.properties.access is Access.RANDOM_PREFERS_ORDER
        self._reader = InputReader.restore(source, context, epoch, state, prefetch)
        self._memory = context.environment.reserve_memory("its window")
        self._start_window()

    @abstractmethod
    def arrange_windows(self, blocks: list[Block], start: int) -> Block:
        """Returns the output for complete windows, and possibly the short last one, from the input's row `start`."""

    def handle_input_end(self, length: int) -> None:
        """Is called with the input's length when the input ends."""

    def skip_to(self, row: int, first_row: int = 0) -> None:
        """Skips the windows before the one that contains the input's `row`. The first window begins at `first_row`."""
        if (start := row - (row - first_row) % self.window_size) > self._reader.position:
            self._reader.position = start
            self._start_window()

    def save_state(self) -> bytes:
        return self._state

    def read_block(self) -> Block | None:
        # Small windows are read many at a time, but a read never stops past the window that it completes.
        reader, buffered_rows = self._reader, self._reader.position - self.window_start
        # Over a volatile input each window is a separate block, so that a resume verifies only one window.
        window_count = 1 if buffered_rows or self._is_volatile else max(reader.block_row_count // self.window_size, 1)
        window_count = min(window_count, self.max_window_count)
        block = reader.read_block(window_count * self.window_size - buffered_rows % self.window_size)
        if block is not None:
            self._blocks.append(block)
            self._buffered_bytes += block.nbytes
            self._memory.resize(2 * self._buffered_bytes)
            if not block.row_count or (buffered_rows + block.row_count) % self.window_size:
                return EMPTY_BLOCK
        blocks, start = self._blocks, self.window_start
        self._start_window()
        if not any(buffered.row_count for buffered in blocks):
            self.handle_input_end(reader.cursor.length or 0)
            return None
        return self.arrange_windows(blocks, start)

    def _start_window(self) -> None:
        #: The input row at which the next window begins.
        self.window_start = self._reader.position
        self._state = self._reader.save_state()
        self._blocks: list[Block] = []
        self._buffered_bytes = 0
