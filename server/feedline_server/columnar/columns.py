"""Columns: many rows of one type, in a few buffers. A column type's physical layout decides the class.

Columns are immutable, so they can share memory freely.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import BINARY_DTYPES, Array, ColumnType, PhysicalLayout, to_numpy_dtype
from feedline_server.columnar.binary_concat_buffer import BinaryChunk, BinaryConcatBuffer, slice_chunks
from feedline_server.columnar.chunked_buffer import ChunkedBuffer, should_keep_chunks
from feedline_server.columnar.gather_buffer import GatherBuffer, has_resident_source, has_wide_rows
from feedline_server.columnar.lazy_buffer import LazyArray, LazyBuffer
from feedline_server.columnar.sequence_buffer import SequenceBuffer
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.memory import are_ranges_adjacent, copy_ranges

#: The rows of an array this large miss the CPU cache, and NumPy's `take` does not prefetch them.
_MIN_PREFETCHED_BYTES = 16 << 20
#: A concatenation of strings may retain buffers of this many times its size.
_MAX_RETENTION_RATIO = 4


class Column(ABC):
    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the rows themselves, not of any larger buffer that they are part of."""

    @abstractmethod
    def slice(self, start: int, stop: int) -> Self: ...

    @abstractmethod
    def take(self, indices: Int64Array) -> Self: ...

    @abstractmethod
    def take_ranges(self, starts: Int64Array, counts: Int64Array) -> Self:
        """Returns the concatenation of the `counts[i]` rows from each `starts[i]`."""

    @classmethod
    @abstractmethod
    def concat(cls, columns: Sequence[Self]) -> Self: ...

    @abstractmethod
    def compact(self) -> Self:
        """Returns the same rows without references to larger buffers."""

    @abstractmethod
    def get_buffers(self) -> list[Array]:
        """Returns the wire format as flat arrays. Concatenating two columns concatenates their buffers pairwise."""

    @property
    def is_resident(self) -> bool:
        """Whether it only references rows that stay in memory anyway."""
        return False

    def get_lazy_buffers(self) -> list[Array | LazyBuffer]:
        """Like `get_buffers`, but leaves lazy buffers unmaterialized."""
        return [*self.get_buffers()]


class NumericColumn(Column):
    """Numbers of one shape: `values` is [rows, *shape].

    A lazy array is materialized when `values` is first read, so never for a column that only passes through.
    """

    __slots__ = ("_array",)

    def __init__(self, values: Array | LazyArray) -> None:
        self._array = values

    @classmethod
    def from_sequences(cls, offsets: Int64Array, firsts: Int64Array, steps: Int64Array, shape: tuple[int, ...]) -> Self:
        """int32 runs: run i spans the flat indices `offsets[i]` to `offsets[i + 1]`, from `firsts[i]` by `steps[i]`."""
        return cls(SequenceBuffer(offsets, firsts, steps, shape))

    @property
    def values(self) -> Array:
        if isinstance(array := self._array, LazyArray):
            array = self._array = array.materialize()
        return array

    def __reduce__(self) -> tuple[type[Self], tuple[Array]]:
        return type(self), (self.values,)

    def __len__(self) -> int:
        return len(self._array)

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    def reshape(self, *shape: int) -> Self:
        return type(self)(self._array.reshape(shape))

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self._array[start:stop])

    def take(self, indices: Int64Array) -> Self:
        if isinstance(array := self._array, GatherBuffer):
            stays_lazy = array.is_source_resident or 2 * len(indices) >= len(self)
            return type(self)(array[indices] if stays_lazy else array[indices].materialize())
        array = self.values
        needs_prefetch = array.ndim > 1 and array.nbytes >= _MIN_PREFETCHED_BYTES and array.flags.c_contiguous
        if needs_prefetch or has_wide_rows(array):
            return type(self)(GatherBuffer([array], indices, is_source_resident=False).materialize())
        return type(self)(array.take(indices, axis=0))

    def take_ranges(self, starts: Int64Array, counts: Int64Array) -> Self:
        return type(self)(copy_ranges(self.values, starts, counts))

    @classmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        arrays: list[Any] = [column._array for column in columns]
        if isinstance(arrays[0], SequenceBuffer) and all(isinstance(array, SequenceBuffer) for array in arrays):
            return cls(SequenceBuffer.concat(arrays))
        if len(arrays[0].shape) > 1 and (gather_buffer := GatherBuffer.concat(arrays)):
            return cls(gather_buffer)
        arrays = [array if isinstance(array := column._array, ChunkedBuffer) else column.values for column in columns]
        return cls(ChunkedBuffer.concat(arrays))

    def compact(self) -> Self:
        if isinstance(array := self._array, LazyArray):
            return type(self)(array.materialize())
        return self if array.flags.owndata else type(self)(array.copy())

    def get_buffers(self) -> list[Array]:
        return [self.values.ravel()]

    @property
    def is_resident(self) -> bool:
        return has_resident_source(self._array)

    def get_lazy_buffers(self) -> list[Array | LazyBuffer]:
        return [array if isinstance(array := self._array, LazyArray) else array.ravel()]


