"""tail="pad": completes the last step with rows from the start of the epoch, and marks which rows are real."""

import dataclasses

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import ColumnType, Schema
from feedline.v1.state_pb2 import Position
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.columnar.columns import NumericColumn
from feedline_server.execution.batcher import Batcher, get_batch_row_indices
from feedline_server.execution.context import ExecutionContext
from feedline_server.kernels.jit import Int64Array
from feedline_server.planner.builder import Plan

VALID_COLUMN = "_valid"


class TailPadder:
    def __init__(self, plan: Plan, context: ExecutionContext, position: Position, world_size: int) -> None:
        self._row_node, self._batch_size, self._world_size = plan.row_node, plan.batch_size or 1, world_size
        self._context = dataclasses.replace(context, rank_group=None)
        self._epoch, self._start_row = position.epoch, position.row
        if VALID_COLUMN in plan.output.schema:
            raise InvalidArgumentError(f"tail='pad' adds a column {VALID_COLUMN!r}, which the dataset already has")
        batch_bytes = self._batch_size * self._row_node.row_bytes
        context.environment.settings.enforce_limit("max_element_bytes", batch_bytes, "a padded batch takes about")
        row_schema = {**self._row_node.schema, VALID_COLUMN: ColumnType("bool")}
        #: The schema of the padded elements.
        self.schema: Schema = plan.final_batch.get_batch_schema(row_schema) if plan.final_batch else row_schema

    def pad_rows(self, rows: Block, batcher: Batcher, element_indices: Int64Array, read_count: int) -> Block:
        """Marks `rows` as valid and, if they are this rank's last, pads them to whole batches through the last step.

        `rows` are those of the first `read_count` of `element_indices`, as read from `batcher`.
        """
        rows, element_count = _add_valid_column(rows, True), batcher.length
        if element_count is None or (read_count < len(element_indices) and element_indices[read_count] < element_count):
            return rows
        element_indices = element_indices[element_indices < element_count + -element_count % self._world_size]
        if rows.row_count == len(element_indices) * self._batch_size:
            return rows
        valid_row_count = min(batcher.source.length or 0, element_count * self._batch_size)
        padding_offsets = get_batch_row_indices(element_indices, self._batch_size)[rows.row_count :] - valid_row_count
        padding = self._read_from_epoch_start(padding_offsets % (self._start_row + valid_row_count))
        return concat_blocks([rows, _add_valid_column(padding, False)])

    def _read_from_epoch_start(self, row_indices: Int64Array) -> Block:
        sorted_indices, inverse = np.unique(row_indices, return_inverse=True)
        cursor, block = self._row_node.open(self._context, self._epoch, b""), EMPTY_BLOCK
        while block.row_count < len(sorted_indices) and not cursor.is_past_end(int(sorted_indices[block.row_count])):
            block = concat_blocks([block, cursor.take(sorted_indices[block.row_count :])])
        return block.take(inverse)


def _add_valid_column(block: Block, is_valid: bool) -> Block:
    return block.with_columns({VALID_COLUMN: NumericColumn(np.full(block.row_count, is_valid))})
