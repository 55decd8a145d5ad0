"""Splits CSV of one dialect into records, and those into fields."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.csv.tokenizer import BLANK_ROW, UNCLOSED_QUOTE, find_records, tokenize_fields
from feedline_server.formats.records.boundaries import MAX_RECORDS_PER_CALL, RecordBoundaries
from feedline_server.formats.text.field_buffers import FieldBuffers, FieldGroup
from feedline_server.formats.text.values import NOT_UTF8
from feedline_server.kernels.jit import ByteArray, Int64Array

AMBIGUOUS_QUOTES = "pass quote='' if quotes are plain text in this file, or quote='\"' if they enclose fields"
_SPLIT_ERRORS = {
    UNCLOSED_QUOTE: f"a quote is never closed; {AMBIGUOUS_QUOTES}",
    BLANK_ROW: "every field of the row is empty; pass skip_blank=False if such a row has missing values, "
    "or skip_blank=True to drop it",
}


class Dialect(NamedTuple):
    """Each field is one character, or empty. It is pinned as a JSON list, so the order must not change."""

    delimiter: str
    quote: str
    escape: str

    def split_records(
        self,
        data: ByteArray,
        is_last: bool,
        blank_width: int = 0,
        keeps_blank: bool = False,
        may_be_unquoted: bool = False,
    ) -> RecordBoundaries:
        """Each record includes its terminator. See `find_records` for `blank_width` and `keeps_blank`."""
        starts, stops = np.empty((2, min(len(data), MAX_RECORDS_PER_CALL)), np.int64)
        count, consumed_bytes, status = find_records(
            data, is_last, *self._get_character_codes(), blank_width, keeps_blank, starts, stops
        )
        is_ambiguous = status == BLANK_ROW or may_be_unquoted
        error_type = InvalidArgumentError if status and is_ambiguous else DataLossError
        return RecordBoundaries(
            starts[:count], stops[:count], consumed_bytes, _SPLIT_ERRORS.get(status, ""), consumed_bytes, error_type
        )

    def tokenize_records(
        self,
        data: ByteArray,
        starts: Int64Array,
        stops: Int64Array,
        width: int,
        groups: Sequence[FieldGroup],
        nulls: Sequence[str],
    ) -> list[pa.Array]:
        """Returns each group's fields in row-major order. Raises DataLossError for a malformed record.

        A group's tag is the number of leading `nulls` that apply to it. A quoted field is never null.
        """
        fields, field_count, has_stray_text = self._run_tokenizer(data, starts, stops, width, groups, nulls)
        if has_stray_text:
            raise DataLossError(
                "text follows a closing quote; if quotes are plain text in this file, pass quote='', "
                "and if a backslash escapes them, escape='\\\\'"
            )
        if field_count != width:
            raise DataLossError(
                f"the row has {field_count} fields, but the first has {width}; pass skip_rows= if the first is a "
                f"title, skip_footer= if this is a footer, or delimiter= if {self.delimiter!r} is not the delimiter"
            )
        return fields if data[starts[0] : stops[-1]].max() < 128 else [*map(_validate_utf8, fields)]

    def parse_row(self, record: ByteArray) -> list[str]:
        """Returns the fields of one record of any width."""
        span = record, np.array([0]), np.array([len(record)])
        _, width, _ = self._run_tokenizer(*span, 0, [], [])
        (fields,), _, _ = self._run_tokenizer(*span, width, [FieldGroup(range(width), 0)], [])
        row: list[str] = _validate_utf8(fields).to_pylist()
        return row

    def _get_character_codes(self) -> tuple[int, int, int]:
        """A line feed means "none", since the kernels test for line ends first."""
        return ord(self.delimiter), ord(self.quote or "\n"), ord(self.escape or "\n")

    def _run_tokenizer(
        self,
        data: ByteArray,
        starts: Int64Array,
        stops: Int64Array,
        width: int,
        groups: Sequence[FieldGroup],
        nulls: Sequence[str],
    ) -> tuple[list[pa.Array], int, bool]:
        """Returns the groups' fields (none if a record has the wrong width), then the result of `tokenize_fields`."""
        buffers = FieldBuffers(starts, stops, width, groups)
        markers = BinaryColumn.from_values([null.encode() for null in nulls])
        parameters = (
            *self._get_character_codes(),
            buffers.column_table,
            lengths_to_offsets(markers.lengths),
            markers.data,
        )
        field_count, has_stray_text = tokenize_fields(
            data, starts, stops, *parameters, buffers.text, buffers.offsets, buffers.validity
        )
        return buffers.to_arrays() if field_count == width else [], field_count, has_stray_text


def _validate_utf8(fields: pa.Array) -> pa.Array:
    try:
        fields.validate(full=True)
    except pa.ArrowInvalid:
        raise DataLossError(NOT_UTF8) from None
    return fields
