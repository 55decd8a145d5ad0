"""Converts arrays to the Tensor messages of a spec."""

from typing import Any

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import DTYPES, Array
from feedline.v1.tensor_pb2 import Tensor


def to_tensor(value: Any, name: str = "", *, description: str) -> Tensor:
    """Converts `value`, which is any array-like. `description` identifies it in error messages."""
    array = _as_array(value, description)
    if array.ndim == 0:
        raise InvalidArgumentError(f"{description} is a scalar; it needs a first dimension to be sliced along")
    tensor = Tensor(name=name, shape=array.shape)
    if array.dtype.kind in "OSUT":
        _write_strings(tensor, array, description)
    elif array.dtype.name in DTYPES:
        tensor.dtype = array.dtype.name
        tensor.data = (array.byteswap() if array.dtype.byteorder == ">" else array).tobytes()
    else:
        raise InvalidArgumentError(f"{description} has dtype {array.dtype}; use one of {', '.join(DTYPES)}")
    return tensor


def _as_array(value: Any, description: str) -> Array:
    if np.ma.is_masked(value):
        raise InvalidArgumentError(f"{description} has masked values; fill them first, with .filled()")
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidArgumentError(
            f"{description} has rows of unequal length; pad them, or read them from a Parquet list column"
        ) from None
    if not isinstance(value, list | tuple) or array.dtype.kind not in "SUf":
        return array
    # NumPy's conversion of a list drops trailing NULs, and turns the largest integers into floats.
    items = np.array(value, dtype=object)
    if array.dtype.kind != "f":
        return items
    if items.size and all(isinstance(item, int) for item in items.flat):
        if items.min() < 0:
            raise InvalidArgumentError(f"{description} has integers that fit neither int64 nor uint64")
        return items.astype(np.uint64)
    return array


def _write_strings(tensor: Tensor, array: Array, description: str) -> None:
    items = array.ravel().tolist()
    non_null_items = [item for item in items if item is not None]
    tensor.missing.extend(index for index, item in enumerate(items) if item is None)
    if array.dtype.kind != "S" and all(isinstance(item, str) for item in non_null_items):
        tensor.dtype = "string"
        tensor.strings.extend(item or "" for item in items)
    elif all(isinstance(item, bytes) for item in non_null_items):
        tensor.dtype = "bytes"
        tensor.blobs.extend(item or b"" for item in items)
    else:
        type_names = ", ".join(sorted({type(item).__name__ for item in items}))
        raise InvalidArgumentError(
            f"{description} holds {type_names}; a column is all str, all bytes or a numeric array"
        )
