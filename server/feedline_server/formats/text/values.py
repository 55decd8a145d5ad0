"""Parses text fields as typed values. An inferred type accepts only the fields that it represents without loss."""

import functools
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, Array
from feedline_server.common.validation import require_column
from feedline_server.kernels.jit import ByteArray, Int64Array, kernel

ARROW_TYPES = {name: pa.type_for_alias(name) for name in ("bool", *INTEGER_DTYPES, "float32", "float64", "date32")}
ARROW_TYPES |= {f"timestamp[{unit}]": pa.timestamp(unit) for unit in ("s", "ms", "us", "ns")}
ARROW_TYPES |= {"string": pa.large_string(), "bytes": pa.large_binary()}
#: The default fields that mean a missing value, in a column that is not a string.
NULL_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "\\N", "None", "<NA>", "NaT")
#: The pattern of each value of `thousands`. Spreadsheets group digits with no-break spaces.
_GROUP_SEPARATORS = {",": ",", ".": r"\.", "'": r"['\x{2019}]", "_": "_", " ": r"\p{Zs}"}
_ONE = np.uintp(1)
_PLUS, _MINUS, _POINT, _ZERO, _LOWERCASE_E = b"+-.0e"
NOT_UTF8 = "it is not UTF-8; if the file has another encoding, pass it as encoding="


class NumberFormat(NamedTuple):
    """The decimal separator (empty for ".") and the digit group separator (empty for none)."""

    decimal: str = ""
    thousands: str = ""

    def check_separators(self) -> None:
        if self.decimal not in ("", ".", ","):
            raise InvalidArgumentError(f"decimal is {self.decimal!r}; it must be '.' or ','")
        if self.thousands not in ("", *_GROUP_SEPARATORS) or self.thousands == (self.decimal or "."):
            raise InvalidArgumentError(
                f"thousands is {self.thousands!r}; it must be one of {[*_GROUP_SEPARATORS]}, and differ from decimal, "
                f"which is {self.decimal or '.'!r}"
            )

    def remove_grouping(self, fields: pa.Array) -> pa.Array:
        """Removes group separators, but only from fields such as 1,234,567 and 12,34,567, so 1,5 never becomes 15."""
        if not self.thousands:
            return fields
        separator = _GROUP_SEPARATORS[self.thousands]
        pattern = rf"^-?[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}}([{self.decimal or '.'}]\d*)?$"
        ungrouped = pc.replace_substring_regex(fields, separator, "")
        return pc.if_else(pc.match_substring_regex(fields, pattern), ungrouped, fields)


DEFAULT_NUMBER_FORMAT = NumberFormat()


def validate_schema_types(schema: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """Returns `schema` as a dict. Raises InvalidArgumentError for a name outside `names` or an unknown type."""
    for name, dtype in schema.items():
        require_column(name, names)
        if dtype not in ARROW_TYPES:
            raise InvalidArgumentError(
                f"schema gives {name!r} the type {dtype!r}; it must be one of {', '.join(ARROW_TYPES)}"
            )
    return dict(schema)


def create_type_mismatch_error(name: str, value: object, dtype: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"column {name!r} has the value {value!r:.80}, which does not fit its type, {dtype}; "
        f"declare another type, as in schema={{{name!r}: 'string'}}"
    )


def cast_to_strings(name: str, fields: pa.Array) -> pa.Array:
    try:
        return fields if fields.type == ARROW_TYPES["string"] else fields.cast(ARROW_TYPES["string"])
    except pa.ArrowInvalid:
        raise DataLossError(f"column {name!r}: {NOT_UTF8}") from None


def replace_null_markers(fields: pa.Array, null_markers: Collection[str]) -> pa.Array:
    fields = pc.ascii_trim_whitespace(fields)
    return pc.if_else(pc.is_in(fields, pa.array(null_markers, fields.type)), None, fields)


def parse_values(
    fields: pa.Array,
    dtype: str,
    is_inferred: bool,
    null_markers: Collection[str],
    number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
) -> pa.Array | None:
    """Parses large strings as `dtype`, or returns None if one does not fit.

    Surrounding whitespace is accepted only if there are `null_markers`.
    """
    if dtype in BINARY_DTYPES:
        return fields.cast(ARROW_TYPES[dtype])
    # Searching for null markers is slow, so that is done only if the plain parse fails or might accept a marker.
    if not has_parsable_marker((*null_markers,), dtype, number_format):
        values = _parse_fields(fields, dtype, is_inferred, number_format)
        if values is not None or not null_markers:
            return values
    return _parse_fields(replace_null_markers(fields, null_markers), dtype, is_inferred, number_format)


@functools.lru_cache(256)
def has_parsable_marker(null_markers: tuple[str, ...], dtype: str, number_format: NumberFormat) -> bool:
    """Whether a null marker, such as -1, also parses as a value of `dtype`."""
    return any(
        _parse_fields(pa.array([marker], ARROW_TYPES["string"]), dtype, False, number_format) is not None
        for marker in null_markers
    )


def _parse_fields(fields: pa.Array, dtype: str, is_inferred: bool, number_format: NumberFormat) -> pa.Array | None:
    fields = number_format.remove_grouping(fields)
    if number_format.decimal == "," and pa.types.is_floating(ARROW_TYPES[dtype]):
        if pc.any(pc.match_substring(fields, ".")).as_py():
            return None
        fields = pc.replace_substring(fields, ",", ".")
    values = _try_cast(fields, ARROW_TYPES[dtype])
    return None if values is None or (is_inferred and not _is_lossless(fields, values)) else values


def _try_cast(fields: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    for target in (
        (arrow_type, pa.timestamp(arrow_type.unit, "UTC")) if pa.types.is_timestamp(arrow_type) else (arrow_type,)
    ):
        try:
            return fields.cast(target)
        except pa.ArrowInvalid:
            continue
    return None


def _is_lossless(fields: pa.Array, values: pa.Array) -> bool:
    _, offsets, data = fields.buffers()
    offsets = np.frombuffer(offsets, np.int64)[fields.offset : fields.offset + len(fields) + 1]
    if _has_significant_prefix(offsets, np.frombuffer(data or b"", np.uint8)):
        return False
    if not (pa.types.is_floating(values.type) and may_be_rounded(values.to_numpy(zero_copy_only=False))):
        return True
    integers = fields.filter(pc.match_substring_regex(fields, r"^-?\d{16,}$")).to_pylist()
    return all(len(text) < 300 and int(text) == float(text) for text in integers)


def may_be_rounded(floats: Array) -> bool:
    """Whether any value is so large that it may be a rounded integer."""
    return bool(((floats >= 2**53) | (floats <= -(2**53))).any())


@kernel
def _has_significant_prefix(offsets: Int64Array, data: ByteArray) -> bool:
    """Whether a field begins like 007, 0x1f or +4930, whose prefix a number would lose."""
    for index in range(len(offsets) - 1):
        offset, stop = np.uintp(offsets[index]), np.uintp(offsets[index + 1])
        if offset < stop and data[offset] <= _ZERO and offset + _ONE < stop:
            offset += np.uintp(data[offset] == _MINUS)
            if data[offset] == _PLUS:
                return True
            after = offset + _ONE
            if data[offset] == _ZERO and after < stop and data[after] != _POINT and data[after] | 32 != _LOWERCASE_E:
                return True
    return False
