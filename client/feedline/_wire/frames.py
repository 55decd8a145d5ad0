"""Decodes frames into elements. Numeric arrays are views of the frame's buffer, unless they were sent downcast."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise, repeat, starmap
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from feedline._wire.strings import StringDecoder
from feedline._wire.values import Element, Ragged, Sparse
from feedline.schema import BINARY_DTYPES, Array, ColumnType, PhysicalLayout, Schema, to_numpy_dtype
from feedline.v1.service_pb2 import Frame

ALIGNMENT = 64

type Allocate = Callable[[int], Array]


def allocate_aligned(size: int) -> Array:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def align_size[Size: (int, Array)](size: Size) -> Size:
    """Returns `size` rounded up to the alignment, which is the space that a buffer occupies in a frame."""
    aligned_size: Size = size + -size % ALIGNMENT
    return aligned_size


def split_buffers(data: Array, sizes: Iterable[int]) -> Iterator[Array]:
    start = 0
    for size in sizes:
        yield data[start : start + size]
        start += align_size(size)


def lengths_to_offsets(lengths: Array) -> Array:
    """Returns the start offset of each list, followed by the end offset of the last one."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class _BufferReader:
    """Reads a frame's buffers in order."""

    def __init__(self, frame: Frame, data: Array, allocate: Allocate) -> None:
        self._allocate = allocate
        self._buffers, self._widths = split_buffers(data, frame.buffers), iter(frame.widths)
        self._cached_lengths, self._cached_offsets = b"", ([0], False)

    def read_encoded(self, dtype: DTypeLike) -> Array:
        buffer, width = next(self._buffers), next(self._widths, 0)
        return buffer.view(f"<u{width}" if width else dtype)

    def read_array(self, dtype: DTypeLike) -> Array:
        encoded = self.read_encoded(dtype)
        if encoded.dtype == dtype:
            return encoded
        widened = self.allocate_array(len(encoded), dtype)
        widened[:] = encoded
        return widened

    def read_strings(self, column: ColumnType) -> StringDecoder:
        return StringDecoder(self.read_encoded(np.int64), self.read_array(np.uint8), column.dtype == "string")

    def read_offsets(self) -> tuple[list[int], bool]:
        """Returns the next list offsets, and whether all lengths are equal. Cached, since columns often share them."""
        lengths = self.read_array(np.int64)
        if (key := lengths.tobytes()) != self._cached_lengths:
            self._cached_lengths, self._cached_offsets = (
                key,
                (lengths_to_offsets(lengths).tolist(), bool((lengths == lengths[0]).all())),
            )
        return self._cached_offsets

    def allocate_array(self, count: int, dtype: DTypeLike) -> Array:
        return self._allocate(count * np.dtype(dtype).itemsize).view(dtype)


def decode_frame(
    schema: Schema, frame: Frame, data: Array, allocate: Allocate = allocate_aligned, start: int = 0
) -> Iterator[Element]:
    """Returns the elements in `data` from index `start` on. Downcast integers are widened into `allocate(size)`."""
    count, buffers, unstacked_columns = frame.elements, _BufferReader(frame, data, allocate), set(frame.rows_apart)
    columns = [
        _decode_sparse_batches(column, buffers)
        if name in unstacked_columns
        else _decode_elements(column, count, buffers)
        for name, column in schema.items()
    ]
    if start:
        columns = [
            values[start:] if isinstance(values, np.ndarray) else islice(values, start, None) for values in columns
        ]
    if len(columns) == 1:
        (name,) = schema
        return ({name: value} for value in columns[0])
    return map(dict, map(zip, repeat(tuple(schema)), zip(*columns, strict=True)))


def _decode_elements(column: ColumnType, count: int, buffers: _BufferReader) -> Iterable[Any]:
    layout = column.physical_layout
    if layout is PhysicalLayout.FIXED:
        if column.dtype in BINARY_DTYPES and column.dims:
            decoder = buffers.read_strings(column)
            slices = decoder.decode_slices((np.arange(count + 1) * math.prod(column.dims)).tolist())
            return (
                (values.reshape(column.dims) for values in slices)
                if slices
                else decoder.decode_all().reshape(count, *column.dims)
            )
        return cast(Array, _decode_array(column, count, buffers))
    if layout is PhysicalLayout.LIST:
        return _decode_lists(column.item_type, buffers)
    children = zip(*[_decode_elements(child_type, count, buffers) for child_type in column.child_types], strict=True)
    if layout is PhysicalLayout.VARIABLE_SHAPE:
        return (values.reshape(dims) if len(dims) else values[0] for dims, values in children)
    return (
        Sparse(indices.reshape(len(values), len(dims)), values, tuple(dims.tolist()))
        for dims, values, indices in children
    )


def _decode_lists(item_type: ColumnType, buffers: _BufferReader) -> Iterable[Any]:
    offsets, has_equal_lengths = buffers.read_offsets()
    if item_type.dtype in BINARY_DTYPES and item_type.shape == ():
        if slices := (decoder := buffers.read_strings(item_type)).decode_slices(offsets):
            return slices
        items: Array | Ragged = decoder.decode_all()
    else:
        items = _decode_array(item_type, offsets[-1], buffers)
    if has_equal_lengths and not isinstance(items, Ragged):
        return items.reshape(len(offsets) - 1, offsets[1], *items.shape[1:])
    # Lazy, because creating a list of so many slices at once would trigger the garbage collector.
    return map(items.__getitem__, starmap(slice, pairwise(offsets)))


def _decode_sparse_batches(column: ColumnType, buffers: _BufferReader) -> Iterable[Sparse]:
    """Decodes sparse batches that were sent as unstacked rows of one shape, and adds the row indices."""
    sizes, dims = buffers.read_array(np.int64), column.item_type.dims
    bounds = lengths_to_offsets(sizes)
    for _ in range(2):  # Skip each row's rank and dimensions, which are known from the schema.
        buffers.read_encoded(np.int64)
    lengths = buffers.read_array(np.int64)
    offsets = lengths_to_offsets(lengths)
    values = _decode_array(ColumnType(column.dtype), int(offsets[-1]), buffers)
    assert not isinstance(values, Ragged)
    buffers.read_encoded(np.int64)
    indices = buffers.allocate_array(len(values) * (1 + len(dims)), np.int64).reshape(len(values), 1 + len(dims))
    indices[:, 1:] = buffers.read_encoded(np.int64).reshape(len(values), len(dims))
    row_indices = (np.arange(bounds[-1]) - np.repeat(bounds[:-1], sizes)).astype(np.min_scalar_type(sizes.max()))
    indices[:, 0] = np.repeat(row_indices, lengths)
    batches = zip(sizes.tolist(), pairwise(offsets[bounds].tolist()), strict=True)
    return (Sparse(indices[start:stop], values[start:stop], (size, *dims)) for size, (start, stop) in batches)


def _decode_array(column: ColumnType, count: int, buffers: _BufferReader) -> Array | Ragged:
    if column.physical_layout is PhysicalLayout.LIST:
        offsets = lengths_to_offsets(buffers.read_array(np.int64))
        return Ragged(_decode_array(column.item_type, int(offsets[-1]), buffers), offsets)
    flat = (
        buffers.read_strings(column).decode_all()
        if column.dtype in BINARY_DTYPES
        else buffers.read_array(to_numpy_dtype(column.dtype))
    )
    return flat.reshape(count, *column.dims)
