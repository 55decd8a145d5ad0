"""Converts columns to a function's arguments, which have the client's types, and its results back to columns."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from feedline._wire.values import Element, Ragged, Sparse
from feedline.errors import InvalidArgumentError
from feedline.schema import (
    BINARY_DTYPES,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    Array,
    ColumnType,
    PhysicalLayout,
    Schema,
    Shape,
    format_shape,
    to_numpy_dtype,
)
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn, TensorColumn
from feedline_server.wire.frame_encoder import encode_frame
from feedline_server.wire.nul_terminated import with_nul_terminated_strings

_IMMUTABLE_TYPES = (int, float, str, bytes, np.generic, type(None))


def copy_value(value: Any) -> Any:
    """Returns a deep copy of a row's result, since a function may reuse one buffer for every row."""
    if isinstance(value, _IMMUTABLE_TYPES):
        return value
    if isinstance(value, np.ndarray | bytearray):
        return value.copy()
    if isinstance(value, Sparse):
        return Sparse(*map(copy_value, value))
    if isinstance(value, Ragged):
        return Ragged(copy_value(value.values), copy_value(value.offsets))
    if isinstance(value, list | tuple):
        return [*value] if value and isinstance(value[0], int | float | str) else [*map(copy_value, value)]
    with contextlib.suppress(Exception):  # The conversion fails again later, where the column's name is known.
        return np.asarray(value).copy() if hasattr(value, "__array__") else value
    return value


def block_to_rows(block: Block, schema: Schema) -> Iterable[Element]:
    """Returns copies of the rows, since columns share memory with caches and with other streams."""
    return encode_frame(with_nul_terminated_strings(block, schema), schema, b"", compact=False).decode_elements(schema)


def column_to_cells(column: Column, column_type: ColumnType) -> list[Any]:
    return [row[""] for row in block_to_rows(Block(len(column), {"": column}), {"": column_type})]


def column_to_batch(column: Column, column_type: ColumnType) -> Any:
    """Returns all rows as one array or Ragged, or as a list if their shapes can differ."""
    if isinstance(column, TensorColumn):
        return column_to_cells(column, column_type)
    return column_to_cells(ListColumn(np.array([0, len(column)]), column), column_type.with_leading_dim(None))[0]


def batch_to_column(value: Any, column_type: ColumnType, row_count: int) -> Column:
    """The inverse of `column_to_batch`. It accepts a list of rows for any type."""
    if isinstance(value, list):
        column = cells_to_column(value, column_type)
    elif column_type.physical_layout is PhysicalLayout.FIXED:
        column = _create_fixed_column(
            _convert_array(value, column_type.dtype, (None, *column_type.dims)).copy(), column_type.dtype
        )
    elif (
        column_type.physical_layout is PhysicalLayout.LIST
        and isinstance(value, Ragged)
        and (column_type.shape or ())[0] is None
    ):
        offsets = _convert_array(value.offsets, "int64", (None,)).copy()
        if not len(offsets) or offsets[0] != 0 or (np.diff(offsets) < 0).any():
            raise InvalidArgumentError("it is a Ragged whose offsets do not ascend from 0")
        column = ListColumn(offsets, batch_to_column(value.values, column_type.item_type, int(offsets[-1])))
    else:
        column = cells_to_column(_list_items(value), column_type)
    if len(column) != row_count:
        raise InvalidArgumentError(f"it has {len(column)} rows, not {row_count}")
    return column


def cells_to_column(cells: Sequence[Any], column_type: ColumnType) -> Column:
    """Converts each cell independently, so that its bytes never depend on the other cells."""
    if column_type.physical_layout is PhysicalLayout.SPARSE:
        shapes, values, indices = (
            zip(*(_convert_sparse(cell, column_type) for cell in cells), strict=True) if cells else [()] * 3
        )
        return TensorColumn(
            _create_flat_list_column(shapes, "int64"),
            _create_flat_list_column(values, column_type.dtype),
            _create_flat_list_column(indices, "int64"),
        )
    if column_type.layout == "ragged":
        lists = [_list_items(cell) for cell in cells]
        for items in lists:
            _require_shape((len(items),), (column_type.shape or ())[:1])
        return ListColumn.from_counts(
            _get_lengths(lists), cells_to_column([item for items in lists for item in items], column_type.item_type)
        )
    if column_type.shape == () and _are_uniform_scalars(cells, column_type.dtype):
        return _create_fixed_column(_convert_array(cells, column_type.dtype, (None,)), column_type.dtype)
    arrays = [_convert_array(cell, column_type.dtype, column_type.shape) for cell in cells]
    if column_type.physical_layout is PhysicalLayout.FIXED:
        return _concat_arrays([array[None] for array in arrays], column_type.dtype, column_type.dims)
    if column_type.physical_layout is PhysicalLayout.LIST:
        return ListColumn.from_counts(_get_lengths(arrays), _concat_arrays(arrays, column_type.dtype, column_type.dims))
    return TensorColumn(
        _create_flat_list_column([np.array(array.shape, np.int64) for array in arrays], "int64"),
        _create_flat_list_column(arrays, column_type.dtype),
    )


