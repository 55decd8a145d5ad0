"""Elementwise functions of terms, whose shapes broadcast by NumPy's rules.

A shape is split after its last unknown dimension. The outer part must be the same in all terms that have one; the
inner part, which is the shape of a leaf's rows, broadcasts.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest

import numpy as np

from feedline.schema import Array, ColumnType, PhysicalLayout, format_shape
from feedline_server.columnar.columns import (
    Column,
    ListColumn,
    NumericColumn,
    TensorColumn,
    get_min_row_bytes,
    get_numeric_values,
    make_uniform_lists,
)
from feedline_server.columnar.layout import LeafColumn, as_leaf
from feedline_server.expressions.terms import EvaluationContext, ExpressionError, Term, make_term
from feedline_server.kernels.jit import Int64Array

Dims = tuple[int, ...]
_MAX_RANK = 30


def split_shape(column_type: ColumnType) -> tuple[tuple[int | None, ...] | None, Dims]:
    """Returns the outer and the inner part of the shape."""
    if column_type.shape is None:
        return None, ()
    outer_rank = max((axis + 1 for axis, size in enumerate(column_type.shape) if size is None), default=0)
    return column_type.shape[:outer_rank], ColumnType(column_type.dtype, column_type.shape[outer_rank:]).dims


def require_dense(*terms: Term) -> None:
    for term in terms:
        if term.column_type.layout == "sparse":
            raise ExpressionError(
                f"{term.column_type} can only be copied, cast, summed or measured with len; it is never made dense"
            )


def require_rank(rank: int) -> None:
    if rank > _MAX_RANK:
        raise ExpressionError(f"it has {rank} dimensions; the maximum is {_MAX_RANK}")


def broadcast_inner_dims(terms: Sequence[Term]) -> Dims:
    dims = []
    for sizes in zip_longest(*(split_shape(term.column_type)[1][::-1] for term in terms), fillvalue=1):
        if len(distinct_sizes := set(sizes) - {1}) > 1:
            raise _make_broadcast_error(terms)
        dims.append(max(distinct_sizes, default=1))
    return tuple(dims[::-1])


def _make_broadcast_error(terms: Sequence[Term]) -> ExpressionError:
    shapes = dict.fromkeys(format_shape(term.shape) for term in terms)
    return ExpressionError(f"the shapes {' and '.join(shapes)} do not broadcast together")


def apply_elementwise(function: Callable[..., LeafColumn], dtype: str, *terms: Term, dims: Dims | None = None) -> Term:
    """Returns a term that calls `function(context, *leaves)` with broadcastable leaves of equal rank.

    `dims` is the inner shape of the result, if it differs from that of the operands.
    """
    require_dense(*terms)
    operand_dims = broadcast_inner_dims(terms)
    result_dims = operand_dims if dims is None else dims
    require_rank(len(result_dims))
    nested_terms = [term for term in terms if term.physical_layout is not PhysicalLayout.FIXED]
    nested_type = nested_terms[0].column_type if nested_terms else ColumnType(dtype)
    outer = split_shape(nested_type)[0]
    for term in nested_terms:
        term_outer, term_inner = split_shape(term.column_type)
        if term_outer != outer or term.column_type.layout != nested_type.layout or len(term_inner) != len(operand_dims):
            raise _make_broadcast_error(terms)
        if term.physical_layout is PhysicalLayout.VARIABLE_SHAPE and not all(term_inner):
            raise ExpressionError(f"{term.column_type} has no values to compute with")
    if outer is None and result_dims:
        raise ExpressionError(f"the rank of {nested_type} is unknown; reshape it first")
    column_type = ColumnType(dtype, None if outer is None else (*outer, *result_dims), nested_type.layout)
    # Intermediate arrays may have the operands' broadcast shape, even if the result is smaller.
    item_bytes = max(get_min_row_bytes(ColumnType(dtype, result_dims)), math.prod(operand_dims))
    # A constant of fixed shape stays one row, and broadcasts.
    is_per_row_flags = [term.constant is None or term in nested_terms for term in terms]
    is_per_row_flags[0] |= not any(is_per_row_flags)

    def evaluate(context: EvaluationContext) -> Column:
        columns = [
            term.evaluate(context) if is_per_row else term.constant
            for term, is_per_row in zip(terms, is_per_row_flags, strict=True)
        ]
        nestings = [
            _Nesting(column, term.column_type)
            for column, term in zip(columns, terms, strict=True)
            if term.physical_layout is not PhysicalLayout.FIXED and column
        ]
        for nesting in nestings[1:]:
            nestings[0].require_equal_sizes(nesting)
        context.check_size(item_bytes * (len(nestings[0].leaf) if nestings else context.block.row_count))
        leaves, remaining_nestings = [], iter(nestings)
        for term, column, is_per_row in zip(terms, columns, is_per_row_flags, strict=True):
            assert column is not None
            leaf = as_leaf(column) if term.physical_layout is PhysicalLayout.FIXED else next(remaining_nestings).leaf
            if nestings and is_per_row and term.physical_layout is PhysicalLayout.FIXED:
                context.check_size(len(nestings[0].leaf) * get_min_row_bytes(term.column_type))
                leaf = leaf.take(nestings[0].get_row_indices())
            count, *term_inner = leaf.shape
            leaves.append(leaf.reshape(count, *[1] * (len(operand_dims) - len(term_inner)), *term_inner))
        result = function(context, *leaves)
        return nestings[0].wrap_leaf(result) if nestings else result

    return make_term(column_type, evaluate, *terms)


def apply_numeric(function: Callable[..., Array], dtype: str, *terms: Term) -> Term:
    """Like `apply_elementwise`, for a function of arrays."""
    return apply_elementwise(
        lambda _, *leaves: NumericColumn(function(*map(get_numeric_values, leaves))), dtype, *terms
    )


class _Nesting:
    """A LIST or VARIABLE_SHAPE column, decomposed into its leaf and the enclosing offsets and dimensions."""

    def __init__(self, column: Column, column_type: ColumnType) -> None:
        self._offset_levels: list[Int64Array] = []
        self._outer_dims: ListColumn | None = None
        while isinstance(column, ListColumn):
            self._offset_levels.append(column.offsets)
            column = column.items
        if isinstance(column, TensorColumn):
            (self._outer_dims, values), (outer, inner) = column.components, split_shape(column_type)
            if outer is not None:
                self._outer_dims = make_uniform_lists(
                    get_numeric_values(self._outer_dims.items).reshape(len(column), -1)[:, : len(outer)]
                )
            self._offset_levels.append(values.offsets // math.prod(inner))
            column = as_leaf(values.items).reshape(int(self._offset_levels[0][-1]), *inner)
        self.leaf = as_leaf(column)

    def _get_sizes(self) -> list[Array]:
        return (
            [np.diff(offsets) for offsets in self._offset_levels]
            if self._outer_dims is None
            else self._outer_dims.get_buffers()
        )

    def require_equal_sizes(self, other: _Nesting) -> None:
        for sizes, other_sizes in zip(self._get_sizes(), other._get_sizes(), strict=True):
            if not np.array_equal(sizes, other_sizes):
                raise ExpressionError(
                    f"the sizes {sizes[:8].tolist()} and {other_sizes[:8].tolist()} differ; they must be equal"
                )

    def get_row_indices(self) -> Int64Array:
        """Returns the index of the column's row that contains each of the leaf's rows."""
        offsets = self._offset_levels[0]
        for level in self._offset_levels[1:]:
            offsets = level[offsets]
        return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))

    def wrap_leaf(self, leaf: LeafColumn) -> Column:
        if self._outer_dims is not None:
            dims, (count, *inner) = self._outer_dims, leaf.shape
            if inner:
                outer = get_numeric_values(dims.items).reshape(len(dims), -1)
                dims = make_uniform_lists(np.column_stack([outer, np.tile(inner, (len(dims), 1))]))
            return TensorColumn(
                dims, ListColumn(self._offset_levels[0] * math.prod(inner), leaf.reshape(count * math.prod(inner)))
            )
        column: Column = leaf
        for offsets in reversed(self._offset_levels):
            column = ListColumn(offsets, column)
        return column
