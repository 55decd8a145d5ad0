"""Decodes an Arrow IPC file, in the file format or the stream format. Its chunks and splits are its record batches."""

import copy
import mmap
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, Self

import numpy as np
import pyarrow as pa

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from feedline_server.columnar.block import Block
from feedline_server.formats.arrow.columns import BatchConverter
from feedline_server.formats.arrow.messages import (
    HEADER_ERRORS,
    MAX_COMPRESSION_RATIO,
    CompressedBatch,
    Footer,
    get_row_count,
    read_checked_range,
    read_compressed_batch,
)
from feedline_server.formats.arrow.sizes import estimate_value_bytes, has_shared_values
from feedline_server.formats.base import FormatContext
from feedline_server.formats.decoded_stream import open_arrow_input
from feedline_server.formats.signatures import create_unsupported_error, reject_other_format_on_error
from feedline_server.formats.slices import MAX_SLICE_BYTES
from feedline_server.kernels.jit import ByteArray, Int64Array

_MAGIC = b"ARROW1"
_END_OF_STREAM_MARKERS = (b"\xff" * 4 + bytes(4), bytes(4), b"")
#: A compressed record batch that expands beyond this size is decompressed into --cache-dir, not into memory.
MAX_DECOMPRESSED_BYTES = 256 << 20


