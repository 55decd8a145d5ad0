"""The fast path for JSON lines that differ only in their scalar values.

Such lines are tokenized like CSV, which is several times faster than parsing them. Anything else is left to the parser,
which alone reports errors: a list, an escape, another key order, or a value that does not fit its column.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import FLOAT_DTYPES, INTEGER_DTYPES
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.arrow.columns import LeafField
from feedline_server.formats.json.structure import Path
from feedline_server.formats.text.converter import RowMajorFields, TextConverter
from feedline_server.formats.text.field_buffers import FieldBuffers, FieldGroup
from feedline_server.formats.text.lines import SPACE, is_blank
from feedline_server.formats.text.values import ARROW_TYPES
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, inline, kernel
from feedline_server.kernels.memory import append_bytes, load_word
from feedline_server.kernels.simd import (
    VECTOR_BYTES,
    are_bytes_equal,
    count_trailing_zeros,
    match_byte,
    match_byte_range,
)

_NULL, _NUMBER, _BOOL, _STRING, _OTHER = range(5)
_TOKEN_TYPES = dict.fromkeys((*INTEGER_DTYPES, *FLOAT_DTYPES), _NUMBER) | {"bool": _BOOL, "string": _STRING}
_DTYPES = {arrow: dtype for dtype, arrow in ARROW_TYPES.items() if dtype in _TOKEN_TYPES}
_KEY_OR_VALUE = re.compile(rb'"[^"]*"\s*:|("[^"]*"|[-+.\w]+)')
_QUOTE, _BACKSLASH, _MINUS, _PLUS, _POINT, _ZERO, _NINE, _E = b'"\\-+.09e'
_NULL_WORD, _TRUE_WORD, _FALSE_WORD = (
    np.uint64(int.from_bytes(word, "little")) for word in (b"null", b"true", b"false")
)


class FastPathDecoder:
    def __init__(
        self, leaves: Sequence[LeafField], fill_null: Mapping[str, int], known_paths: Set[Path] | None
    ) -> None:
        """Decodes `leaves`. It declines lines with a value outside `known_paths`, unless that is None."""
        self._paths, self._known_paths = {leaf.name: leaf.path for leaf in leaves}, known_paths
        self._dtypes = {leaf.name: _DTYPES.get(leaf.type, "") for leaf in leaves if not leaf.list_sizes}
        are_scalars = len(self._dtypes) == len(leaves) and all(self._dtypes.values())
        self._converter = TextConverter(self._dtypes, fill_null, null_markers=()) if are_scalars else None

    def decode(self, data: ByteArray, starts: Int64Array, stops: Int64Array) -> Block | None:
        """Returns None unless all lines match the template of the first, and their values fit their columns."""
        if not self._converter or not (template := _parse_template(data[starts[0] : stops[0]].tobytes())):
            return None
        path_indices, literals = template
        has_unknown_path = self._known_paths is not None and not path_indices.keys() <= self._known_paths
        if has_unknown_path or not path_indices.keys() >= {*self._paths.values()}:
            return None
        indices = {name: path_indices[path] for name, path in self._paths.items()}
        name_groups = [sorted(names, key=indices.__getitem__) for names in self._converter.column_groups]
        groups = [
            FieldGroup([indices[name] for name in names], _TOKEN_TYPES[self._dtypes[names[0]]]) for names in name_groups
        ]
        buffers = FieldBuffers(starts, stops, len(path_indices), groups)
        padded_literals = np.concatenate([literals.data, np.zeros(VECTOR_BYTES, np.uint8)])
        outputs = buffers.column_table, buffers.text, buffers.offsets, buffers.validity
        if not _tokenize_values(data, starts, stops, lengths_to_offsets(literals.lengths), padded_literals, *outputs):
            return None
        try:
            return self._converter.convert(map(RowMajorFields, name_groups, buffers.to_arrays(), strict=True))
        except DataLossError, InvalidArgumentError:
            return None


def _parse_template(line: bytes) -> tuple[dict[Path, int], BinaryColumn] | None:
    """Returns the index of each value by path, and the literal text before, between and after the values."""
    if b"\\" in line or b"[" in line:
        return None
    try:
        paths = [*_iter_value_paths(json.loads(line.decode(), object_pairs_hook=tuple), ())]
    except ValueError, RecursionError:
        return None
    offsets = [offset for match in _KEY_OR_VALUE.finditer(line) if match.lastindex for offset in match.span()]
    path_indices = {path: index for index, path in enumerate(paths)}
    if len(offsets) != 2 * len(path_indices):  # An object is empty.
        return None
    offsets = [0, *offsets, len(line.rstrip())]
    literals = [line[start:stop] for start, stop in zip(offsets[::2], offsets[1::2], strict=True)]
    return path_indices, BinaryColumn.from_values(literals)


def _iter_value_paths(value: Any, path: Path) -> Iterator[Path]:
    if not (isinstance(value, tuple) and value):
        yield path
        return
    if len({key for key, _ in value}) < len(value):
        raise ValueError("duplicate key")
    for key, item in value:
        yield from _iter_value_paths(item, (*path, key))


@inline
def _get_byte(data: ByteArray, offset: int) -> int:
    return int(data[np.uintp(offset)]) if offset < len(data) else 0


@inline
def _skip_digits(data: ByteArray, offset: int) -> int:
    """Skips at most 64 digits. A longer number then fails to match the template."""
    return offset + int(count_trailing_zeros(~match_byte_range(data, offset, _ZERO, _NINE)))


@inline
def _skip_number(data: ByteArray, offset: int) -> int:
    """Returns the end of the JSON number at `offset`, or -1 if there is none."""
    start = offset + (_get_byte(data, offset) == _MINUS)
    offset = _skip_digits(data, start)
    if offset == start or (_get_byte(data, start) == _ZERO) & (offset > start + 1):
        return -1
    if _get_byte(data, offset) == _POINT:
        start, offset = offset + 1, _skip_digits(data, offset + 1)
    if offset > start and _get_byte(data, offset) | 32 == _E:
        start = offset + 1 + (_get_byte(data, offset + 1) == _MINUS or _get_byte(data, offset + 1) == _PLUS)
        offset = _skip_digits(data, start)
    return offset if offset > start else -1


@inline
def _scan_value(data: ByteArray, offset: int, stop: int) -> tuple[int, int]:
    """Returns the token type and the end of the value at `offset`."""
    byte = _get_byte(data, offset)
    if byte == _QUOTE:
        for start in range(offset + 1, stop, VECTOR_BYTES):
            matches = (
                match_byte(data, start, _QUOTE)
                | match_byte(data, start, _BACKSLASH)
                | match_byte_range(data, start, 0, SPACE - 1)
            )
            if matches:
                end = start + int(count_trailing_zeros(matches))
                return _STRING if data[end] == _QUOTE else _OTHER, end + 1
        return _OTHER, offset
    if byte <= _NINE:
        end = _skip_number(data, offset)
        return _OTHER if end < 0 else _NUMBER, end
    word = load_word(data, offset, min(offset + 4, stop))
    if word in (_NULL_WORD, _TRUE_WORD):
        return _NULL if word == _NULL_WORD else _BOOL, offset + 4
    return _BOOL if load_word(data, offset, min(offset + 5, stop)) == _FALSE_WORD else _OTHER, offset + 5


@kernel
def _tokenize_values(
    data: ByteArray,
    starts: Int64Array,
    stops: Int64Array,
    literal_offsets: Int64Array,
    literals: ByteArray,
    column_table: Int64Array,
    text: OutByteArray,
    offsets: OutInt64Array,
    validity: OutByteArray,
) -> bool:
    """Fills `FieldBuffers` whose tags are token types. Returns whether every line matches the template."""
    width = len(column_table) // 3
    for row, offset in enumerate(starts):
        stop = stops[row]
        for column in range(width + 1):
            literal_start = literal_offsets[np.uintp(column)]
            size = literal_offsets[np.uintp(column + 1)] - literal_start
            if offset + size > stop or not are_bytes_equal(data, offset, literals, literal_start, size):
                return False
            offset += size
            if column == width:
                break
            token_type, end = _scan_value(data, offset, stop)
            expected_type = column_table[np.uintp(3 * column + 2)]
            if (
                token_type == _OTHER
                or end > stop
                or (token_type != expected_type and token_type != _NULL and expected_type >= 0)
            ):
                return False
            if expected_type >= 0:
                slot = column_table[np.uintp(3 * column)] + row * column_table[np.uintp(3 * column + 1)]
                text_start, quote_size = offsets[np.uintp(slot)], int(token_type == _STRING)
                size = 0 if token_type == _NULL else end - offset - 2 * quote_size
                append_bytes(data, offset + quote_size, text, text_start, size)
                offsets[np.uintp(slot + 1)] = text_start + size
                if token_type == _NULL:
                    validity[slot // 8] ^= 1 << slot % 8
            offset = end
        if not is_blank(data, offset, stop, SPACE):
            return False
    return True