def _are_uniform_scalars(cells: Sequence[Any], dtype: str) -> bool:
    """Whether converting the cells together gives the same values as converting each, since NumPy promotes none."""
    types = {*map(type, cells)}
    if dtype in BINARY_DTYPES:
        return types <= {str, bytes, type(None)}
    if types == {int}:
        return bool(min(cells) >= -(2**63) and max(cells) < 2**63)
    return len(types) == 1 and issubclass(types.pop(), (float, bool, np.number, np.bool))


def _list_items(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | Ragged) and not (isinstance(value, np.ndarray) and value.ndim):
        raise InvalidArgumentError(f"it is {value!r:.60}, not a list of rows")
    return [value[row] for row in range(len(value))]


def _convert_sparse(cell: Any, column_type: ColumnType) -> tuple[Array, Array, Array]:
    if not isinstance(cell, Sparse):
        raise InvalidArgumentError(f"it is a {type(cell).__name__}, not an fl.Sparse")
    shape, values = (
        _convert_array(cell.dense_shape, "int64", (None,)),
        _convert_array(cell.values, column_type.dtype, (None,)),
    )
    _require_shape(tuple(shape.tolist()), column_type.shape)
    indices = _convert_array(cell.indices, "int64", (None, len(shape)))
    _require_shape(indices.shape, (len(values), len(shape)))
    if (shape < 0).any() or (indices < 0).any() or (indices >= shape).any():
        raise InvalidArgumentError(f"it has indices outside its dense_shape {format_shape(shape.tolist())}")
    return shape, values, indices


def _convert_array(value: Any, dtype: str, shape: Shape) -> Array:
    if np.ma.is_masked(value):
        raise InvalidArgumentError("it has masked values; fill them first, with .filled()")
    try:
        array = np.asarray(value, object if dtype in BINARY_DTYPES else None)
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"it cannot be converted to an array: {error}") from None
    if array.shape != shape:
        if array.shape == (0,) and shape and shape[0] is None:  # An empty list has no item shape.
            array = array.reshape(0, *(size or 0 for size in shape[1:]))
        _require_shape(array.shape, shape)
    return _encode_texts(array, dtype) if dtype in BINARY_DTYPES else _cast_array(array, dtype)


def _require_shape(actual: tuple[int, ...], expected: Shape) -> None:
    if expected is not None and (
        len(actual) != len(expected)
        or any(size not in (None, actual_size) for actual_size, size in zip(actual, expected, strict=True))
    ):
        raise InvalidArgumentError(f"it has shape {format_shape(actual)}, not {format_shape(expected)}")


def _cast_array(array: Array, name: str) -> Array:
    """Casts to the dtype `name`. Raises InvalidArgumentError if that loses anything but float precision."""
    dtype = to_numpy_dtype(name)
    if array.dtype == dtype:
        return array
    allowed_kinds = (
        "b" if name == "bool" else "biu" if name in INTEGER_DTYPES else "biuf" if name in FLOAT_DTYPES else "biufc"
    )
    if (
        array.size
        and ("f" if array.dtype.kind == "V" and array.dtype.name in FLOAT_DTYPES else array.dtype.kind)
        not in allowed_kinds
    ):
        raise InvalidArgumentError(f"it contains {array.dtype} values such as {array.ravel()[:1].tolist()[0]!r:.60}")
    if not array.size:
        return np.empty(array.shape, dtype)
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    if np.count_nonzero(is_lost := cast != array if name in INTEGER_DTYPES else np.isinf(cast) != np.isinf(array)):
        raise InvalidArgumentError(f"it has the value {array[is_lost][0]}, which does not fit {name}")
    return cast


def _encode_texts(array: Array, dtype: str) -> Array:
    expected_type = str if dtype == "string" else (bytes, bytearray)
    encoded = np.empty(array.size, object)
    for index, cell in enumerate(array.flat):
        if cell is not None and not isinstance(cell, expected_type):
            raise InvalidArgumentError(f"it contains {type(cell).__name__} values such as {cell!r:.60}")
        try:
            encoded[index] = cell.encode() if isinstance(cell, str) else cell and bytes(cell)
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"it is not valid Unicode: {error}") from None
    return encoded.reshape(array.shape)


def _create_fixed_column(array: Array, dtype: str) -> NumericColumn | BinaryColumn:
    return (
        BinaryColumn.from_values(array.ravel().tolist()).reshape(*array.shape)
        if dtype in BINARY_DTYPES
        else NumericColumn(array)
    )


def _concat_arrays(arrays: Sequence[Array], dtype: str, dims: tuple[int, ...] = ()) -> NumericColumn | BinaryColumn:
    empty = np.empty((0, *dims), object if dtype in BINARY_DTYPES else to_numpy_dtype(dtype))
    return _create_fixed_column(np.concatenate([empty, *arrays]), dtype)


def _create_flat_list_column(arrays: Sequence[Array], dtype: str) -> ListColumn:
    flat = [array.ravel() for array in arrays]
    return ListColumn.from_counts(_get_lengths(flat), _concat_arrays(flat, dtype))


def _get_lengths(lists: Sequence[Any]) -> Array:
    return np.fromiter(map(len, lists), np.int64, len(lists))
