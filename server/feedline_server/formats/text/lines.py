"""Splits text into lines."""

import codecs
import functools

import numpy as np

from feedline_server.formats.decoded_stream import DecodedStream
from feedline_server.formats.file_types import FORMAT_1_NON_TEXT, NON_TEXT
from feedline_server.formats.read_policy import ReadPolicy
from feedline_server.formats.records.boundaries import MAX_RECORDS_PER_CALL, RecordBoundaries, RecordSplitter
from feedline_server.kernels.jit import ByteArray, Int64Array, OutInt64Array, inline, kernel
from feedline_server.kernels.simd import VECTOR_BYTES, count_trailing_zeros, match_byte

LF, CR, SPACE, TAB = b"\n\r \t"
HEAD_BYTES = 64 << 10


def read_text_head(stream: DecodedStream, policy: ReadPolicy) -> tuple[int, bytes]:
    """Returns the offset after any byte-order mark, and the first bytes there. Raises if the file is not text."""
    head = stream.read_window(0, HEAD_BYTES).data.tobytes()
    (FORMAT_1_NON_TEXT if policy.is_format_1 else NON_TEXT).check_head(head, stream.file.path)
    text = head.removeprefix(codecs.BOM_UTF8)
    return len(head) - len(text), text


def detect_line_splitter(stream: DecodedStream, policy: ReadPolicy, skip_blank: bool) -> tuple[int, RecordSplitter]:
    """Returns the offset of the first line, and the file's splitter."""
    data_offset, head = read_text_head(stream, policy)
    return data_offset, create_line_splitter(head, skip_blank)


def create_line_splitter(head: bytes, skip_blank: bool) -> RecordSplitter:
    """Lines end with a line feed, or with a carriage return if `head` has only those."""
    terminator = CR if b"\r" in head[:-1] and b"\n" not in head else LF
    return functools.partial(split_lines, terminator=terminator, skip_blank=skip_blank)


def split_without_footer(data: ByteArray, is_last: bool, split: RecordSplitter, line_count: int) -> RecordBoundaries:
    """Leaves the last `line_count` non-blank lines of `data` unconsumed, or drops them if the file ends there."""
    stop = find_footer(data, line_count)
    records = split(data[:stop], is_last)
    return records._replace(consumed_bytes=len(data)) if is_last and records.consumed_bytes == stop else records


def split_lines(data: ByteArray, is_last: bool, terminator: int, skip_blank: bool) -> RecordBoundaries:
    """Each record includes its terminator."""
    starts, stops = np.empty((2, min(len(data), MAX_RECORDS_PER_CALL)), np.int64)
    count, consumed_bytes = _find_lines(data, is_last, terminator, skip_blank, starts, stops)
    return RecordBoundaries(starts[:count], stops[:count], consumed_bytes)


@inline
def is_blank(data: ByteArray, start: int, stop: int, delimiter: int) -> bool:
    """Whether the range has only whitespace and `delimiter`."""
    for offset in range(start, stop):
        byte = data[offset]
        if byte != SPACE and byte != TAB and byte != CR and byte != LF and byte != delimiter:
            return False
    return True


@kernel
def _find_lines(
    data: ByteArray, is_last: bool, terminator: int, skip_blank: bool, starts: OutInt64Array, stops: OutInt64Array
) -> tuple[int, int]:
    """Fills `starts` and `stops`. Returns the number of lines and of consumed bytes."""
    offset = count = 0
    vector_offset, matches = -VECTOR_BYTES, np.uint64(0)
    while offset < len(data) and count < len(starts):
        while not matches and vector_offset + VECTOR_BYTES < len(data):
            vector_offset += VECTOR_BYTES
            matches = match_byte(data, vector_offset, terminator)
        if not matches and not is_last:
            break
        stop, matches = (
            min(vector_offset + count_trailing_zeros(matches) + 1, len(data)),
            matches & matches - np.uint64(1),
        )
        if not (skip_blank and is_blank(data, offset, stop, SPACE)):
            starts[count], stops[count] = offset, stop
            count += 1
        offset = stop
    return count, offset


@kernel
def find_footer(data: ByteArray, line_count: int) -> int:
    """Returns the offset of the last `line_count` non-blank lines."""
    offset = len(data)
    for _ in range(line_count):
        while offset and is_blank(data, offset - 1, offset, SPACE):
            offset -= 1
        while offset and data[offset - 1] != LF and data[offset - 1] != CR:
            offset -= 1
    return offset


@kernel
def compute_line_lengths(data: ByteArray, starts: Int64Array, stops: Int64Array) -> Int64Array:
    """Returns each line's length without its terminator."""
    lengths = np.empty(len(starts), np.int64)
    for index, start in enumerate(starts):
        stop = stops[index]
        for terminator in (LF, CR):
            stop -= stop > start and data[stop - 1] == terminator
        lengths[index] = stop - start
    return lengths
