"""Late materialization: a filter scans only its predicate's columns, and the others are read for the rows that pass.

`filter(rows)` becomes `materialize(filter(row_index(predicate columns of rows)), rows)`. The filter sees the same row
indices as before and is still the only stateful node, because `rows` must be indexed.
"""

import dataclasses
from collections.abc import Sequence, Set
from typing import Any

from feedline.schema import ColumnType
from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.columnar.columns import NumericColumn, get_numeric_values
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, UnaryCursor, is_time_slice_expired, time_slice
from feedline_server.execution.properties import Access
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.filter import Filter
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node, RowWiseNode
from feedline_server.planner.rules.base import DerivedNode, transform_up
from feedline_server.planner.rules.projection_pushdown import project

_ROW_INDEX_COLUMN = "<row index>"
#: The predicate's columns are read twice, so they must be a small fraction of a row.
_MIN_SIZE_RATIO = 16
#: Reading narrower rows by index costs more than skipping some of them saves.
_MIN_ROW_BYTES = 256


def materialize_late(output: Node[Any]) -> Node[Any]:
    return transform_up(output, _rewrite_filter)


def _rewrite_filter(node: Node[Any]) -> Node[Any]:
    if not isinstance(node, Filter) or not node.input.is_indexed or node.properties.reads_external_state:
        return node
    rows = node.input
    if _ROW_INDEX_COLUMN in rows.schema:
        return node
    predicate_rows = project(rows, node.predicate.required_columns, can_omit=lambda node: node.only_decodes)
    source_bytes = _get_source_row_bytes(rows)
    is_wide = source_bytes >= max(_MIN_ROW_BYTES, _MIN_SIZE_RATIO * _get_source_row_bytes(predicate_rows))
    if predicate_rows.properties.compute_intensive or not (is_wide or rows.properties.compute_intensive):
        return node

    row_bytes = predicate_rows.row_bytes + 8
    if rows.properties.access is Access.RANDOM_PREFERS_ORDER:
        # Each chunk with a passing row is decoded whole, so one block of the filter must span a bounded size.
        row_bytes = max(row_bytes, source_bytes // _MIN_SIZE_RATIO)
    schema = predicate_rows.schema | {_ROW_INDEX_COLUMN: ColumnType("int64")}
    indexed_rows = _RowIndex(
        predicate_rows, [predicate_rows], predicate_rows.properties.replace(schema=schema, row_bytes=row_bytes)
    )
    filter_properties = node.properties.replace(schema=schema, row_bytes=row_bytes, compute_intensive=False)
    return _Materialize(
        node, [node.copy_with(inputs=(indexed_rows,), properties=filter_properties), rows], node.properties
    )


def _get_source_row_bytes(node: Node[Any]) -> int:
    return sum(source.row_bytes for source in walk_upstream(node) if not source.inputs)


class _RowIndex(DerivedNode, RowWiseNode[Any]):
    written_columns, read_columns = frozenset({_ROW_INDEX_COLUMN}), frozenset[str]()

    def describe(self) -> str:
        return "row index"

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        return block.with_columns({_ROW_INDEX_COLUMN: NumericColumn(indices)})


class _Materialize(DerivedNode):
    """Takes the rows of its second input at the row indices that its first input, a filter, produces."""

    @property
    def row_inputs(self) -> Sequence[Node[Any]]:
        return self.inputs[1:]

    def describe(self) -> str:
        return "late materialization"

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return self._get_unoptimized_filter().depends_on_epoch(columns)

    def get_period(self, columns: Set[str]) -> int | None:
        return self._get_unoptimized_filter().get_period(columns)

    def _get_unoptimized_filter(self) -> Node[Any]:
        return self.input.copy_with(inputs=self.inputs[1:])

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        filter_node, rows = self.inputs
        matches = filter_node.open(dataclasses.replace(context, tracks_origins=False), epoch, state)
        return _MaterializeCursor(self.label, matches, rows.open(context, epoch, b""))


class _MaterializeCursor(UnaryCursor):
    def __init__(self, label: str, matches: Cursor, rows: Cursor) -> None:
        super().__init__(label, matches)
        self._rows = rows

    def fetch_rows(self, indices: Int64Array) -> Block:
        """Advances the filter one block at a time, so that the time slice also covers reading the other columns."""
        blocks = []
        while True:
            with time_slice(0):
                matches = self.source.take(indices)
            if matches.row_count:
                blocks.append(self._rows.take(get_numeric_values(matches.columns[_ROW_INDEX_COLUMN])))
                indices = indices[matches.row_count :]
            if not len(indices) or self.is_past_end(int(indices[0])) or is_time_slice_expired():
                return concat_blocks(blocks)
