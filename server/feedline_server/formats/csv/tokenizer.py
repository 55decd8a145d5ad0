"""The kernels that split CSV into records and fields. A `quote` or `escape` that is a line feed means "none"."""

import numpy as np

from feedline_server.formats.text.lines import CR, LF, is_blank
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, inline, kernel
from feedline_server.kernels.memory import append_bytes
from feedline_server.kernels.simd import VECTOR_BYTES, are_bytes_equal, count_trailing_zeros, find_any_byte, match_byte

NO_ERROR, UNCLOSED_QUOTE, BLANK_ROW = range(3)


@inline
def _skip_quoted(data: ByteArray, offset: int, quote: int, escape: int) -> int:
    """Returns the offset after the quote that closes the one at `offset`, or more than `len(data)` if none does."""
    while True:
        offset = find_any_byte(data, offset + 1, quote, quote, quote if escape == LF else escape) + 1
        if offset > len(data) or (data[offset - 1] == quote and (offset == len(data) or data[offset] != quote)):
            return offset


@inline
def count_delimiters(data: ByteArray, start: int, stop: int, delimiter: int) -> int:
    count = 0
    for offset in range(start, stop):
        count += data[offset] == delimiter
    return count


@kernel
def find_records(
    data: ByteArray,
    is_last: bool,
    delimiter: int,
    quote: int,
    escape: int,
    blank_width: int,
    keeps_blank: bool,
    starts: OutInt64Array,
    stops: OutInt64Array,
) -> tuple[int, int, int]:
    """Fills `starts` and `stops`. Returns the number of records, the consumed bytes and an error code.

    Blank records are dropped, except those with `blank_width` fields: they are kept if `keeps_blank`, and are an error
    otherwise.
    """
    offset = start = count = 0
    escaped_offset = -1  # The most recent byte that was escaped.
    while start < len(data) and count < len(starts):
        if escape == LF:
            offset = find_any_byte(data, offset, LF, CR, quote)
        if offset >= len(data) and not is_last:
            break
        if offset >= len(data) or data[offset] == LF or data[offset] == CR:
            if blank_width == 1 and not is_last and offset == len(data) - 1 and data[offset] == CR:
                break  # A line feed in the next window would be read as a blank row.
            offset = min(offset + 1, len(data))
            if offset < len(data) and data[offset - 1] == CR and data[offset] == LF:
                offset += 1
            is_row = not is_blank(data, start, offset, delimiter)
            if not is_row and count_delimiters(data, start, offset, delimiter) + 1 == blank_width:
                if not keeps_blank:
                    return count, start, BLANK_ROW
                is_row = True
            if is_row:
                starts[count], stops[count] = start, offset
                count += 1
            start = offset
        elif data[offset] == escape:
            escaped_offset, offset = offset + 1, offset + 2
        elif data[offset] == quote and (
            offset == start or (data[offset - 1] == delimiter and offset - 1 != escaped_offset)
        ):
            offset = _skip_quoted(data, offset, quote, escape)
            if offset > len(data):
                return count, start, UNCLOSED_QUOTE if is_last else NO_ERROR
        else:
            offset += 1
    return count, start, NO_ERROR


@inline
def _find_field_end(data: ByteArray, offset: int, stop: int, delimiter: int, escape: int) -> int:
    while offset < stop and data[offset] != delimiter and data[offset] != LF and data[offset] != CR:
        offset += 2 if data[offset] == escape else 1
    return min(offset, stop)


@inline
def _copy_unescaped(
    data: ByteArray, start: int, stop: int, quote: int, escape: int, out: OutByteArray, out_offset: int
) -> int:
    """Copies a range without its `quote` and `escape` prefixes (-1 for none). Returns the end of the copy."""
    while start < stop:
        start += data[start] == quote or data[start] == escape
        end = start + 1 if escape >= 0 else stop if quote < 0 else find_any_byte(data, start + 1, quote, quote, quote)
        size = min(end, stop) - start
        append_bytes(data, start, out, out_offset, size)
        start, out_offset = start + size, out_offset + size
    return out_offset


