"""The window operator."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.v1 import tabular_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.layout import as_leaf
from feedline_server.columnar.pad import BatchPadder
from feedline_server.common.digest import copy_without_defaults
from feedline_server.common.validation import require_at_least, select_columns
from feedline_server.execution.cursor import Cursor
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import select_key_columns
from feedline_server.operators.tabular.indexing_node import IndexingNode
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import find_shuffles


class SeriesIndex(NamedTuple):
    #: The input's row indices, series after series. None if that is the input's order.
    order: Int64Array | None
    #: For each series, and for the end: its offset in `order`, and the index of its first window.
    row_offsets: Int64Array
    window_offsets: Int64Array

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)


class Window(IndexingNode[tabular_pb2.Window, SeriesIndex]):
    kind = "window"
    merges_rows = True

    def plan(self, context: PlanContext) -> PlanProperties:
        spec = self.spec
        self._stride = spec.stride if spec.HasField("stride") else 1
        require_at_least(1, "size", spec.size)
        require_at_least(1, "stride", self._stride)
        keys = select_key_columns(self.schema, spec.by, "by")
        order_columns = select_columns(self.schema, [spec.order_by] if spec.order_by else [])
        for name, column_type in order_columns.items():
            if column_type.shape != () or column_type.dtype.startswith(("complex", "bfloat", "float16")):
                raise InvalidArgumentError(f"column {name!r} is {column_type}; order_by needs one number or string")
        if not order_columns and find_shuffles(self.input):
            raise InvalidArgumentError("its input is shuffled, so its rows are not consecutive; shuffle after window")
        self._padder = BatchPadder({}, self.schema, context.settings)
        schema = self._padder.get_batch_schema(self.schema, spec.size) | keys
        context.settings.enforce_limit("max_element_bytes", 8 * spec.size, "the row indices of a window take")
        properties = self.plan_index(context, [*keys, *order_columns])
        return properties.replace(schema=schema, row_bytes=spec.size * self.row_bytes)

    def count_rows(self, context: PlanContext) -> int:
        return int(context.get_or_pin("row count", lambda: b"%d" % self.get_index().window_offsets[-1]))

    def get_canonical_spec(self) -> tabular_pb2.Window:
        return copy_without_defaults(self.spec, stride=1)

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [columns]

    def build_index(self, row_count: int, rows: Block) -> SeriesIndex:
        import pyarrow as pa
        import pyarrow.compute as pc

        from feedline_server.columnar.arrow_arrays import to_arrow
        from feedline_server.columnar.key_index import find_first_equal_rows

        sort_keys, order, lengths = {}, None, np.array([row_count])
        if self.spec.by:
            series = find_first_equal_rows([rows.columns[name] for name in self.spec.by])
            sort_keys["series"], lengths = pa.array(series), (counts := np.bincount(series))[counts > 0]
        if name := self.spec.order_by:
            sort_keys["time"] = to_arrow(as_leaf(rows.columns[name]))
            if (row := pc.index(sort_keys["time"].is_null(nan_is_null=True), True).as_py()) >= 0:
                raise InvalidArgumentError(f"row {row:,} has a missing value in column {name!r}, so it has no order")
        if sort_keys:
            indices = pc.sort_indices(pa.table(sort_keys), [(name, "ascending") for name in sort_keys])
            order = indices.to_numpy().astype(np.int64)
        window_counts = np.maximum((lengths - self.spec.size) // self._stride + 1, 0)
        return SeriesIndex(order, lengths_to_offsets(lengths), lengths_to_offsets(window_counts))

    def locate_rows(self, indices: Int64Array) -> Int64Array:
        """Returns the input rows of the windows at `indices`, window after window."""
        order, row_offsets, window_offsets = self.get_index()
        series = window_offsets.searchsorted(indices, "right") - 1
        starts = row_offsets[series] + (indices - window_offsets[series]) * self._stride
        rows: Int64Array = (starts[:, np.newaxis] + np.arange(self.spec.size)).ravel()
        return rows if order is None else order[rows]

    def read_rows(self, source: Cursor, indices: Int64Array, epoch: int) -> Block:
        rows, size = source.take(self.locate_rows(indices)), self.spec.size
        schema = {name: column_type for name, column_type in self.schema.items() if name not in self.spec.by}
        first_rows = np.arange(len(indices)) * size
        keys = {name: rows.columns[name].take(first_rows) for name in self.spec.by if name in self.schema}
        return self._padder.stack_rows(rows, np.full(len(indices), size), schema).with_columns(keys)
