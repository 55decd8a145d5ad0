"""Decodes the cells of a scan or a lookup into typed columns. It does not import the Bigtable library."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from feedline.errors import InvalidArgumentError, NotFoundError
from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, Array, ColumnType, Schema, to_numpy_dtype
from feedline.v1 import bigtable_pb2 as pb
from feedline_server.bigtable.spec import get_bytes_field, get_choice_field
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn, get_min_row_bytes
from feedline_server.common.settings import Settings
from feedline_server.common.validation import require_column

#: A row's key, then the value in each of `CellDecoder.slots`, or None.
type Row = list[Any]

_CELL_PATTERN = re.compile(rb"([\w.-]{1,64}):(.*)", re.DOTALL)
_DTYPES = (*BINARY_DTYPES, "bool", *INTEGER_DTYPES, *FLOAT_DTYPES)
_MAX_CLOCK_SKEW = timedelta(minutes=1)
_EPOCH = datetime.fromtimestamp(0, UTC)


class CellDecoder:
    def __init__(
        self, spec: pb.BigtableScan | pb.BigtableLookup, reserved_names: Iterable[str], settings: Settings
    ) -> None:
        """`reserved_names` are the names of the node's other columns."""
        self._as_of = _parse_time(spec.as_of) if spec.as_of else None
        #: Only cells with a smaller timestamp are read. None without `as_of`.
        self.end_timestamp_micros = None if self._as_of is None else 1000 * (self._as_of + 1)
        self._on_missing = get_choice_field(spec, "on_missing_cell", ("null", "error"))
        self._fill_values = dict(spec.fill_null)
        self._columns: dict[str, _ColumnDecoder] = {}
        for column in spec.columns:
            if not column.name or column.name in self._columns or column.name in reserved_names:
                raise InvalidArgumentError(
                    f"a column is named {column.name!r}; column names must be unique and non-empty"
                )
            self._columns[column.name] = _ColumnDecoder(
                column, self._fill_values.get(column.name, self._fill_values.get("*"))
            )
        for name in sorted(self._fill_values.keys() - {"*"}):
            require_column(name, self._columns)
        #: The index of each (family, qualifier) in a `Row`.
        self.slots = {
            cell: slot for slot, cell in enumerate(dict.fromkeys(column.cell for column in self._columns.values()), 1)
        }
        self._allows_empty_columns = spec.allow_empty_columns
        #: The (family, qualifier) pairs that no row has been seen to have yet. Reads remove them.
        self.unverified_columns = set() if spec.allow_empty_columns else set(self.slots)
        self.schema: Schema = {name: column.column_type for name, column in self._columns.items()}
        settings.enforce_limit("max_element_bytes", sum(map(get_min_row_bytes, self.schema.values())), "a row takes")

    def get_normalized_fields(self) -> dict[str, Any]:
        """Returns this decoder's fields of the node's normalized spec."""
        return {
            "columns": [column.normalized_spec for column in self._columns.values()],
            "as_of": "" if self._as_of is None else str(self._as_of),
            "on_missing_cell": self._on_missing,
            "fill_null": self._fill_values,
            "allow_empty_columns": self._allows_empty_columns,
        }

    def decode_columns(
        self, rows: Sequence[Row], is_placeholder: Callable[[Row], bool] = lambda row: False
    ) -> dict[str, Column]:
        """Raises NotFoundError for a required cell that is missing, and InvalidArgumentError for an invalid value.

        `is_placeholder` identifies the rows that represent missing rows.
        """
        columns = {}
        for name, column in self._columns.items():
            slot = self.slots[column.cell]
            cells = [row[slot] for row in rows]
            if None in cells and (remedy := self._get_missing_cell_remedy(column)):
                for row in rows:
                    if row[slot] is None and not (is_placeholder(row) and column.can_be_missing):
                        raise NotFoundError(f"row {row[0]!r} has no cell {column.description}; {remedy}")
            try:
                columns[name] = column.convert(cells)
            except ValueError:
                for row, cell in zip(rows, cells, strict=True):
                    column.check_cell(row[0], cell)
                raise
        return columns

    def _get_missing_cell_remedy(self, column: _ColumnDecoder) -> str:
        """Returns "" if a missing cell is allowed."""
        if not column.can_be_missing:
            return f"{column.column_type.dtype} has no missing value, so pass fill_null="
        return "on_missing_cell='null' allows missing cells" if self._on_missing == "error" else ""


