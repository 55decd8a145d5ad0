"""Reads a scan's input sequentially."""

import time

import numpy as np

from feedline_server.columnar.block import Block
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS, BlockSizer
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, pack_state, unpack_state
from feedline_server.execution.operator import Operator
from feedline_server.execution.prefetch_cursor import PrefetchCursor

_INITIAL_ROWS = 1024


class InputReader:
    """Reads a node from `position` to its end."""

    def __init__(
        self, node: Operator, context: ExecutionContext, epoch: int, position: int, state: bytes, prefetch: bool = False
    ) -> None:
        """It reads ahead on other threads with `prefetch`, and always if the node is compute-intensive."""
        self.cursor = node.open(context, epoch, state)
        if (node.properties.compute_intensive or prefetch) and not node.is_volatile_in(context):
            self.cursor = PrefetchCursor(node, self.cursor, context, BlockSizer(context, node, _INITIAL_ROWS, scale=2))
        self.position = position
        self._sizer = BlockSizer(context, node, _INITIAL_ROWS)

    @classmethod
    def restore(
        cls, node: Operator, context: ExecutionContext, epoch: int, state: bytes, prefetch: bool = False
    ) -> InputReader:
        """Returns a reader that continues from a result of `save_state`, or from the start if `state` is empty."""
        (position,), (cursor_state,) = unpack_state(state, 1, 1)
        return cls(node, context, epoch, position, cursor_state, prefetch)

    def save_state(self) -> bytes:
        return pack_state([self.position], [self.cursor.save_state()])

    @property
    def block_row_count(self) -> int:
        """The number of rows that the next `read_block` requests."""
        return self._sizer.row_count

    def read_block(self, max_rows: int = MAX_BLOCK_ROWS) -> Block | None:
        """As `Scan.read_block`, with at most `max_rows` rows."""
        if self.cursor.is_past_end(self.position):
            return None
        stop = min(self.position + min(max_rows, self._sizer.row_count), MAX_INDEX)
        start_time = time.monotonic()
        block = self.cursor.take(np.arange(self.position, stop))
        self.position += block.row_count
        self._sizer.record_block(block.row_count, block.nbytes, start_time)
        return block
