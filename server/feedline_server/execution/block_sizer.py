"""Chooses the number of rows in a block."""

import time

from feedline.schema import Schema
from feedline_server.common.settings import Settings
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.operator import Operator

#: The limit for rows of any size.
MAX_BLOCK_ROWS = 1 << 18
#: The target duration of a compute-intensive block, so that work spreads over threads and a closed stream stops soon.
_TARGET_BLOCK_SECONDS = 0.25
_INITIAL_COMPUTE_INTENSIVE_ROWS = 16
_COLUMNS_PER_SCALE_STEP, _MAX_COLUMN_SCALE = 256, 8


def get_target_block_bytes(settings: Settings, schema: Schema, scale: int = 1) -> int:
    """Returns `scale` times --block-bytes, or more for a very wide schema: each column has a fixed cost per block."""
    return settings.block_bytes * max(scale, min(len(schema) // _COLUMNS_PER_SCALE_STEP, _MAX_COLUMN_SCALE))


class BlockSizer:
    """Adapts `row_count` until blocks have about --block-bytes. It starts low, so that the first rows arrive soon."""

    def __init__(self, context: ExecutionContext, node: Operator, initial_rows: int, scale: int = 1) -> None:
        self._block_bytes = get_target_block_bytes(context.environment.settings, node.schema, scale)
        self._min_row_bytes = max(node.row_bytes, 1)
        self._is_compute_intensive = node.properties.compute_intensive
        if self._is_compute_intensive:
            initial_rows = min(initial_rows, _INITIAL_COMPUTE_INTENSIVE_ROWS)
        self.row_count = max(1, min(initial_rows, self._block_bytes // self._min_row_bytes))

    def record_block(self, row_count: int, nbytes: int, start_time: float, scale: float = 1) -> None:
        """Adapts to a block that began at `start_time`, a time.monotonic(). `scale` multiplies the target size."""
        if not row_count:
            return
        max_rows = int(scale * self._block_bytes) // max(self._min_row_bytes, nbytes // row_count)
        if self._is_compute_intensive:
            timed_rows = int(row_count * _TARGET_BLOCK_SECONDS / max(time.monotonic() - start_time, 1e-9))
            if self.row_count <= 2 * timed_rows <= 3 * self.row_count:
                timed_rows = self.row_count  # Frames of a constant size can be built in their shared-memory slots.
            # It shrinks by at most half, since one slow block may only have waited for a cache fill.
            max_rows = min(max_rows, max(timed_rows, self.row_count // 2))
        self.row_count = max(1, min(4 * self.row_count, max_rows, MAX_BLOCK_ROWS))
