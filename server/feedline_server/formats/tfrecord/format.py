"""TFRecord files. A record is an 8-byte length, a 4-byte checksum of it, the data, and a 4-byte checksum of that."""

import numpy as np

from feedline.errors import DataLossError
from feedline.schema import ColumnType
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.base import FormatContext
from feedline_server.formats.decoded_stream import DecodedStream, read_magic_bytes
from feedline_server.formats.records.binary import BinaryRecordFormat
from feedline_server.formats.records.boundaries import MAX_RECORDS_PER_CALL, FileLayout, RecordBoundaries
from feedline_server.fs.file import File
from feedline_server.kernels.crc32c import has_valid_checksum
from feedline_server.kernels.jit import ByteArray, Int64Array, OutInt64Array, kernel
from feedline_server.kernels.memory import load_word

_HEADER_BYTES, _FOOTER_BYTES = 12, 4


class TfRecordFormat(BinaryRecordFormat):
    format_name = "TFRecord"

    def __init__(self, context: FormatContext) -> None:
        super().__init__(context, split_records)
        self.schema = {"record": ColumnType("bytes")}

    def detect_compression(self, file: File) -> str:
        head = read_magic_bytes(file)
        # An uncompressed file has no magic number, and its first length may look like that of a codec.
        if len(head) == _HEADER_BYTES and not split_records(np.frombuffer(head, np.uint8), False).error_message:
            return ""
        is_zlib = head[:1] == b"\x78" and int.from_bytes(head[:2], "big") % 31 == 0
        return "gzip" if is_zlib else super().detect_compression(file)  # Arrow's gzip reads both wrappers.

    def get_layout(self, stream: DecodedStream) -> FileLayout[Block]:
        return FileLayout(0, split_records, decode_records)


def split_records(data: ByteArray, is_last: bool) -> RecordBoundaries:
    offsets = np.empty(min(len(data) // (_HEADER_BYTES + _FOOTER_BYTES) + 1, MAX_RECORDS_PER_CALL) + 1, np.int64)
    count, is_corrupt = _find_records(data, offsets)
    consumed_bytes, message = (
        int(offsets[count]),
        "the checksum of a record's length is wrong, or this is not a TFRecord file",
    )
    return RecordBoundaries(
        offsets[:count], offsets[1 : count + 1], consumed_bytes, message if is_corrupt else "", consumed_bytes
    )


def decode_records(data: ByteArray, starts: Int64Array, stops: Int64Array) -> Block:
    if not _are_checksums_valid(data, starts, stops):
        raise DataLossError("the checksum of the record is wrong")
    return Block(
        len(starts),
        {"record": BinaryColumn(starts + _HEADER_BYTES, stops - starts - (_HEADER_BYTES + _FOOTER_BYTES), data)},
    )


@kernel
def _find_records(data: ByteArray, offsets: OutInt64Array) -> tuple[int, bool]:
    """Fills `offsets`. Returns the number of complete records, and whether the next length is corrupt."""
    offset = count = offsets[0] = 0
    while offset + _HEADER_BYTES <= len(data) and count + 1 < len(offsets):
        if not has_valid_checksum(data, offset, offset + 8):
            return count, True
        size = np.int64(load_word(data, offset, offset + 8))
        if not 0 <= size <= len(data) - offset - _HEADER_BYTES - _FOOTER_BYTES:
            break
        offset += _HEADER_BYTES + int(size) + _FOOTER_BYTES
        count += 1
        offsets[count] = offset
    return count, False


@kernel
def _are_checksums_valid(data: ByteArray, starts: Int64Array, stops: Int64Array) -> bool:
    for index in range(len(starts)):
        if not has_valid_checksum(data, starts[index] + _HEADER_BYTES, stops[index] - _FOOTER_BYTES):
            return False
    return True
