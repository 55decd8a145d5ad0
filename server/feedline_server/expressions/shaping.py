"""stack, concatenate and reshape."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Array, ColumnType, PhysicalLayout, format_shape
from feedline_server.columnar.columns import (
    BinaryColumn,
    Column,
    ListColumn,
    NumericColumn,
    concat_columns,
    get_numeric_values,
    make_uniform_lists,
)
from feedline_server.columnar.layout import LeafColumn, as_leaf, flatten_rows, from_tensor_components, to_list_column
from feedline_server.expressions.broadcasting import (
    apply_elementwise,
    broadcast_inner_dims,
    require_dense,
    require_rank,
    split_shape,
)
from feedline_server.expressions.dtypes import cast_to_common_dtype
from feedline_server.expressions.terms import EvaluationContext, ExpressionError, Term, get_constant_integer, make_term


def _combine_leaves(leaves: Sequence[LeafColumn], combine: Callable[[list[Array]], Array]) -> LeafColumn:
    """Applies a NumPy function that only moves the values of several arrays, to numbers or strings."""
    if isinstance(leaves[0], NumericColumn):
        return NumericColumn(combine([get_numeric_values(leaf) for leaf in leaves]))
    candidates = concat_columns([leaf.reshape(-1) for leaf in leaves])
    assert isinstance(candidates, BinaryColumn)
    boundaries = np.cumsum([math.prod(leaf.shape) for leaf in leaves])[:-1]
    leaf_indices = zip(np.split(np.arange(len(candidates)), boundaries), leaves, strict=True)
    return candidates.take(combine([indices.reshape(leaf.shape) for indices, leaf in leaf_indices]))


def _resolve_axis(axis: Term | None, rank: int) -> int:
    index = get_constant_integer(axis, "axis") if axis else 0
    if not -rank <= index < rank:
        raise ExpressionError(f"axis is {index}, but the result has {rank} dimensions")
    return index % rank


def _prepare_operands(terms: Sequence[Term]) -> list[Term]:
    if not terms:
        raise ExpressionError("it needs at least one value")
    require_dense(*terms)
    return cast_to_common_dtype(*terms)


def stack(*terms: Term, axis: Term | None = None) -> Term:
    operands = _prepare_operands(terms)
    dims, outer_rank = (
        broadcast_inner_dims(operands),
        max(len(split_shape(term.column_type)[0] or ()) for term in operands),
    )
    axis_index = _resolve_axis(axis, outer_rank + len(dims) + 1) - outer_rank
    if axis_index < 0:
        raise ExpressionError("values of unknown length can only be stacked after that dimension; give axis=-1")

    def compute(_: EvaluationContext, *leaves: LeafColumn) -> LeafColumn:
        return _combine_leaves(leaves, lambda arrays: np.stack(np.broadcast_arrays(*arrays), axis_index + 1))

    return apply_elementwise(
        compute, operands[0].dtype, *operands, dims=(*dims[:axis_index], len(operands), *dims[axis_index:])
    )


def concatenate(*terms: Term, axis: Term | None = None) -> Term:
    """A scalar counts as a list of one."""
    operands = _prepare_operands(terms)
    shapes = [term.shape or (1,) for term in operands]
    axis_index, first = _resolve_axis(axis, len(shapes[0])), shapes[0]
    for term, shape in zip(operands, shapes, strict=True):
        if term.physical_layout is PhysicalLayout.VARIABLE_SHAPE or (
            axis_index and term.physical_layout is PhysicalLayout.LIST
        ):
            raise ExpressionError(
                f"{term.column_type} cannot be concatenated along axis {axis_index}; "
                "only a list's first axis may be unknown"
            )
        if len(shape) != len(first) or (*shape[:axis_index], *shape[axis_index + 1 :]) != (
            *first[:axis_index],
            *first[axis_index + 1 :],
        ):
            raise ExpressionError(
                f"the shapes {format_shape(first)} and {format_shape(shape)} differ outside axis {axis_index}"
            )

    def concat_fixed(context: EvaluationContext) -> Column:
        leaves = [
            as_leaf(term.evaluate(context)).reshape(context.block.row_count, *(term.column_type.dims or (1,)))
            for term in operands
        ]
        return _combine_leaves(leaves, lambda arrays: np.concatenate(arrays, axis_index + 1))

    def concat_lists(context: EvaluationContext) -> Column:
        lists, size = [], 0
        for term in operands:
            lists.append(to_list_column(term.evaluate(context), term.column_type))
            context.check_size(size := size + lists[-1].nbytes)
        item_starts = lengths_to_offsets(np.array([len(column.items) for column in lists]))[:-1]
        starts = np.column_stack([column.offsets[:-1] for column in lists]) + item_starts
        counts = np.column_stack([column.counts for column in lists])
        items = concat_columns([column.items for column in lists]).take_ranges(starts.ravel(), counts.ravel())
        return ListColumn.from_counts(counts.sum(axis=1), items)

    if lists := [term for term in operands if term.physical_layout is PhysicalLayout.LIST]:
        return make_term(lists[0].column_type.item_type.with_leading_dim(None), concat_lists, *operands)
    size = sum(shape[axis_index] or 0 for shape in shapes)
    return make_term(
        ColumnType(operands[0].dtype, (*first[:axis_index], size, *first[axis_index + 1 :])), concat_fixed, *operands
    )


def reshape(x: Term, *shape: Term) -> Term:
    require_dense(x)
    require_rank(len(shape))
    sizes = [get_constant_integer(term, "a dimension") for term in shape]
    known_size = math.prod(size for size in sizes if size != -1)
    if min(sizes, default=1) < -1 or sizes.count(-1) > 1 or not 0 < known_size < 2**62:
        raise ExpressionError(
            f"the shape is {sizes}; dimensions must be positive and of a possible size, and one may be -1"
        )

    def infer_sizes(counts: Array) -> Array:
        if (is_incompatible := counts % known_size != 0 if -1 in sizes else counts != known_size).any():
            raise ExpressionError(f"{counts[is_incompatible][0]:,} values cannot take the shape {sizes}")
        return counts // known_size

    def evaluate(context: EvaluationContext) -> Column:
        values = flatten_rows(x.evaluate(context))
        dims = np.where(np.array(sizes, np.int64) == -1, infer_sizes(values.counts)[:, None], np.array(sizes, np.int64))
        return from_tensor_components(column_type, make_uniform_lists(dims), values)

    inferred_size = (
        infer_sizes(np.array([math.prod(x.column_type.dims)], object))[0]
        if x.physical_layout is PhysicalLayout.FIXED
        else None
    )
    column_type = ColumnType(x.dtype, tuple(inferred_size if size == -1 else size for size in sizes))
    return make_term(column_type, evaluate, x)
