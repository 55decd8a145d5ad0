"""random() and randint(). Their values depend on the seed, the epoch, the row's index and the call's position."""

from collections.abc import Callable

import numpy as np

from feedline.schema import INTEGER_DTYPES, Array, ColumnType
from feedline_server.columnar.columns import Column, NumericColumn, get_numeric_values
from feedline_server.expressions.broadcasting import apply_numeric
from feedline_server.expressions.dtypes import cast_term
from feedline_server.expressions.terms import (
    EvaluationContext,
    ExpressionError,
    Term,
    get_constant_integer,
    make_literal,
    require_dtype,
)
from feedline_server.kernels.random import derive_key, generate_random_sequences, generate_random_words

#: The block of a random expression has this column of row indices.
INDEX_COLUMN = "\0index"


def draw_floats(call_index: int, /, *, size: Term | None = None, seed: Term | None = None) -> Term:
    return apply_numeric(lambda words: (words >> np.uint64(11)) / 2**53, "float64", _draw_words(call_index, size, seed))


def draw_integers(
    call_index: int, /, low: Term, high: Term | None = None, *, size: Term | None = None, seed: Term | None = None
) -> Term:
    """As in NumPy, `high` is excluded, and a single bound is the upper one."""
    bounds = (make_literal(0), low) if high is None else (low, high)
    require_dtype(INTEGER_DTYPES, *bounds)
    if not all(bound.is_scalar for bound in bounds):
        raise ExpressionError("its bounds must be scalars; for several numbers, give size=")

    def scale_words(words: Array, lows: Array, highs: Array) -> Array:
        if (highs <= lows).any():
            raise ExpressionError("the range of randint is empty: it excludes its upper bound")
        return np.asarray(lows + (words % (highs - lows).view(np.uint64)).view(np.int64))

    low, high = (cast_term(bound, "int64") for bound in bounds)
    if low.constant is not None and high.constant is not None:
        scale_words(np.zeros(1, np.uint64), get_numeric_values(low.constant), get_numeric_values(high.constant))
    return apply_numeric(scale_words, "int64", _draw_words(call_index, size, seed), low, high)


def _draw_words(call_index: int, size: Term | None, seed: Term | None) -> Term:
    seed_value = get_constant_integer(seed, "seed") % 2**64 if seed else 0
    if (count := get_constant_integer(size, "size") if size else 1) < 1:
        raise ExpressionError(f"size is {count}; it must be at least 1")
    column_type = ColumnType("uint64", (count,) if size else ())

    def evaluate(context: EvaluationContext) -> Column:
        key = np.uint64(derive_key("expression", context.random_key, call_index, seed_value))
        row_keys = generate_random_words(get_numeric_values(context.block.columns[INDEX_COLUMN]), key)
        words = generate_random_sequences(row_keys, count) if size else row_keys
        return NumericColumn(words.reshape(-1, *column_type.dims))

    return Term(column_type, evaluate, total_bytes=8 * count, max_term_bytes=8 * count)


#: Their first argument is the number of earlier calls of these functions in the expression.
RANDOM_FUNCTIONS: dict[str, Callable[..., Term]] = {"random": draw_floats, "randint": draw_integers}
