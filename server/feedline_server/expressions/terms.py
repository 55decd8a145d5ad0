"""Terms: type-checked subexpressions, each with the function that evaluates it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, ColumnType, PhysicalLayout, Shape
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, Column, NumericColumn, get_min_row_bytes, get_numeric_values
from feedline_server.kernels.jit import Int64Array

INT64_SCALAR = ColumnType("int64")
INTEGRAL_DTYPES = ("bool", *INTEGER_DTYPES)
REAL_DTYPES = (*INTEGRAL_DTYPES, *FLOAT_DTYPES)
#: Terms that read no column are computed when the dataset is created, if they are no larger than this.
_MAX_FOLDED_BYTES = 1 << 18


class ExpressionError(Exception):
    """A term is invalid, or has no value for some row. The handler adds the source text and the row."""


class ValueTooLargeError(ExpressionError):
    def __init__(self, size: int) -> None:
        super().__init__(f"it takes {size:,} bytes, which is too much for a constant")
        self.size = size


class EvaluationContext(NamedTuple):
    block: Block
    #: The maximum size of a term's result.
    max_bytes: int
    #: Whether to evaluate a branch only on the rows that take it. That is slower, but avoids errors on the others.
    short_circuit: bool = False
    #: Distinguishes the random numbers of this expression and epoch from all others.
    random_key: int = 0

    def take(self, indices: Int64Array) -> EvaluationContext:
        return self._replace(block=self.block.take(indices))

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise ValueTooLargeError(size)


@dataclass(frozen=True)
class Term:
    column_type: ColumnType
    evaluate: Callable[[EvaluationContext], Column]
    #: The value as one row, if it was folded to a constant.
    constant: Column | None = None
    #: Whether it is a numeric literal, which adopts the dtype of the other operand.
    is_weakly_typed: bool = False
    #: Over this term and its descendants: their count, and the sum and the maximum of their minimum row sizes.
    step_count: int = 1
    total_bytes: int = 0
    max_term_bytes: int = 0

    @property
    def dtype(self) -> str:
        return self.column_type.dtype

    @property
    def shape(self) -> Shape:
        return self.column_type.shape

    @property
    def physical_layout(self) -> PhysicalLayout:
        return self.column_type.physical_layout

    @property
    def is_scalar(self) -> bool:
        return self.physical_layout is PhysicalLayout.FIXED and not self.shape


def make_term(column_type: ColumnType, evaluate: Callable[[EvaluationContext], Column], *inputs: Term) -> Term:
    """Returns the term that `evaluate` computes from `inputs`, folded to a constant if possible."""
    size = get_min_row_bytes(column_type)
    if size <= _MAX_FOLDED_BYTES and all(term.constant is not None for term in inputs):
        return make_constant(
            column_type, evaluate(EvaluationContext(Block(1, {}), 4 * _MAX_FOLDED_BYTES, short_circuit=True))
        )
    return Term(
        column_type,
        evaluate,
        step_count=1 + sum(term.step_count for term in inputs),
        total_bytes=size + sum(term.total_bytes for term in inputs),
        max_term_bytes=max(size, *(term.max_term_bytes for term in inputs)),
    )


def make_constant(column_type: ColumnType, row: Column, is_weakly_typed: bool = False) -> Term:
    def evaluate(context: EvaluationContext) -> Column:
        if not isinstance(row, BinaryColumn):
            context.check_size(context.block.row_count * row.nbytes)
        return row.take(np.zeros(context.block.row_count, np.int64))

    return Term(column_type, evaluate, row, is_weakly_typed)


def make_literal(value: object) -> Term:
    if isinstance(value, str | bytes):
        try:
            data = value.encode() if isinstance(value, str) else value
        except UnicodeError:
            raise ExpressionError("the string is not valid Unicode; write it as bytes") from None
        return make_constant(
            ColumnType("string" if isinstance(value, str) else "bytes"), BinaryColumn.from_values([data])
        )
    if not isinstance(value, int | float):
        raise ExpressionError("only numbers, strings, bytes, True and False are values; test for None with `x is None`")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ExpressionError("the integer fits neither int64 nor uint64")
    array = np.array([value])
    return make_constant(
        ColumnType(array.dtype.name), NumericColumn(array), is_weakly_typed=not isinstance(value, bool)
    )


def get_constant_integer(term: Term, label: str) -> int:
    """Raises ExpressionError, with `label`, unless `term` is a constant scalar integer."""
    if term.constant is None or not term.is_scalar or term.dtype not in INTEGER_DTYPES:
        raise ExpressionError(f"{label} must be an integer constant")
    return int(get_numeric_values(term.constant)[0])


def get_constant_bytes(term: Term, label: str) -> bytes:
    if not isinstance(term.constant, BinaryColumn) or not term.is_scalar:
        raise ExpressionError(f"{label} must be a string literal")
    return term.constant.concat_values().tobytes()


def require_dtype(dtypes: tuple[str, ...], *terms: Term) -> None:
    names: dict[Any, str] = {
        REAL_DTYPES: "real numbers",
        INTEGRAL_DTYPES: "integers or bools",
        INTEGER_DTYPES: "integers",
        BINARY_DTYPES: "strings or bytes",
        ("bool",): "bools, such as x != 0",
    }
    for term in terms:
        if term.dtype not in dtypes:
            raise ExpressionError(f"it needs {names.get(dtypes) or ' or '.join(dtypes)}, not {term.column_type}")


def make_expression_error(source: str, reason: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"in {source if len(source) <= 120 else source[:117] + '...'!r}: {reason}")
