"""Type promotion and casts. A cast raises an error rather than produce a wrong integer."""

import dataclasses

import numpy as np

from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, Array, to_numpy_dtype
from feedline_server.columnar.columns import NumericColumn, get_numeric_values
from feedline_server.columnar.layout import LeafColumn, map_leaf
from feedline_server.expressions import strings
from feedline_server.expressions.terms import REAL_DTYPES, ExpressionError, Term, make_term, require_dtype


def find_common_dtype(*terms: Term) -> str:
    """Follows NumPy's rules, except that it raises where those would promote integers to a float."""
    if len({term.dtype for term in terms}) == 1:
        return terms[0].dtype
    if terms[0].dtype in BINARY_DTYPES:
        require_dtype(BINARY_DTYPES, *terms)
        return "bytes"
    require_dtype(REAL_DTYPES, *terms)
    dtypes = {term.dtype for term in terms if not term.is_weakly_typed}
    weak_dtypes = {term.dtype for term in terms if term.is_weakly_typed}
    if dtypes <= {"bool"} or ("float64" in weak_dtypes and dtypes.isdisjoint(FLOAT_DTYPES)):
        dtypes |= {"uint64"} if weak_dtypes == {"int64", "uint64"} else weak_dtypes
    if len(dtypes) == 1:
        return dtypes.pop()
    dtype = np.result_type(*("float32" if name == "bfloat16" else name for name in sorted(dtypes))).name
    if dtype in FLOAT_DTYPES and dtypes.isdisjoint(FLOAT_DTYPES):
        raise ExpressionError(f"no integer type holds both {' and '.join(sorted(dtypes))}; cast one, as in int64(x)")
    return dtype


def cast_to_common_dtype(*terms: Term) -> list[Term]:
    dtype = find_common_dtype(*terms)
    return [cast_term(term, dtype) for term in terms]


def cast_term(term: Term, dtype: str) -> Term:
    source_dtype = term.dtype
    if source_dtype == dtype:
        return dataclasses.replace(term, is_weakly_typed=False)
    require_dtype((*REAL_DTYPES, *BINARY_DTYPES), term)
    if dtype in BINARY_DTYPES and source_dtype in FLOAT_DTYPES:
        raise ExpressionError("a float has no unique string representation; cast it to an integer first")

    def cast_leaf(leaf: LeafColumn) -> LeafColumn:
        if source_dtype in BINARY_DTYPES or dtype in BINARY_DTYPES:
            return strings.cast_leaf(leaf, source_dtype, dtype)
        return NumericColumn(_cast_numbers(get_numeric_values(leaf), source_dtype, dtype))

    return make_term(
        dataclasses.replace(term.column_type, dtype=dtype),
        lambda context: map_leaf(term.evaluate(context), cast_leaf),
        term,
    )


def _cast_numbers(values: Array, source_dtype: str, dtype: str) -> Array:
    if (
        dtype in INTEGER_DTYPES
        and values.size
        and (source_dtype in FLOAT_DTYPES or not np.can_cast(source_dtype, dtype))
    ):
        limits = np.iinfo(dtype)
        for value in (values.min().item(), values.max().item()):
            if not limits.min - 1 < value < limits.max + 1:
                raise ExpressionError(f"{value} does not fit {dtype}; use a wider type, clip or fill_null")
    return values.astype(to_numpy_dtype(dtype))
