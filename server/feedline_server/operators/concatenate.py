"""The concatenate operator."""

from collections.abc import Sequence, Set
from typing import Any, Self

import numpy as np

from feedline._wire.info import INFINITE, UNKNOWN
from feedline.schema import Schema
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import Block, gather_from_chunks
from feedline_server.columnar.schema_merge import conform_block
from feedline_server.common.validation import require_valid_cardinality
from feedline_server.execution.chain_cursor import ChainCursor
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor, UnaryCursor
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import merge_input_schemas, require_not_declared_infinite
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node


class Concatenate(Node[operators_pb2.Concatenate]):
    kind = "concatenate"
    arity = None
    forwards_columns = True

    def plan(self, context: PlanContext) -> PlanProperties:
        schema = merge_input_schemas(self.inputs, context)
        self.parts = _flatten_inputs(self.inputs)
        counts = [node.cardinality for node in self.inputs]
        if INFINITE in counts or UNKNOWN in counts:
            return self.properties.replace(schema=schema, cardinality=INFINITE if INFINITE in counts else UNKNOWN)
        cardinality = require_valid_cardinality(sum(count for count in counts if isinstance(count, int)))
        return self.properties.replace(schema=schema, cardinality=cardinality)

    def with_inputs(self, inputs: Sequence[Node[Any]]) -> Self:
        node = super().with_inputs(inputs)
        return node if node is self else node.copy_with(parts=_flatten_inputs(inputs))

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return any(node.depends_on_epoch(columns) for node in self.inputs)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        if self.is_indexed:
            return _IndexedCursor(self, context, epoch)
        return _SequentialCursor(self, context, epoch, state)

    def open_part(self, context: ExecutionContext, epoch: int, part: int, state: bytes = b"") -> Cursor:
        node = self.parts[part]
        return conform_cursor(node.open(context, epoch, state), node.schema, self)


def conform_cursor(cursor: Cursor, schema: Schema, consumer: Node[Any]) -> Cursor:
    """Returns a cursor that converts the blocks of `cursor`, which have `schema`, to the schema of `consumer`."""
    if list(schema.items()) == list(consumer.schema.items()):
        return cursor
    return _ConformingCursor(consumer, schema, cursor)


def _flatten_inputs(inputs: Sequence[Node[Any]]) -> tuple[Node[Any], ...]:
    """Nested concatenations are read as one list of parts, so the cost for a block is independent of their depth."""
    return tuple(part for node in inputs for part in (node.parts if isinstance(node, Concatenate) else [node]))


class _ConformingCursor(UnaryCursor):
    def __init__(self, node: Node[Any], source_schema: Schema, source: Cursor) -> None:
        super().__init__(node.label, source)
        self._source_schema, self._target_schema = source_schema, node.schema

    def fetch_rows(self, indices: Int64Array) -> Block:
        return conform_block(self.source.take(indices), self._source_schema, self._target_schema)


class _IndexedCursor(Cursor):
    def __init__(self, node: Concatenate, context: ExecutionContext, epoch: int) -> None:
        super().__init__(node.label)
        self._length = node.length
        self._cursors = [node.open_part(context, epoch, part) for part in range(len(node.parts))]
        offsets = [0]
        for part in node.parts[:-1]:
            offsets.append(MAX_INDEX if part.length is None else min(offsets[-1] + part.length, MAX_INDEX))
        self._offsets = np.array(offsets)

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        return gather_from_chunks(self._offsets, indices, self._take_from_part)

    def _take_from_part(self, part: int, indices: Int64Array) -> Block:
        return self._cursors[part].take(indices)


class _SequentialCursor(ChainCursor):
    def __init__(self, node: Concatenate, context: ExecutionContext, epoch: int, state: bytes) -> None:
        self._node, self._context, self._epoch = node, context, epoch
        super().__init__(node.label, state)

    def open_part(self, part: int, state: bytes) -> Cursor:
        return self._node.open_part(self._context, self._epoch, part, state)

    def is_last_part(self, part: int, row_count: int) -> bool:
        require_not_declared_infinite(self._node.parts[part])
        return part + 1 == len(self._node.parts)
