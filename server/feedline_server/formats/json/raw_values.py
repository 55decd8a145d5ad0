"""Reads the values of some top-level keys as JSON text, without parsing or copying them.

The other decoders get the lines with null in place of those values. In chat files, that leaves them very little.
"""

import json
from collections.abc import Sequence

import numpy as np

from feedline.errors import DataLossError
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.json.sampling import MAX_FALLBACK_LINES, SURROGATE, parse_objects
from feedline_server.formats.json.splitter import find_terminator, skip_whitespace
from feedline_server.formats.read_policy import ReadPolicy
from feedline_server.formats.records.boundaries import RecordDecoder
from feedline_server.formats.text.lines import LF, SPACE, is_blank
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, inline, kernel
from feedline_server.kernels.memory import append_bytes, load_word
from feedline_server.kernels.simd import are_bytes_equal

_QUOTE, _COLON, _COMMA, _OPEN_OBJECT, _CLOSE_OBJECT = b'":,{}'
_BYTE_ORDER_MARK = np.uint64(int.from_bytes("\ufeff".encode(), "little"))
_NULL = np.frombuffer(b"null", np.uint8)
#: The first bytes of null and NaN. No other JSON value begins with them.
_MISSING_VALUE_BYTES = np.frombuffer(b"nN", np.uint8)


class RawValueReader:
    def __init__(self, keys: Sequence[str], policy: ReadPolicy) -> None:
        self._keys, self._policy = keys, policy
        #: Each key as Python writes it with and without escapes.
        spellings = [json.dumps(key, ensure_ascii=escapes).encode() for key in keys for escapes in (True, False)]
        self._spellings = BinaryColumn.from_values(spellings)

    def hide_values[T](self, decode_lines: RecordDecoder[T]) -> RecordDecoder[T]:
        """Wraps a decoder so that it reads null for the keys."""
        return lambda data, starts, stops: decode_lines(*self._split_lines(data, starts, stops)[0])

    def add_values(self, decode_lines: RecordDecoder[Block], columns: Sequence[str]) -> RecordDecoder[Block]:
        """Wraps a decoder of `columns` so that those among the keys hold their JSON text, or a string's own text."""
        has_other_columns = not set(columns) <= set(self._keys)

        def decode_with_values(data: ByteArray, starts: Int64Array, stops: Int64Array) -> Block:
            if self._policy.skips_errors:  # The kernel only matches brackets, so it misses other corruption.
                parse_objects(data, starts, stops, self._policy)
            lines, value_starts, value_stops = self._split_lines(data, starts, stops)
            block = decode_lines(*lines) if has_other_columns else Block(len(starts), {})
            ranges = zip(self._keys, value_starts, value_stops, strict=True)
            return block.with_columns({key: _read_values(data, *bounds) for key, *bounds in ranges if key in columns})

        return decode_with_values

    def _split_lines(
        self, data: ByteArray, starts: Int64Array, stops: Int64Array
    ) -> tuple[tuple[ByteArray, Int64Array, Int64Array], Int64Array, Int64Array]:
        """Returns the lines without the values, and the [key, line] starts and stops of the values in `data`."""
        bounds = np.zeros((2, len(self._keys), len(starts)), np.int64)
        # A null is at most 4 bytes longer than the value that it replaces, and a key with its colon has 4 or more.
        lines, offsets = np.empty(2 * int((stops - starts).sum()) + 1, np.uint8), np.zeros(len(starts) + 1, np.int64)
        keys = self._spellings.data, self._spellings.starts, self._spellings.lengths
        if not _extract_values(data, starts, stops, *keys, _NULL, bounds[0].ravel(), bounds[1].ravel(), lines, offsets):
            if len(starts) <= MAX_FALLBACK_LINES:  # Otherwise the caller bisects the lines.
                parse_objects(data, starts, stops, self._policy)
            raise DataLossError("the line is not valid JSON; each line must be one object")
        return (lines[: offsets[-1]], offsets[:-1], offsets[1:]), bounds[0], bounds[1]


def _read_values(data: ByteArray, starts: Int64Array, stops: Int64Array) -> BinaryColumn:
    is_missing = (starts == stops) | np.isin(data[starts], _MISSING_VALUE_BYTES)
    if (is_missing | (data[starts] != _QUOTE)).all():
        return BinaryColumn(starts, np.where(is_missing, -1, stops - starts), data)
    values: list[bytes | None] = []
    for start, stop in zip(starts.tolist(), np.where(is_missing, starts, stops).tolist(), strict=True):
        value = data[start:stop].tobytes()
        try:
            values.append(SURROGATE.sub("\ufffd", json.loads(value)).encode() if value[:1] == b'"' else value or None)
        except ValueError as error:
            raise DataLossError(f"the line is not valid JSON ({error})") from None
    return BinaryColumn.from_values(values)


@inline
def _find_key(data: ByteArray, start: int, keys: ByteArray, key_starts: Int64Array, key_lengths: Int64Array) -> int:
    """Returns the index of the quoted key that is at `start`, or -1."""
    for index in range(len(key_starts)):
        size = key_lengths[index]
        if start + size <= len(data) and are_bytes_equal(data, start, keys, key_starts[index], size):
            return index
    return -1


@kernel
def _extract_values(
    data: ByteArray,
    starts: Int64Array,
    stops: Int64Array,
    keys: ByteArray,
    key_starts: Int64Array,
    key_lengths: Int64Array,
    null: ByteArray,
    value_starts: OutInt64Array,
    value_stops: OutInt64Array,
    lines: OutByteArray,
    offsets: OutInt64Array,
) -> bool:
    """Each key has two consecutive spellings. Returns whether every line is one object with balanced brackets."""
    size = 0
    for row in range(len(starts)):
        line = data[: stops[row]]
        has_mark = load_word(line, starts[row], min(starts[row] + 3, len(line))) == _BYTE_ORDER_MARK
        start = offset = skip_whitespace(line, starts[row] + 3 * has_mark)
        if offset >= len(line) or line[offset] != _OPEN_OBJECT:
            return False
        for _ in range(start, len(line)):  # Each iteration reads one member.
            member = skip_whitespace(line, offset + 1)
            offset = find_terminator(line, member)
            if offset >= len(line):
                return False
            key = _find_key(line, member, keys, key_starts, key_lengths)
            if key >= 0:
                colon = skip_whitespace(line, member + key_lengths[key])
                value = skip_whitespace(line, colon + 1)
                if value >= offset or line[colon] != _COLON:
                    return False
                value_starts[key // 2 * len(starts) + row], value_stops[key // 2 * len(starts) + row] = value, offset
                append_bytes(line, start, lines, size, value - start)
                append_bytes(null, 0, lines, size + value - start, len(null))
                size, start = size + value - start + len(null), offset
            if line[offset] != _COMMA:
                break
        if line[offset] != _CLOSE_OBJECT or not is_blank(line, offset + 1, len(line), SPACE):
            return False
        append_bytes(line, start, lines, size, offset + 1 - start)
        size += offset + 2 - start
        lines[size - 1], offsets[row + 1] = LF, size
    return True
