"""The index of the records of one uncompressed file.

Creating the dataset scans the file once, and pins a sparse index: an offset and a record count for every few
megabytes. The byte ranges of the records of one index entry form a chunk, which is cached and can be recomputed.
"""

import functools
from collections.abc import Iterator

import numpy as np

from feedline.errors import FailedPreconditionError, FeedlineError
from feedline.schema import ColumnType
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn
from feedline_server.formats.base import SkippedRange
from feedline_server.formats.decoded_stream import DecodedStream
from feedline_server.formats.records.boundaries import FileLayout, RecordBoundaries, decode_with_bisection
from feedline_server.formats.records.decoding import get_prefetch_depth
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.slices import BlockDecoder
from feedline_server.fs.file import REPIN_HINT
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.runtime.progress import ProgressTask

#: The distance between index entries. Fingerprints depend on it.
_INDEX_INTERVAL_BYTES = 8 << 20
#: A file's pins are named by these prefixes and its index. The second exists if on_error="skip" has found corruption.
#: It has the size of the file's rest that yields no records (-1 if there is none), then each corrupt record's offset.
PIN_PREFIXES = _ENTRIES_PIN, _CORRUPTION_PIN = "landmarks ", "corrupt records "

#: A window's offset in the file, its bytes and its records.
type _Window = tuple[int, ByteArray, RecordBoundaries]


class FileIndex:
    """A `ChunkedFile` with one row for each record: the file's index, and the record's start and stop offsets."""

    def __init__(self, format: RecordFormat, file_index: int, options_digest: str) -> None:
        """`options_digest` identifies whatever determines the file's records, apart from its bytes and its format."""
        self._format, self._file_index = format, file_index
        self.file = format.context.files[file_index]
        self.stream = DecodedStream(self.file, "")
        self.cache_key = type(format).__name__, options_digest, file_index, self.file.cache_key
        self.schema = {"range": ColumnType("int64", (3,))}
        self._last_error = ""
        plan_context = format.context.plan_context
        entries = plan_context.get_or_pin(f"{_ENTRIES_PIN}{file_index}", self._build_entries)
        self._chunk_offsets, self.chunk_row_counts = np.frombuffer(entries, "<i8").reshape(-1, 2).T.tolist()
        self.split_row_counts = [sum(self.chunk_row_counts)]
        self.nbytes = 24 * self.split_row_counts[0]
        self._corruption = np.frombuffer(plan_context.pins.inferred.get(f"{_CORRUPTION_PIN}{file_index}", b""), "<i8")

    @property
    def skipped_range(self) -> SkippedRange | None:
        """All that on_error="skip" has left out of the index. The rest of a file counts as one row."""
        if not len(self._corruption):
            return None
        lost_bytes = int(self._corruption[0])
        row_count = len(self._corruption) - (lost_bytes < 0)
        return SkippedRange(self._last_error or f"records of {self.file.path}", row_count, max(lost_bytes, 0))

    @functools.cached_property
    def _layout(self) -> FileLayout[Block]:
        return self._format.get_layout(self.stream)

    def open_decoder(self, chunk_index: int, max_buffer_bytes: int) -> BlockDecoder:
        row_count, ranges, corrupt_offsets = self.chunk_row_counts[chunk_index], [], self._corruption[1:]
        for offset, _, records in self._iter_windows(self._chunk_offsets[chunk_index]):
            first, stop = corrupt_offsets.searchsorted([offset, offset + records.consumed_bytes + 1])
            ranges.append(self._create_ranges(offset, records, corrupt_offsets[first:stop]))
            if sum(map(len, ranges)) >= row_count:
                return BlockDecoder(Block(row_count, {"range": NumericColumn.concat(ranges).slice(0, row_count)}))
            if records.error_message:
                raise self._format.create_split_error(records, self.stream, offset)
        raise FailedPreconditionError(f"{self.file.path} has fewer records than when it was pinned. {REPIN_HINT}")

    def _build_entries(self) -> bytes:
        """Under on_error="skip", it also decodes every record, and pins the corruption that it finds."""
        format, lost_bytes = self._format, -1
        entries: list[tuple[int, int]] = []
        corrupt_offsets: list[int] = []
        is_decoding_large_file = format.context.skips_errors and self.file.size > _INDEX_INTERVAL_BYTES
        depth = get_prefetch_depth(format.settings.threads, 1) if is_decoding_large_file else 0
        prefetcher = format.environment.create_prefetcher(depth and depth + 1)
        prefetcher.task_bytes = 2 * _INDEX_INTERVAL_BYTES
        windows = prefetcher.map_items(self._find_corrupt_records, self._iter_windows(self._layout.data_offset))
        with ProgressTask(f"indexing file {self._file_index + 1:,}", "bytes", self.file.size) as task:
            for offset, records, errors in windows:
                ranges = self._create_ranges(offset, records, np.array([*errors], np.int64))
                if row_count := len(ranges):
                    chunk = Block(row_count, {"range": ranges})
                    format.environment.memory_cache.put((self.cache_key, len(entries)), chunk)
                    entries.append((offset, row_count))
                for start, message in errors.items():
                    corrupt_offsets.append(start)
                    self._last_error = f"a record of {self.file.path}, at offset {start:,}: {message}"
                if records.error_message:
                    if not format.can_skip(error := format.create_split_error(records, self.stream, offset)):
                        raise error
                    lost_bytes = self.stream.count_lost_bytes(offset + records.consumed_bytes)
                    self._last_error = f"the rest of {error}"
                task.set_progress(offset)
        if self._last_error:
            corruption = np.array([lost_bytes, *corrupt_offsets], "<i8")
            format.context.plan_context.get_or_pin(f"{_CORRUPTION_PIN}{self._file_index}", corruption.tobytes)
        return np.array(entries, "<i8").tobytes()

    def _find_corrupt_records(self, window: _Window) -> tuple[int, RecordBoundaries, dict[int, str]]:
        """Returns the window's offset and records, and the error of each record to skip, by its offset in the file."""
        offset, data, records = window
        errors = {}
        if self._format.context.skips_errors:
            for start, outcome in decode_with_bisection(self._layout.decode, data, records.starts, records.stops):
                if isinstance(outcome, FeedlineError):
                    if not self._format.can_skip(outcome):
                        raise self._format.add_error_location(outcome, self.stream, offset + start)
                    errors[offset + start] = str(outcome)
        return offset, records, errors

    def _iter_windows(self, offset: int) -> Iterator[_Window]:
        return self._format.iter_boundaries(self.stream, self._layout.split, offset, _INDEX_INTERVAL_BYTES)

    def _create_ranges(self, offset: int, records: RecordBoundaries, corrupt_offsets: Int64Array) -> NumericColumn:
        ranges = np.full((len(records.starts), 3), self._file_index)
        ranges[:, 1], ranges[:, 2] = offset + records.starts, offset + records.stops
        return NumericColumn(ranges[~np.isin(ranges[:, 1], corrupt_offsets)] if len(corrupt_offsets) else ranges)
