"""A lazy concatenation of arrays, so that concatenating and slicing blocks copies no values."""

from collections.abc import Sequence

import numpy as np

from feedline.schema import Array
from feedline_server.columnar.gather_buffer import MIN_RETAINED_BYTES, GatherBuffer
from feedline_server.columnar.lazy_buffer import LazyArray
from feedline_server.kernels.jit import ByteArray
from feedline_server.kernels.memory import as_bytes, copy_into

_MAX_SMALL_CHUNKS = 16
_MIN_CHUNK_BYTES = 1 << 10


def should_keep_chunks(chunk_count: int, nbytes: int) -> bool:
    """Each chunk may retain a whole block, so only a few are kept unless they are large. Tiny ones are copied."""
    return 1 < chunk_count <= nbytes // (_MIN_CHUNK_BYTES if chunk_count <= _MAX_SMALL_CHUNKS else MIN_RETAINED_BYTES)


class ChunkedBuffer(LazyArray):
    """`np.concatenate(sources).reshape(shape)`, for two or more flat sources."""

    __slots__ = ()

    @classmethod
    def concat(cls, arrays: Sequence[Array | ChunkedBuffer]) -> Array | ChunkedBuffer:
        sources = [
            source
            for array in arrays
            for source in (array.sources if isinstance(array, ChunkedBuffer) else [array.ravel()])
        ]
        shape = sum(map(len, arrays)), *arrays[0].shape[1:]
        if should_keep_chunks(len(sources), sum(array.nbytes for array in arrays)):
            return cls(sources, shape, sources[0].dtype)
        return (sources[0] if len(sources) == 1 else np.concatenate(sources)).reshape(shape)

    def __getitem__(self, rows: slice) -> Array | ChunkedBuffer:
        start, stop, shape = self._resolve_slice(rows)
        if start >= stop:
            return np.empty(shape, self.dtype)
        sources = []
        for source in self.sources:
            if max(start, 0) < min(stop, len(source)):
                sources.append(source[max(start, 0) : stop])
            start, stop = start - len(source), stop - len(source)
        return ChunkedBuffer(sources, shape, self.dtype) if len(sources) > 1 else sources[0].reshape(shape)

    def reshape(self, shape: tuple[int, ...]) -> ChunkedBuffer:
        return ChunkedBuffer(self.sources, self._resolve_shape(shape), self.dtype)

    def sample_values(self) -> Array:
        return max(self.sources, key=len)

    def write_into(self, out: ByteArray) -> None:
        offset = 0
        for source in self.sources:
            copy_into(as_bytes(source), out, offset)
            offset += source.nbytes

    def write_downcast(self, item_size: int, out: ByteArray) -> int:
        bits = 0
        for source in self.sources:
            bits |= GatherBuffer.from_array(source[None]).write_downcast(item_size, out)
            out = out[len(source) * item_size :]
        return bits

    def get_views(self) -> list[memoryview]:
        return [as_bytes(source).data for source in self.sources]

    @property
    def mean_view_bytes(self) -> int:
        return self.nbytes // len(self.sources)
