"""The base class of TFRecord and tar, which distinguishes files of other formats from corrupt ones."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from feedline.errors import DataLossError, FeedlineError
from feedline_server.formats.base import FormatContext
from feedline_server.formats.decoded_stream import DecodedStream
from feedline_server.formats.records.boundaries import RecordSplitter
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.signatures import HEAD_BYTES, reject_other_format
from feedline_server.fs.file import File
from feedline_server.kernels.jit import ByteArray

_FILES_PER_READ = 4096


class BinaryRecordFormat(RecordFormat):
    format_name: ClassVar[str]

    def __init__(self, context: FormatContext, splitter: RecordSplitter) -> None:
        super().__init__(context)
        self.splitter = splitter
        # A stream would skip a file of another format, so creation rejects it. A stored dataset keeps skipping it.
        if context.skips_errors and context.plan_context.is_new:
            context.files.map_files(self._reject_other_format, self._find_unrecognized_files())

    def add_error_location(self, error: FeedlineError, stream: DecodedStream, offset: int) -> FeedlineError:
        if isinstance(error, DataLossError) and not self.context.skips_errors:
            self._reject_other_format(stream.file)
        return super().add_error_location(error, stream, offset)

    def _is_valid_head(self, head: ByteArray) -> bool:
        records = self.splitter(head, False)
        return not records.error_message and (records.consumed_bytes > 0 or len(head) == HEAD_BYTES)

    def _find_unrecognized_files(self) -> Iterator[int]:
        """Yields the indices of the files that are compressed, corrupt or of another format."""
        files = self.context.files
        sizes = np.minimum(np.array(files.pins.sizes, np.int64), HEAD_BYTES)
        for batch_start in range(0, len(files), _FILES_PER_READ):
            indices = np.arange(batch_start, min(batch_start + _FILES_PER_READ, len(files)))
            heads = files.read_ranges(indices, np.zeros_like(indices), sizes[indices])
            for index, start, size in zip(indices.tolist(), heads.starts.tolist(), heads.lengths.tolist(), strict=True):
                if not self._is_valid_head(heads.data[start : start + size]):
                    yield index

    def _reject_other_format(self, file: File) -> None:
        head = self.open_stream(file).read_window(0, HEAD_BYTES).data
        if not self._is_valid_head(head):
            reject_other_format(head.tobytes(), file.path, self.format_name)
