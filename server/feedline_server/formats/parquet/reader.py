"""Decodes a Parquet file. Its chunks and its splits are its row groups."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from feedline.errors import DataLossError
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import get_min_row_bytes
from feedline_server.formats.arrow.columns import BatchConverter
from feedline_server.formats.base import FormatContext
from feedline_server.formats.decoded_stream import SMALL_FILE_BYTES, open_arrow_input
from feedline_server.formats.parquet.pages import (
    DictionarySizes,
    StreamWithoutEmptyPages,
    find_empty_pages,
    measure_dictionary,
)
from feedline_server.formats.signatures import create_unsupported_error, reject_other_format_on_error
from feedline_server.formats.slices import MAX_SLICE_BYTES
from feedline_server.fs.file import File

#: The read buffer of each column, for a row group that is not read at once.
_COLUMN_BUFFER_BYTES = 256 << 10
#: An estimate of a column's dictionary and current page, which writers limit to about this size.
_COLUMN_PAGE_BYTES = 1 << 20
_MAX_THIN_GROUP_BYTES = 64 << 20
#: A smaller thin row group is decoded on one thread.
_MIN_THREADED_GROUP_BYTES = 16 << 20
#: Arrow raises OSError for these features, as it does for corrupt data.
_UNSUPPORTED_FEATURE = re.compile("no decryption found|LZO|Unsupported compression codec")
_INVALID_SIZE_STATISTICS = re.compile("histogram|Unencoded byte array")
#: The decoded size of a value, without the bytes of a BYTE_ARRAY, for the physical types that are not 8 bytes.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 16}


class _RowGroup(NamedTuple):
    """A row group that has rows. Its sizes are those of the columns that are read."""

    index_in_file: int
    first_row: int
    row_count: int
    compressed_bytes: int
    uncompressed_bytes: int
    #: Whether each column is so small that a separate read for it would cost more than decoding it.
    is_thin: bool
    #: The size if every string were as long as its whole column, which needs no read of the dictionaries.
    max_decoded_bytes: int


class _DecodedSize(NamedTuple):
    """The decoded size of a row group. Encodings can make it any multiple of the uncompressed size."""

    expected_bytes: int
    #: The size if every dictionary-encoded value were the longest of its dictionary.
    max_bytes: int
    #: False if an encoding can expand by a factor that only decoding shows.
    is_bounded: bool


class ParquetFile:
    def __init__(self, file: File, context: FormatContext, int96_unit: str = "ns") -> None:
        """Reads the footer. Call `set_converter` before decoding."""
        self.file, self.file_set, self.is_small = file, context.files, file.size <= SMALL_FILE_BYTES
        self._thread_count, self._int96_unit = context.plan_context.settings.threads, int96_unit
        with reject_other_format_on_error(file, "Parquet"), self._translate_errors("its footer"):
            parquet = pq.ParquetFile(open_arrow_input(file), pre_buffer=True, coerce_int96_timestamp_unit=int96_unit)
            self.arrow_schema, self._metadata = parquet.schema_arrow, parquet.metadata
            error = _load_column_metadata(parquet, None)
            if _INVALID_SIZE_STATISTICS.search(error):
                raise OSError(error)
            row_counts = [self._metadata.row_group(index).num_rows for index in range(self._metadata.num_row_groups)]
            if min(row_counts, default=0) < 0:
                raise OSError("a row group has a negative number of rows")
        self._is_encrypted = "decrypt" in error
        self.row_count = sum(row_counts)
        self.chunk_row_counts = self.split_row_counts = [count for count in row_counts if count]
        #: By row group and leaf column. Projections share it.
        self._dictionary_sizes: dict[tuple[int, int], DictionarySizes | None] = {}

    def set_converter(self, converter: BatchConverter) -> None:
        """Sets the columns that are decoded."""
        self.converter, self.schema = converter, converter.schema
        self.cache_key = converter.cache_key, self._int96_unit, self.file.cache_key
        self._column_paths = converter.get_parquet_paths(self.arrow_schema)
        #: The result of `find_empty_pages` for each row group that has failed to decode.
        self._empty_page_offsets: dict[int, list[int]] = {}
        self._leaf_indices: list[int] = []
        #: The size of a value, for each leaf whose decoded size does not follow from the number of rows.
        self._variable_leaves: dict[int, int] = {}
        schema, field_names = self._metadata.schema, {*self.schema, *(name.split(".")[0] for name in self.schema)}
        for index in range(self._metadata.num_columns):
            leaf = schema.column(index)
            if (path := leaf.path) in field_names or path.split(".")[0] in field_names:
                self._leaf_indices.append(index)
                if (physical_type := leaf.physical_type).endswith("BYTE_ARRAY") or leaf.max_repetition_level:
                    self._variable_leaves[index] = _VALUE_BYTES.get(physical_type, max(leaf.length, 8))
        if self._is_encrypted:
            parquet = pq.ParquetFile(open_arrow_input(self.file), metadata=self._metadata, pre_buffer=True)
            if "decrypt" in _load_column_metadata(parquet, self._leaf_indices):
                raise create_unsupported_error(self.file.path, "encrypted columns")
        self._row_groups = [*self._describe_row_groups()]
        self.nbytes = sum(group.uncompressed_bytes for group in self._row_groups)
        self.max_decoded_bytes = sum(group.max_decoded_bytes for group in self._row_groups)

    def with_projection(self, columns: tuple[str, ...]) -> Self:
        projected = copy.copy(self)
        projected.set_converter(self.converter.with_projection(columns))
        return projected

    def has_int96(self) -> bool:
        """Whether a column that is read has this physical type."""
        return any(self._metadata.schema.column(index).physical_type == "INT96" for index in self._leaf_indices)

    def estimate_row_bytes(self) -> int:
        groups = {self._row_groups[0], self._row_groups[-1]}
        return max(self._estimate_decoded_size(group).expected_bytes // group.row_count for group in groups)

    def open_decoder(self, chunk_index: int, max_buffer_bytes: int) -> _RowGroupDecoder:
        group = self._row_groups[chunk_index]
        # Buffered reads copy each column twice more, so they are used only where memory is short.
        reads_at_once = group.is_thin or group.compressed_bytes <= max_buffer_bytes
        return _RowGroupDecoder(self, group, 0 if reads_at_once else _COLUMN_BUFFER_BYTES)

    def read_table(self, contents: pa.Buffer) -> pa.Table:
        arrow_file = self._open_arrow_file(pa.BufferReader(contents), pre_buffer=False)
        return arrow_file.read(self._column_paths, use_threads=False)

    def _open_arrow_file(self, source: Any, pre_buffer: bool, buffer_bytes: int = 0) -> pq.ParquetFile:
        return pq.ParquetFile(
            source,
            metadata=self._metadata,
            coerce_int96_timestamp_unit=self._int96_unit,
            buffer_size=buffer_bytes,
            pre_buffer=pre_buffer,
            page_checksum_verification=True,
        )

    def _describe_row_groups(self) -> Iterator[_RowGroup]:
        first_row, min_row_bytes = 0, sum(map(get_min_row_bytes, self.schema.values()))
        max_thin_bytes = min(_COLUMN_BUFFER_BYTES * len(self.schema), _MAX_THIN_GROUP_BYTES)
        for index in range(self._metadata.num_row_groups):
            if row_count := (metadata := self._metadata.row_group(index)).num_rows:
                columns = [*map(metadata.column, self._leaf_indices)]
                compressed_bytes = sum(column.total_compressed_size for column in columns)
                size = max(sum(column.total_uncompressed_size for column in columns), min_row_bytes * row_count, 1)
                max_bytes = size + sum(
                    column.num_values * (value_bytes + column.total_uncompressed_size * _is_string(column))
                    for leaf_index, column in zip(self._leaf_indices, columns, strict=True)
                    if (value_bytes := self._variable_leaves.get(leaf_index))
                )
                yield _RowGroup(index, first_row, row_count, compressed_bytes, size, size <= max_thin_bytes, max_bytes)
                first_row += row_count

    def _estimate_decoded_size(self, group: _RowGroup) -> _DecodedSize:
        expected_bytes = max_bytes = group.uncompressed_bytes
        is_bounded = True
        for leaf_index, value_bytes in self._variable_leaves.items():
            column = self._metadata.row_group(group.index_in_file).column(leaf_index)
            value_count, stored_bytes = column.num_values, column.total_uncompressed_size
            mean_length = max_length = 0
            # No value is longer than its column, so a small column needs no further reads.
            if column.physical_type == "BYTE_ARRAY" and value_count * stored_bytes > MAX_SLICE_BYTES:
                is_bounded &= "DELTA_BYTE_ARRAY" not in column.encodings
                if (key := (group.index_in_file, leaf_index)) not in self._dictionary_sizes:
                    self._dictionary_sizes[key] = measure_dictionary(self.file, column, MAX_SLICE_BYTES // 2)
                mean_length, max_length = self._dictionary_sizes[key] or (0, 0)
            expected_bytes += max(value_count * (value_bytes + mean_length) - stored_bytes, 0)
            max_bytes += max(value_count * (value_bytes + max_length) - stored_bytes, 0)
        return _DecodedSize(expected_bytes, max_bytes, is_bounded)

    def _describe_location(self, group: _RowGroup) -> str:
        if self._is_encrypted:  # The metadata of the first column may be unreadable.
            return f"row group {group.index_in_file}"
        column = self._metadata.row_group(group.index_in_file).column(0)
        offset = column.dictionary_page_offset or column.data_page_offset
        return f"row group {group.index_in_file}, which begins at offset {offset:,}"

    @contextmanager
    def _translate_errors(self, location: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            self.file.check_version()
            if isinstance(error, pa.ArrowNotImplementedError) or _UNSUPPORTED_FEATURE.search(str(error)):
                raise create_unsupported_error(self.file.path, error) from None
            raise DataLossError(
                f"{self.file.path} is corrupt or is not a Parquet file, in {location}: {error}"
            ) from None


class _RowGroupDecoder:
    def __init__(self, parquet: ParquetFile, group: _RowGroup, buffer_bytes: int) -> None:
        """With `buffer_bytes=0`, the whole row group is read at once."""
        self._parquet, self._group, self._buffer_bytes = parquet, group, buffer_bytes
        self._location, self._size = parquet._describe_location(group), parquet._estimate_decoded_size(group)
        leaf_count = len(parquet._leaf_indices)
        self.nbytes = min(group.compressed_bytes, buffer_bytes * leaf_count or group.compressed_bytes)
        self.nbytes += min(group.uncompressed_bytes, _COLUMN_PAGE_BYTES * leaf_count)
        self._position = self._last_row_bytes = 0
        self._batches: Iterator[pa.RecordBatch] | None = None

    def get_max_rows(self, target_bytes: int) -> int:
        row_count, size = self._group.row_count, self._size
        max_rows = min(
            row_count * target_bytes // size.expected_bytes,
            row_count * max(MAX_SLICE_BYTES, 2 * target_bytes) // size.max_bytes,
            target_bytes // max(self._last_row_bytes, 1),
        )
        return max_rows if size.is_bounded else min(max_rows, self._position)

    def advance(self, row_count: int) -> Callable[[], Block]:
        parquet, first_row = self._parquet, self._group.first_row + self._position
        batch = self._read_batch(row_count)
        if not self._size.is_bounded:
            self._last_row_bytes = batch.get_total_buffer_size() // row_count
        return lambda: parquet.converter.convert_with_location(batch, parquet.file.path, first_row)

    def _read_batch(self, row_count: int) -> pa.RecordBatch:
        with self._parquet._translate_errors(self._location):
            try:
                batch = self._decode_batch(row_count)
            except pa.ArrowException, OSError:
                if not self._hide_empty_pages():
                    raise
                self._batches = None
                for start in range(0, self._position, step := max(row_count, self.get_max_rows(MAX_SLICE_BYTES))):
                    self._decode_batch(min(step, self._position - start))
                batch = self._decode_batch(row_count)
        self._position += row_count
        return batch

    def _decode_batch(self, row_count: int) -> pa.RecordBatch:
        if self._batches is None:
            self._reader, self._batches = self._open_reader(row_count)
        self._reader.set_batch_size(row_count)
        batch = next(self._batches, None)
        if batch is None or batch.num_rows != row_count:
            raise OSError("it has fewer rows than the footer says")
        return batch

    def _open_reader(self, row_count: int) -> tuple[pq.ParquetReader, Iterator[pa.RecordBatch]]:
        parquet, group, file = self._parquet, self._group, self._parquet.file
        empty_page_offsets = parquet._empty_page_offsets.get(group.index_in_file)
        source = StreamWithoutEmptyPages(file, empty_page_offsets) if empty_page_offsets else open_arrow_input(file)
        arrow_file = parquet._open_arrow_file(source, not (self._buffer_bytes or parquet.is_small), self._buffer_bytes)
        is_large = not group.is_thin or group.uncompressed_bytes > _MIN_THREADED_GROUP_BYTES
        use_threads = parquet._thread_count > 1 and is_large
        batches = arrow_file.iter_batches(row_count, [group.index_in_file], parquet._column_paths, use_threads)
        return arrow_file.reader, batches

    def _hide_empty_pages(self) -> bool:
        """Returns whether the row group has empty pages, which may have caused an error. Later reads omit them."""
        parquet, group_index = self._parquet, self._group.index_in_file
        columns = [*map(parquet._metadata.row_group(group_index).column, parquet._leaf_indices)]
        if any("UNKNOWN" in column.encodings for column in columns):
            raise create_unsupported_error(
                parquet.file.path, f"an unknown encoding in row group {group_index}"
            ) from None
        offsets = [offset for column in columns for offset in find_empty_pages(parquet.file, column)]
        parquet._empty_page_offsets[group_index] = offsets
        return bool(offsets)


def _is_string(column: pq.ColumnChunkMetaData) -> bool:
    return bool(column.physical_type == "BYTE_ARRAY")


def _load_column_metadata(parquet: pq.ParquetFile, leaf_indices: list[int] | None) -> str:
    """Closes `parquet`, which must have `pre_buffer` set, and returns the first error that starting a read gives.

    `RowGroupMetaData.column` aborts the process if the metadata is encrypted or has invalid size statistics. A read
    loads all of it first and only raises, and on a closed file it does no I/O.
    """
    parquet.close(force=True)
    try:
        next(parquet.reader.iter_batches(1, range(parquet.num_row_groups), leaf_indices, False), None)
    except (pa.ArrowException, OSError, ValueError) as error:
        return str(error)
    return ""
