"""Conversions of dense columns between physical layouts."""

import math
from collections.abc import Callable

import numpy as np

from feedline.schema import Array, ColumnType, PhysicalLayout
from feedline_server.columnar.columns import (
    BinaryColumn,
    Column,
    ListColumn,
    NumericColumn,
    TensorColumn,
    get_numeric_values,
    make_uniform_lists,
)
from feedline_server.kernels.jit import Int64Array

#: The innermost column, which holds the values.
type LeafColumn = NumericColumn | BinaryColumn


def as_leaf(column: Column) -> LeafColumn:
    assert isinstance(column, NumericColumn | BinaryColumn)
    return column


def rearrange_leaf(leaf: LeafColumn, function: Callable[[Array], Array]) -> LeafColumn:
    """Applies a NumPy `function` that only moves values, such as indexing or broadcasting, to numbers or strings."""
    if isinstance(leaf, NumericColumn):
        return NumericColumn(function(leaf.values))
    return BinaryColumn(function(leaf.starts), function(leaf.lengths), leaf.data)


def widen_column(column: Column, source: ColumnType, target: ColumnType) -> Column:
    """Converts a column of type `source` to `target`, which has a less specific shape."""
    if source == target or isinstance(column, TensorColumn):
        return column
    if target.physical_layout is PhysicalLayout.LIST:
        if isinstance(column, ListColumn):
            return ListColumn(column.offsets, widen_column(column.items, source.item_type, target.item_type))
        row_count, length, *item_shape = as_leaf(column).shape
        items = as_leaf(column).reshape(row_count * length, *item_shape)
        item_type = ColumnType(source.dtype, tuple(item_shape))
        return ListColumn(np.arange(row_count + 1) * length, widen_column(items, item_type, target.item_type))
    dims = np.tile(np.array(source.dims, np.int64), (len(column), 1))
    offsets = np.arange(len(column) + 1)
    if isinstance(column, ListColumn):
        dims, offsets, column = np.column_stack([column.counts, dims]), column.offsets, column.items
    leaf = as_leaf(column)
    values = ListColumn(offsets * math.prod(source.dims), leaf.reshape(math.prod(leaf.shape)))
    return TensorColumn(make_uniform_lists(dims), values)


def to_list_column(column: Column, column_type: ColumnType) -> ListColumn:
    """Converts a FIXED or LIST column to lists along its first dimension. A scalar becomes a list of one."""
    if isinstance(column, ListColumn):
        return column
    length, *item_shape = column_type.dims or (1,)
    return ListColumn(np.arange(len(column) + 1) * length, as_leaf(column).reshape(len(column) * length, *item_shape))


def to_tensor_column(column: Column, column_type: ColumnType) -> TensorColumn:
    """Converts any column that is not ragged to dimensions and flat values."""
    tensors = widen_column(column, column_type, ColumnType(column_type.dtype, None))
    assert isinstance(tensors, TensorColumn)
    return tensors


def from_tensor_components(column_type: ColumnType, dims: ListColumn, values: ListColumn) -> Column:
    """The inverse of `to_tensor_column`, for a dense type."""
    if column_type.physical_layout is PhysicalLayout.VARIABLE_SHAPE:
        return TensorColumn(dims, values)
    if column_type.physical_layout is PhysicalLayout.FIXED:
        return as_leaf(values.items).reshape(len(dims), *column_type.dims)
    counts = get_numeric_values(dims.items)[dims.offsets[:-1]]
    return ListColumn.from_counts(counts, as_leaf(values.items).reshape(int(counts.sum()), *column_type.dims))


def flatten_rows(column: Column) -> ListColumn:
    """Returns each row's values as one flat list. For a sparse column, these are the stored values."""
    if isinstance(column, TensorColumn):
        return column.components[1]
    if isinstance(column, ListColumn):
        inner = flatten_rows(column.items)
        return ListColumn(inner.offsets[column.offsets], inner.items)
    row_count, *dims = as_leaf(column).shape
    return ListColumn(np.arange(row_count + 1) * math.prod(dims), as_leaf(column).reshape(row_count * math.prod(dims)))


def map_leaf(column: Column, function: Callable[[LeafColumn], LeafColumn]) -> Column:
    """Replaces the values of `column` by applying `function`, which must keep its argument's shape."""
    if isinstance(column, TensorColumn):
        dims, values, *coordinates = column.components
        return TensorColumn(dims, ListColumn(values.offsets, function(as_leaf(values.items))), *coordinates)
    if isinstance(column, ListColumn):
        return ListColumn(column.offsets, map_leaf(column.items, function))
    return function(as_leaf(column))


def find_row_index(offsets: Int64Array, item_index: int) -> int:
    """Returns the index of the list that contains an item."""
    return int(np.searchsorted(offsets, item_index, side="right")) - 1
