"""Decodes and caches slices of chunks. A chunk, such as a Parquet row group, can only be decoded from its start.

A slice is a whole chunk, or a power of two of rows that starts at a multiple of that number. Its size is chosen when
it is decoded, from the expected size of the rows and the number of read positions of all open streams, so that their
slices fit the memory cache together. The alignment lets a reader find a cached slice of any size.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

from feedline.errors import FeedlineError
from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.execution.block_sizer import get_target_block_bytes
from feedline_server.fs.file import File
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.scheduler import TaskLock

#: A decoder keeps a slice within about this size even if every value in it is the largest of its dictionary.
MAX_SLICE_BYTES = 64 << 20
#: The target size of a slice in units of --block-bytes, and its minimum when many read positions share the cache.
_SLICE_BLOCKS, _MIN_SLICE_BYTES = 4, 256 << 10


class ChunkDecoder(Protocol):
    """Decodes the rows of one chunk in order. It is discarded if `advance` raises."""

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that it holds between calls."""

    def get_max_rows(self, target_bytes: int) -> int:
        """Returns how many of the next rows take about `target_bytes` when decoded."""

    def advance(self, row_count: int) -> Callable[[], Block]:
        """Decodes the next rows, and returns a function that converts them to a block. Skipped rows omit that call."""


class ChunkedFile(Protocol):
    @property
    def file(self) -> File: ...

    @property
    def schema(self) -> Schema: ...

    @property
    def cache_key(self) -> Hashable:
        """Identifies its decoded rows in caches. The key of a whole chunk is (cache_key, chunk_index)."""

    @property
    def chunk_row_counts(self) -> Sequence[int]:
        """Each is positive."""

    @property
    def split_row_counts(self) -> Sequence[int]: ...

    @property
    def nbytes(self) -> int:
        """An estimate of its decoded size."""

    def open_decoder(self, chunk_index: int, max_buffer_bytes: int, /) -> ChunkDecoder:
        """`max_buffer_bytes` is how much of the file the decoder may read at once."""


class BlockDecoder:
    """The decoder of a chunk that is always decoded in one slice."""

    def __init__(self, block: Block) -> None:
        self._block, self.nbytes = block, block.nbytes

    def get_max_rows(self, target_bytes: int) -> int:
        return self._block.row_count

    def advance(self, row_count: int) -> Callable[[], Block]:
        return lambda: self._block


class Slice(NamedTuple):
    #: The index of its first row within its chunk.
    start: int
    block: Block

    @property
    def stop(self) -> int:
        return self.start + self.block.row_count


@dataclass
class _SuspendedDecoder:
    """It keeps its last slice, which a slow stream still needs after faster ones have filled the memory cache."""

    decoder: ChunkDecoder
    last_slice: Slice


class _SuspendedDecoders(list[_SuspendedDecoder]):
    """The decoders of one chunk, least recently advanced first."""

    @property
    def nbytes(self) -> int:
        return sum(entry.decoder.nbytes + entry.last_slice.block.nbytes for entry in self)


class _ReadPositions:
    """A handle whose lifetime is that of one stream's read positions in one source."""


