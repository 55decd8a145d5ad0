"""Converts the tokenized fields of many records to a block."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.schema import BINARY_DTYPES
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.formats.arrow.columns import BatchConverter, LeafField
from feedline_server.formats.text.values import (
    ARROW_TYPES,
    DEFAULT_NUMBER_FORMAT,
    NULL_MARKERS,
    NumberFormat,
    cast_to_strings,
    create_type_mismatch_error,
    has_parsable_marker,
    parse_values,
)


class RowMajorFields(NamedTuple):
    """The fields of several columns in one array, row by row, so that a single Arrow call converts all of them."""

    names: Sequence[str]
    values: pa.Array

    def split_columns(self) -> dict[str, pa.Array]:
        values, width = self.values, len(self.names)
        if (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)) and not values.null_count:
            values = pa.array(values.to_numpy().reshape(-1, width).T.ravel())
        elif width > 1:
            values = values.take(np.arange(len(values)).reshape(-1, width).T.ravel())
        row_count = len(values) // width
        return {name: values.slice(index * row_count, row_count) for index, name in enumerate(self.names)}


class TextConverter:
    def __init__(
        self,
        dtypes: Mapping[str, str],
        fill_null: Mapping[str, int],
        inferred_columns: Collection[str] = (),
        null_markers: Collection[str] = NULL_MARKERS,
        number_format: NumberFormat = DEFAULT_NUMBER_FORMAT,
    ) -> None:
        """`inferred_columns` accept only fields that convert without loss."""
        self._dtypes, self._fill_null, self._inferred_columns = dtypes, fill_null, inferred_columns
        self._null_markers, self._number_format = (*null_markers,), number_format
        leaves = [LeafField((name,), (), ARROW_TYPES[dtype]) for name, dtype in dtypes.items()]
        self._batch_converter = BatchConverter(leaves, fill_null)
        self.schema = self._batch_converter.schema

    def with_projection(self, columns: Set[str]) -> TextConverter:
        dtypes = {name: dtype for name, dtype in self._dtypes.items() if name in columns}
        fill_null = select_fill_values(self._fill_null, columns)
        return TextConverter(dtypes, fill_null, self._inferred_columns, self._null_markers, self._number_format)

    @property
    def column_groups(self) -> dict[tuple[str, ...], bool]:
        """Maps each group of columns that can share a `RowMajorFields` to whether its type is string or bytes."""
        groups: dict[tuple[str, bool], list[str]] = {}
        for name, dtype in self._dtypes.items():
            groups.setdefault((dtype, name in self._inferred_columns), []).append(name)
        return {(*names,): dtype in BINARY_DTYPES for (dtype, _), names in groups.items()}

    def convert(self, groups: Iterable[RowMajorFields]) -> Block:
        """Converts arrays of large strings or large binaries.

        Raises InvalidArgumentError if a field does not fit its column's type, and DataLossError if it is not UTF-8.
        """
        arrays: dict[str, pa.Array] = {}
        for group in groups:
            first_name = group.names[0]
            # Null markers in one column would slow down its whole group, so they are handled column by column, unless
            # they would parse as values.
            needs_markers = has_parsable_marker(self._null_markers, self._dtypes[first_name], self._number_format)
            markers = self._null_markers if needs_markers else ()
            if len(group.names) > 1 and (values := self._parse_fields(first_name, group.values, markers)) is not None:
                arrays |= RowMajorFields(group.names, values).split_columns()
                continue
            for name, fields in group.split_columns().items():
                arrays[name] = self._parse_fields(name, fields, self._null_markers)
                if arrays[name] is None:
                    raise create_type_mismatch_error(name, fields[0].as_py(), self._dtypes[name])
        return self._batch_converter.convert(pa.record_batch(arrays)) if arrays else EMPTY_BLOCK

    def _parse_fields(self, name: str, fields: pa.Array, null_markers: Collection[str]) -> pa.Array | None:
        dtype = self._dtypes[name]
        fields = fields if dtype == "bytes" else cast_to_strings(name, fields)
        return parse_values(fields, dtype, name in self._inferred_columns, null_markers, self._number_format)


def select_fill_values(fill_null: Mapping[str, int], columns: Set[str]) -> dict[str, int]:
    """Returns the entries of `fill_null` that apply to `columns`."""
    return {name: value for name, value in fill_null.items() if name == "*" or name in columns}
