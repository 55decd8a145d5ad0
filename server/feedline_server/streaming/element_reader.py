"""Reads one rank's elements from a plan.

The final batch is applied here and not by its node's cursor, so that a position counts rows and is valid for any
batch size.
"""

import numpy as np

from feedline.v1.service_pb2 import TAIL_PAD, TAIL_UNEVEN
from feedline.v1.state_pb2 import Position
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.columnar.columns import ListColumn
from feedline_server.execution.batcher import Batcher
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import StridedCursor, annotate_errors
from feedline_server.plan.preparation import prepare_upstream
from feedline_server.planner.builder import Plan
from feedline_server.runtime.metrics import measure_call
from feedline_server.streaming.sharding import ShardOptions, check_shard
from feedline_server.streaming.tail_padding import TailPadder


class ElementReader:
    def __init__(
        self, plan: Plan, context: ExecutionContext, position: Position, shard: ShardOptions, unstacks_sparse: bool
    ) -> None:
        """Validates the options and opens the cursors. It blocks while nodes fill their caches.

        With `unstacks_sparse`, a batch of fixed-shape sparse rows is a list of those rows, so that their row indices
        need not be sent.
        """
        self.shard, self._label, self._final_batch = shard, plan.output.label, plan.final_batch
        self._batch_size, self._start_row = plan.batch_size or 1, position.row
        self.rows_per_step = self._batch_size * shard.world_size
        check_shard(shard, plan, position.row)
        plan.check_epoch(position.epoch)
        has_valid_column = shard.tail == TAIL_PAD or shard.forces_valid_column
        self._padder = TailPadder(plan, context, position, shard.world_size) if has_valid_column else None
        self.schema = self._padder.schema if self._padder else plan.output.schema
        self._unstacked_names = {
            name
            for name, column_type in plan.row_node.schema.items()
            if unstacks_sparse and column_type.layout == "sparse" and column_type.shape == column_type.dims
        }
        self._stacked_schema = {name: self.schema[name] for name in self.schema if name not in self._unstacked_names}

        prepare_upstream(plan.output, is_resuming=position.row > 0)
        row_cursor = plan.row_node.open(context, position.epoch, position.cursor)
        #: The rows of all ranks, indexed from the start position.
        self.row_cursor = StridedCursor(self._label, row_cursor, position.row)
        drop_remainder = plan.final_batch is not None and plan.final_batch.spec.drop_remainder
        self._batcher = Batcher(self.row_cursor, self._batch_size, drop_remainder, plan.output.is_indexed)

    @property
    def step_count(self) -> int | None:
        """The number of elements that this rank gets. Until the length is known, it is the limit, or None."""
        return self.shard.count_steps(self._batcher.length)

    @property
    def has_partial_batch(self) -> bool:
        return self._batcher.has_partial_batch

    def get_end_row(self) -> int:
        """Returns the row of the position after the last step, even if this rank has no element in that step."""
        shard = self.shard._replace(rank=0) if self.shard.tail == TAIL_UNEVEN else self.shard
        return self._start_row + (shard.count_steps(self._batcher.length) or 0) * self.rows_per_step

    def read_steps(self, first_step: int, step_count: int) -> Block:
        """Returns one row for each step. There are fewer at the end of the stream or of a time slice."""
        return measure_call(self._label, self._read_steps, first_step, step_count)

    def _read_steps(self, first_step: int, step_count: int) -> Block:
        indices, length = self.shard.get_element_indices(first_step, step_count), self._batcher.length
        existing_indices = indices if length is None or indices[-1] < length else indices[indices < length]
        with annotate_errors(self._label):
            if len(existing_indices):
                rows, batch_sizes = self._batcher.take(existing_indices)
            else:
                rows, batch_sizes = EMPTY_BLOCK, existing_indices
            if self._padder:
                rows = self._padder.pad_rows(rows, self._batcher, indices, len(batch_sizes))
                batch_sizes = np.full(rows.row_count // self._batch_size, self._batch_size)
            if self._final_batch is None or not len(batch_sizes):
                return rows
            batches = self._final_batch.stack_rows(rows, batch_sizes, self._stacked_schema)
        if not self._unstacked_names:
            return batches
        return batches.with_columns(
            {name: ListColumn.from_counts(batch_sizes, rows.columns[name]) for name in self._unstacked_names}
        )
