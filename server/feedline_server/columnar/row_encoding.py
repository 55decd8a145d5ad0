"""Encodes rows as byte strings that are equal exactly when the rows are equal, and hashes those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn, TensorColumn
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, UInt64, UInt64Array, kernel
from feedline_server.kernels.memory import append_bytes, as_bytes, copy_ranges, load_word
from feedline_server.kernels.random import mix64


class EncodedRows(NamedTuple):
    """Row i is `data[offsets[i] : offsets[i + 1]]`."""

    offsets: Int64Array
    data: ByteArray


def encode_rows(columns: Sequence[Column]) -> EncodedRows:
    """Every value of variable size is preceded by its size, so no encoded row is a prefix of a different one."""
    return _concat_fields([_encode_column(column) for column in columns])


def _encode_column(column: Column) -> EncodedRows:
    if isinstance(column, NumericColumn):
        row_bytes = column.nbytes // max(len(column), 1)
        return EncodedRows(np.arange(len(column) + 1) * row_bytes, as_bytes(column.values))
    if isinstance(column, TensorColumn):
        return encode_rows(column.components)
    if isinstance(column, ListColumn):
        items = _encode_column(column.items)
        values = EncodedRows(items.offsets[column.offsets], items.data)
        return _concat_fields([_encode_column(NumericColumn(column.counts)), values])
    assert isinstance(column, BinaryColumn)
    if column.lengths.ndim == 1:
        offsets = lengths_to_offsets(np.maximum(column.lengths, 0) + 8)
        data = np.empty(offsets[-1], np.uint8)
        _encode_strings(np.ascontiguousarray(column.starts), as_bytes(column.lengths), column.data, offsets, data)
        return EncodedRows(offsets, data)
    sizes = np.maximum(column.lengths, 0).sum(axis=tuple(range(1, column.lengths.ndim)))
    values = EncodedRows(lengths_to_offsets(sizes), column.concat_values())
    return _concat_fields([_encode_column(NumericColumn(column.lengths)), values])


def _concat_fields(fields: Sequence[EncodedRows]) -> EncodedRows:
    """Concatenates the fields row by row."""
    if len(fields) == 1:
        return fields[0]
    field_starts = lengths_to_offsets(np.array([len(field.data) for field in fields]))[:-1]
    starts = np.column_stack([field.offsets[:-1] for field in fields]) + field_starts
    sizes = np.column_stack([np.diff(field.offsets) for field in fields])
    data = copy_ranges(np.concatenate([field.data for field in fields]), starts.ravel(), sizes.ravel())
    return EncodedRows(lengths_to_offsets(sizes.sum(axis=1)), data)


@kernel
def _encode_strings(
    starts: Int64Array, length_bytes: ByteArray, data: ByteArray, out_offsets: Int64Array, out: OutByteArray
) -> None:
    for row in range(len(starts)):
        append_bytes(length_bytes, 8 * row, out, out_offsets[row], 8)
        append_bytes(data, starts[row], out, out_offsets[row] + 8, out_offsets[row + 1] - out_offsets[row] - 8)


@kernel
def hash_encoded_rows(offsets: Int64Array, data: ByteArray, salt: UInt64) -> UInt64Array:
    hashes = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(hashes)):
        start, stop = offsets[row], offsets[row + 1]
        state = salt + np.uint64(stop - start)
        for offset in range(start, stop, 8):
            state = mix64(state ^ load_word(data, offset, stop))
        hashes[row] = state
    return hashes
