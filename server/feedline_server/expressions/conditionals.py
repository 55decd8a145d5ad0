"""where, `and` and `or`. With a scalar condition, a branch cannot fail on rows that do not take it."""

import numpy as np

from feedline.schema import ColumnType, PhysicalLayout
from feedline_server.columnar.block import Block, gather_from_sources
from feedline_server.columnar.columns import BinaryColumn, Column, NumericColumn, get_numeric_values
from feedline_server.columnar.layout import LeafColumn, rearrange_leaf, widen_column
from feedline_server.columnar.schema_merge import merge_schemas
from feedline_server.expressions.arithmetic import is_null
from feedline_server.expressions.broadcasting import apply_elementwise, apply_numeric, broadcast_inner_dims
from feedline_server.expressions.dtypes import cast_to_common_dtype
from feedline_server.expressions.terms import EvaluationContext, Term, make_literal, make_term, require_dtype
from feedline_server.kernels.jit import Int64Array


def where(condition: Term, x: Term, y: Term) -> Term:
    require_dtype(("bool",), condition)
    x, y = cast_to_common_dtype(x, y)
    if condition.is_scalar and x.physical_layout is y.physical_layout is PhysicalLayout.FIXED:
        return _add_short_circuit(apply_elementwise(_select_values, x.dtype, condition, x, y), condition, x, y)
    if (
        condition.is_scalar
        and x.column_type.layout == y.column_type.layout
        and len(x.shape or ()) == len(y.shape or ())
    ):
        column_type = merge_schemas({"": x.column_type}, {"": y.column_type}, "one branch", "the other")[""]
        return make_term(
            column_type, lambda context: _evaluate_branches(context, column_type, condition, x, y), condition, x, y
        )
    return apply_elementwise(_select_values, x.dtype, condition, x, y)


def logical_and(left: Term, right: Term) -> Term:
    require_dtype(("bool",), left, right)
    return _add_short_circuit(apply_numeric(np.logical_and, "bool", left, right), left, right, make_literal(False))


def logical_or(left: Term, right: Term) -> Term:
    require_dtype(("bool",), left, right)
    return _add_short_circuit(apply_numeric(np.logical_or, "bool", left, right), left, make_literal(True), right)


def logical_not(x: Term) -> Term:
    require_dtype(("bool",), x)
    return apply_numeric(np.logical_not, "bool", x)


def fill_null(x: Term, value: Term) -> Term:
    is_null(x)  # Raises for a dtype that has no missing values.
    x, value = cast_to_common_dtype(x, value)

    def fill_leaf(context: EvaluationContext, leaf: LeafColumn, fill_values: LeafColumn) -> LeafColumn:
        is_missing = leaf.lengths < 0 if isinstance(leaf, BinaryColumn) else np.isnan(leaf.values)
        return _select_values(context, NumericColumn(is_missing), fill_values, leaf)

    return apply_elementwise(fill_leaf, x.dtype, x, value)


def _add_short_circuit(eager: Term, condition: Term, x: Term, y: Term) -> Term:
    """Adds short-circuit evaluation to `eager`, which computes both branches for all rows."""
    if not condition.is_scalar or eager.physical_layout is not PhysicalLayout.FIXED or eager.constant is not None:
        return eager
    dims = broadcast_inner_dims([x, y])

    def broadcast_leaf(_: EvaluationContext, leaf: LeafColumn) -> LeafColumn:
        aligned = leaf.reshape(len(leaf), *[1] * (len(dims) + 1 - len(leaf.shape)), *leaf.shape[1:])
        return rearrange_leaf(aligned, lambda array: np.broadcast_to(array, (len(array), *dims)))

    x, y = (
        term if term.column_type.dims == dims else apply_elementwise(broadcast_leaf, term.dtype, term, dims=dims)
        for term in (x, y)
    )
    return make_term(
        eager.column_type,
        lambda context: (
            _evaluate_branches(context, eager.column_type, condition, x, y)
            if context.short_circuit
            else eager.evaluate(context)
        ),
        eager,
    )


def _evaluate_branches(
    context: EvaluationContext, column_type: ColumnType, condition: Term, x: Term, y: Term
) -> Column:
    def evaluate_branch(is_true: int, indices: Int64Array) -> Block:
        term = x if is_true else y
        return Block(
            len(indices), {"": widen_column(term.evaluate(context.take(indices)), term.column_type, column_type)}
        )

    return gather_from_sources(
        get_numeric_values(condition.evaluate(context)).astype(np.int64),
        np.arange(context.block.row_count),
        evaluate_branch,
    ).columns[""]


def _select_values(_: EvaluationContext, condition: NumericColumn, x: LeafColumn, y: LeafColumn) -> LeafColumn:
    if isinstance(x, NumericColumn):
        return NumericColumn(np.where(condition.values, x.values, get_numeric_values(y)))
    assert isinstance(y, BinaryColumn)
    candidates = BinaryColumn.concat([x.reshape(-1), y.reshape(-1)])
    indices = np.arange(len(candidates))
    selected_indices = np.where(
        condition.values, indices[: x.lengths.size].reshape(x.shape), indices[x.lengths.size :].reshape(y.shape)
    )
    return candidates.take(selected_indices)
