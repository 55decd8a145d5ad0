"""Conversions between leaf columns and flat Arrow arrays."""

import numpy as np
import pyarrow as pa

from feedline._wire.frames import lengths_to_offsets
from feedline_server.columnar.columns import BinaryColumn, NumericColumn
from feedline_server.columnar.layout import LeafColumn


def to_arrow(leaf: LeafColumn, dtype: str = "bytes") -> pa.Array:
    if isinstance(leaf, NumericColumn):
        return pa.array(leaf.values.ravel())
    lengths = leaf.lengths.ravel()
    is_valid = lengths >= 0
    validity = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    buffers = [validity, pa.py_buffer(lengths_to_offsets(np.maximum(lengths, 0))), pa.py_buffer(leaf.concat_values())]
    return pa.Array.from_buffers(pa.large_string() if dtype == "string" else pa.large_binary(), len(lengths), buffers)


def from_arrow(array: pa.Array) -> LeafColumn:
    """`array` must hold numbers, large strings or large binaries."""
    if pa.types.is_primitive(array.type):
        return NumericColumn(array.to_numpy(zero_copy_only=False))
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer or bytes(8), np.int64, len(array) + 1, 8 * array.offset)
    lengths = np.where(array.is_valid().to_numpy(zero_copy_only=False), np.diff(offsets), -1)
    return BinaryColumn(offsets[:-1], lengths, np.frombuffer(data or b"", np.uint8))
