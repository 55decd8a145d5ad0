"""Random access to files that can only be decoded a chunk at a time.

Ascending indices are served from slices in the memory cache. For a global shuffle, all rows are decoded once into the
disk cache before the stream starts.
"""

import copy
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import accumulate
from typing import TYPE_CHECKING, Protocol, Self, cast

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline_server.columnar.block import Block, concat_and_take, concat_blocks
from feedline_server.columnar.schema_merge import conform_block, merge_schemas
from feedline_server.common.digest import compute_digest
from feedline_server.common.settings import format_size
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS
from feedline_server.formats.base import VERSION_CHECK_ROWS, RandomAccessReader
from feedline_server.formats.slices import ChunkedFile, get_slice_loader
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.memory import is_contiguous_range
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.progress import track_progress
from feedline_server.runtime.task_context import get_context

if TYPE_CHECKING:
    from feedline_server.formats.arrow.small_files import SmallTableReader

_MIN_SPILLED_BLOCK_BYTES = 256 << 10
_FILL_DESCRIPTION = "filling the disk cache for a global shuffle"

#: The rows of a take are views of their slices until those total this size. After that, sparse rows are copied.
_MAX_RETAINED_BYTES = 64 << 20


class ChunkedReader(RandomAccessReader):
    prefers_order = True

    def __init__(
        self, files: Mapping[int, ChunkedFile], environment: RuntimeEnvironment, cycle_length: int = 1
    ) -> None:
        """`files` is keyed by file index. `cycle_length` is the number of splits that a stream reads concurrently."""
        self._environment, self._loader, self._cycle_length = environment, get_slice_loader(environment), cycle_length
        self.split_row_counts = np.array(
            [count for file in files.values() for count in file.split_row_counts], np.int64
        )
        self.split_file_indices = np.array(
            [index for index, file in files.items() for _ in file.split_row_counts], np.int64
        )
        # A file without rows often has placeholder column types, so its schema is ignored.
        first, *others = nonempty = [file for file in files.values() if file.chunk_row_counts] or [*files.values()][:1]
        self.schema = first.schema
        for other in others:
            self.schema = merge_schemas(self.schema, other.schema, first.file.path, other.file.path)
        self._has_one_schema = all(file.schema == self.schema for file in nonempty)
        self._chunks = [(file, index) for file in nonempty for index in range(len(file.chunk_row_counts))]
        row_counts = [count for file in nonempty for count in file.chunk_row_counts]
        # A list, since a NumPy search releases the GIL, and regaining it takes longer than reading a small chunk.
        self._offsets = [*accumulate(row_counts, initial=0)]
        self._decoded_bytes = sum(file.nbytes for file in nonempty)
        self._disk_cache_key = compute_digest(None, str([file.cache_key for file in nonempty]))
        self._uses_disk_cache = False
        self.row_bytes = self._decoded_bytes // max(self._offsets[-1], 1)

    @property
    def disk_cache_bytes(self) -> int:
        return self._decoded_bytes if self._uses_disk_cache else 0

    def with_random_access(self, label: str) -> Self:
        if self._decoded_bytes > (capacity := self._environment.disk_cache.capacity):
            raise InvalidArgumentError(
                f"a global shuffle of {label} decodes all of it, about {format_size(self._decoded_bytes)}, "
                f"which is over the {format_size(capacity)} of the server's --disk-cache-bytes; give window="
            )
        reader = copy.copy(self)
        reader._uses_disk_cache = bool(self._chunks)
        return reader

    def prepare(self) -> None:
        if not self._uses_disk_cache:
            get_context().group.retain(self._loader.add_read_positions(self._cycle_length))
            return
        get_context().group.retain(self._environment.disk_cache.pin(self._disk_cache_key))
        self._load_all_rows()

    def take(self, indices: Int64Array) -> Block:
        if self._uses_disk_cache:
            return self._take_from_disk_cache(indices)
        if is_contiguous_range(indices):
            return self._read_range(int(indices[0]), int(indices[-1]) + 1)
        return self._take_from_slices(indices)

    def _read_range(self, start: int, stop: int) -> Block:
        blocks = []
        while start < stop:
            first_row, block = self._load_slice(start)
            blocks.append(block.slice(start - first_row, min(stop - first_row, block.row_count)))
            start = first_row + block.row_count
        return concat_blocks(blocks)

    def _take_from_slices(self, indices: Int64Array) -> Block:
        """Loads only the slices that contain an index, each once and in ascending order."""
        order = None if (indices[1:] >= indices[:-1]).all() else np.argsort(indices, kind="stable")
        remaining = indices if order is None else indices[order]
        blocks, retained_bytes = [], 0
        while len(remaining):
            first_row, block = self._load_slice(int(remaining[0]))
            count = int(remaining.searchsorted(first_row + block.row_count))
            rows, remaining = block.take(remaining[:count] - first_row), remaining[count:]
            retained_bytes += block.row_count * self.row_bytes
            blocks.append(
                rows.compact() if retained_bytes > _MAX_RETAINED_BYTES and 4 * count < block.row_count else rows
            )
        if order is None:
            return concat_blocks(blocks)
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return concat_and_take(blocks, inverse_order)

    def _load_slice(self, row: int) -> tuple[int, Block]:
        """Returns a slice that contains `row`, and the index of its first row."""
        index = bisect_right(self._offsets, row) - 1
        (file, chunk_index), chunk_start = self._chunks[index], self._offsets[index]
        start, block = self._loader.load_slice(file, chunk_index, row - chunk_start)
        file.file.check_version()
        return chunk_start + start, block if self._has_one_schema else conform_block(block, file.schema, self.schema)

    def _take_from_disk_cache(self, indices: Int64Array) -> Block:
        for index in {bisect_right(self._offsets, row) for row in indices[:VERSION_CHECK_ROWS].tolist()}:
            self._chunks[index - 1][0].file.check_version()
        # A lazy take would move the page faults to the event loop's thread.
        return self._load_all_rows().take(indices)

    def _load_all_rows(self) -> Block:
        return self._environment.disk_cache.get_or_fill(
            self._disk_cache_key, lambda: _coalesce_blocks(self._iterate_blocks()), self.schema
        )

    def _iterate_blocks(self) -> Iterator[Block]:
        for file, chunk_index in track_progress(_FILL_DESCRIPTION, "chunks", self._chunks):
            for block in self._loader.iterate_chunk(file, chunk_index):
                file.file.check_version()
                yield conform_block(block, file.schema, self.schema)


