"""Operators for tables of events, items and time series."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from feedline._builder.fill_null import FillNull, build_fill_null_map
from feedline._builder.graph import Graph, flatten_column_names
from feedline._builder.records import build_schema_map

type ColumnNames = str | Sequence[str]


class TabularMethods(Graph):
    def parse_json(
        self,
        column: str,
        schema: Mapping[str, Any],
        *,
        fill_null: FillNull = None,
        prefix: str = "",
        keep: bool = False,
    ) -> Self:
        """Replaces a column of JSON objects with a column for each field in `schema`.

        Args:
            schema: The dtype of each field, such as {"width": "int32", "tags": "string[]", "scores.clip": "float32"}.
            fill_null: The replacement for a missing integer or bool: one value, or a value by field name.
            prefix: Prepended to the names of the new columns.
            keep: Whether to keep `column` too.
        """
        fields = {"schema": build_schema_map(schema), "fill_null": build_fill_null_map(fill_null)}
        return self._add_node("parse_json", column=column, prefix=prefix, keep=keep, **fields)

    def join(
        self,
        other: Graph,
        on: ColumnNames,
        *,
        other_on: ColumnNames | None = None,
        prefix: str = "",
        on_missing: Literal["error", "flag"] = "error",
    ) -> Self:
        """Adds the columns of the row of `other` that has the same key. The server holds `other` in memory.

        Args:
            other: A finite dataset with unique keys.
            on: The key columns. A single column may hold a list of keys, which gives lists of values.
            other_on: The key columns of `other` (default: `on`).
            prefix: Prepended to the names of the new columns.
            on_missing: "flag" gives an unknown key missing values or 0, and false in the column PREFIXfound.
        """
        keys = {"on": _to_names(on), "other_on": _to_names(other_on)}
        return self._add_node("join", other, prefix=prefix, on_missing=on_missing, **keys)

    def sample(
        self,
        *,
        weights: str | None = None,
        balance_by: ColumnNames | None = None,
        count: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Draws rows at random, with replacement, and differently in each epoch. The input must be indexed and finite.

        Args:
            weights: A numeric column. A row's probability is proportional to its value.
            balance_by: The columns that define a row's class. Every class is equally likely.
            count: The number of rows in an epoch (default: that of the input).
        """
        return self._add_node("sample", weights=weights, balance_by=_to_names(balance_by), count=count, seed=seed)

    def window(self, size: int, *, stride: int = 1, by: ColumnNames | None = None, order_by: str | None = None) -> Self:
        """Stacks each `size` consecutive rows into one element. The input must be indexed and finite.

        Args:
            stride: The number of rows between the starts of two windows.
            by: The columns that identify a series. A window lies within one series, and has one value in each of them.
            order_by: The column by which the rows of a series are sorted (default: the input's order).
        """
        return self._add_node("window", size=size, stride=stride, by=_to_names(by), order_by=order_by)


def _to_names(columns: ColumnNames | None) -> list[str] | None:
    return None if columns is None else flatten_column_names([columns])