class _ColumnDecoder:
    def __init__(self, spec: pb.BigtableColumn, fill_value: int | None) -> None:
        cell, shape = get_bytes_field(spec, "cell"), tuple(spec.shape)
        match = _CELL_PATTERN.fullmatch(cell)
        try:
            if not match:
                raise InvalidArgumentError(f"cell is {cell!r}; it must look like family:qualifier")
            dtype = get_choice_field(spec, "dtype", _DTYPES)
            self._encoding = get_choice_field(spec, "encoding", ("big", "little", "text"))
            if dtype in BINARY_DTYPES and (shape or spec.encoding):
                raise InvalidArgumentError(f"dtype is {dtype}, but shape and encoding need a numeric dtype")
            if shape and (self._encoding == "text" or min([abs(shape[0]), *shape[1:]]) < 1 or shape[0] < -1):
                raise InvalidArgumentError(
                    f"shape is {[*shape]}; sizes must be positive, though the first may be unknown, "
                    "and encoding='text' holds one number only"
                )
            self._is_list = -1 in shape
            is_filled = fill_value is not None and dtype in ("bool", *INTEGER_DTYPES) and not self._is_list
            self.column_type = ColumnType(
                dtype, tuple(None if size < 0 else size for size in shape), is_filled=is_filled
            )
            self._missing_value = None if dtype in BINARY_DTYPES else _get_missing_value(dtype, fill_value)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"column {spec.name!r}: {error}") from None
        self.cell = match[1].decode(), match[2]
        self.description = f"{cell.decode(errors='backslashreplace')!r} for column {spec.name!r}"
        self.can_be_missing = dtype in BINARY_DTYPES or self._is_list or self._missing_value is not None
        self.normalized_spec = pb.BigtableColumn(
            name=spec.name, cell_bytes=cell, dtype=dtype, shape=shape, encoding=self._encoding
        )

    def convert(self, cells: list[bytes | None]) -> Column:
        """Raises ValueError if any cell is invalid."""
        if self.column_type.dtype in BINARY_DTYPES:
            if self.column_type.dtype == "string":
                b"\n".join(filter(None, cells)).decode()
            return BinaryColumn.from_values(cells)
        present = [cell for cell in cells if cell is not None]
        values = self._parse_text(present) if self._encoding == "text" else self._parse_binary(present)
        if self._is_list:
            return ListColumn.from_counts(
                np.array([len(cell or b"") // self._item_bytes for cell in cells], np.int64), NumericColumn(values)
            )
        if len(present) == len(cells):
            return NumericColumn(values)
        filled = np.full((len(cells), *self.column_type.dims), self._missing_value, values.dtype)
        filled[[cell is not None for cell in cells]] = values
        return NumericColumn(filled)

    def check_cell(self, key: bytes, cell: bytes | None) -> None:
        """Raises InvalidArgumentError, with the row's `key`, if `cell` is invalid."""
        try:
            self.convert([cell])
        except ValueError as error:
            raise InvalidArgumentError(
                f"row {key!r} has {cell!r:.80} in {self.description}, which is not a valid {self.column_type}: "
                f"{error}. Change the column's dtype, shape or encoding"
            ) from None

    @property
    def _item_bytes(self) -> int:
        return math.prod(self.column_type.dims) * to_numpy_dtype(self.column_type.dtype).itemsize

    def _parse_binary(self, cells: list[bytes]) -> Array:
        dtype, size = to_numpy_dtype(self.column_type.dtype), self._item_bytes
        for length in set(map(len, cells)):
            if length % size if self._is_list else length != size:
                raise ValueError(f"it has {length:,} bytes, not {'a multiple of ' * self._is_list}{size:,}")
        order = ">" if self._encoding == "big" else "<"
        words = np.frombuffer(b"".join(cells), f"{order}u{dtype.itemsize}").astype(f"u{dtype.itemsize}")
        values: Array = words != 0 if self.column_type.dtype == "bool" else words.view(dtype)
        return values.reshape(-1, *self.column_type.dims)

    def _parse_text(self, cells: list[bytes]) -> Array:
        dtype = to_numpy_dtype(self.column_type.dtype)
        if b"_" in b"".join(cells):  # Python would read 1_0 as ten.
            raise ValueError("it has an underscore")
        if self.column_type.dtype == "bool":
            return np.array([[b"0", b"1", b"false", b"true"].index(cell.lower()) % 2 for cell in cells], dtype)
        try:
            with np.errstate(over="raise"):
                return np.array([*map(float if self.column_type.dtype in FLOAT_DTYPES else int, cells)], dtype)
        except OverflowError, FloatingPointError:
            raise ValueError("it is out of range") from None


def _get_missing_value(dtype: str, fill_value: int | None) -> float | None:
    """Returns the number that represents a missing cell, or None if `dtype` has none."""
    if dtype in FLOAT_DTYPES:
        return math.nan
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if fill_value is not None and not low <= fill_value <= high:
        raise InvalidArgumentError(f"fill_null is {fill_value}, which does not fit {dtype}")
    return fill_value


def _parse_time(text: str) -> int:
    """Returns the milliseconds since the Unix epoch of an ISO 8601 time."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        time = None
    if time is None or time.tzinfo is None:
        raise InvalidArgumentError(f"as_of is {text!r}; it must be a time with its zone, such as 2026-01-31T12:00:00Z")
    if not _EPOCH <= time <= datetime.now(UTC) + _MAX_CLOCK_SKEW:
        raise InvalidArgumentError(f"as_of is {text}; it must be from 1970 to now, or it would not hide later writes")
    return (time - _EPOCH) // timedelta(milliseconds=1)
