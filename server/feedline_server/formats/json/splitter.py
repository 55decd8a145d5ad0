"""Splits JSON that is not one object per line: a top-level array, or a sequence of indented objects."""

import re

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, FeedlineError, InvalidArgumentError
from feedline_server.formats.records.boundaries import (
    MAX_RECORDS_PER_CALL,
    RecordBoundaries,
    RecordDecoder,
    RecordSplitter,
)
from feedline_server.formats.text.lines import CR, LF, SPACE, TAB, is_blank
from feedline_server.kernels.jit import ByteArray, Int64Array, OutInt64Array, inline, kernel
from feedline_server.kernels.simd import find_any_byte

_ARRAY = re.compile(rb"\s*\[(\s*[{\]]|[ \t\r]*\n)")
_INDENTED_OBJECT = re.compile(rb'\s*\{[ \t\r]*\n\s*"')
_QUOTE, _BACKSLASH, _COMMA, _OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT = b'"\\,[]{}'
_NO_ERROR, _SYNTAX_ERROR, _SECOND_VALUE = range(3)
_ERRORS: dict[int, tuple[str, type[FeedlineError]]] = {
    _NO_ERROR: ("", DataLossError),
    _SYNTAX_ERROR: ("the JSON has unbalanced brackets or quotes, or text outside its objects", DataLossError),
    _SECOND_VALUE: (
        "a top-level array among other values is unsupported; make each row an object, as "
        "jq -c '{items: .}' does for one array per line",
        InvalidArgumentError,
    ),
}


def detect_document_splitter(head: bytes) -> RecordSplitter | None:
    """Returns the splitter for a file that begins with `head`, or None for JSON Lines."""
    return split_array if _ARRAY.match(head) else split_objects if _INDENTED_OBJECT.match(head) else None


def split_array(data: ByteArray, is_last: bool) -> RecordBoundaries:
    """It does not consume the comma or bracket after a record, so an array that is never closed is truncated."""
    starts, stops = np.empty((2, min(len(data), MAX_RECORDS_PER_CALL)), np.int64)
    return _create_boundaries(starts, stops, *_find_elements(data, is_last, starts, stops))


def split_objects(data: ByteArray, is_last: bool) -> RecordBoundaries:
    starts, stops = np.empty((2, min(len(data), MAX_RECORDS_PER_CALL)), np.int64)
    return _create_boundaries(starts, stops, *_find_objects(data, starts, stops))


def adapt_line_decoder[T](decode: RecordDecoder[T]) -> RecordDecoder[T]:
    """Wraps a decoder of JSON Lines so that it accepts this module's records."""

    def decode_as_lines(data: ByteArray, starts: Int64Array, stops: Int64Array) -> T:
        offsets = lengths_to_offsets(stops - starts + 1)
        return decode(_copy_as_lines(data, starts, stops, offsets), offsets[:-1], offsets[1:])

    return decode_as_lines


def _create_boundaries(
    starts: Int64Array, stops: Int64Array, count: int, consumed_bytes: int, status: int
) -> RecordBoundaries:
    message, error_type = _ERRORS[status]
    return RecordBoundaries(starts[:count], stops[:count], consumed_bytes, message, consumed_bytes, error_type)


@inline
def skip_whitespace(data: ByteArray, offset: int) -> int:
    while offset < len(data) and is_blank(data, offset, offset + 1, SPACE):
        offset += 1
    return offset


@inline
def find_terminator(data: ByteArray, offset: int) -> int:
    """Returns the offset of the next top-level comma or closing bracket, or of a line feed inside a string.

    The result is at least `len(data)` if there is none.
    """
    depth = 0
    while offset < len(data):
        byte = data[offset]
        if byte == _QUOTE:
            offset = find_any_byte(data, offset + 1, _QUOTE, _BACKSLASH, LF)
            while offset < len(data) and data[offset] == _BACKSLASH:
                offset = find_any_byte(data, offset + 2, _QUOTE, _BACKSLASH, LF)
            if offset < len(data) and data[offset] == LF:
                break
        elif byte in (_OPEN_ARRAY, _OPEN_OBJECT):
            depth += 1
        elif byte in (_CLOSE_ARRAY, _CLOSE_OBJECT):
            if not depth:
                break
            depth -= 1
        elif byte == _COMMA and not depth:
            break
        offset += 1
    return offset


@kernel
def _find_elements(data: ByteArray, is_last: bool, starts: OutInt64Array, stops: OutInt64Array) -> tuple[int, int, int]:
    """`data` begins with the array's opening bracket, a comma or the closing bracket."""
    count, consumed_bytes = 0, skip_whitespace(data, 0)
    while consumed_bytes < len(data) and count < len(starts):
        start = skip_whitespace(data, consumed_bytes + 1)
        if data[consumed_bytes] == _CLOSE_ARRAY:
            if start < len(data):
                return (
                    count,
                    consumed_bytes,
                    _SECOND_VALUE if data[start] in (_OPEN_ARRAY, _OPEN_OBJECT) else _SYNTAX_ERROR,
                )
            return count, len(data) if is_last else consumed_bytes, _NO_ERROR
        stop = find_terminator(data, start)
        if stop >= len(data):
            break
        if data[stop] not in (_COMMA, _CLOSE_ARRAY):
            return count, consumed_bytes, _SYNTAX_ERROR
        if stop > start or data[consumed_bytes] == _COMMA or data[stop] == _COMMA:
            starts[count], stops[count] = start, stop
            count += 1
        consumed_bytes = stop
    return count, consumed_bytes, _NO_ERROR


@kernel
def _find_objects(data: ByteArray, starts: OutInt64Array, stops: OutInt64Array) -> tuple[int, int, int]:
    count, consumed_bytes = 0, skip_whitespace(data, 0)
    while consumed_bytes < len(data) and count < len(starts):
        if data[consumed_bytes] != _OPEN_OBJECT:
            return count, consumed_bytes, _SECOND_VALUE if data[consumed_bytes] == _OPEN_ARRAY else _SYNTAX_ERROR
        stop = find_terminator(data, consumed_bytes + 1)
        while stop < len(data) and data[stop] == _COMMA:
            stop = find_terminator(data, stop + 1)
        if stop >= len(data):
            break
        if data[stop] != _CLOSE_OBJECT:
            return count, consumed_bytes, _SYNTAX_ERROR
        starts[count], stops[count] = consumed_bytes, stop + 1
        count, consumed_bytes = count + 1, skip_whitespace(data, stop + 1)
    return count, consumed_bytes, _NO_ERROR


@kernel
def _copy_as_lines(data: ByteArray, starts: Int64Array, stops: Int64Array, offsets: Int64Array) -> ByteArray:
    """Line breaks become tabs, which are also whitespace between tokens and also invalid inside strings."""
    lines = np.full(offsets[-1], LF, np.uint8)
    for index, start in enumerate(starts):
        for offset in range(stops[index] - start):
            byte = data[start + offset]
            lines[offsets[index] + offset] = TAB if byte in (LF, CR) else byte
    return lines
