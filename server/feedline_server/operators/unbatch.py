"""The unbatch operator. An *element* is an input row, and a *row* is an output row."""

import math
from collections.abc import Sequence, Set

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.schema import ColumnType, PhysicalLayout
from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import EMPTY_BLOCK, Block, gather_from_sources
from feedline_server.columnar.columns import (
    Column,
    ListColumn,
    NumericColumn,
    TensorColumn,
    get_min_row_bytes,
    get_numeric_values,
)
from feedline_server.columnar.layout import from_tensor_components, to_list_column
from feedline_server.common.validation import require_valid_cardinality, select_columns
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, pack_state, unpack_state
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.origins import make_item_origins
from feedline_server.execution.properties import PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node
from feedline_server.plan.scan_node import add_scan_volatility


class Unbatch(Node[transforms_pb2.Unbatch]):
    kind = "unbatch"

    def plan(self, context: PlanContext) -> PlanProperties:
        self._split_columns = select_columns(self.schema, self.spec.columns or self.schema)
        sizes = {}
        for name, column_type in self._split_columns.items():
            if column_type.shape == ():
                raise InvalidArgumentError(
                    f"column {name!r} is {column_type}, which has no first dimension; name the columns to split, "
                    "and the others are repeated"
                )
            if column_type.shape and column_type.shape[0] is not None:
                sizes[name] = column_type.shape[0]
        _require_equal_counts({name: np.array([size]) for name, size in sizes.items()})
        #: The row count of every element, if the schema fixes it.
        self.rows_per_element = size = max(sizes.values(), default=None)

        schema = self.schema | {name: _get_row_type(column_type) for name, column_type in self._split_columns.items()}
        properties = self.properties.replace(schema=schema)
        if len(self._split_columns) == len(schema):
            row_bytes = self.row_bytes // size if size else sum(map(get_min_row_bytes, schema.values()))
            properties = properties.replace(row_bytes=row_bytes)
        if not size:
            return add_scan_volatility(self, properties).as_sequential()
        if isinstance(self.cardinality, int):
            return properties.replace(cardinality=require_valid_cardinality(self.cardinality * size))
        return properties

    def get_canonical_spec(self) -> transforms_pb2.Unbatch:
        return transforms_pb2.Unbatch(columns=sorted(self._split_columns))

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        """All split columns are read, since their lengths must be equal."""
        return [columns | self._split_columns.keys()]

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return _IndexedCursor(self, self.input.open(context, epoch, b""), context)

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return _UnbatchScan(self, context, epoch, position, state)

    def count_rows(self, elements: Block) -> Int64Array:
        """Returns each element's row count. Raises InvalidArgumentError if its split columns differ in length."""
        counts = {
            name: _get_first_dims(name, elements.columns[name], column_type)
            for name, column_type in self._split_columns.items()
        }
        _require_equal_counts(counts)
        return next(iter(counts.values()))

    def take_rows(self, elements: Block, element_indices: Int64Array, row_indices: Int64Array) -> Block:
        """Returns, for each i, row `row_indices[i]` of element `element_indices[i]`."""
        columns = {}
        for name, column in elements.columns.items():
            if (column_type := self._split_columns.get(name)) is None:
                columns[name] = column.take(element_indices)
            elif isinstance(column, TensorColumn):
                columns[name] = _take_tensor_rows(column, self.schema[name], element_indices, row_indices)
            else:
                lists = to_list_column(column, column_type)
                items = Block(len(lists.items), {name: lists.items})
                columns.update(items.take(lists.offsets[element_indices] + row_indices).columns)
        origins = (
            None if elements.origins is None else make_item_origins(elements.origins, element_indices, row_indices)
        )
        provenance = None if elements.provenance is None else elements.provenance.take(element_indices)
        return Block(len(element_indices), columns, origins, provenance)


def _require_equal_counts(counts_by_column: dict[str, Int64Array]) -> None:
    first_name = next(iter(counts_by_column), "")
    for name, counts in counts_by_column.items():
        first_counts = counts_by_column[first_name]
        for element in np.flatnonzero(counts != first_counts)[:1]:
            raise InvalidArgumentError(
                f"an element has {first_counts[element]} rows in column {first_name!r} but {counts[element]} in "
                f"{name!r}; they must be equal, so name only the columns to split"
            )


def _get_row_type(column_type: ColumnType) -> ColumnType:
    if column_type.physical_layout is PhysicalLayout.LIST:
        return column_type.item_type
    return column_type.with_shape(column_type.shape and column_type.shape[1:], column_type.layout)


def _get_first_dims(name: str, column: Column, column_type: ColumnType) -> Int64Array:
    if not isinstance(column, TensorColumn):
        return to_list_column(column, column_type).counts
    dims = column.components[0]
    if not dims.counts.all():
        raise InvalidArgumentError(f"column {name!r} contains a scalar, which has no first dimension to split")
    return get_numeric_values(dims.items).take(dims.offsets[:-1])


