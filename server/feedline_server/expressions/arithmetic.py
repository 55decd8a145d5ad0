"""Numeric operators and functions.

A row's result must not depend on the other rows of its block, so NumPy's loops that round differently for different
strides or lengths are avoided.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, Array, to_numpy_dtype
from feedline_server.expressions import strings
from feedline_server.expressions.broadcasting import apply_numeric
from feedline_server.expressions.dtypes import cast_term, cast_to_common_dtype, find_common_dtype
from feedline_server.expressions.terms import (
    INTEGRAL_DTYPES,
    REAL_DTYPES,
    ExpressionError,
    Term,
    get_constant_integer,
    require_dtype,
)


def _promote_to_numeric(*terms: Term) -> list[Term]:
    """Casts `terms` to their common dtype, and bools to int64."""
    require_dtype(REAL_DTYPES, *terms)
    dtype = find_common_dtype(*terms)
    return [cast_term(term, "int64" if dtype == "bool" else dtype) for term in terms]


def _promote_to_float(*terms: Term) -> list[Term]:
    require_dtype(REAL_DTYPES, *terms)
    dtype = find_common_dtype(*terms) if any(term.dtype in FLOAT_DTYPES for term in terms) else "float64"
    return [cast_term(term, dtype) for term in terms]


def _apply_preserving_dtype(function: Callable[..., Array], terms: list[Term]) -> Term:
    dtype = to_numpy_dtype(terms[0].dtype)
    return apply_numeric(lambda *arrays: function(*arrays).astype(dtype, copy=False), terms[0].dtype, *terms)


def check_overflow(result: Array, estimate: Array) -> Array:
    """Returns the integers `result`, or raises if they differ widely from the floats `estimate`."""
    if (is_overflow := ~(np.abs(estimate - result) < 2.0 ** (8 * result.itemsize - 1))).any():
        raise ExpressionError(
            f"the result, about {estimate[is_overflow][0]:.6g}, does not fit {result.dtype}; cast to a wider type first"
        )
    return result


def _call_with_overflow_check(function: Callable[..., Array], *arrays: Array) -> Array:
    return check_overflow(function(*arrays), function(*(array.astype(np.float64) for array in arrays)))


def _apply_ring_operator(function: Callable[[Any, Any], Any], left: Term, right: Term) -> Term:
    """Addition, subtraction or multiplication, where the operands' bounds can rule out an overflow."""

    def compute_integers(a: Array, b: Array) -> Any:
        bounds = [[int(array.min()), int(array.max())] if array.size else [0] for array in (a, b)]
        corners, limits = [function(x, y) for x in bounds[0] for y in bounds[1]], np.iinfo(a.dtype)
        fits = limits.min <= min(corners) and max(corners) <= limits.max
        return function(a, b) if fits else _call_with_overflow_check(function, a, b)

    terms = _promote_to_numeric(left, right)
    return _apply_preserving_dtype(compute_integers if terms[0].dtype in INTEGER_DTYPES else function, terms)


def add(left: Term, right: Term) -> Term:
    return (
        strings.concat_strings(*cast_to_common_dtype(left, right))
        if left.dtype in BINARY_DTYPES
        else _apply_ring_operator(operator.add, left, right)
    )


subtract = functools.partial(_apply_ring_operator, operator.sub)
multiply = functools.partial(_apply_ring_operator, operator.mul)


def divide(left: Term, right: Term) -> Term:
    return _apply_preserving_dtype(np.divide, _promote_to_float(left, right))


def _apply_division(is_modulo: bool, left: Term, right: Term) -> Term:
    def compute_integers(a: Array, b: Array) -> Any:
        if a.size and not b.all():
            raise ExpressionError("an integer is divided by zero; guard it, as in where(b != 0, a // b, 0)")
        if is_modulo and a.size > b.size == 1:  # NumPy divides by one number much faster than it computes remainders.
            quotient = a // b
            quotient *= b
            return np.subtract(a, quotient, out=quotient)
        if is_modulo:
            return a % b
        return _call_with_overflow_check(np.floor_divide, a, b) if (b == -1).any() else a // b

    terms = _promote_to_numeric(left, right)
    if terms[1].dtype in INTEGER_DTYPES and terms[1].constant is not None:
        _apply_preserving_dtype(compute_integers, [terms[1], terms[1]])  # A constant zero raises at creation.
    return _apply_preserving_dtype(
        compute_integers if terms[0].dtype in INTEGER_DTYPES else np.remainder if is_modulo else np.floor_divide, terms
    )


floor_divide = functools.partial(_apply_division, False)
modulo = functools.partial(_apply_division, True)


def power(base: Term, exponent: Term) -> Term:
    def compute_integers(a: Array, b: Array) -> Array:
        if a.size and (b < 0).any():
            raise ExpressionError(f"an integer is raised to the power {b.min()}; cast it to a float first")
        return _call_with_overflow_check(np.power, a, b)

    terms = _promote_to_numeric(base, exponent)
    if terms[0].dtype in INTEGER_DTYPES:
        return _apply_preserving_dtype(compute_integers, terms)
    if exponent.constant is not None and exponent.is_scalar and exponent.constant.get_buffers()[0][0] == 2:
        return _apply_preserving_dtype(np.square, terms[:1])
    return _apply_preserving_dtype(np.float_power, terms)


