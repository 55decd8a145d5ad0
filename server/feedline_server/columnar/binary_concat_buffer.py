"""A lazy concatenation of strings that are still in the buffers that they were read into."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline_server.columnar.lazy_buffer import LazyBuffer
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, kernel
from feedline_server.kernels.memory import append_bytes
from feedline_server.kernels.placement import allocate_bytes

_EMPTY = np.empty(0, np.int64)


class BinaryChunk(NamedTuple):
    """Value i is `lengths[i]` bytes of `data` from `starts[i]`. A length of -1 marks a missing value."""

    starts: Int64Array
    lengths: Int64Array
    data: ByteArray


def slice_chunks(chunks: Sequence[BinaryChunk], start: int, stop: int) -> list[BinaryChunk]:
    """Returns the values from `start` to `stop` of flat `chunks`, in at least one chunk."""
    sliced = []
    for starts, lengths, data in chunks:
        if (first := max(start, 0)) < min(stop, len(starts)):
            sliced.append(BinaryChunk(starts[first:stop], lengths[first:stop], data))
        start, stop = start - len(starts), stop - len(starts)
    return sliced or [BinaryChunk(_EMPTY, _EMPTY, np.empty(0, np.uint8))]


class BinaryConcatBuffer(LazyBuffer):
    """The values of flat `chunks`, concatenated. `lengths` are those of all chunks together, in any shape."""

    __slots__ = ("_chunks", "_lengths", "_nul_terminated")

    def __init__(self, chunks: Sequence[BinaryChunk], lengths: Int64Array, nul_terminated: bool = False) -> None:
        nbytes = _sum_lengths(lengths.ravel()) + nul_terminated * lengths.size
        super().__init__([chunk.data for chunk in chunks], nbytes)
        self._chunks, self._lengths, self._nul_terminated = chunks, lengths, nul_terminated

    def write_into(self, out: ByteArray, out_starts: Int64Array = _EMPTY) -> None:
        """If `out_starts` is given, also writes the offset of each value into it."""
        offset = 0
        for starts, lengths, data in self._chunks:
            offset = _append_values(starts, lengths, data, self._nul_terminated, out_starts, out, offset)
            out_starts = out_starts[len(starts) :]

    def to_chunk(self) -> BinaryChunk:
        """Copies the values into one chunk that has the shape of `lengths`."""
        data, starts = allocate_bytes(self.nbytes), np.empty(self._lengths.size, np.int64)
        self.write_into(data, starts)
        return BinaryChunk(starts.reshape(self._lengths.shape), self._lengths, data)

    def get_views(self) -> list[memoryview]:
        if self._nul_terminated:
            return super().get_views()
        views = []
        for starts, lengths, data in self._chunks:
            view, ranges = data.data, zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            views += [view[start:stop] for start, stop in ranges if start < stop]
        return views

    @property
    def mean_view_bytes(self) -> int:
        return 0 if self._nul_terminated else self.nbytes // max(self._lengths.size, 1)


@kernel
def _sum_lengths(lengths: Int64Array) -> int:
    total = 0
    for i in range(len(lengths)):
        total += max(lengths[i], 0)
    return total


@kernel
def _append_values(
    starts: Int64Array,
    lengths: Int64Array,
    data: ByteArray,
    nul_terminated: bool,
    out_starts: OutInt64Array,
    out: OutByteArray,
    offset: int,
) -> int:
    """Writes the values to `out[offset:]`, and returns the offset after them."""
    for i, length in enumerate(lengths):
        if len(out_starts):
            out_starts[i] = offset
        if length > 0:
            append_bytes(data, starts[i], out, offset, length)
            offset += length
        if nul_terminated:
            out[offset] = 0
            offset += 1
    return offset
