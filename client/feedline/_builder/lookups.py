"""The Bigtable lookup operator, and the arguments that it shares with the scan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, Self

import numpy as np

from feedline._builder.fill_null import FillNull, build_fill_null_map
from feedline._builder.graph import Graph
from feedline.errors import InvalidArgumentError


@dataclass(frozen=True)
class Cell:
    """A Bigtable column and the type of its values.

    Attributes:
        column: "family:qualifier".
        dtype: "bytes", "string", "bool", or an integer or float dtype.
        shape: The shape of the numbers in one cell. The first dimension may be None, for a variable length.
        encoding: How numbers are stored: "big" (big-endian, the default), "little", or "text" (a decimal number).
    """

    column: str | bytes
    dtype: Any = "bytes"
    shape: Sequence[int | None] = ()
    encoding: Literal["big", "little", "text"] | None = None


#: The cell of each output column. A plain "family:qualifier" is read as bytes.
type CellMapping = Mapping[str, str | bytes | Cell]
#: A datetime or RFC 3339 text, with its time zone, or microseconds since 1970, like a cell's timestamp.
type Timestamp = datetime | str | int


class LookupMethods(Graph):
    def bigtable_lookup(
        self,
        table: str,
        columns: CellMapping,
        *,
        key: str = "key",
        on_missing_row: Literal["error", "skip", "null"] = "error",
        on_missing_cell: Literal["null", "error"] = "null",
        fill_null: FillNull = None,
        allow_empty_columns: bool = False,
        as_of: Timestamp | None = None,
        app_profile: str | None = None,
    ) -> Self:
        """Looks up each element's row key in a table, and adds the newest cells of that row.

        Args:
            table: "projects/PROJECT/instances/INSTANCE/tables/TABLE".
            columns: A `Cell` or "family:qualifier" for each output column.
            key: The input column of row keys.
            on_missing_row: "error" fails the stream, "skip" drops the element, and "null" treats all its cells as
                missing.
            on_missing_cell: "null" gives None, NaN or `fill_null`. "error" fails the stream.
            fill_null: The replacement for a missing integer or bool: one value, or a value by column name.
            allow_empty_columns: Whether to accept a column that no row of the table has.
            as_of: Hides later cells. A datetime or RFC 3339 text with a time zone, or microseconds since 1970.
            app_profile: The Bigtable app profile (default: the instance's).
        """
        return self._add_node(
            "bigtable_lookup",
            table=table,
            app_profile=app_profile,
            key=key,
            on_missing_row=on_missing_row,
            **build_cell_fields(columns, on_missing_cell, fill_null, allow_empty_columns, as_of),
        )


def build_cell_fields(
    columns: CellMapping, on_missing_cell: str, fill_null: FillNull, allow_empty_columns: bool, as_of: Timestamp | None
) -> dict[str, Any]:
    if not isinstance(columns, Mapping):
        raise InvalidArgumentError(f"columns is {columns!r:.60}; give a dict such as {{'label': 'family:qualifier'}}")
    cells = {name: cell if isinstance(cell, Cell) else Cell(cell) for name, cell in columns.items()}
    return {
        "columns": [_build_column_fields(name, cell) for name, cell in cells.items()],
        "on_missing_cell": on_missing_cell,
        "fill_null": build_fill_null_map(fill_null),
        "allow_empty_columns": allow_empty_columns,
        "as_of": _format_timestamp(as_of),
    }


def build_text_or_bytes_fields(**values: str | bytes | None) -> dict[str, Any]:
    """Maps each value to the field for its type: NAME for a str, and NAME_bytes for bytes."""
    return {f"{name}_bytes" if isinstance(value, bytes) else name: value for name, value in values.items()}


def _build_column_fields(name: str, cell: Cell) -> dict[str, Any]:
    return {
        "name": name,
        **build_text_or_bytes_fields(cell=cell.column),
        "dtype": {str: "string", bytes: "bytes"}.get(cell.dtype)
        or (cell.dtype if isinstance(cell.dtype, str) else np.dtype(cell.dtype).name),
        "shape": [-1 if size is None else size for size in cell.shape],
        "encoding": cell.encoding,
    }


def _format_timestamp(value: Timestamp | None) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, int | np.integer) and 0 <= value < 2**57:
        return (datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(value))).isoformat()
    raise InvalidArgumentError(f"as_of is {value!r}; pass a datetime with its time zone, or microseconds since 1970")
