"""A row-wise node with on_error="skip" as a filter, which drops the rows on which the node fails."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.execution.block_sizer import BlockSizer
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, pack_state, unpack_state
from feedline_server.execution.scan import Scan
from feedline_server.execution.skipping import ERROR_COLUMN, check_error_rate
from feedline_server.plan.node import Node
from feedline_server.runtime.metrics import record_skipped

log = logging.getLogger(__name__)


class SkippingScan(Scan):
    """`open_unfiltered` returns a cursor of every row, with ERROR_COLUMN. The state is its position and state."""

    def __init__(
        self,
        node: Node[Any],
        open_unfiltered: Callable[[ExecutionContext, int, bytes], Cursor],
        context: ExecutionContext,
        epoch: int,
        position: int,
        state: bytes,
    ) -> None:
        (self._input_position,), (state,) = unpack_state(state, 1, 1)
        self._cursor, self.position = open_unfiltered(context, epoch, state), position
        self._block_sizer = BlockSizer(context, node, initial_rows=16)
        self._node, self._context, self._epoch, self._last_error = node, context, epoch, ""
        context.skip_counter.report(node, epoch, self._input_position - position)

    def save_state(self) -> bytes:
        return pack_state([self._input_position], [self._cursor.save_state()])

    def read_block(self) -> Block | None:
        if self._cursor.is_past_end(self._input_position):
            check_error_rate(
                self._node.spec, self._input_position - self.position, self._input_position, True, self._last_error
            )
            return None
        start_time, block = (
            time.monotonic(),
            self._cursor.take(np.arange(self._input_position, self._input_position + self._block_sizer.row_count)),
        )
        self._block_sizer.record_block(block.row_count, block.nbytes, start_time)
        if not block.row_count:
            return block
        columns = dict(block.columns)
        errors = columns.pop(ERROR_COLUMN)
        assert isinstance(errors, BinaryColumn)
        for skipped_count, row in enumerate(
            np.flatnonzero(errors.lengths >= 0).tolist(), self._input_position - self.position + 1
        ):
            self._last_error = errors.slice(row, row + 1).concat_values().tobytes().decode()
            log.warning("%s: %s; %d skipped in this pass", self._cursor.label, self._last_error, skipped_count)
            record_skipped(1)
        self._input_position += block.row_count
        block = block._replace(columns=columns).take(np.flatnonzero(errors.lengths < 0))
        if skipped_rows := self._input_position - self.position - block.row_count:
            self._context.skip_counter.report(self._node, self._epoch, skipped_rows)
            input_length = self._node.input.length
            check_error_rate(
                self._node.spec,
                skipped_rows,
                input_length or self._input_position,
                bool(input_length),
                self._last_error,
            )
        return block