@inline
def _is_null_marker(
    text: ByteArray, start: int, stop: int, marker_offsets: Int64Array, markers: ByteArray, count: int
) -> bool:
    for index in range(count):
        marker_start = marker_offsets[index]
        if marker_offsets[index + 1] - marker_start == stop - start and are_bytes_equal(
            text, start, markers, marker_start, stop - start
        ):
            return True
    return False


@kernel
def tokenize_fields(
    data: ByteArray,
    starts: Int64Array,
    stops: Int64Array,
    delimiter: int,
    quote: int,
    escape: int,
    column_table: Int64Array,
    null_offsets: Int64Array,
    nulls: ByteArray,
    text: OutByteArray,
    offsets: OutInt64Array,
    validity: OutByteArray,
) -> tuple[int, bool]:
    """Fills `FieldBuffers`, and stops at a record with the wrong number of fields.

    Returns the last record's number of fields, and whether any text followed a closing quote.
    """
    width, escape_byte, field_count, has_stray_text = len(column_table) // 3, -1 if escape == LF else escape, 0, False
    is_null_prefix = np.zeros(256, np.bool_)
    for index in range(len(null_offsets) - 1):
        if null_offsets[index] < null_offsets[index + 1]:
            is_null_prefix[nulls[null_offsets[index]]] = True
    for row, offset in enumerate(starts):
        stop = content_stop = stops[row]
        while content_stop > offset and (data[content_stop - 1] == LF or data[content_stop - 1] == CR):
            content_stop -= 1
        field_count, vector_offset, delimiters, has_next_field = 0, offset - VECTOR_BYTES, np.uint64(0), True
        while has_next_field:
            byte = data[np.uintp(offset)] if offset < stop else LF
            is_quoted, quote_end = byte == quote and byte != LF, offset
            is_plain = not is_quoted and escape == LF
            if is_plain:
                while not delimiters and vector_offset + VECTOR_BYTES < content_stop:
                    vector_offset += VECTOR_BYTES
                    delimiters = match_byte(data, vector_offset, delimiter)
                end = min(vector_offset + count_trailing_zeros(delimiters), content_stop)
                delimiters, has_next_field = delimiters & delimiters - np.uint64(1), end < content_stop
            else:
                quote_end = min(_skip_quoted(data, offset, quote, escape), stop) if is_quoted else offset
                end = _find_field_end(data, quote_end, stop, delimiter, escape)
                vector_offset, delimiters, has_next_field = (
                    end + 1 - VECTOR_BYTES,
                    np.uint64(0),
                    end < stop and data[end] == delimiter,
                )
                has_stray_text |= is_quoted and quote_end < end
            if field_count < width and column_table[np.uintp(3 * field_count)] >= 0:
                slot = column_table[np.uintp(3 * field_count)] + row * column_table[np.uintp(3 * field_count + 1)]
                text_start = offsets[np.uintp(slot)]
                if is_plain:
                    append_bytes(data, offset, text, text_start, end - offset)
                    text_stop = text_start + end - offset
                else:
                    text_stop = _copy_unescaped(data, offset + 1, quote_end - 1, quote, escape_byte, text, text_start)
                    text_stop = _copy_unescaped(data, quote_end, end, -1, escape_byte, text, text_stop)
                may_be_null = not is_quoted and (
                    text_stop == text_start or not is_plain or is_null_prefix[np.uintp(byte)]
                )
                if may_be_null and _is_null_marker(
                    text, text_start, text_stop, null_offsets, nulls, column_table[3 * field_count + 2]
                ):
                    validity[slot // 8] ^= 1 << slot % 8
                    text_stop = text_start
                offsets[np.uintp(slot + 1)] = text_stop
            field_count, offset = field_count + 1, end + 1
        if field_count != width:
            break
    return field_count, has_stray_text
