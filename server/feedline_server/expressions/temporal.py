"""Operations on temporal columns: their ISO 8601 literals, and the unit of their results.

An operation is named by its built-in function, or by its syntax's class in `ast`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from feedline.schema import INTEGER_DTYPES
from feedline_server.columnar.arrow_arrays import to_arrow
from feedline_server.columnar.columns import NumericColumn
from feedline_server.columnar.layout import LeafColumn, map_leaf
from feedline_server.columnar.temporal_units import TemporalUnit, merge_units
from feedline_server.expressions import iso8601
from feedline_server.expressions.terms import ExpressionError, Term, make_constant

type Rounding = Callable[[Fraction], int]

_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_INT64 = np.iinfo(np.int64)

#: How a left and a right literal that lie between two ticks are rounded, so that the comparison stays exact.
_ORDERINGS: dict[str, tuple[Rounding, Rounding]] = {
    "Lt": (math.floor, math.ceil),
    "GtE": (math.floor, math.ceil),
    "Gt": (math.ceil, math.floor),
    "LtE": (math.ceil, math.floor),
}
_SELECTIONS = {"where", "fill_null", "coalesce", "clip", "minimum", "maximum", "min", "max"}
_ARITHMETIC = {"Add", "Sub", "Div", "FloorDiv", "Mod"}
#: The operations whose operands must have the same resolution.
_COMBINING = {*_ORDERINGS, "Eq", "NotEq", "In", "NotIn", *_SELECTIONS, *_ARITHMETIC}
#: The operations whose result has its operands' unit.
_PRESERVING = {*_SELECTIONS, "Subscript", "reshape", "stack", "concatenate", "abs", "UAdd", "USub"}


def require_same_resolution(operation: str, operands: Sequence[Term]) -> None:
    units = {TemporalUnit.parse(unit).resolution: unit for unit in _get_units(operands)}
    if operation in _COMBINING and len(units) > 1:
        raise ExpressionError(
            f"the operands are {' and '.join(units.values())}, whose integers count different units; "
            "convert the coarser one first, as int64(t) * 1000 converts ms to us"
        )


def parse_literals(operation: str, operands: list[Term]) -> list[Term]:
    """The operands, with constant strings converted to integers if another operand has a unit."""
    if operation not in _COMBINING or not (units := _get_units(operands)):
        return operands
    unit = TemporalUnit.parse(units[0])
    return [
        _parse_literal(
            term, unit, operation in _ARITHMETIC, _ORDERINGS[operation][index] if operation in _ORDERINGS else None
        )
        if term.dtype == "string" and term.constant is not None
        else term
        for index, term in enumerate(operands)
    ]


def infer_unit(operation: str, operands: Sequence[Term], result: Term) -> str:
    if result.dtype not in INTEGER_DTYPES or not (units := _get_units(operands)):
        return ""
    if operation in _PRESERVING:
        return functools.reduce(merge_units, units)
    if operation not in ("Add", "Sub"):
        return ""
    instants = [unit for unit in units if TemporalUnit.parse(unit).type_name != "duration"]
    if not instants:
        return units[0]
    if len(instants) == 2:
        return str(TemporalUnit("duration", TemporalUnit.parse(units[0]).resolution)) if operation == "Sub" else ""
    return instants[0] if operation == "Add" or operands[0].column_type.unit == instants[0] else ""


def _get_units(operands: Sequence[Term]) -> list[str]:
    return [term.column_type.unit for term in operands if term.column_type.unit]


def _parse_literal(term: Term, unit: TemporalUnit, allows_duration: bool, rounding: Rounding | None) -> Term:
    def convert(leaf: LeafColumn) -> LeafColumn:
        nonlocal unit
        texts = to_arrow(leaf, "string").fill_null("").to_pylist()
        if allows_duration and any(map(iso8601.is_duration, texts)):
            unit = TemporalUnit("duration", unit.resolution)
        return NumericColumn(
            np.array([_count_ticks(text, unit, rounding) for text in texts], np.int64).reshape(leaf.shape)
        )

    assert term.constant is not None
    values = map_leaf(term.constant, convert)
    return make_constant(
        dataclasses.replace(term.column_type, dtype="int64", unit=str(unit)), values, is_weakly_typed=True
    )


def _count_ticks(text: str, unit: TemporalUnit, rounding: Rounding | None) -> int:
    match unit.type_name if unit.resolution in _NANOSECONDS else "":
        case "timestamp" | "date32" | "date64":
            seconds = iso8601.parse_timestamp(text, unit.zone)
        case "time32" | "time64":
            seconds = iso8601.parse_time(text)
        case "duration":
            seconds = iso8601.parse_duration(text)
        case _:
            raise ExpressionError(f"text cannot be converted to {unit}; write the value as an integer")
    ticks = seconds * 10**9 / _NANOSECONDS[unit.resolution]
    if rounding:
        return max(_INT64.min, min(rounding(ticks), _INT64.max))
    if ticks.denominator != 1 or not _INT64.min <= ticks <= _INT64.max:
        raise ExpressionError(f"{unit} cannot hold {text!r:.80} exactly; give a value of that resolution and range")
    return int(ticks)
