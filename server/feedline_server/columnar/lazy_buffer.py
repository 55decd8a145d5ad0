"""Lazy buffers: bytes that are not contiguous yet. If no node reads them, they are written directly into a frame.

The list of implementations is closed, and only `columnar` and `wire` may import them:

- ChunkedBuffer: a concatenation of arrays.
- GatherBuffer: selected wide rows of arrays.
- SequenceBuffer: runs of arithmetic sequences.
- BinaryConcatBuffer: a concatenation of strings.
- ColumnGroupBuffer: all buffers of a block with grouped columns.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray
from feedline_server.kernels.memory import as_bytes
from feedline_server.kernels.placement import allocate_bytes

_ZERO_SIZE_DTYPE = np.dtype([])


class LazyBuffer:
    """`nbytes` bytes that are produced from the arrays in `sources` once their destination is known."""

    # It does not derive from ABC, whose `isinstance` is too slow for a check on every buffer of every block.
    __slots__ = ("nbytes", "sources")

    def __init__(self, sources: Sequence[Array], nbytes: int) -> None:
        self.sources, self.nbytes = sources, nbytes

    @abstractmethod
    def write_into(self, out: ByteArray) -> None:
        """Writes the bytes into `out`, whose length is `nbytes`."""

    def materialize(self) -> Array:
        self.write_into(out := allocate_bytes(self.nbytes))
        return out

    def get_views(self) -> list[memoryview]:
        """Returns the bytes in order, as views of `sources` if possible."""
        return [as_bytes(self.materialize()).data]

    @property
    def mean_view_bytes(self) -> int:
        """The mean size of the views from `get_views`, or 0 if it would have to copy."""
        return 0


class LazyArray(LazyBuffer):
    """A lazy buffer of numbers, with the part of NumPy's interface that needs no values."""

    __slots__ = ("dtype", "shape")

    def __init__(self, sources: Sequence[Array], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(sources, math.prod(shape) * dtype.itemsize)
        self.shape, self.dtype = shape, dtype

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def __getitem__(self, rows: slice) -> Array | LazyArray: ...

    @abstractmethod
    def reshape(self, shape: tuple[int, ...]) -> Array | LazyArray: ...

    @abstractmethod
    def sample_values(self) -> Array:
        """Returns some of the values as a flat array."""

    @abstractmethod
    def write_downcast(self, item_size: int, out: ByteArray) -> int:
        """Writes the lowest `item_size` bytes of each integer. Returns the bitwise OR of the original integers."""

    def materialize(self) -> Array:
        return super().materialize().view(self.dtype).reshape(self.shape)

    def _resolve_slice(self, rows: slice) -> tuple[int, int, tuple[int, ...]]:
        """Returns the flat start and stop indices of `rows`, and their shape."""
        start, stop, _ = rows.indices(len(self))
        row_length = math.prod(self.shape[1:])
        return start * row_length, stop * row_length, (max(stop - start, 0), *self.shape[1:])

    def _resolve_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Checks the argument of `reshape` as NumPy does, and resolves a -1 in it."""
        return np.empty(self.shape, _ZERO_SIZE_DTYPE).reshape(shape).shape