class TableFile(ChunkedFile, Protocol):
    """A file whose columns can be decoded separately."""

    def with_projection(self, columns: tuple[str, ...]) -> TableFile:
        """Returns a copy that decodes only `columns`."""

    def estimate_row_bytes(self) -> int:
        """Returns the decoded size of a row in a sample, with dictionaries and compression expanded. 0 if unknown."""


class TableReader(ChunkedReader):
    def __init__(self, files: Mapping[int, TableFile], environment: RuntimeEnvironment, cycle_length: int) -> None:
        super().__init__(files, environment, cycle_length)
        self._files = files
        # The stored size can be thousands of times too low, and the first blocks of a stream are sized by row_bytes.
        nonempty = [file for file in files.values() if file.chunk_row_counts]
        sample = {nonempty[index] for index in (0, len(nonempty) // 2, -1)} if nonempty else set()
        if (row_bytes := max((file.estimate_row_bytes() for file in sample), default=0)) > 4 * self.row_bytes:
            self.row_bytes = row_bytes
        self._small_files = self._create_small_file_reader()

    def take(self, indices: Int64Array) -> Block:
        if self._small_files and not self._uses_disk_cache:
            return self._small_files.take(indices, super().take)
        return super().take(indices)

    def with_projection(self, columns: Set[str]) -> Self:
        names = tuple(name for name in self.schema if name in columns)
        if len(names) in (0, len(self.schema)):
            return self
        files = {index: file.with_projection(names) for index, file in self._files.items() if file.chunk_row_counts}
        if not files:
            return self
        reader = type(self)(files, self._environment, self._cycle_length)
        reader._uses_disk_cache = self._uses_disk_cache
        return reader

    def _create_small_file_reader(self) -> SmallTableReader | None:
        """Returns one if there are many files, and the small ones have most of the rows."""
        from feedline_server.formats.arrow.small_files import MIN_FILE_COUNT, CoalescibleFile, SmallTableReader

        nonempty = {index: file for index, file in self._files.items() if file.chunk_row_counts}
        if len(nonempty) < MIN_FILE_COUNT or not isinstance(next(iter(nonempty.values())), CoalescibleFile):
            return None
        files = cast(dict[int, CoalescibleFile], nonempty)
        if 2 * sum(file.row_count for file in files.values() if file.is_small) < self._offsets[-1]:
            return None
        return SmallTableReader(files, self.schema, self._environment)

    def _iterate_blocks(self) -> Iterator[Block]:
        if not self._small_files:
            yield from super()._iterate_blocks()
            return
        step = min(max(self._environment.settings.block_bytes // max(self.row_bytes, 1), 1), MAX_BLOCK_ROWS)
        for start in track_progress(_FILL_DESCRIPTION, "blocks", range(0, self._offsets[-1], step)):
            yield self._small_files.take(np.arange(start, min(start + step, self._offsets[-1])), self._take_from_slices)


def _coalesce_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    pending, pending_bytes = [], 0
    for block in blocks:
        pending.append(block)
        pending_bytes += block.nbytes
        if pending_bytes >= _MIN_SPILLED_BLOCK_BYTES:
            yield concat_blocks(pending)
            pending, pending_bytes = [], 0
    if pending:
        yield concat_blocks(pending)
