"""Stacking rows into batches. Values are not copied; only sparse coordinates are rewritten."""

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.schema import ColumnType, PhysicalLayout, format_shape
from feedline_server.columnar.column_group import ColumnGroup
from feedline_server.columnar.columns import (
    BinaryColumn,
    Column,
    ListColumn,
    NumericColumn,
    TensorColumn,
    get_numeric_values,
)
from feedline_server.kernels.jit import Int64Array, OutInt64Array, kernel


def stack_column(name: str, column: Column, batch_offsets: Int64Array, batch_type: ColumnType) -> Column:
    """Returns a column whose row i is the batch `column[batch_offsets[i] : batch_offsets[i + 1]]`.

    Raises InvalidArgumentError if the tensors of one batch differ in shape.
    """
    if batch_type.physical_layout is PhysicalLayout.LIST:
        return ListColumn(batch_offsets, column)
    if isinstance(column, NumericColumn | BinaryColumn | ColumnGroup):
        return column.reshape(len(batch_offsets) - 1, *batch_type.dims)
    assert isinstance(column, TensorColumn)
    dims, values, *coordinates = column.components
    if row := _find_shape_change(batch_offsets, dims.offsets, get_numeric_values(dims.items)):
        raise make_shape_error(name, dims, row, "the shapes must be equal unless pad= is given")
    batch_dims = prepend_batch_sizes(dims.take(batch_offsets[:-1]), np.diff(batch_offsets))
    batch_values = ListColumn(values.offsets[batch_offsets], values.items)
    if not coordinates:
        return TensorColumn(batch_dims, batch_values)
    ranks = batch_dims.counts
    offsets = lengths_to_offsets(batch_values.counts * ranks)
    out = np.empty(offsets[-1], np.int64)
    _prepend_row_coordinates(batch_offsets, ranks, values.offsets, get_numeric_values(coordinates[0].items), out)
    return TensorColumn(batch_dims, batch_values, ListColumn(offsets, NumericColumn(out)))


def prepend_batch_sizes(row_shapes: ListColumn, batch_sizes: Int64Array) -> ListColumn:
    """Returns the shape of each batch, given the shape of its rows."""
    dims = np.insert(get_numeric_values(row_shapes.items), row_shapes.offsets[:-1], batch_sizes)
    return ListColumn.from_counts(row_shapes.counts + 1, NumericColumn(dims))


def make_shape_error(name: str, shapes: ListColumn, row: int, remedy: str) -> InvalidArgumentError:
    """For a `row` whose shape does not fit that of the previous row."""
    previous, current = (
        format_shape(get_numeric_values(shapes.slice(index, index + 1).items).tolist()) for index in (row - 1, row)
    )
    return InvalidArgumentError(f"column {name!r} has shapes {previous} and {current} in one batch; {remedy}")


@kernel
def _find_shape_change(batch_offsets: Int64Array, dim_offsets: Int64Array, dims: Int64Array) -> int:
    """Returns the first row whose shape differs from that of the previous row in the same batch, or 0."""
    for batch in range(len(batch_offsets) - 1):
        for row in range(batch_offsets[batch] + 1, batch_offsets[batch + 1]):
            rank = dim_offsets[row + 1] - dim_offsets[row]
            if rank != dim_offsets[row] - dim_offsets[row - 1]:
                return row
            for i in range(dim_offsets[row], dim_offsets[row + 1]):
                if dims[i] != dims[i - rank]:
                    return row
    return 0


@kernel
def _prepend_row_coordinates(
    batch_offsets: Int64Array, ranks: Int64Array, value_offsets: Int64Array, coordinates: Int64Array, out: OutInt64Array
) -> None:
    """Copies the coordinates of each sparse value, preceded by the index of its row in the batch."""
    offset = out_offset = 0
    for batch in range(len(batch_offsets) - 1):
        rank, first_row = ranks[batch], batch_offsets[batch]
        for row in range(first_row, batch_offsets[batch + 1]):
            for _ in range(value_offsets[row + 1] - value_offsets[row]):
                out[out_offset] = row - first_row
                for axis in range(1, rank):
                    out[out_offset + axis] = coordinates[offset + axis - 1]
                offset += rank - 1
                out_offset += rank
