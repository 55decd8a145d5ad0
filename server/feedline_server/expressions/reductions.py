"""Reductions of a whole element, or of its last axis."""

from collections.abc import Callable

import numpy as np

from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, Array, ColumnType, PhysicalLayout, to_numpy_dtype
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn, TensorColumn, get_numeric_values
from feedline_server.columnar.layout import LeafColumn, as_leaf, flatten_rows, from_tensor_components
from feedline_server.expressions import strings
from feedline_server.expressions.arithmetic import apply_min_max, check_overflow
from feedline_server.expressions.broadcasting import apply_elementwise, require_dense, split_shape
from feedline_server.expressions.terms import (
    INT64_SCALAR,
    REAL_DTYPES,
    EvaluationContext,
    ExpressionError,
    Term,
    get_constant_integer,
    make_term,
    require_dtype,
)
from feedline_server.kernels.jit import Int64Array

#: Takes a flat array and the offsets of its segments, and returns one value per segment.
type Reducer = Callable[[Array, Int64Array], Array]


def compute_length(x: Term) -> Term:
    if x.is_scalar and x.dtype in BINARY_DTYPES:
        return strings.compute_length(x)
    if x.shape == ():
        raise ExpressionError(f"{x.column_type} is a scalar, which has no length")

    def evaluate(context: EvaluationContext) -> Column:
        column = x.evaluate(context)
        if isinstance(column, TensorColumn):
            dims = column.components[0]
            if not dims.counts.all():
                raise ExpressionError("a scalar has no length")
            return NumericColumn(get_numeric_values(dims.items)[dims.offsets[:-1]])
        return NumericColumn(
            column.counts if isinstance(column, ListColumn) else np.full(len(column), x.column_type.dims[0])
        )

    return make_term(INT64_SCALAR, evaluate, x)


def reduce_sum(x: Term, axis: Term | None = None) -> Term:
    def sum_integers(values: Array, offsets: Int64Array) -> Array:
        sums = _reduce_segments(np.add, values.astype(dtype, copy=False), offsets)
        return sums if values.itemsize < 8 else check_overflow(sums, _sum_as_floats(values, offsets))

    require_dtype(REAL_DTYPES, x)
    dtype = x.dtype if x.dtype in (*FLOAT_DTYPES, "uint64") else "int64"
    if axis is not None:
        require_dense(x)
    return _reduce(_sum_as_floats if dtype in FLOAT_DTYPES else sum_integers, dtype, x, axis)


def reduce_mean(x: Term, axis: Term | None = None) -> Term:
    require_dtype(REAL_DTYPES, x)
    require_dense(x)
    dtype = x.dtype if x.dtype in FLOAT_DTYPES else "float64"
    return _reduce(lambda values, offsets: _sum_as_floats(values, offsets) / np.diff(offsets), dtype, x, axis)


def reduce_min_max(function: np.ufunc, x: Term, *others: Term, axis: Term | None = None) -> Term:
    """min or max: a reduction of one term, or elementwise over several."""

    def reducer(values: Array, offsets: Int64Array) -> Array:
        if not np.diff(offsets).all():
            raise ExpressionError(
                "an empty list has no minimum or maximum; guard it, as in where(len(x) > 0, max(x), 0)"
            )
        result: Array = _reduce_segments(function, values, offsets) + np.zeros((), values.dtype)  # Normalizes -0.0.
        return result

    if others:
        if axis is not None:
            raise ExpressionError("axis= applies only with one argument")
        return apply_min_max(function, x, *others)
    require_dtype(REAL_DTYPES, x)
    require_dense(x)
    return _reduce(reducer, x.dtype, x, axis)


def reduce_any_all(is_all: bool, x: Term, axis: Term | None = None) -> Term:
    require_dtype(("bool",), x)
    require_dense(x)
    return _reduce(
        lambda values, offsets: _reduce_segments(np.logical_or, values ^ is_all, offsets) ^ is_all, "bool", x, axis
    )


def _reduce_segments(function: np.ufunc, values: Array, offsets: Int64Array) -> Array:
    """An empty segment gives zero. Each segment is reduced separately, so no result depends on the others."""
    is_nonempty = offsets[1:] > offsets[:-1]
    out = np.zeros(len(is_nonempty), values.dtype)
    out[is_nonempty] = function.reduceat(np.ascontiguousarray(values), offsets[:-1][is_nonempty])
    return out


def _sum_as_floats(values: Array, offsets: Int64Array) -> Array:
    return _reduce_segments(np.add, values.astype(np.float64, copy=False), offsets)


def _reduce(reducer: Reducer, dtype: str, x: Term, axis: Term | None) -> Term:
    def reduce_rows(column: Column) -> NumericColumn:
        flat = flatten_rows(column)
        return NumericColumn(
            reducer(get_numeric_values(flat.items), flat.offsets).astype(to_numpy_dtype(dtype), copy=False)
        )

    def reduce_fixed_axis(_: EvaluationContext, leaf: LeafColumn) -> LeafColumn:
        *outer, last_size = leaf.shape
        return reduce_rows(leaf.reshape(int(np.prod(outer)), last_size)).reshape(*outer)

    def reduce_variable_axis(column: Column, source: ColumnType, target: ColumnType) -> Column:
        if isinstance(column, TensorColumn):
            dims = get_numeric_values(column.components[0].items).reshape(len(column), -1)
            counts = dims[:, :-1].prod(axis=1)
            values = reduce_rows(ListColumn.from_counts(np.repeat(dims[:, -1], counts), column.components[1].items))
            outer = ListColumn.from_counts(np.full(len(dims), dims.shape[1] - 1), NumericColumn(dims[:, :-1].ravel()))
            return from_tensor_components(target, outer, ListColumn.from_counts(counts, values))
        assert isinstance(column, ListColumn)
        if source.item_type.physical_layout is PhysicalLayout.FIXED:
            return reduce_rows(column)
        items = reduce_variable_axis(column.items, source.item_type, target.item_type)
        if target.physical_layout is PhysicalLayout.LIST:
            return ListColumn(column.offsets, items)
        return as_leaf(items).reshape(len(column), *target.dims)

    shape = x.shape
    if axis is not None and (not shape or get_constant_integer(axis, "axis") not in (-1, len(shape) - 1)):
        raise ExpressionError(
            f"{x.column_type} can only be reduced along its last axis (axis=-1) or entirely (no axis)"
        )
    if axis is None or not shape:
        return make_term(ColumnType(dtype), lambda context: reduce_rows(x.evaluate(context)), x)
    if inner := split_shape(x.column_type)[1]:
        return apply_elementwise(reduce_fixed_axis, dtype, x, dims=inner[:-1])
    column_type = ColumnType(dtype, shape[:-1], x.column_type.layout if None in shape[1:-1] else "dense")
    return make_term(
        column_type, lambda context: reduce_variable_axis(x.evaluate(context), x.column_type, column_type), x
    )
