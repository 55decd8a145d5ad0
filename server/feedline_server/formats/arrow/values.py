"""Converts an Arrow array to a column. Integers never pass through floats."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, ColumnType, PhysicalLayout
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn
from feedline_server.columnar.layout import as_leaf, rearrange_leaf
from feedline_server.formats.arrow.extensions import TensorLayout


def is_list(arrow_type: pa.DataType) -> bool:
    list_types = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    return isinstance(arrow_type, list_types)


def get_stored_type(arrow_type: pa.DataType) -> pa.DataType:
    """Returns the type that `unwrap_array` gives an array of `arrow_type`."""
    if isinstance(arrow_type, pa.BaseExtensionType):
        return get_stored_type(arrow_type.storage_type)
    if pa.types.is_dictionary(arrow_type) or pa.types.is_run_end_encoded(arrow_type):
        return get_stored_type(arrow_type.value_type)
    return (
        pa.list_(pa.struct([arrow_type.key_field, arrow_type.item_field]))
        if pa.types.is_map(arrow_type)
        else arrow_type
    )


def unwrap_array(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return unwrap_array(array.storage)
    if pa.types.is_dictionary(array.type):
        return unwrap_array(_take_values(array.dictionary, array.indices))
    if pa.types.is_run_end_encoded(array.type):
        return unwrap_array(pc.run_end_decode(array))
    return array.cast(get_stored_type(array.type)) if pa.types.is_map(array.type) else array


def _take_values(array: pa.Array, indices: pa.Array) -> pa.Array:
    """Arrow cannot take from string and binary views, which Polars writes."""
    return array.cast(_replace_views(array.type)).take(indices)


def _replace_views(arrow_type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_replace_views(field.type)) for field in arrow_type])
    if isinstance(arrow_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(
        arrow_type
    ):
        field = arrow_type.value_field.with_type(_replace_views(arrow_type.value_type))
        return (
            pa.list_(field, arrow_type.list_size) if pa.types.is_fixed_size_list(arrow_type) else pa.large_list(field)
        )
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(arrow_type) else arrow_type


class MissingValueError(InvalidArgumentError):
    def __init__(self, row: int, message: str = "") -> None:
        super().__init__(message)
        self.row = row


def _build_arrow_type(column_type: ColumnType) -> pa.DataType:
    arrow_type = pa.large_binary() if column_type.dtype == "bytes" else pa.type_for_alias(column_type.dtype)
    for size in reversed(column_type.shape or ()):
        arrow_type = pa.list_(arrow_type, -1 if size is None else size)
    return arrow_type


def convert_array(
    array: pa.Array, path: Sequence[str], column_type: ColumnType, fill_value: int | None, tensor: TensorLayout | None
) -> Column:
    array = unwrap_array(array)
    if pa.types.is_null(array.type):
        return convert_array(pa.nulls(len(array), _build_arrow_type(column_type)), (), column_type, fill_value, None)
    if pa.types.is_struct(array.type) and path:
        index = array.type.get_field_index(path[0])
        field = pa.nulls(len(array)) if index < 0 else pc.struct_field(array, [index])
        return convert_array(field, path[1:], column_type, fill_value, tensor)
    if is_list(array.type) != bool(column_type.shape):
        raise InvalidArgumentError(f"{array.type} is nested differently in another file; read the files separately")
    if tensor and tensor.permutation and column_type.shape == tensor.shape:
        flat = as_leaf(
            convert_array(array, path, column_type.with_shape((math.prod(column_type.dims),)), fill_value, None)
        )
        stored = flat.reshape(len(array), *(column_type.dims[axis] for axis in np.argsort(tensor.permutation)))
        axes = [0, *(axis + 1 for axis in tensor.permutation)]
        return rearrange_leaf(stored, lambda values: np.ascontiguousarray(values.transpose(axes)))
    if not column_type.shape:
        return (
            convert_binary_array(array, column_type)
            if column_type.dtype in BINARY_DTYPES
            else _convert_numeric_array(array, column_type, fill_value)
        )
    if column_type.shape[0] is not None and not pa.types.is_fixed_size_list(array.type):
        array = array.cast(pa.list_(array.type.value_field, column_type.shape[0]))
    if pa.types.is_fixed_size_list(array.type):
        # Unlike flatten(), this keeps the slots of null lists, as null values.
        size = array.type.list_size
        offsets = np.arange(len(array) + 1) * size
        items = array.values.slice(array.offset * size, len(array) * size)
        if array.null_count:
            is_null = np.repeat(array.is_null().to_numpy(zero_copy_only=False), size)
            items = _take_values(items, pa.array(np.arange(len(items)), mask=is_null))
    else:
        counts = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets, items = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), array.flatten()
    try:
        column = convert_array(items, path, column_type.item_type, fill_value, tensor)
    except MissingValueError as error:
        raise MissingValueError(int(np.searchsorted(offsets, error.row, side="right")) - 1) from None
    if column_type.physical_layout is PhysicalLayout.LIST:
        return ListColumn(offsets, column)
    assert isinstance(column, NumericColumn | BinaryColumn)
    return column.reshape(len(array), *column_type.dims)


def _convert_numeric_array(array: pa.Array, column_type: ColumnType, fill_value: int | None) -> NumericColumn:
    if pa.types.is_temporal(array.type):
        array = array.view(pa.type_for_alias(column_type.dtype))
    if array.null_count and column_type.dtype not in FLOAT_DTYPES:
        if fill_value is None:
            raise MissingValueError(pc.index(array.is_null(), True).as_py())
        array = array.fill_null(pa.scalar(fill_value).cast(array.type))
    return NumericColumn(array.to_numpy(zero_copy_only=False))


def convert_binary_array(array: pa.Array, column_type: ColumnType) -> BinaryColumn:
    array = array.cast(pa.large_string() if column_type.dtype == "string" else pa.large_binary())
    if column_type.dtype == "string":
        array.validate(full=True)
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer or bytes(8), np.int64)[array.offset : array.offset + len(array) + 1]
    lengths = np.diff(offsets)
    if array.null_count:
        lengths[array.is_null().to_numpy(zero_copy_only=False)] = -1
    return BinaryColumn(offsets[:-1], lengths, np.frombuffer(data or b"", np.uint8))