class ArrowFile:
    """Pins three numbers for each message: its start, its stop, and its row count, or -1 if it is not a record batch.

    In the file format, a batch's index replaces its start.
    """

    def __init__(self, file_index: int, context: FormatContext) -> None:
        """Call `set_converter` before decoding."""
        self.file = file = context.files[file_index]
        self._environment = context.plan_context.environment
        self._has_footer = file.read_at(0, min(len(_MAGIC), file.size)).tobytes() == _MAGIC
        open_reader = pa.ipc.open_file if self._has_footer else pa.ipc.open_stream
        with reject_other_format_on_error(file, "Arrow"), self._translate_errors("at offset 0"):
            try:
                self.arrow_schema = open_reader(open_arrow_input(file)).schema
            except TypeError as error:  # From the class of an extension type, such as pandas' interval.
                raise create_unsupported_error(file.path, f"an extension type that fails to load ({error})") from None
        self._batch_offsets: Int64Array | None = None
        scan = self._scan_file_format if self._has_footer else self._scan_stream_format
        pinned = context.plan_context.get_or_pin(f"messages {file_index}", lambda: np.array([*scan()], "<i8").tobytes())
        messages = np.frombuffer(pinned, "<i8").reshape(-1, 3)
        self._schema_messages, self._batch_messages = messages[messages[:, 2] < 0], messages[messages[:, 2] > 0]
        self.chunk_row_counts: list[int] = self._batch_messages[:, 2].tolist()
        self.split_row_counts = self.chunk_row_counts
        self._first_rows = lengths_to_offsets(self._batch_messages[:, 2])
        self.nbytes, self.row_count = file.size, int(self._first_rows[-1])

    def set_converter(self, converter: BatchConverter) -> None:
        """Sets the columns that are decoded."""
        self.converter, self.schema = converter, converter.schema
        self.cache_key = converter.cache_key, self.file.cache_key
        field_indices = sorted(map(self.arrow_schema.get_field_index, converter.field_names))
        self._field_fraction = len(field_indices) / max(len(self.arrow_schema), 1)
        # Arrow reads included fields a buffer at a time, which is slower than one read if most are included.
        included_fields = field_indices if self._field_fraction <= 0.5 else []
        self._read_options = pa.ipc.IpcReadOptions(included_fields=included_fields, use_threads=False)

    def with_projection(self, columns: tuple[str, ...]) -> Self:
        projected = copy.copy(self)
        projected.set_converter(self.converter.with_projection(columns))
        projected.nbytes = int(self.file.size * projected._field_fraction)
        return projected

    def estimate_row_bytes(self) -> int:
        compressed = self._read_compressed_batch(int(self._batch_messages[0, 0]))
        row_bytes = (
            int(compressed.decompressed_bytes * self._field_fraction) // self.chunk_row_counts[0] if compressed else 0
        )
        if not _is_oversized(compressed) and any(
            has_shared_values(self.arrow_schema.field(name).type) for name in self.converter.field_names
        ):
            with suppress(DataLossError, InvalidArgumentError):  # The stream reports it.
                return self.open_decoder(0, 0).mean_row_bytes
        return row_bytes

    def open_decoder(self, chunk_index: int, max_buffer_bytes: int) -> _BatchDecoder:
        return _BatchDecoder(self, chunk_index)

    def _scan_file_format(self) -> Iterator[tuple[int, int, int]]:
        options = pa.ipc.IpcReadOptions(included_fields=[0], use_threads=False)
        reader = pa.ipc.open_file(open_arrow_input(self.file), options=options)
        for index in range(reader.num_record_batches):
            with self._translate_errors(self._describe_location(index)):
                oversized = self._find_oversized_batch(index)
                yield index, 0, oversized.row_count if oversized else reader.get_batch(index).num_rows

    def _scan_stream_format(self) -> Iterator[tuple[int, int, int]]:
        # Arrow's messages do not expose their row counts, and its batch reader does not expose offsets.
        stream = self.file.open_stream()
        messages, batches = pa.ipc.MessageReader.open_stream(stream), pa.ipc.open_stream(self.file.open_stream())
        while True:
            start, row_count = stream.tell(), -1
            with self._translate_errors(self._describe_location(start)):
                if (message := next(iter(messages), None)) is None:
                    break
                if message.type == "record batch":
                    if self._find_oversized_batch(start):
                        batches = None  # It cannot skip a batch, so the remaining row counts come from the headers.
                    row_count = batches.read_next_batch().num_rows if batches else get_row_count(message)
                yield start, stream.tell(), row_count
        if self.file.read_at(start, min(self.file.size - start, 9)).tobytes() not in _END_OF_STREAM_MARKERS:
            raise DataLossError(f"{self.file.path} is corrupt at offset {start:,}: more follows the end of its stream")

    def _read_compressed_batch(self, start: int) -> CompressedBatch | None:
        """Returns None if the batch at the pinned `start` is not compressed, or is malformed, which Arrow reports."""
        with suppress(*HEADER_ERRORS):
            if self._has_footer and self._batch_offsets is None:
                self._batch_offsets = Footer(self.file).batches["offset"].copy()
            offset = start if self._batch_offsets is None else int(self._batch_offsets[start])
            return read_compressed_batch(self.file, offset)
        return None

    def _find_oversized_batch(self, start: int) -> CompressedBatch | None:
        if self.file.size * MAX_COMPRESSION_RATIO <= MAX_DECOMPRESSED_BYTES:
            return None
        return compressed if _is_oversized(compressed := self._read_compressed_batch(start)) else None

    def _read_batch(self, start: int, stop: int, source: pa.Buffer | None) -> pa.RecordBatch:
        """Reads the batch from the file, or from `source`, a copy that `_write_decompressed_copy` has written."""
        if self._has_footer:
            arrow_input = open_arrow_input(self.file) if source is None else source
            return pa.ipc.open_file(arrow_input, options=self._read_options).get_batch(start)
        if source is None:
            source = pa.py_buffer(self._read_messages([*self._get_schema_ranges(start), (start, stop)]))
        return pa.ipc.open_stream(source, options=self._read_options).read_next_batch()

    def _get_schema_ranges(self, start: int) -> list[tuple[int, int]]:
        """Returns the ranges of the schema and dictionary messages before `start`, in the stream format."""
        return [(first, stop) for first, stop, _ in self._schema_messages.tolist() if first < start]

    def _read_messages(self, ranges: list[tuple[int, int]]) -> ByteArray:
        starts, stops = np.array(ranges, np.int64).T.copy()
        return self.file.read_ranges(starts, stops - starts)

    def _write_decompressed_copy(self, start: int, batch: CompressedBatch, out: BinaryIO) -> None:
        """Writes an IPC file of the same format from which only this batch can be read."""
        if not self._has_footer:
            out.write(self._read_messages(self._get_schema_ranges(start)).data)
            batch.write_decompressed(out)
            return
        footer = Footer(self.file)
        out.write(_MAGIC + bytes(2))
        for index, (offset, header_bytes, _, body_bytes) in enumerate(footer.dictionaries.tolist()):
            footer.dictionaries["offset"][index] = out.tell()
            out.write(read_checked_range(self.file, offset, header_bytes + body_bytes))
        offset = out.tell()
        header_bytes, body_bytes = batch.write_decompressed(out)
        footer.batches[start] = offset, header_bytes, 0, body_bytes
        out.write(footer.data)

    def _describe_location(self, start: int) -> str:
        return f"in record batch {start}" if self._has_footer else f"at offset {start:,}"

    @contextmanager
    def _translate_errors(self, location: str) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeDecodeError, StopIteration) as error:
            self.file.check_version()
            if isinstance(error, pa.ArrowNotImplementedError):
                raise create_unsupported_error(self.file.path, error) from None
            raise DataLossError(f"{self.file.path} is corrupt or is not an Arrow file, {location}: {error}") from None


