"""The base class of formats whose files are a sequence of records: TFRecord, tar, CSV, JSON and text."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from typing import Self

from feedline.errors import DataLossError, FeedlineError, InvalidArgumentError
from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.formats.base import FormatContext
from feedline_server.formats.compression import (
    EXTENDED_STREAM,
    DecompressionContext,
    detect_codec,
    detect_codec_after_skippable_frames,
    is_extended_stream,
)
from feedline_server.formats.decoded_stream import DecodedStream, read_magic_bytes
from feedline_server.formats.file_types import CONTAINERS, FORMAT_1_CONTAINERS
from feedline_server.formats.read_policy import ReadPolicy
from feedline_server.formats.records.boundaries import FileLayout, RecordBoundaries, RecordSplitter
from feedline_server.fs.file import File
from feedline_server.kernels.jit import ByteArray

#: The number of files that are checked for an extended stream at creation. Fingerprints depend on it.
_PROBED_FILE_COUNT = 1024


class RecordFormat(ABC):
    """A subclass infers its schema in its constructor, and returns a `FileLayout` for each file."""

    schema: Schema
    #: Whether records are lines of text, so that errors include line numbers.
    has_lines = False
    #: Whether the records of several files may be concatenated and decoded in one call.
    can_concatenate_files = True
    #: The text encoding. Empty for UTF-8 and for binary formats.
    encoding = ""

    def __init__(self, context: FormatContext) -> None:
        self.context, self.environment = context, context.plan_context.environment
        self.settings, self.policy = self.environment.settings, ReadPolicy(context.plan_context, context.skips_errors)
        self._decompression = DecompressionContext(self.environment, self.policy, is_exact=context.skips_errors)
        if context.skips_errors and context.plan_context.is_new:
            file_indices = range(min(len(context.files), _PROBED_FILE_COUNT))
            if any(context.files.map_files(is_extended_stream, file_indices)):
                self.policy.pin_feature(EXTENDED_STREAM)

    @abstractmethod
    def get_layout(self, stream: DecodedStream) -> FileLayout[Block]: ...

    def with_projection(self, columns: Set[str]) -> Self:
        """Returns a format that may omit the columns outside `columns`, a non-empty subset of `schema`.

        The result checks the structure of each record as this format does, but not the values of omitted columns.
        """
        return self

    def detect_compression(self, file: File) -> str:
        """Returns the file's codec, or "" if it is uncompressed. Raises InvalidArgumentError for an archive."""
        head = read_magic_bytes(file)
        if codec := detect_codec_after_skippable_frames(file, head):
            return codec if self.policy.accepts_file(EXTENDED_STREAM, file.path) else ""
        (FORMAT_1_CONTAINERS if self.policy.is_format_1 else CONTAINERS).check_head(head, file.path)
        return detect_codec(head)

    def align_offset(self, stream: DecodedStream, offset: int) -> int:
        """Returns the record boundary at which to resume from a saved `offset`."""
        return offset

    def open_file(self, file_index: int) -> DecodedStream:
        return self.open_stream(self.context.files[file_index])

    def open_stream(self, file: File) -> DecodedStream:
        return DecodedStream(file, self.detect_compression(file), self.encoding, self._decompression)

    def iter_boundaries(
        self, stream: DecodedStream, split: RecordSplitter, offset: int, target_bytes: int
    ) -> Iterator[tuple[int, ByteArray, RecordBoundaries]]:
        """Yields the offset, bytes and records of each window from `offset` on. A window with an error is the last.

        A window has `target_bytes`, unless a record needs more. Raises ResourceExhaustedError for a record that
        exceeds --max-element-bytes.
        """
        window_bytes = target_bytes
        while True:
            data, is_last, corruption_error = stream.read_window(offset, window_bytes)
            records = split(data, is_last and not corruption_error)
            if not (records.consumed_bytes or records.error_message):
                if not is_last:
                    description = f"{stream.file.path}, {stream.describe_offset(offset)}: a record takes more than"
                    self.settings.enforce_limit("max_element_bytes", len(data), description)
                    window_bytes = min(2 * max(window_bytes, 256), self.settings.max_element_bytes + 1)
                    continue
                if not (corruption_error or len(data)):
                    return
                message = corruption_error or "the file ends in the middle of a record"
                records = records._replace(error_message=message, error_offset=0)
            yield offset, data, records
            if records.error_message:
                return
            offset += records.consumed_bytes
            window_bytes = max(target_bytes, min(window_bytes, 2 * records.consumed_bytes))

    def add_error_location(self, error: FeedlineError, stream: DecodedStream, offset: int) -> FeedlineError:
        """Returns a copy of `error` whose message begins with the path, the line and `offset`."""
        line = f"line {stream.get_line_number(offset)}, " if self.has_lines else ""
        error_type = DataLossError if isinstance(error, DataLossError) else InvalidArgumentError
        return error_type(f"{stream.file.path}, {line}{stream.describe_offset(offset)}: {error}")

    def create_split_error(self, records: RecordBoundaries, stream: DecodedStream, offset: int) -> FeedlineError:
        """Returns the error of `records`, which were found in the window at `offset`."""
        return self.add_error_location(records.error_type(records.error_message), stream, offset + records.error_offset)

    def can_skip(self, error: FeedlineError) -> bool:
        return self.context.skips_errors and isinstance(error, DataLossError)