class SliceLoader:
    """All readers of a server share one: see `get_slice_loader`."""

    def __init__(self, environment: RuntimeEnvironment) -> None:
        self._settings = environment.settings
        self._memory_cache, self._decoder_cache = environment.memory_cache, environment.decoder_cache
        self._chunk_locks: WeakValueDictionary[Hashable, TaskLock] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._position_counts: dict[weakref.ref[_ReadPositions], int] = {}

    def add_read_positions(self, count: int) -> object:
        """Shares the caches among `count` more read positions, until the returned object is dropped."""
        positions = _ReadPositions()
        self._position_counts[weakref.ref(positions, self._position_counts.pop)] = count
        return positions

    def load_slice(self, file: ChunkedFile, chunk_index: int, row: int) -> Slice:
        """Returns a slice that contains `row` of the chunk."""
        if cached := self._find_slice(file, chunk_index, row):
            return cached
        key = file.cache_key, chunk_index
        with self._lock:
            chunk_lock = self._chunk_locks.setdefault(key, TaskLock())
        with chunk_lock:
            if cached := self._find_slice(file, chunk_index, row):  # Another thread decoded it during the wait.
                return cached
            decoders = self._decoder_cache.pop(key) or _SuspendedDecoders()
            try:
                return self._decode_slice(file, chunk_index, row, decoders)
            finally:
                if decoders:
                    self._decoder_cache.put(key, decoders)

    def iterate_chunk(self, file: ChunkedFile, chunk_index: int) -> Iterator[Block]:
        """Yields all rows of a chunk, without adding them to the caches."""
        if (block := self._memory_cache.find((file.cache_key, chunk_index))) is not None:
            yield block
            return
        decoder, start = self._open_decoder(file, chunk_index), 0
        while start < file.chunk_row_counts[chunk_index]:
            row_count = self._choose_row_count(file, chunk_index, decoder, start)
            yield decoder.advance(row_count)()
            start += row_count

    def _find_slice(self, file: ChunkedFile, chunk_index: int, row: int) -> Slice | None:
        chunk_rows = file.chunk_row_counts[chunk_index]
        for exponent in range((chunk_rows - 1).bit_length(), -1, -1):
            start = row >> exponent << exponent
            key = _get_slice_key(file, chunk_index, start, min(start + (1 << exponent), chunk_rows))
            if (block := self._memory_cache.find(key)) is not None:
                return Slice(start, block)
        return None

    def _decode_slice(self, file: ChunkedFile, chunk_index: int, row: int, decoders: _SuspendedDecoders) -> Slice:
        """Advances the nearest of `decoders` before `row`, or a new one, and updates `decoders`."""
        for entry in decoders:
            if entry.last_slice.start <= row < entry.last_slice.stop:
                return entry.last_slice
        candidates = [
            (entry.last_slice.stop, index) for index, entry in enumerate(decoders) if entry.last_slice.stop <= row
        ]
        if candidates:
            start, index = max(candidates)
            decoder = decoders.pop(index).decoder
        else:
            start, decoder = 0, self._open_decoder(file, chunk_index)
        while start + (row_count := self._choose_row_count(file, chunk_index, decoder, start)) <= row:
            convert = decoder.advance(row_count)
            if row - start < (self._settings.threads + 1) * row_count:  # Other threads may be waiting for it.
                with suppress(FeedlineError):  # An invalid value fails only the readers of its slice.
                    self._cache_slice(file, chunk_index, Slice(start, convert()))
            start += row_count
        self._cache_slice(file, chunk_index, result := Slice(start, decoder.advance(row_count)()))
        if result.stop < file.chunk_row_counts[chunk_index]:
            decoders.append(_SuspendedDecoder(decoder, result))
            del decoders[: -self._count_positions() - 1]
        return result

    def _cache_slice(self, file: ChunkedFile, chunk_index: int, decoded: Slice) -> None:
        self._memory_cache.put(_get_slice_key(file, chunk_index, decoded.start, decoded.stop), decoded.block)

    def _open_decoder(self, file: ChunkedFile, chunk_index: int) -> ChunkDecoder:
        free_bytes = self._decoder_cache.capacity - self._decoder_cache.nbytes
        return file.open_decoder(chunk_index, min(self._get_cache_share(), free_bytes))

    def _choose_row_count(self, file: ChunkedFile, chunk_index: int, decoder: ChunkDecoder, start: int) -> int:
        chunk_rows, share_bytes = file.chunk_row_counts[chunk_index], max(self._get_cache_share(), _MIN_SLICE_BYTES)
        target_bytes = min(get_target_block_bytes(self._settings, file.schema, _SLICE_BLOCKS), share_bytes)
        # Each slice has a fixed cost for each column, so a chunk that is only slightly too large is not divided.
        if not start and chunk_rows <= decoder.get_max_rows(min(2 * target_bytes, share_bytes)):
            return chunk_rows
        nearest_power = 1 << (max(3 * decoder.get_max_rows(target_bytes) // 2, 1).bit_length() - 1)
        return min(nearest_power, start & -start or nearest_power, chunk_rows - start)

    def _count_positions(self) -> int:
        return max(sum(self._position_counts.copy().values()), 1)

    def _get_cache_share(self) -> int:
        """Returns the size of a slice at which the memory cache holds four for each read position."""
        return self._memory_cache.capacity // (4 * self._count_positions())


def _get_slice_key(file: ChunkedFile, chunk_index: int, start: int, stop: int) -> Hashable:
    is_whole_chunk = stop - start == file.chunk_row_counts[chunk_index]
    return (file.cache_key, chunk_index) if is_whole_chunk else (file.cache_key, chunk_index, start, stop)


_loaders: WeakKeyDictionary[RuntimeEnvironment, SliceLoader] = WeakKeyDictionary()


def get_slice_loader(environment: RuntimeEnvironment) -> SliceLoader:
    return _loaders.setdefault(environment, SliceLoader(environment))