def _is_oversized(batch: CompressedBatch | None) -> bool:
    return batch is not None and batch.decompressed_bytes > MAX_DECOMPRESSED_BYTES


class _BatchDecoder:
    """Holds one record batch in Arrow's encoding, and converts it a slice at a time."""

    def __init__(self, arrow_file: ArrowFile, chunk_index: int) -> None:
        self._arrow_file, self._first_row, self._position = arrow_file, int(arrow_file._first_rows[chunk_index]), 0
        start, stop, row_count = arrow_file._batch_messages[chunk_index].tolist()
        self._location = arrow_file._describe_location(start)
        self._mapping: mmap.mmap | None = None
        with arrow_file._translate_errors(self._location):
            if oversized := arrow_file._find_oversized_batch(start):
                self._mapping = self._decompress_to_disk(start, oversized)
            batch = arrow_file._read_batch(start, stop, None if self._mapping is None else pa.py_buffer(self._mapping))
            #: The size of the allocations that views of the batch keep in memory.
            self._source_bytes = batch.get_total_buffer_size()
            if not arrow_file._has_footer:
                self._source_bytes = max(self._source_bytes, stop - start)
            self._batch = batch.select(arrow_file.converter.field_names)
            self._validate_batch()
            if batch.num_rows != row_count:
                raise OSError(f"it has {batch.num_rows:,} rows but had {row_count:,} when it was pinned")
        self.nbytes = self._source_bytes if self._mapping is None else 0
        self.mean_row_bytes: int = self._batch.get_total_buffer_size() // row_count + 1
        self._max_row_bytes = self.mean_row_bytes
        for index, arrow_type in enumerate(self._batch.schema.types):
            if has_shared_values(arrow_type):
                self.mean_row_bytes += int(estimate_value_bytes(self._batch.column(index), np.mean))
                self._max_row_bytes += int(estimate_value_bytes(self._batch.column(index), np.max))

    def get_max_rows(self, target_bytes: int) -> int:
        return min(target_bytes // self.mean_row_bytes, max(MAX_SLICE_BYTES, 2 * target_bytes) // self._max_row_bytes)

    def advance(self, row_count: int) -> Callable[[], Block]:
        batch, first_row = self._batch.slice(self._position, row_count), self._first_row + self._position
        self._position += row_count
        return lambda: self._convert_slice(batch, first_row)

    def _convert_slice(self, batch: pa.RecordBatch, first_row: int) -> Block:
        if self._mapping is not None:
            with self._arrow_file._translate_errors(self._location):
                for column in batch.columns:
                    if _is_flat_string(column.type):
                        column.validate(full=True)
        block = self._arrow_file.converter.convert_with_location(batch, self._arrow_file.file.path, first_row)
        if self._mapping is not None or 2 * block.nbytes < self._source_bytes:
            block = block.compact()  # As views, its columns would keep the whole batch in memory.
        if self._mapping is not None:
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return block

    def _validate_batch(self) -> None:
        """Validating strings reads all their bytes, so in a mapped batch they are validated a slice at a time."""
        self._batch.validate(full=self._mapping is None)
        if self._mapping is not None:
            for column in self._batch.columns:
                column.validate(full=not _is_flat_string(column.type))

    def _decompress_to_disk(self, start: int, batch: CompressedBatch) -> mmap.mmap:
        environment, path = self._arrow_file._environment, self._arrow_file.file.path
        self._disk_reservation = environment.disk_cache.reserve(f"decompressing a record batch of {path}")
        self._disk_reservation.resize(batch.decompressed_bytes)
        directory = environment.settings.cache_dir or tempfile.gettempdir()
        try:
            with tempfile.TemporaryFile(dir=directory) as out:
                self._arrow_file._write_decompressed_copy(start, batch, out)
                out.flush()
                return mmap.mmap(out.fileno(), 0, prot=mmap.PROT_READ)
        except HEADER_ERRORS as error:
            raise OSError(str(error)) from None
        except OSError as error:
            if error.errno is None:  # Arrow's errors for corrupt data have no errno.
                raise
            raise ResourceExhaustedError(
                f"cannot decompress a record batch of {path} into {directory}: {error.strerror}; "
                "write the file with smaller batches, or give the server a --cache-dir with more free space"
            ) from None


def _is_flat_string(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))