class BinaryColumn(Column):
    """Bytes or UTF-8 strings of one shape. Each value is a range of `data`; a length of -1 marks a missing value.

    `starts` and `lengths` are [rows, *shape]. The ranges may be anywhere in `data`, so `take` copies no values.
    After `concat` they may be in several chunks, until `starts` or `data` is first read.
    """

    __slots__ = ("_chunks", "lengths")

    def __init__(self, starts: Int64Array, lengths: Int64Array, data: ByteArray) -> None:
        self._chunks, self.lengths = [BinaryChunk(starts, lengths, data)], lengths

    @classmethod
    def from_chunks(cls, chunks: list[BinaryChunk], lengths: Int64Array) -> Self:
        """`chunks` are flat. `lengths` are those of all chunks together, in the column's shape."""
        if len(chunks) == 1:
            return cls(chunks[0].starts.reshape(lengths.shape), lengths, chunks[0].data)
        column = cls.__new__(cls)
        column._chunks, column.lengths = chunks, lengths
        return column

    @classmethod
    def from_lengths(cls, lengths: Int64Array, data: ByteArray) -> Self:
        """For values that are consecutive in `data`."""
        return cls(lengths_to_offsets(np.maximum(lengths.ravel(), 0))[:-1].reshape(lengths.shape), lengths, data)

    @classmethod
    def from_values(cls, values: Sequence[bytes | None]) -> Self:
        lengths = np.fromiter((-1 if value is None else len(value) for value in values), np.int64, len(values))
        return cls.from_lengths(lengths, np.frombuffer(b"".join(filter(None, values)), np.uint8))

    @property
    def chunks(self) -> list[BinaryChunk]:
        """The chunks, flattened."""
        return [BinaryChunk(starts.ravel(), lengths.ravel(), data) for starts, lengths, data in self._chunks]

    @property
    def starts(self) -> Int64Array:
        return self._merge_chunks().starts

    @property
    def data(self) -> ByteArray:
        return self._merge_chunks().data

    def _merge_chunks(self) -> BinaryChunk:
        if len(self._chunks) > 1:
            self._chunks = [BinaryConcatBuffer(self.chunks, self.lengths).to_chunk()]
        return self._chunks[0]

    def __reduce__(self) -> tuple[type[Self], tuple[Int64Array, Int64Array, ByteArray]]:
        return type(self), (*self._merge_chunks(),)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return int(self.lengths.sum()) + 2 * self.lengths.nbytes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lengths.shape

    def reshape(self, *shape: int) -> Self:
        return self.from_chunks(self.chunks, self.lengths.reshape(shape))

    def slice(self, start: int, stop: int) -> Self:
        if len(self._chunks) == 1:
            return type(self)(self.starts[start:stop], self.lengths[start:stop], self.data)
        row_length = math.prod(self.shape[1:])
        chunks = slice_chunks(self.chunks, start * row_length, stop * row_length)
        return self.from_chunks(chunks, self.lengths[start:stop])

    def take(self, indices: Int64Array) -> Self:
        return type(self)(self.starts.take(indices, axis=0), self.lengths.take(indices, axis=0), self.data)

    def take_ranges(self, starts: Int64Array, counts: Int64Array) -> Self:
        return type(self)(
            copy_ranges(self.starts, starts, counts), copy_ranges(self.lengths, starts, counts), self.data
        )

    @classmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        lengths = np.concatenate([column.lengths for column in columns])
        chunks = [chunk for column in columns for chunk in column.chunks]
        buffer = BinaryConcatBuffer(chunks, lengths)
        max_retained_bytes = _MAX_RETENTION_RATIO * buffer.nbytes
        if should_keep_chunks(len(chunks), buffer.nbytes) and sum(map(len, buffer.sources)) <= max_retained_bytes:
            return cls.from_chunks(chunks, lengths)
        return cls(*buffer.to_chunk())

    def compact(self) -> Self:
        return type(self)(*BinaryConcatBuffer(self.chunks, self.lengths.copy()).to_chunk())

    def concat_values(self) -> ByteArray:
        """Returns the concatenation of all values, as a view if they are already consecutive."""
        return data.materialize() if isinstance(data := self._concat_lazily(), LazyBuffer) else data

    def _concat_lazily(self) -> ByteArray | BinaryConcatBuffer:
        if len(self._chunks) == 1:
            starts, counts = self.starts.ravel(), np.maximum(self.lengths.ravel(), 0)
            if len(starts) and are_ranges_adjacent(starts, counts):
                return self.data[starts[0] : starts[-1] + counts[-1]]
        return BinaryConcatBuffer(self.chunks, self.lengths)

    def get_buffers(self) -> list[Array]:
        return [self.lengths.ravel(), self.concat_values()]

    def get_lazy_buffers(self) -> list[Array | LazyBuffer]:
        return [self.lengths.ravel(), self._concat_lazily()]


