"""Random access to the records of uncompressed files, through the index of each file."""

import copy
from collections.abc import Set
from typing import Self

from feedline.errors import FeedlineError, InvalidArgumentError
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import get_numeric_values
from feedline_server.formats.base import RandomAccessReader, SplitReader
from feedline_server.formats.chunked import ChunkedReader
from feedline_server.formats.records.boundaries import RecordDecoder, decode_with_bisection
from feedline_server.formats.records.file_index import FileIndex
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.records.reader import RecordSplitReader
from feedline_server.kernels.jit import Int64Array

#: The search for a compressed file stops after the first batch that has one.
_PROBE_BATCH_SIZE = 256


def create_record_reader(format: RecordFormat, use_index: bool | None) -> RandomAccessReader | SplitReader:
    """Returns an indexed reader if one is possible, unless `use_index` is False.

    Raises InvalidArgumentError if `use_index` is True and the files cannot be indexed.
    """
    if use_index is False:
        return RecordSplitReader(format)
    reason = "on_error is 'skip'" if format.context.skips_errors else describe_compression(format)
    if reason and use_index:
        raise InvalidArgumentError(f"index is true, but {reason}, so the records can only be read sequentially")
    return RecordSplitReader(format) if reason else IndexedRecordReader(format)


def describe_compression(format: RecordFormat) -> str:
    """Returns a message about the first compressed file, or "" if there is none."""
    return format.context.plan_context.get_or_pin("no index", lambda: _describe_compressed_file(format)).decode()


def _describe_compressed_file(format: RecordFormat) -> bytes:
    """The result is pinned, so its wording must not change."""
    files = format.context.files
    for start in range(0, len(files), _PROBE_BATCH_SIZE):
        file_indices = range(len(files))[start : start + _PROBE_BATCH_SIZE]
        for file_index, codec in zip(
            file_indices, files.map_files(format.detect_compression, file_indices), strict=True
        ):
            if codec:
                return f"{files.pins.names[file_index]} is compressed".encode()
    return b""


class IndexedRecordReader(RandomAccessReader):
    """For formats with one decoder for all files, which accepts records in any order."""

    prefers_order = True

    def __init__(self, format: RecordFormat, options_digest: str = "") -> None:
        """`options_digest` is as in `FileIndex`."""
        self._format, self.schema, files = format, format.schema, format.context.files
        self._files = files.map_with_progress(
            "building the index", lambda file_index: FileIndex(format, file_index, options_digest), range(len(files))
        )
        self._index = ChunkedReader(dict(enumerate(self._files)), format.environment)
        self.split_row_counts, self.split_file_indices = self._index.split_row_counts, self._index.split_file_indices
        self.row_bytes = sum(files.pins.sizes) // max(int(self.split_row_counts.sum()), 1)

    @property
    def disk_cache_bytes(self) -> int:
        return self._index.disk_cache_bytes

    def with_projection(self, columns: Set[str]) -> Self:
        reader = copy.copy(self)
        reader._format = self._format.with_projection(columns) if columns else self._format
        reader.schema = reader._format.schema
        return reader

    def with_random_access(self, label: str) -> Self:
        reader = copy.copy(self)
        reader._index = self._index.with_random_access(f"the index of {label}")
        return reader

    def prepare(self) -> None:
        self._index.prepare()

    def take(self, indices: Int64Array) -> Block:
        return self._read_records(self._get_ranges(indices), self._format.get_layout(self._files[0].stream).decode)

    def _get_ranges(self, indices: Int64Array) -> Int64Array:
        """Returns a row for each record, with its file's index and its start and stop offsets."""
        return get_numeric_values(self._index.take(indices).columns["range"])

    def _read_records(self, ranges: Int64Array, decode: RecordDecoder[Block]) -> Block:
        file_indices, starts, stops = ranges.T
        records = self._format.context.files.read_ranges(file_indices, starts, stops - starts)
        for start, result in decode_with_bisection(
            decode, records.data, records.starts, records.starts + records.lengths
        ):
            if isinstance(result, FeedlineError):
                row = int((records.starts == start).argmax())
                raise self._format.add_error_location(result, self._files[file_indices[row]].stream, int(starts[row]))
        assert isinstance(result, Block)
        return result
