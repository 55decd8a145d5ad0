"""Lazy runs of arithmetic sequences, such as the segment ids and positions of packed documents."""

from collections.abc import Sequence

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Array
from feedline_server.columnar.lazy_buffer import LazyArray
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, inline, kernel


class SequenceBuffer(LazyArray):
    """int32 values. Run i spans the flat indices `offsets[i]` to `offsets[i + 1]`, from `firsts[i]` by `steps[i]`."""

    __slots__ = ("_firsts", "_offsets", "_steps")

    def __init__(self, offsets: Int64Array, firsts: Int64Array, steps: Int64Array, shape: tuple[int, ...]) -> None:
        super().__init__((), shape, np.dtype(np.int32))
        self._offsets, self._firsts, self._steps = offsets, firsts, steps

    @classmethod
    def concat(cls, buffers: Sequence[SequenceBuffer]) -> SequenceBuffer:
        runs = [(np.diff(buffer._offsets), buffer._firsts, buffer._steps) for buffer in buffers]
        counts, firsts, steps = map(np.concatenate, zip(*runs, strict=True))
        return cls(lengths_to_offsets(counts), firsts, steps, (sum(map(len, buffers)), *buffers[0].shape[1:]))

    def __getitem__(self, rows: slice) -> Array | SequenceBuffer:
        start, stop, shape = self._resolve_slice(rows)
        if start >= stop:
            return np.empty(shape, self.dtype)
        if shape == self.shape:
            return self
        first_run, stop_run = self._offsets.searchsorted([start + 1, stop]).tolist()
        first_run -= 1
        offsets, firsts = self._offsets[first_run : stop_run + 1] - start, self._firsts[first_run:stop_run].copy()
        firsts[0] -= offsets[0] * self._steps[first_run]
        offsets[0], offsets[-1] = 0, stop - start
        return SequenceBuffer(offsets, firsts, self._steps[first_run:stop_run], shape)

    def reshape(self, shape: tuple[int, ...]) -> SequenceBuffer:
        return SequenceBuffer(self._offsets, self._firsts, self._steps, self._resolve_shape(shape))

    def sample_values(self) -> Array:
        last_values = self._firsts + self._steps * np.maximum(np.diff(self._offsets) - 1, 0)
        return np.array([last_values.max()], np.int32)

    def write_into(self, out: ByteArray) -> None:
        self.write_downcast(4, out)

    def write_downcast(self, item_size: int, out: ByteArray) -> int:
        return _write_sequences(self._offsets, self._firsts, self._steps, item_size, out)


@inline
def _fill_runs(offsets: Int64Array, firsts: Int64Array, steps: Int64Array, out: Array) -> int:
    bits = np.uint32(0)
    for i in range(len(firsts)):
        run, first, step = out[offsets[i] : offsets[i + 1]], np.uint32(firsts[i]), np.uint32(steps[i])
        for j in range(len(run)):
            run[j] = value = np.uint32(first + step * np.uint32(j))
            bits = np.uint32(bits | value)
    return int(bits)


@kernel
def _write_sequences(
    offsets: Int64Array, firsts: Int64Array, steps: Int64Array, item_size: int, out: OutByteArray
) -> int:
    if item_size == 1:
        return _fill_runs(offsets, firsts, steps, out)
    if item_size == 2:
        return _fill_runs(offsets, firsts, steps, out.view(np.uint16))
    return _fill_runs(offsets, firsts, steps, out.view(np.uint32))
