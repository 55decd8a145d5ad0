"""The table of a join, in memory."""

from collections.abc import Sequence

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import FLOAT_DTYPES
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn, concat_columns
from feedline_server.columnar.key_index import KeyIndex
from feedline_server.columnar.layout import as_leaf
from feedline_server.columnar.row_encoding import encode_rows
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import format_value


class JoinTable:
    def __init__(self, rows: Block, key_names: Sequence[str], has_null_row: bool, label: str) -> None:
        """With `has_null_row`, `values` ends with a row of missing values. `label` names the table in errors."""
        self._keys = keys = [rows.columns[name] for name in key_names]
        self._index, self.row_count = KeyIndex(keys), rows.row_count
        for name, key in zip(key_names, keys, strict=True):
            if isinstance(key, BinaryColumn) and (key.lengths < 0).any():
                raise InvalidArgumentError(f"{label} has a missing value in its key {name!r}; remove it with filter")
        first_rows = self.find_rows(keys)
        for row in np.flatnonzero(first_rows != np.arange(rows.row_count))[:1]:
            raise InvalidArgumentError(
                f"rows {first_rows[row]:,} and {row:,} of {label} both have the key {format_key(keys, row)}; the keys "
                "must be unique, so keep one row for each with filter or unique"
            )
        columns = {name: column for name, column in rows.columns.items() if name not in key_names}
        if has_null_row:
            columns = {
                name: concat_columns([column, _make_null_row(column)]).compact() for name, column in columns.items()
            }
        self.values = Block.from_table(rows.row_count + has_null_row, columns)
        self.nbytes = rows.nbytes + self._index.nbytes

    def find_rows(self, keys: Sequence[Column]) -> Int64Array:
        """Returns the index in `values` of each key, or -1."""
        return self._index.find_rows(keys)

    def contains_table(self, other: JoinTable) -> bool:
        """Whether it has every key of `other`, with the same values. Both have the same columns."""
        rows = self.find_rows(other._keys)
        return bool((rows >= 0).all()) and all(
            np.array_equal(encode_rows([self.values.columns[name].take(rows)]).data, encode_rows([column]).data)
            for name, column in other.values.slice(0, other.row_count).columns.items()
        )


def format_key(keys: Sequence[Column], row: int) -> str:
    return ", ".join(format_value(as_leaf(key), row) for key in keys)


def _make_null_row(column: Column) -> Column:
    """Returns an empty list, a missing string, NaN or 0."""
    if isinstance(column, ListColumn):
        return ListColumn(np.zeros(2, np.int64), column.items.slice(0, 0))
    shape = 1, *as_leaf(column).shape[1:]
    if isinstance(column, NumericColumn):
        return NumericColumn(
            np.full(shape, np.nan if column.values.dtype.name in FLOAT_DTYPES else 0, column.values.dtype)
        )
    return BinaryColumn.from_lengths(np.full(shape, -1), np.empty(0, np.uint8))