class ListColumn(Column):
    """Row i is `items[offsets[i] : offsets[i + 1]]`. The offsets run from 0 to the number of items."""

    __slots__ = ("items", "offsets")

    def __init__(self, offsets: Int64Array, items: Column) -> None:
        self.offsets, self.items = offsets, items

    @classmethod
    def from_counts(cls, counts: Int64Array, items: Column) -> Self:
        return cls(lengths_to_offsets(counts), items)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def nbytes(self) -> int:
        return 8 * len(self) + self.items.nbytes

    @property
    def counts(self) -> Int64Array:
        return self.offsets[1:] - self.offsets[:-1]

    def slice(self, start: int, stop: int) -> Self:
        offsets = self.offsets[start : stop + 1]
        return type(self)(offsets - offsets[0], self.items.slice(int(offsets[0]), int(offsets[-1])))

    def take(self, indices: Int64Array) -> Self:
        starts = self.offsets[indices]
        counts = self.offsets[indices + 1] - starts
        return self.from_counts(counts, self.items.take_ranges(starts, counts))

    def take_ranges(self, starts: Int64Array, counts: Int64Array) -> Self:
        lengths = copy_ranges(self.offsets, starts + 1, counts) - copy_ranges(self.offsets, starts, counts)
        item_starts = self.offsets[starts]
        item_counts = self.offsets[starts + counts] - item_starts
        return self.from_counts(lengths, self.items.take_ranges(item_starts, item_counts))

    @classmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        counts = np.concatenate([column.counts for column in columns])
        return cls.from_counts(counts, concat_columns([column.items for column in columns]))

    def compact(self) -> Self:
        return type(self)(self.offsets.copy(), self.items.compact())

    def get_buffers(self) -> list[Array]:
        return [self.counts, *self.items.get_buffers()]

    @property
    def is_resident(self) -> bool:
        return self.items.is_resident

    def get_lazy_buffers(self) -> list[Array | LazyBuffer]:
        return [self.counts, *self.items.get_lazy_buffers()]


class TensorColumn(Column):
    """Tensors of variable shape. The components are each row's dimensions, flat values and, if sparse, coordinates."""

    __slots__ = ("components",)

    def __init__(self, *components: ListColumn) -> None:
        self.components = components

    def __len__(self) -> int:
        return len(self.components[0])

    @property
    def nbytes(self) -> int:
        return sum(component.nbytes for component in self.components)

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(*(component.slice(start, stop) for component in self.components))

    def take(self, indices: Int64Array) -> Self:
        return type(self)(*(component.take(indices) for component in self.components))

    def take_ranges(self, starts: Int64Array, counts: Int64Array) -> Self:
        return type(self)(*(component.take_ranges(starts, counts) for component in self.components))

    @classmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        return cls(*map(ListColumn.concat, zip(*(column.components for column in columns), strict=True)))

    def compact(self) -> Self:
        return type(self)(*(component.compact() for component in self.components))

    def get_buffers(self) -> list[Array]:
        return [buffer for component in self.components for buffer in component.get_buffers()]

    def get_lazy_buffers(self) -> list[Array | LazyBuffer]:
        return [buffer for component in self.components for buffer in component.get_lazy_buffers()]


def concat_columns(columns: Sequence[Column]) -> Column:
    return type(columns[0]).concat(columns)


def get_numeric_values(column: Column) -> Array:
    """Returns the values of a column that is known from its type to be a NumericColumn."""
    assert isinstance(column, NumericColumn)
    return column.values


def make_uniform_lists(array: Array) -> ListColumn:
    """Converts a two-dimensional array to one list per row."""
    return ListColumn(np.arange(len(array) + 1) * array.shape[1], NumericColumn(array.reshape(-1)))


def column_from_buffers(column_type: ColumnType, row_count: int, buffers: Iterator[ByteArray]) -> Column:
    """The inverse of `Column.get_buffers`. Consumes only this column's buffers."""
    if column_type.physical_layout is PhysicalLayout.FIXED:
        shape = row_count, *column_type.dims
        if column_type.dtype in BINARY_DTYPES:
            return BinaryColumn.from_lengths(next(buffers).view(np.int64).reshape(shape), next(buffers))
        return NumericColumn(next(buffers).view(to_numpy_dtype(column_type.dtype)).reshape(shape))
    if column_type.physical_layout is PhysicalLayout.LIST:
        return _list_column_from_buffers(column_type, buffers)
    return TensorColumn(*(_list_column_from_buffers(child_type, buffers) for child_type in column_type.child_types))


def _list_column_from_buffers(column_type: ColumnType, buffers: Iterator[ByteArray]) -> ListColumn:
    offsets = lengths_to_offsets(next(buffers).view(np.int64))
    return ListColumn(offsets, column_from_buffers(column_type.item_type, int(offsets[-1]), buffers))


def get_min_row_bytes(column_type: ColumnType) -> int:
    """Returns the size of the smallest row that a column of this type can have."""
    if column_type.physical_layout is not PhysicalLayout.FIXED:
        return 8
    item_size = 16 if column_type.dtype in BINARY_DTYPES else to_numpy_dtype(column_type.dtype).itemsize
    return math.prod(column_type.dims) * item_size