def negate(x: Term) -> Term:
    terms = _promote_to_numeric(x)
    return _apply_preserving_dtype(
        functools.partial(_call_with_overflow_check, np.negative) if x.dtype in INTEGER_DTYPES else np.negative, terms
    )


def apply_unary_plus(x: Term) -> Term:
    return _promote_to_numeric(x)[0]


def compute_abs(x: Term) -> Term:
    return _apply_preserving_dtype(
        functools.partial(_call_with_overflow_check, np.abs) if x.dtype in INTEGER_DTYPES else np.abs,
        _promote_to_numeric(x),
    )


def compute_sign(x: Term) -> Term:
    return _apply_preserving_dtype(np.sign, _promote_to_numeric(x))


def apply_bitwise(function: Callable[..., Array], *terms: Term) -> Term:
    require_dtype(INTEGRAL_DTYPES, *terms)
    return _apply_preserving_dtype(function, cast_to_common_dtype(*terms))


def shift_bits(is_left_shift: bool, x: Term, count: Term) -> Term:
    def compute_integers(a: Array, b: Array) -> Any:
        if a.size and (b < 0).any():
            raise ExpressionError(f"the shift is {b.min()}; it must not be negative")
        return check_overflow(a << b, a * 2.0 ** np.minimum(b, 64).astype(np.float64)) if is_left_shift else a >> b

    require_dtype(INTEGRAL_DTYPES, x, count)
    return _apply_preserving_dtype(compute_integers, _promote_to_numeric(x, count))


def apply_real_function(function: Callable[[Array], Array], x: Term) -> Term:
    """Half-precision floats are computed in single precision."""

    def compute(values: Array) -> Array:
        return function(np.ascontiguousarray(values, np.float32 if values.itemsize < 4 else None))

    return _apply_preserving_dtype(compute, _promote_to_float(x))


def apply_rounding(function: Callable[[Array], Array], x: Term) -> Term:
    return apply_unary_plus(x) if x.dtype in INTEGRAL_DTYPES else apply_real_function(function, x)


def round_to_decimals(x: Term, decimals: Term | None = None) -> Term:
    digit_count = get_constant_integer(decimals, "decimals") if decimals else 0
    if not 0 <= digit_count <= 15:
        raise ExpressionError(f"decimals is {digit_count}; it must be from 0 to 15")
    return apply_rounding(lambda values: values.round(digit_count), x)


def apply_float_predicate(function: Callable[[Array], Array], x: Term) -> Term:
    require_dtype(REAL_DTYPES, x)
    return apply_numeric(function, "bool", x)


def apply_min_max(function: np.ufunc, *terms: Term) -> Term:
    def compute(*arrays: Array) -> Any:
        result = functools.reduce(function, arrays)
        # Whether NumPy returns 0.0 or -0.0 depends on a value's index. Adding zero normalizes the sign.
        return result + np.zeros((), result.dtype) if dtype in FLOAT_DTYPES else result

    require_dtype(REAL_DTYPES, *terms)
    dtype = find_common_dtype(*terms)
    return _apply_preserving_dtype(compute, cast_to_common_dtype(*terms))


def clip(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    if min is not None:
        x = apply_min_max(np.maximum, x, min)
    return x if max is None else apply_min_max(np.minimum, x, max)


def compare(name: str, left: Term, right: Term) -> Term:
    """`name` is the comparison's function name in both NumPy and Arrow."""
    if left.dtype in BINARY_DTYPES:
        require_dtype(BINARY_DTYPES, right)
        return strings.compare_strings(name, left, right)
    require_dtype(REAL_DTYPES, left, right)
    # NumPy compares any two integers exactly.
    terms = (
        [left, right]
        if left.dtype in INTEGRAL_DTYPES and right.dtype in INTEGRAL_DTYPES
        else cast_to_common_dtype(left, right)
    )
    return apply_numeric(getattr(np, name), "bool", *terms)


def is_in(x: Term, options: Term) -> Term:
    """`options` must be constant."""
    assert options.constant is not None
    if x.dtype in BINARY_DTYPES:
        require_dtype(BINARY_DTYPES, options)
        return strings.is_in(x, options.constant)
    require_dtype(REAL_DTYPES, x, options)
    if x.dtype in INTEGER_DTYPES and options.dtype in INTEGRAL_DTYPES:
        limits, candidates = np.iinfo(x.dtype), options.constant.get_buffers()[-1].tolist()
        values = np.array([value for value in candidates if limits.min <= value <= limits.max], x.dtype)
    else:
        x, options = _promote_to_float(x, options)
        assert options.constant is not None
        values = options.constant.get_buffers()[-1]
    return apply_numeric(lambda array: np.isin(array, values), "bool", x)


def is_null(x: Term) -> Term:
    return strings.is_missing(x) if x.dtype in BINARY_DTYPES else apply_float_predicate(np.isnan, x)
