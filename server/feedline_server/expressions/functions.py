"""The allow-list: every operator and function that an expression may use."""

import ast
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from feedline.schema import BINARY_DTYPES
from feedline_server.columnar.columns import NumericColumn
from feedline_server.columnar.hashing import hash_values
from feedline_server.expressions import arithmetic, conditionals, reductions, regexes, shaping, strings
from feedline_server.expressions.broadcasting import apply_elementwise
from feedline_server.expressions.dtypes import cast_term, cast_to_common_dtype
from feedline_server.expressions.random_numbers import RANDOM_FUNCTIONS
from feedline_server.expressions.terms import (
    INTEGRAL_DTYPES,
    REAL_DTYPES,
    ExpressionError,
    Term,
    get_constant_bytes,
    get_constant_integer,
    require_dtype,
)

Function = Callable[..., Term]

_CASTS = {name: name for name in (*REAL_DTYPES, *BINARY_DTYPES)} | {"int": "int64", "float": "float64", "str": "string"}


def _astype(x: Term, dtype: Term) -> Term:
    name = get_constant_bytes(dtype, "the dtype").decode(errors="replace")
    if name not in _CASTS:
        raise ExpressionError(f"the dtype is {name!r}; it must be one of {', '.join(_CASTS)}")
    return cast_term(x, _CASTS[name])


def _make_cast_function(dtype: str) -> Function:
    return lambda x: cast_term(x, dtype)


def _hash(x: Term, *others: Term, seed: Term | None = None) -> Term:
    require_dtype((*INTEGRAL_DTYPES, *BINARY_DTYPES), x, *others)
    seed_value = get_constant_integer(seed, "seed") % 2**64 if seed else 0
    return apply_elementwise(lambda _, *leaves: NumericColumn(hash_values(leaves, seed_value)), "int64", x, *others)


def concat_as_strings(*terms: Term) -> Term:
    """Concatenates strings, and integers in decimal."""
    return strings.concat_strings(
        *cast_to_common_dtype(*(term if term.dtype in BINARY_DTYPES else cast_term(term, "string") for term in terms))
    )


def _join(sep: Term, first: Term, *others: Term) -> Term:
    require_dtype(BINARY_DTYPES, sep)
    if not others and not first.is_scalar:
        raise ExpressionError("it joins its arguments, not the items of one; write join(':', a, b)")
    return concat_as_strings(first, *(term for other in others for term in (sep, other)))


def _contains(x: Term, container: Term) -> Term:
    if container.is_scalar and container.dtype in BINARY_DTYPES:
        return strings.match_pattern("match_substring", container, x)
    if container.shape == ():
        raise ExpressionError(f"`in` searches a list or a string, not {container.column_type}")
    if container.constant is not None:
        return arithmetic.is_in(x, container)
    if not x.is_scalar:
        raise ExpressionError(f"`in` searches a column for a scalar, not for {x.column_type}")
    return reductions.reduce_any_all(False, arithmetic.compare("equal", container, x))


OPERATORS: dict[type[ast.AST], Function] = {
    ast.Add: arithmetic.add,
    ast.Sub: arithmetic.subtract,
    ast.Mult: arithmetic.multiply,
    ast.Div: arithmetic.divide,
    ast.FloorDiv: arithmetic.floor_divide,
    ast.Mod: arithmetic.modulo,
    ast.Pow: arithmetic.power,
    ast.USub: arithmetic.negate,
    ast.UAdd: arithmetic.apply_unary_plus,
    ast.LShift: partial(arithmetic.shift_bits, True),
    ast.RShift: partial(arithmetic.shift_bits, False),
    ast.BitAnd: partial(arithmetic.apply_bitwise, np.bitwise_and),
    ast.BitOr: partial(arithmetic.apply_bitwise, np.bitwise_or),
    ast.BitXor: partial(arithmetic.apply_bitwise, np.bitwise_xor),
    ast.Invert: partial(arithmetic.apply_bitwise, np.invert),
    ast.And: conditionals.logical_and,
    ast.Or: conditionals.logical_or,
    ast.Not: conditionals.logical_not,
    ast.Eq: partial(arithmetic.compare, "equal"),
    ast.NotEq: partial(arithmetic.compare, "not_equal"),
    ast.Lt: partial(arithmetic.compare, "less"),
    ast.LtE: partial(arithmetic.compare, "less_equal"),
    ast.Gt: partial(arithmetic.compare, "greater"),
    ast.GtE: partial(arithmetic.compare, "greater_equal"),
    ast.In: _contains,
    ast.NotIn: lambda x, container: conditionals.logical_not(_contains(x, container)),
}

_REAL_FUNCTION_NAMES = ("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh")

FUNCTIONS: dict[str, Function] = {
    **{name: _make_cast_function(dtype) for name, dtype in _CASTS.items()},
    **{name: partial(arithmetic.apply_real_function, getattr(np, name)) for name in _REAL_FUNCTION_NAMES},
    **{name: partial(arithmetic.apply_rounding, getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    **{name: partial(arithmetic.apply_float_predicate, getattr(np, name)) for name in ("isnan", "isinf", "isfinite")},
    "astype": _astype,
    "abs": arithmetic.compute_abs,
    "sign": arithmetic.compute_sign,
    "round": arithmetic.round_to_decimals,
    "clip": arithmetic.clip,
    "minimum": lambda x, y: arithmetic.apply_min_max(np.minimum, x, y),
    "maximum": lambda x, y: arithmetic.apply_min_max(np.maximum, x, y),
    "where": conditionals.where,
    "fill_null": conditionals.fill_null,
    "coalesce": lambda x, y, *others: reduce(conditionals.fill_null, (x, y, *others)),
    "len": reductions.compute_length,
    "sum": reductions.reduce_sum,
    "mean": reductions.reduce_mean,
    "min": partial(reductions.reduce_min_max, np.minimum),
    "max": partial(reductions.reduce_min_max, np.maximum),
    "any": partial(reductions.reduce_any_all, False),
    "all": partial(reductions.reduce_any_all, True),
    "stack": shaping.stack,
    "concatenate": shaping.concatenate,
    "reshape": shaping.reshape,
    "hash": _hash,
    "join": _join,
    "split": strings.split_string,
    "lower": partial(strings.transform_string, "utf8_lower"),
    "upper": partial(strings.transform_string, "utf8_upper"),
    "strip": partial(strings.transform_string, "utf8_trim_whitespace"),
    "startswith": partial(strings.match_pattern, "starts_with"),
    "endswith": partial(strings.match_pattern, "ends_with"),
    "regex_match": regexes.match_regex,
    "regex_replace": regexes.replace_regex,
    "regex_extract": regexes.extract_regex,
    **RANDOM_FUNCTIONS,
}

#: Functions that accept their variadic arguments as one list, as in stack([a, b]), and that argument's index.
VARIADIC_LIST_INDEX = {"stack": 0, "concatenate": 0, "reshape": 1, "join": 1}
