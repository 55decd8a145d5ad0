"""The batch operator."""

import copy
from collections.abc import Sequence, Set
from typing import Self

from feedline.schema import Schema
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.pad import BatchPadder
from feedline_server.common.settings import Settings
from feedline_server.common.validation import reject_fields, require_at_least
from feedline_server.execution.batcher import Batcher, count_batches
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, StateHistory
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.label_padding import resolve_label_pads
from feedline_server.operators.pack.padding_free import PaddingFreeStacker
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node


class Batch(Node[operators_pb2.Batch]):
    kind = "batch"
    merges_rows = True

    def plan(self, context: PlanContext) -> PlanProperties:
        spec = self.spec
        require_at_least(1, "size", spec.size)
        if spec.padding_free:
            reject_fields(spec, ["pad"], "padding_free=False")
            self._padder: BatchPadder | PaddingFreeStacker = PaddingFreeStacker(self.input)
        else:
            pads = dict(spec.pad) | resolve_label_pads(spec.pad, self.schema, context, is_explicit=True)
            self._padder = BatchPadder(pads, self.schema, context.settings)
            self._input_names = map_batch_columns(self._padder, self.schema)
        row_bytes = self.input.row_bytes
        if self._max_row_count * row_bytes > context.settings.max_element_bytes:
            # The unoptimized estimate includes the columns that an upstream select drops.
            row_bytes = context.plan_projection(self.input, self.input.schema.keys()).row_bytes
        self._check_batch_bytes(row_bytes, context.settings)
        return self._compute_properties()

    def with_size(self, size: int, drop_remainder: bool, settings: Settings) -> Self:
        """Returns a copy of this planned node whose spec has `size` and `drop_remainder`."""
        spec = copy.copy(self.spec)
        spec.size, spec.drop_remainder = size, drop_remainder
        resized = self.copy_with(spec=spec)
        resized._check_batch_bytes(self.input.row_bytes, settings)
        return resized.copy_with(properties=resized._compute_properties())

    @property
    def _max_row_count(self) -> int:
        cardinality = self.input.cardinality
        return min(self.spec.size, cardinality) if isinstance(cardinality, int) else self.spec.size

    def _compute_properties(self) -> PlanProperties:
        cardinality = self.input.cardinality
        if isinstance(cardinality, int):
            cardinality = count_batches(cardinality, self.spec.size, self.spec.drop_remainder)
        return self.properties.replace(
            schema=self.get_batch_schema(self.input.schema),
            cardinality=cardinality,
            row_bytes=max(self._max_row_count * max(self.input.row_bytes, self._padder.min_row_bytes), 1),
        )

    def _check_batch_bytes(self, row_bytes: int, settings: Settings) -> None:
        # While a batch is built, each row also takes 8 bytes for its index.
        batch_bytes = self._max_row_count * max(row_bytes, self._padder.min_row_bytes, 8)
        settings.enforce_limit("max_element_bytes", batch_bytes, "a batch takes about")

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [self.input.schema.keys() if self.spec.padding_free else {self._input_names[name] for name in columns}]

    def get_batch_schema(self, row_schema: Schema) -> Schema:
        return self._padder.get_batch_schema(row_schema, self.spec.size if self.spec.drop_remainder else None)

    def stack_rows(self, rows: Block, counts: Int64Array, schema: Schema) -> Block:
        """Returns batches of `counts` rows. `schema` is all or part of a result of `get_batch_schema`."""
        return self._padder.stack_rows(rows, counts, schema)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return _BatchCursor(self, self.input.open(context, epoch, state), state)


def map_batch_columns(padder: BatchPadder, row_schema: Schema) -> dict[str, str]:
    """Returns the input column of each batch column. A padded column also yields a column of lengths or shapes."""
    return {
        batch_name: name
        for name, column_type in row_schema.items()
        for batch_name in padder.get_batch_schema({name: column_type}, None)
    }


class _BatchCursor(Cursor):
    def __init__(self, node: Batch, source: Cursor, state: bytes) -> None:
        super().__init__(node.label)
        self._node, self._state, self._history = node, state, StateHistory(state)
        self._batcher = Batcher(source, node.spec.size, node.spec.drop_remainder, node.is_indexed)

    @property
    def length(self) -> int | None:
        return self._batcher.length

    def save_state(self) -> bytes:
        return self._state

    def fetch_rows(self, indices: Int64Array) -> Block:
        block, counts = self._batcher.take(indices)
        if not self._node.is_indexed:
            is_partial = len(counts) < len(indices)
            next_index = int(indices[len(counts)]) if is_partial else int(indices[-1]) + 1
            # After a partial result, an unfinished source may be inside the next batch. Its state is valid after that.
            is_inside_batch = is_partial and self._batcher.length is None
            self._history.add(next_index + is_inside_batch, self._batcher.source.save_state())
            self._state = self._history.get_state(next_index)
        return self._node.stack_rows(block, counts, self._node.schema) if len(counts) else block
