"""Converts between columns and records. A record has all of one row's segments, so one read returns the row."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Array
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn, TensorColumn
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.memory import as_bytes, copy_ranges
from feedline_server.kernels.placement import allocate_bytes
from feedline_server.operators.cache.segments import (
    MAX_SEGMENT_HEADER_BYTES,
    count_decoded_bytes,
    decode_segments,
    encode_segments,
)


class Records(NamedTuple):
    """Record i is `data[offsets[i] : offsets[i + 1]]`."""

    data: ByteArray
    offsets: Int64Array


def encode_records(columns: Iterable[Column], row_count: int) -> Records:
    """A row's record depends only on its values, and not on the other rows."""
    buffers = [buffer for column in columns for buffer in _split_buffers(column, np.arange(row_count + 1))]
    segments = np.empty(sum(values.nbytes + MAX_SEGMENT_HEADER_BYTES * row_count for values, _ in buffers), np.uint8)
    offsets, start = np.empty((row_count + 1, len(buffers)), np.int64), 0
    for index, (values, item_offsets) in enumerate(buffers):
        integer_bytes = values.itemsize if values.dtype.kind in "iu" else 0
        byte_offsets = item_offsets * values.itemsize
        offsets[:, index] = start + encode_segments(as_bytes(values), byte_offsets, integer_bytes, segments[start:])
        start = int(offsets[-1, index])
    sizes = np.diff(offsets, axis=0)
    return Records(copy_ranges(segments, offsets[:-1].ravel(), sizes.ravel()), lengths_to_offsets(sizes.sum(axis=1)))


def decode_buffers(data: ByteArray, starts: Int64Array) -> Iterator[ByteArray]:
    """Yields one buffer after another for the records at `starts`, as `column_from_buffers` consumes them."""
    positions = starts.copy()
    while True:
        buffer = allocate_bytes(count_decoded_bytes(data, positions))
        decode_segments(data, positions, buffer)
        yield buffer


def _split_buffers(column: Column, offsets: Int64Array) -> Iterator[tuple[Array, Int64Array]]:
    """Yields each of `column.get_buffers()`, with the index in it at which each of the rows `offsets` begins."""
    match column:
        case NumericColumn():
            yield column.values.ravel(), offsets * math.prod(column.shape[1:])
        case BinaryColumn():
            lengths, data = column.get_buffers()
            yield lengths, (value_offsets := offsets * math.prod(column.shape[1:]))
            yield data, lengths_to_offsets(np.maximum(lengths, 0))[value_offsets]
        case ListColumn():
            yield column.counts, offsets
            yield from _split_buffers(column.items, column.offsets[offsets])
        case _:
            assert isinstance(column, TensorColumn)
            for component in column.components:
                yield from _split_buffers(component, offsets)
