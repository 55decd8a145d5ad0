"""A lazy selection of rows from other arrays, so that taking, reordering and concatenating wide rows copies none."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Array
from feedline_server.columnar.grouping import group_indices
from feedline_server.columnar.lazy_buffer import LazyArray
from feedline_server.kernels.gather import gather_downcast, gather_rows
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.memory import as_bytes

#: A concatenation copies an array smaller than this, which would otherwise retain a whole block.
MIN_RETAINED_BYTES = 128 << 10
_MIN_WIDE_ROW_BYTES = 1 << 10
_CONSECUTIVE_OUTPUT = np.empty(0, np.int64)


def has_wide_rows(array: object) -> bool:
    return (
        isinstance(array, np.ndarray)
        and array.strides[0] >= _MIN_WIDE_ROW_BYTES
        and array.flags.c_contiguous
        and array.size > 0
    )


def has_resident_source(array: object) -> bool:
    return isinstance(array, GatherBuffer) and array.is_source_resident


class GatherBuffer(LazyArray):
    """`np.concatenate(sources)[row_indices]`. The sources are contiguous; `row_indices` may have several dimensions.

    `is_source_resident` means that the sources stay in memory anyway, so that retaining them costs nothing.
    """

    __slots__ = ("is_source_resident", "row_indices")

    def __init__(self, sources: Sequence[Array], row_indices: Int64Array, is_source_resident: bool) -> None:
        super().__init__(sources, row_indices.shape + sources[0].shape[1:], sources[0].dtype)
        self.row_indices, self.is_source_resident = row_indices, is_source_resident

    @classmethod
    def from_array(
        cls, array: Array, row_indices: Int64Array | None = None, is_source_resident: bool = False
    ) -> GatherBuffer:
        row_indices = np.arange(len(array)) if row_indices is None else np.array(row_indices, np.int64)
        return cls([array], row_indices, is_source_resident)

    @classmethod
    def concat(cls, arrays: Sequence[Any]) -> GatherBuffer | None:
        """Returns None unless all `arrays` are gather buffers or have wide rows, and are worth retaining."""
        is_source_resident = all(map(has_resident_source, arrays))
        if not is_source_resident and sum(array.nbytes for array in arrays) < MIN_RETAINED_BYTES * len(arrays):
            return None
        if not all(
            array.row_indices.ndim == 1 if isinstance(array, GatherBuffer) else has_wide_rows(array) for array in arrays
        ):
            return None
        sources: list[Array] = []
        source_starts: dict[int, int] = {}  # By id: the passes of a repeat have the same source.
        row_indices, source_row_count = np.empty(sum(map(len, arrays)), np.int64), 0
        for array, start in zip(arrays, accumulate(map(len, arrays), initial=0), strict=False):
            if array.nbytes < MIN_RETAINED_BYTES and not has_resident_source(array):
                array = array.materialize() if isinstance(array, GatherBuffer) else array.copy()
            buffer = array if isinstance(array, GatherBuffer) else cls.from_array(array)
            for source, indices, out_indices in buffer._group_by_source():
                if id(source) not in source_starts:
                    sources.append(source)
                    source_starts[id(source)] = source_row_count
                    source_row_count += len(source)
                row_indices[start + out_indices] = source_starts[id(source)] + indices
        return cls(sources, row_indices, is_source_resident) if sources else None

    def __getitem__(self, rows: slice | Int64Array) -> GatherBuffer:
        return GatherBuffer(self.sources, self.row_indices[rows], self.is_source_resident)

    def reshape(self, shape: tuple[int, ...]) -> Array | GatherBuffer:
        row_shape = self.sources[0].shape[1:]
        index_rank = len(shape) - len(row_shape)
        if index_rank > 0 and shape[index_rank:] == row_shape:
            return GatherBuffer(self.sources, self.row_indices.reshape(shape[:index_rank]), self.is_source_resident)
        return self.materialize().reshape(shape)

    def sample_values(self) -> Array:
        first_row = GatherBuffer(self.sources, self.row_indices.flat[:1], self.is_source_resident)
        source, (index,), _ = next(first_row._group_by_source())
        return source[index : index + 1].ravel()

    def write_into(self, out: ByteArray) -> None:
        if len(self.sources) == 1:
            gather_rows(as_bytes(self.sources[0]), self.row_indices.ravel(), _CONSECUTIVE_OUTPUT, self._row_bytes, out)
            return
        for source, indices, out_indices in self._group_by_source():
            gather_rows(as_bytes(source), indices, out_indices, self._row_bytes, out)

    def write_downcast(self, item_size: int, out: ByteArray) -> int:
        source_item_size, bits = self.dtype.itemsize, 0
        row_length = self._row_bytes // source_item_size
        for source, indices, out_indices in self._group_by_source():
            data = as_bytes(source)
            bits |= int(gather_downcast(data, indices, out_indices, row_length, source_item_size, item_size, out))
        return bits

    def get_views(self) -> list[memoryview]:
        size, views = self._row_bytes, [as_bytes(source).data for source in self.sources]
        source_indices, row_indices = self._locate_rows()
        locations = zip(source_indices.tolist(), row_indices.tolist(), strict=True)
        return [views[source][row * size : (row + 1) * size] for source, row in locations]

    @property
    def mean_view_bytes(self) -> int:
        return self._row_bytes

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.sources[0].shape[1:]) * int(self.dtype.itemsize)

    def _locate_rows(self) -> tuple[Int64Array, Int64Array]:
        """Returns the index of each row's source, and the row's index within that source."""
        indices = self.row_indices.ravel()
        if len(self.sources) == 1:
            return np.zeros(len(indices), np.int64), indices
        offsets = lengths_to_offsets(np.array([len(source) for source in self.sources]))
        source_indices = np.searchsorted(offsets, indices, side="right") - 1
        return source_indices, indices - offsets[source_indices]

    def _group_by_source(self) -> Iterator[tuple[Array, Int64Array, Int64Array]]:
        """Yields each source that is used, the indices to take from it, and their indices in the output."""
        if len(self.sources) == 1:
            yield self.sources[0], self.row_indices.ravel(), np.arange(self.row_indices.size)
            return
        source_indices, indices = self._locate_rows()
        groups = group_indices(source_indices)
        for source_index, out_indices in zip(groups.keys.tolist(), groups.split(), strict=True):
            yield self.sources[source_index], indices[out_indices], out_indices
