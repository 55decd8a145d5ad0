"""Conversions of Tensor messages and NumPy arrays to columns."""

import hashlib
import math

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import (
    BINARY_DTYPES,
    DTYPES,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    Array,
    ColumnType,
    format_shape,
    to_numpy_dtype,
)
from feedline.v1.tensor_pb2 import Tensor
from feedline_server.columnar.columns import BinaryColumn, NumericColumn
from feedline_server.kernels.memory import as_bytes

#: Each value field's default dtype, and the dtypes that it can hold.
_VALUE_FIELDS = {
    "data": ("", tuple(dtype for dtype in DTYPES if dtype not in BINARY_DTYPES)),
    "ints": ("int64", INTEGER_DTYPES + FLOAT_DTYPES),
    "uints": ("uint64", INTEGER_DTYPES + FLOAT_DTYPES),
    "floats": ("float64", FLOAT_DTYPES),
    "bools": ("bool", ("bool",)),
    "strings": ("string", ("string",)),
    "blobs": ("bytes", ("bytes",)),
}
_MAX_RANK = 32


def read_tensor(tensor: Tensor, label: str) -> tuple[ColumnType, NumericColumn | BinaryColumn]:
    """Returns the row type, and a column whose rows are the first dimension. `label` names `tensor` in errors."""
    fields = [field.name for field, _ in tensor.ListFields() if field.name in _VALUE_FIELDS]
    if len(fields) > 1:
        raise InvalidArgumentError(f"{label} has values in both {fields[0]} and {fields[1]}; use one field")
    default_dtype, allowed_dtypes = _VALUE_FIELDS[fields[0]] if fields else ("int64", DTYPES)
    dtype = tensor.dtype or default_dtype
    if dtype not in allowed_dtypes:
        raise InvalidArgumentError(
            f"{label} has dtype {dtype!r}; for its values it must be one of {', '.join(allowed_dtypes)}"
        )
    flat = (
        _read_binary_values(tensor, label)
        if dtype in BINARY_DTYPES
        else NumericColumn(_read_numeric_values(tensor, fields, dtype, label))
    )
    shape = tuple(tensor.shape) or (len(flat),)
    if min(shape) < 0 or math.prod(shape) != len(flat):
        raise InvalidArgumentError(f"{label} has shape {format_shape(shape)} but {len(flat)} values")
    if len(shape) > _MAX_RANK or math.prod(filter(None, shape)) >= 2**56:
        raise InvalidArgumentError(f"{label} has shape {format_shape(shape)}, which is too large for an array")
    return ColumnType(dtype, shape[1:]), flat.reshape(*shape)


def _read_binary_values(tensor: Tensor, label: str) -> BinaryColumn:
    values: list[bytes | None] = [*tensor.blobs, *(text.encode() for text in tensor.strings)]
    for index in tensor.missing:
        if not 0 <= index < len(values):
            raise InvalidArgumentError(f"{label} lists {index} as missing but has {len(values)} values")
        values[index] = None
    return BinaryColumn.from_values(values)


def _read_numeric_values(tensor: Tensor, fields: list[str], dtype_name: str, label: str) -> Array:
    dtype = to_numpy_dtype(dtype_name)
    if tensor.missing:
        raise InvalidArgumentError(f"{label} is {dtype_name}; only strings and bytes can be missing")
    if fields in ([], ["data"]):
        data = tensor.data
        if len(data) % dtype.itemsize:
            raise InvalidArgumentError(
                f"{label} has {len(data)} bytes of data, which is not a whole number of {dtype_name} values"
            )
        return np.frombuffer(data, np.uint8) != 0 if dtype_name == "bool" else np.frombuffer(data, dtype)
    original = np.array(getattr(tensor, fields[0]), _VALUE_FIELDS[fields[0]][0])
    with np.errstate(over="ignore"):
        values = original.astype(dtype)
    is_lossy = np.isinf(values) != np.isinf(original) if dtype_name in FLOAT_DTYPES else values != original
    if is_lossy.any():
        raise InvalidArgumentError(f"{label} has the value {original[is_lossy][0]}, which does not fit {dtype_name}")
    return values


def make_canonical_tensor(name: str, column_type: ColumnType, column: NumericColumn | BinaryColumn) -> Tensor:
    """Returns the tensor's form for the fingerprint, which does not depend on the field that held its values."""
    hasher = hashlib.sha256()
    for buffer in column.get_buffers():
        hasher.update(as_bytes(buffer).data)
    return Tensor(name=name, dtype=column_type.dtype, shape=column.shape, data=hasher.digest())


def get_dtype_name(dtype: np.dtype[np.generic], label: str) -> str:
    """Returns Feedline's name for `dtype`. Raises InvalidArgumentError, with `label`, if it is unsupported."""
    name = {"S": "bytes", "U": "string"}.get(dtype.kind, dtype.name)
    if name not in DTYPES:
        hint = "; objects are pickles, which are never loaded" if dtype.hasobject else ""
        raise InvalidArgumentError(
            f"{label} has dtype {dtype}, which is unsupported{hint}. Save it as numbers, bytes or str"
        )
    return name


def column_from_array(array: Array) -> NumericColumn | BinaryColumn:
    """`array` must have a dtype that `get_dtype_name` accepts."""
    if array.dtype.kind not in "SU":
        return NumericColumn(np.ascontiguousarray(array, array.dtype.newbyteorder("=")))
    values = array.ravel().tolist()
    try:
        return BinaryColumn.from_values(
            values if array.dtype.kind == "S" else [value.encode() for value in values]
        ).reshape(*array.shape)
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"the string {error.object!a:.80} has a surrogate, which is unsupported; save the array as bytes"
        ) from None
