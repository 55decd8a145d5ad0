"""The units of temporal columns, which `ColumnType.unit` holds as text."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from feedline.errors import InvalidArgumentError
from feedline.schema import Schema

_UNIT_PATTERN = re.compile(r"(\w+)\[([^,\]]+)(?:, tz=(.*))?\]")


class TemporalUnit(NamedTuple):
    """The components of "timestamp[us, tz=UTC]"."""

    type_name: str
    resolution: str
    zone: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _UNIT_PATTERN.fullmatch(text)
        return cls(*match.groups("")) if match else cls(text, "")

    def __str__(self) -> str:
        return f"{self.type_name}[{self.resolution}{self.zone and ', tz=' + self.zone}]"


def is_same_unit(first: str, second: str) -> bool:
    """Time zones may differ, since they do not change what the integers count."""
    return first == second or TemporalUnit.parse(first)[:2] == TemporalUnit.parse(second)[:2]


def merge_units(first: str, second: str) -> str:
    """Returns the unit of a column that has values of both units, or "" if there is none."""
    if first == second:
        return first
    if not is_same_unit(first, second):
        return ""
    unit = TemporalUnit.parse(first)
    return str(unit._replace(zone="UTC" if unit.zone and TemporalUnit.parse(second).zone else ""))


def require_same_units(schemas: Iterable[tuple[str, Schema]]) -> None:
    """Raises InvalidArgumentError if a column's unit differs between (label, schema) pairs. No unit fits any unit."""
    first_uses: dict[str, tuple[str, str]] = {}
    for label, schema in schemas:
        for name, column_type in schema.items():
            if not column_type.unit:
                continue
            first_label, first_unit = first_uses.setdefault(name, (label, column_type.unit))
            if not is_same_unit(first_unit, column_type.unit):
                raise InvalidArgumentError(
                    f"column {name!r} is {first_unit} in {first_label} but {column_type.unit} in {label}; "
                    "the units must be equal. Convert the coarser one with map, as 'int64(t) * 1000' converts ms to us"
                )
