"""The base class of read_csv, read_jsonl and read_text. They are sequential unless they have an offset index."""

from abc import abstractmethod
from typing import TYPE_CHECKING

from google.protobuf.message import Message

from feedline.errors import InvalidArgumentError
from feedline.v1 import formats_pb2
from feedline.v1.store_pb2 import Pins
from feedline_server.common.digest import compute_digest, copy_without_fields
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor
from feedline_server.formats.base import FormatContext, RandomAccessReader, SplitReader
from feedline_server.sources.file_source import FileSource
from feedline_server.sources.skipped_rows import SkippedRowCounter

if TYPE_CHECKING:
    from feedline_server.formats.records.format import RecordFormat

#: A source with this pin is indexed. It stands for `index` in the fingerprint, whether the spec or a shuffle set it.
_INDEX_PIN = "offset index"


def request_offset_index(pins: Pins) -> None:
    """Makes the text source that is planned with `pins` indexed."""
    pins.inferred[_INDEX_PIN] = b"1"


class TextSource[S: (formats_pb2.ReadCsv, formats_pb2.ReadJsonl, formats_pb2.ReadText)](FileSource[S]):
    #: The number of corrupt rows that the index omits.
    _skipped_row_count = 0

    @abstractmethod
    def create_format(self, context: FormatContext) -> RecordFormat: ...

    def open_reader(self, context: FormatContext) -> RandomAccessReader | SplitReader:
        from feedline_server.formats.records.reader import RecordSplitReader

        format, pins = self.create_format(context), context.plan_context.pins
        if self.spec.index:
            request_offset_index(pins)
        return self._open_indexed_reader(format) if _INDEX_PIN in pins.inferred else RecordSplitReader(format)

    def get_canonical_spec(self) -> Message:
        return copy_without_fields(super().get_canonical_spec(), "index")

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        if self._skipped_row_count:
            context.skip_counter.report(self, epoch, self._skipped_row_count)
        return super().open_indexed(context, epoch)

    def _open_indexed_reader(self, format: RecordFormat) -> RandomAccessReader:
        from feedline_server.formats.records.file_index import PIN_PREFIXES
        from feedline_server.formats.records.text_index import IndexedTextReader

        self._require_seekable_files(format)
        plan_context, files = format.context.plan_context, format.context.files
        pinned = plan_context.pins.inferred
        inferred = Pins(inferred={name: pinned[name] for name in pinned if not name.startswith(PIN_PREFIXES)})
        options = copy_without_fields(self.spec, "options", "index")
        reader = IndexedTextReader(format, compute_digest(options, compute_digest(inferred), self._options.on_error))
        if skipped_ranges := reader.skipped_ranges:
            row_count = int(reader.split_row_counts.sum())
            context = plan_context.create_execution_context()
            counter = SkippedRowCounter(self, self._options, None, files.total_bytes, context, 0)
            counter.record_ranges(skipped_ranges, row_count)
            counter.finish_pass(row_count)
            self._skipped_row_count = counter.skipped_rows
        return reader

    def _require_seekable_files(self, format: RecordFormat) -> None:
        from feedline_server.formats.records.index import describe_compression

        if format.encoding:
            reason, conversion = f"encoding is {format.encoding!r}", "convert the files to UTF-8"
        elif reason := describe_compression(format):
            conversion = "decompress the files"
        else:
            return
        if self.spec.index:
            raise InvalidArgumentError(
                f"index is true, but {reason}, so the records can only be read sequentially; omit index= and add "
                f"cache() after the source, or {conversion}"
            )
        raise InvalidArgumentError(
            f"a global shuffle reads it, but {reason}, so the records can only be read sequentially; add cache() "
            f"before the shuffle, {conversion}, or give the shuffle a window="
        )
