"""The sources that read Bigtable."""

from typing import Literal

from feedline._builder.fill_null import FillNull
from feedline._builder.lookups import CellMapping, Timestamp, build_cell_fields, build_text_or_bytes_fields
from feedline.dataset import Dataset


def bigtable_sample_keys(table: str, *, app_profile: str | None = None) -> Dataset:
    """Reads a sample of the row keys of `table`, in the columns `key` and `offset_bytes`.

    `table` and `app_profile` are as in `bigtable_scan`.
    """
    return Dataset("bigtable_sample_keys", table=table, app_profile=app_profile)


def bigtable_scan(
    table: str,
    columns: CellMapping | None = None,
    *,
    prefix: str | bytes | None = None,
    start: str | bytes | None = None,
    end: str | bytes | None = None,
    on_missing_cell: Literal["null", "error"] = "null",
    fill_null: FillNull = None,
    allow_empty_columns: bool = False,
    as_of: Timestamp | None = None,
    app_profile: str | None = None,
) -> Dataset:
    """Reads the rows of a table in key order, as `key` and the newest cell of each of `columns`.

    Args:
        table: "projects/PROJECT/instances/INSTANCE/tables/TABLE".
        columns: A `Cell` or "family:qualifier" for each output column (default: keys only).
        prefix: Reads only the keys with this prefix.
        start: The first key, inclusive.
        end: The last key, exclusive.
        on_missing_cell: "null" gives None, NaN or `fill_null`. "error" fails the stream.
        fill_null: The replacement for a missing integer or bool: one value, or a value by column name.
        allow_empty_columns: Whether to accept a column that no row of the table has.
        as_of: Hides later cells. A datetime or RFC 3339 text with a time zone, or microseconds since 1970. Without it
            the live table is read, which multiple ranks cannot share.
        app_profile: The Bigtable app profile (default: the instance's).
    """
    keys = build_text_or_bytes_fields(prefix=prefix, start=start, end=end)
    cells = build_cell_fields(
        {} if columns is None else columns, on_missing_cell, fill_null, allow_empty_columns, as_of
    )
    return Dataset("bigtable_scan", table=table, app_profile=app_profile, **keys, **cells)


def bigtable_key_ranges(
    table: str,
    *,
    prefix: str | bytes | None = None,
    start: str | bytes | None = None,
    end: str | bytes | None = None,
    app_profile: str | None = None,
) -> Dataset:
    """Splits the selected keys into disjoint ranges, in the columns `start` (inclusive) and `end` (exclusive).

    An empty `end` is the end of the table. The arguments are as in `bigtable_scan`.
    """
    keys = build_text_or_bytes_fields(prefix=prefix, start=start, end=end)
    return Dataset("bigtable_key_ranges", table=table, app_profile=app_profile, **keys)
