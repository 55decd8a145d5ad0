"""Functions of strings and bytes, mostly computed by Arrow. A string computed from a missing one is missing too."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, ColumnType, to_numpy_dtype
from feedline_server.columnar.arrow_arrays import from_arrow, to_arrow
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn
from feedline_server.columnar.layout import LeafColumn, as_leaf, flatten_rows, rearrange_leaf
from feedline_server.expressions.broadcasting import apply_elementwise
from feedline_server.expressions.terms import (
    EvaluationContext,
    ExpressionError,
    Term,
    get_constant_bytes,
    make_term,
    require_dtype,
)


def apply_arrow_function(
    function: Callable[..., Any], dtype: str, *terms: Term, read_as: str = "bytes", growth: int = 1
) -> Term:
    """The result is at most about `growth` times as large as the operands."""

    def compute(context: EvaluationContext, *leaves: BinaryColumn) -> LeafColumn:
        shape = np.broadcast_shapes(*(leaf.shape for leaf in leaves))
        count = math.prod(shape)
        context.check_size(growth * sum(leaf.nbytes * count // max(leaf.lengths.size, 1) for leaf in leaves))
        arrays = [
            to_arrow(leaf, read_as)[0]
            if leaf.lengths.size == 1 != count
            else to_arrow(rearrange_leaf(leaf, lambda array: np.broadcast_to(array, shape)), read_as)
            for leaf in leaves
        ]
        return from_arrow(function(*arrays)).reshape(*shape)

    require_dtype(BINARY_DTYPES, *terms)
    return apply_elementwise(compute, dtype, *terms)


def cast_leaf(leaf: LeafColumn, source_dtype: str, dtype: str) -> LeafColumn:
    """Casts from or to strings or bytes."""
    if source_dtype == "string" and dtype == "bytes":
        return leaf
    array = to_arrow(leaf, source_dtype)
    if array.null_count and dtype not in (*BINARY_DTYPES, *FLOAT_DTYPES):
        raise ExpressionError(f"a string is missing, which {dtype} cannot hold; use fill_null first")
    target = (
        pa.large_string()
        if dtype in BINARY_DTYPES
        else pa.float64()
        if dtype in FLOAT_DTYPES
        else pa.type_for_alias(dtype)
    )
    try:
        result = from_arrow(array.cast(target)).reshape(*leaf.shape)
    except pa.ArrowInvalid as error:
        raise ExpressionError(f"a value is not a valid {dtype}: {str(error)[:200]!r}") from None
    return (
        result
        if dtype in BINARY_DTYPES
        else rearrange_leaf(result, lambda values: values.astype(to_numpy_dtype(dtype)))
    )


def concat_strings(*terms: Term) -> Term:
    """`terms` must have one dtype."""
    separator = pa.scalar(b"", pa.large_binary())
    return apply_arrow_function(lambda *arrays: pc.binary_join_element_wise(*arrays, separator), terms[0].dtype, *terms)


def compare_strings(name: str, left: Term, right: Term) -> Term:
    return apply_arrow_function(
        lambda a, b: getattr(pc, name)(a, b).fill_null(name == "not_equal"), "bool", left, right
    )


def is_in(x: Term, options: Column) -> Term:
    values = to_arrow(as_leaf(flatten_rows(options).items), "bytes")
    return apply_arrow_function(lambda array: pc.is_in(array, values), "bool", x)


def is_missing(x: Term) -> Term:
    return apply_elementwise(lambda _, leaf: NumericColumn(leaf.lengths < 0), "bool", x)


def match_pattern(function: str, x: Term, part: Term) -> Term:
    """`function` is starts_with, ends_with or match_substring."""
    pattern = get_constant_bytes(part, "the substring")
    return apply_arrow_function(lambda array: getattr(pc, function)(array, pattern).fill_null(False), "bool", x)


def transform_string(function: str, x: Term) -> Term:
    require_dtype(("string",), x)
    return apply_arrow_function(getattr(pc, function), "string", x, read_as="string")


def compute_length(x: Term) -> Term:
    """Counts the code points of a string, or the bytes of a bytes value."""
    if x.dtype == "bytes":
        return apply_elementwise(lambda _, leaf: NumericColumn(np.maximum(leaf.lengths, 0)), "int64", x)
    return apply_arrow_function(lambda array: pc.utf8_length(array).fill_null(0), "int64", x, read_as="string")


def slice_string(x: Term, start: int | None, stop: int | None) -> Term:
    def slice_bytes(_: EvaluationContext, leaf: BinaryColumn) -> BinaryColumn:
        sizes = np.maximum(leaf.lengths, 0)
        first, last = (np.clip(end + sizes * (end < 0), 0, sizes) for end in (start or 0, stop))  # type: ignore[operator]
        return BinaryColumn(leaf.starts + first, np.where(leaf.lengths < 0, -1, np.maximum(last - first, 0)), leaf.data)

    stop = 2**60 if stop is None else stop
    if x.dtype == "bytes":
        return apply_elementwise(slice_bytes, "bytes", x)
    return apply_arrow_function(
        lambda array: pc.utf8_slice_codeunits(array, start or 0, stop), "string", x, read_as="string"
    )


def split_string(x: Term, sep: Term) -> Term:
    """An empty or missing string gives an empty list."""
    require_dtype(BINARY_DTYPES, x)
    if not x.is_scalar:
        raise ExpressionError(f"it splits a scalar string, not {x.column_type}")
    require_dtype((x.dtype, "string"), sep)
    if not (pattern := get_constant_bytes(sep, "the separator")):
        raise ExpressionError("the separator is empty")

    def evaluate(context: EvaluationContext) -> Column:
        leaf = x.evaluate(context)
        assert isinstance(leaf, BinaryColumn)
        nonempty = BinaryColumn(leaf.starts, np.where(leaf.lengths > 0, leaf.lengths, -1), leaf.data)
        lists = pc.split_pattern(to_arrow(nonempty, "bytes"), pattern)
        return ListColumn.from_counts(pc.list_value_length(lists).fill_null(0).to_numpy(), from_arrow(lists.flatten()))

    return make_term(ColumnType(x.dtype, (None,)), evaluate, x)