def _take_tensor_rows(
    column: TensorColumn, row_type: ColumnType, element_indices: Int64Array, row_indices: Int64Array
) -> Column:
    shapes, values, *coordinates = column.components
    ranks, first_dims = shapes.counts, get_numeric_values(shapes.items)[shapes.offsets[:-1]]
    row_ranks = ranks[element_indices] - 1
    dims = ListColumn.from_counts(row_ranks, shapes.items.take_ranges(shapes.offsets[element_indices] + 1, row_ranks))
    if not coordinates:
        sizes = values.counts[element_indices] // first_dims[element_indices]
        items = values.items.take_ranges(values.offsets[element_indices] + row_indices * sizes, sizes)
        return from_tensor_components(row_type, dims, ListColumn.from_counts(sizes, items))

    # Sparse entries are sorted by row, with rows numbered across all elements.
    entry_ranks, flat_coordinates = np.repeat(ranks, values.counts), get_numeric_values(coordinates[0].items)
    row_offsets, entry_starts = lengths_to_offsets(first_dims), lengths_to_offsets(entry_ranks)[:-1]
    entry_rows = flat_coordinates[entry_starts] + np.repeat(row_offsets[:-1], values.counts)
    order = np.argsort(entry_rows, kind="stable")
    sorted_rows, rows = entry_rows[order], row_offsets[element_indices] + row_indices
    starts = np.searchsorted(sorted_rows, rows, "left")
    counts = np.searchsorted(sorted_rows, rows, "right") - starts
    entries = get_numeric_values(NumericColumn(order).take_ranges(starts, counts))
    inner_coordinates = NumericColumn(flat_coordinates).take_ranges(entry_starts[entries] + 1, entry_ranks[entries] - 1)
    return TensorColumn(
        dims,
        ListColumn.from_counts(counts, values.items.take(entries)),
        ListColumn.from_counts(counts * dims.counts, inner_coordinates),
    )


class _IndexedCursor(Cursor):
    def __init__(self, node: Unbatch, source: Cursor, context: ExecutionContext) -> None:
        super().__init__(node.label)
        self._node, self._source, self._length = node, source, node.length
        self._elements_per_block = math.ceil(context.environment.settings.block_bytes / node.input.row_bytes)

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        input_indices, row_indices = np.divmod(indices, self._node.rows_per_element or 1)
        distinct_indices, element_indices = np.unique(input_indices, return_inverse=True)

        # Each scattered row needs a whole element, so elements are read one block at a time to bound memory.
        def take_from_block(block_index: int, selection: Int64Array) -> Block:
            start = block_index * self._elements_per_block
            elements = self._source.take(distinct_indices[start : start + self._elements_per_block])
            self._node.count_rows(elements)
            return self._node.take_rows(elements, element_indices[selection] - start, row_indices[selection])

        return gather_from_sources(
            element_indices // self._elements_per_block, np.arange(len(indices)), take_from_block
        )


class _UnbatchScan(Scan):
    """State: the number of rows emitted from the buffered elements, and the reader's state from before them."""

    def __init__(self, node: Unbatch, context: ExecutionContext, epoch: int, position: int, state: bytes) -> None:
        self._node, self.position = node, position
        (self._emitted_rows,), (self._reader_state,) = unpack_state(state, 1, 1)
        self._reader = InputReader.restore(node.input, context, epoch, self._reader_state)
        self._block_rows = max(1, min(context.environment.settings.block_bytes // node.row_bytes, MAX_BLOCK_ROWS))
        self._elements, self._offsets = EMPTY_BLOCK, np.zeros(1, np.int64)

    def save_state(self) -> bytes:
        return pack_state([self._emitted_rows], [self._reader_state])

    def read_block(self) -> Block | None:
        if not self._elements.row_count:
            if (block := self._reader.read_block()) is None or not block.row_count:
                return block
            self._elements, self._offsets = block, lengths_to_offsets(self._node.count_rows(block))
        buffered_rows, result = int(self._offsets[-1]), EMPTY_BLOCK
        rows = np.arange(self._emitted_rows, min(self._emitted_rows + self._block_rows, buffered_rows))
        if len(rows):
            element_indices = np.searchsorted(self._offsets, rows, side="right") - 1
            first = int(element_indices[0])
            elements = self._elements.slice(first, int(element_indices[-1]) + 1)
            result = self._node.take_rows(elements, element_indices - first, rows - self._offsets[element_indices])
        self._emitted_rows += len(rows)
        if self._emitted_rows >= buffered_rows:
            self._emitted_rows -= buffered_rows
            self._elements, self._reader_state = EMPTY_BLOCK, self._reader.save_state()
        return result
