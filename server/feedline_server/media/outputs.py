"""The column into which a stage writes one array for each row."""

import numpy as np

from feedline.schema import Array, ColumnType, PhysicalLayout, to_numpy_dtype
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn, get_min_row_bytes, make_uniform_lists
from feedline_server.columnar.layout import from_tensor_components
from feedline_server.kernels.placement import allocate_bytes


class OutputColumn:
    """If the shape is fixed, all rows are views of one buffer, so building the column copies nothing."""

    def __init__(self, column_type: ColumnType, row_count: int) -> None:
        self._type, self.dtype = column_type, to_numpy_dtype(column_type.dtype)
        self._rows: dict[int, Array] = {}
        self._buffer: Array | None = None
        #: The size of the rows that have arrays of their own.
        self.retained_bytes = 0
        if column_type.physical_layout is PhysicalLayout.FIXED:
            data = allocate_bytes(row_count * get_min_row_bytes(column_type))
            self._buffer = data.view(self.dtype).reshape(row_count, *column_type.dims)

    def allocate_row(self, row: int, shape: tuple[int, ...]) -> Array:
        """Returns the uninitialized array of a row."""
        if self._buffer is not None:
            view: Array = self._buffer[row]
            return view
        self.set_row(row, array := np.empty(shape, self.dtype))
        return array

    def set_row(self, row: int, array: Array) -> None:
        """For a column of variable shape: uses `array` without copying it."""
        self._rows[row] = array
        self.retained_bytes += array.nbytes

    def build_column(self, is_valid: Array) -> Column:
        """A row that is not valid has zeros, or no values if its shape may vary."""
        if self._buffer is not None:
            self._buffer[~is_valid] = 0
            return NumericColumn(self._buffer)
        empty = np.zeros([size or 0 for size in self._type.shape or ()], self.dtype)
        arrays = [self._rows[row] if is_row_valid else empty for row, is_row_valid in enumerate(is_valid)]
        values = NumericColumn.concat([NumericColumn(array.ravel()) for array in arrays])
        return from_tensor_components(
            self._type,
            make_uniform_lists(np.array([array.shape for array in arrays])),
            ListColumn.from_counts(np.array([array.size for array in arrays]), values),
        )
