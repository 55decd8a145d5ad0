"""Many numeric scalar columns as one column of row ids, so that `take`, `slice` and `concat` are one step for all.

The values stay in the arrays that they were decoded into until a node reads a column or a frame is written.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from feedline._wire.frames import align_size, lengths_to_offsets
from feedline.schema import Array
from feedline_server.columnar.columns import Column, NumericColumn
from feedline_server.kernels.gather_columns import ROW_BITS, find_runs, find_spans, gather_columns
from feedline_server.kernels.jit import ByteArray, Int64Array, UInt64Array
from feedline_server.kernels.memory import compute_min_max, copy_ranges

#: A concatenation may retain this many chunks however few of their rows it uses, as a slice retains its array.
_MAX_SPARSE_CHUNKS = 16


class ColumnChunk(NamedTuple):
    """One flat, contiguous array of `row_count` values for each member of a group."""

    arrays: Sequence[Array]
    addresses: UInt64Array
    row_count: int


class ColumnGroup(Column):
    """A row id is `chunk index << ROW_BITS | row index within the chunk`. `item_sizes` has one entry per member."""

    def __init__(self, chunks: Sequence[ColumnChunk], row_ids: Int64Array, item_sizes: Int64Array) -> None:
        self.chunks, self.row_ids, self.item_sizes = chunks, row_ids, item_sizes

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array]) -> Self:
        row_count = len(arrays[0])
        assert all(array.shape == (row_count,) and array.flags.c_contiguous for array in arrays)
        chunk = ColumnChunk(arrays, np.array([array.ctypes.data for array in arrays], np.uint64), row_count)
        return cls([chunk], np.arange(row_count), np.array([array.itemsize for array in arrays]))

    def __len__(self) -> int:
        return len(self.row_ids)

    @property
    def nbytes(self) -> int:
        return self.row_ids.size * int(self.item_sizes.sum())

    def reshape(self, *shape: int) -> Self:
        return type(self)(self.chunks, self.row_ids.reshape(shape), self.item_sizes)

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.chunks, self.row_ids[start:stop], self.item_sizes)

    def take(self, indices: Int64Array) -> Self:
        return type(self)(self.chunks, self.row_ids.take(indices, axis=0), self.item_sizes)._compact_if_sparse()

    def take_ranges(self, starts: Int64Array, counts: Int64Array) -> Self:
        return type(self)(self.chunks, copy_ranges(self.row_ids, starts, counts), self.item_sizes)._compact_if_sparse()

    @classmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        chunks: list[ColumnChunk] = []
        row_ids = []
        for group in map(cls._trim_chunks, columns):
            if chunks and group.chunks[0] is chunks[-1]:
                chunks.pop()
            row_ids.append(group.row_ids + (len(chunks) << ROW_BITS))
            chunks += group.chunks
        result = cls(chunks, np.concatenate(row_ids), columns[0].item_sizes)
        return result._compact_if_sparse() if len(chunks) > _MAX_SPARSE_CHUNKS else result

    def get_buffers(self) -> list[Array]:
        return [self.get_member(index).values.ravel() for index in range(len(self.item_sizes))]

    def get_member(self, index: int) -> NumericColumn:
        """Returns one member as a column: a view if the rows are consecutive, and otherwise a copy."""
        row_ids, dtype = self.row_ids, self.chunks[0].arrays[index].dtype
        if len(self._runs) == 2:
            chunk_index, start = divmod(int(row_ids.flat[0]), 1 << ROW_BITS)
            array = self.chunks[chunk_index].arrays[index]
            return NumericColumn(array[start : start + row_ids.size].reshape(row_ids.shape))
        out = np.empty(row_ids.size * dtype.itemsize, np.uint8)
        self.write_members(np.array([index]), np.zeros(1, np.int64), out)
        return NumericColumn(out.view(dtype).reshape(row_ids.shape))

    def write_members(self, member_indices: Int64Array, offsets: Int64Array, out: ByteArray) -> None:
        """Writes the values of member `member_indices[i]` at byte `offsets[i]` of `out`."""
        row_ids = self.row_ids.ravel()
        gather_columns(self._addresses, self.item_sizes, row_ids, self._runs, self._spans, member_indices, offsets, out)

    @functools.cached_property
    def _runs(self) -> Int64Array:
        return find_runs(self.row_ids.ravel(), np.array([chunk.row_count for chunk in self.chunks]))

    @functools.cached_property
    def _spans(self) -> Int64Array:
        return self._runs[:0] if len(self._runs) else find_spans(self.row_ids.ravel(), len(self.chunks))

    @functools.cached_property
    def _addresses(self) -> UInt64Array:
        return np.stack([chunk.addresses for chunk in self.chunks], axis=1).ravel()

    def _trim_chunks(self) -> Self:
        """Drops the unused chunks at both ends."""
        if len(self.chunks) == 1 or not self.row_ids.size:
            return self
        first, last = (row_id >> ROW_BITS for row_id in compute_min_max(self.row_ids.ravel()))
        row_ids = self.row_ids - (first << ROW_BITS) if first else self.row_ids
        return type(self)(self.chunks[first : last + 1], row_ids, self.item_sizes)

    def _compact_if_sparse(self) -> Self:
        """Copies the rows into a new chunk if the present chunks are over twice their size."""
        return self.compact() if 2 * self.row_ids.size < sum(chunk.row_count for chunk in self.chunks) else self

    def compact(self) -> Self:
        row_count = self.row_ids.size
        offsets = lengths_to_offsets(align_size(row_count * self.item_sizes))
        starts, out = offsets[:-1], np.empty(offsets[-1], np.uint8)
        self.write_members(np.arange(len(self.item_sizes)), starts, out)
        arrays = [
            np.frombuffer(out, array.dtype, row_count, start)
            for array, start in zip(self.chunks[0].arrays, starts.tolist(), strict=True)
        ]
        chunk = ColumnChunk(arrays, (out.ctypes.data + starts).astype(np.uint64), row_count)
        return type(self)([chunk], np.arange(row_count).reshape(self.row_ids.shape), self.item_sizes)
