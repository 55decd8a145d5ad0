"""Subscripts: indices, slices and masks."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, Array, ColumnType, PhysicalLayout
from feedline_server.columnar.columns import (
    Column,
    ListColumn,
    NumericColumn,
    TensorColumn,
    concat_columns,
    get_numeric_values,
    make_uniform_lists,
)
from feedline_server.columnar.layout import LeafColumn, as_leaf, from_tensor_components, rearrange_leaf, to_list_column
from feedline_server.expressions import strings
from feedline_server.expressions.broadcasting import apply_elementwise, require_dense, require_rank
from feedline_server.expressions.dtypes import cast_term
from feedline_server.expressions.terms import (
    EvaluationContext,
    ExpressionError,
    Term,
    get_constant_integer,
    make_term,
    require_dtype,
)
from feedline_server.kernels.jit import Int64Array

#: Greater than any length, but adding a length to it cannot overflow.
_MAX_INDEX = 2**60


class Slice(NamedTuple):
    start: Term | None = None
    stop: Term | None = None
    step: Term | None = None


type IndexKey = Term | Slice | EllipsisType | None


def apply_subscript(x: Term, keys: Sequence[IndexKey]) -> Term:
    require_dense(x)
    if x.is_scalar and x.dtype in BINARY_DTYPES:
        key = _to_numpy_key(keys[0]) if len(keys) == 1 else None
        if not isinstance(key, slice) or key.step not in (None, 1):
            raise ExpressionError("a string takes one slice without a step, such as [:3]")
        return strings.slice_string(x, key.start, key.stop)
    if x.shape is None:
        raise ExpressionError(f"the rank of {x.column_type} is unknown; reshape it first")
    if len(keys) == 1 and x.shape and x.physical_layout is not PhysicalLayout.VARIABLE_SHAPE:
        (single_key,) = keys
        if isinstance(single_key, Term) and single_key.dtype == "bool":
            return _filter_by_mask(x, single_key)
        if isinstance(single_key, Term) and (single_key.constant is None or not single_key.is_scalar):
            return _take_by_index(x, single_key)
        if isinstance(single_key, Slice) and any(bound and bound.constant is None for bound in single_key[:2]):
            return _slice_per_row(x, single_key)
    numpy_keys = _expand_ellipsis([_to_numpy_key(key) for key in keys], len(x.shape))
    column_type = _infer_indexed_type(x.column_type, numpy_keys)
    require_rank(len(column_type.shape or ()))
    return make_term(column_type, lambda context: _index_column(x.evaluate(context), x.column_type, numpy_keys), x)


def _to_numpy_key(key: IndexKey) -> Any:
    """Converts a constant key to an int, a slice, None or an ellipsis."""
    if isinstance(key, Slice):
        start, stop, step = (None if bound is None else _to_numpy_key(bound) for bound in key)
        if step == 0:
            raise ExpressionError("a slice's step must not be zero")
        return slice(start, stop, step)
    return max(-_MAX_INDEX, min(get_constant_integer(key, "this index"), _MAX_INDEX)) if isinstance(key, Term) else key


def _expand_ellipsis(keys: list[Any], rank: int) -> list[Any]:
    """Returns a key for every axis."""
    indexed_rank = sum(key is not None and key is not ... for key in keys)
    if indexed_rank > rank or keys.count(...) > 1:
        raise ExpressionError(f"there are too many indices for {rank} dimensions")
    ellipsis_index = keys.index(...) if ... in keys else len(keys)
    return [*keys[:ellipsis_index], *[slice(None)] * (rank - indexed_rank), *keys[ellipsis_index + 1 :]]


def _infer_indexed_type(column_type: ColumnType, keys: list[Any]) -> ColumnType:
    if column_type.physical_layout is PhysicalLayout.LIST:
        if keys[0] is None:
            raise ExpressionError("a new axis cannot precede a list's first axis; use reshape")
        item = _infer_indexed_type(column_type.item_type, keys[1:])
        return item.with_leading_dim(None) if isinstance(keys[0], slice) else item
    shape: list[int | None] = []
    sizes = iter(column_type.shape or ())
    for key in keys:
        size = 1 if key is None else next(sizes)
        if not isinstance(key, int):
            shape.append(None if size is None else len(range(size)[key or slice(None)]))
        elif size is not None:
            _normalize_indices(np.array([key]), np.array([size], object))
    return ColumnType(column_type.dtype, tuple(shape))


def _index_column(column: Column, column_type: ColumnType, keys: list[Any]) -> Column:
    if all(key == slice(None) for key in keys):
        return column
    if isinstance(column, TensorColumn):
        return _index_tensors(column, column_type, keys)
    if not isinstance(column, ListColumn):
        return rearrange_leaf(as_leaf(column), lambda array: array[:, *keys])
    key, *rest = keys
    if isinstance(key, int):
        return _index_column(
            column.items.take(column.offsets[:-1] + _normalize_indices(key, column.counts)), column_type.item_type, rest
        )
    column = _slice_lists(column, key.start, key.stop, key.step or 1)
    return ListColumn(column.offsets, _index_column(column.items, column_type.item_type, rest))


def _index_tensors(column: TensorColumn, column_type: ColumnType, keys: list[Any]) -> Column:
    """Loops over the rows: those with several unknown dimensions are images or batches, so they are few and large."""
    dims, values = column.components
    tensors = []
    for row, shape in enumerate(get_numeric_values(dims.items).reshape(len(dims), -1).tolist()):
        _infer_indexed_type(ColumnType(column_type.dtype, tuple(shape)), keys)
        element = as_leaf(values.slice(row, row + 1).items).reshape(1, *shape)
        tensors.append(rearrange_leaf(element, lambda array: array[:, *keys]))
    shapes = np.array([tensor.shape[1:] for tensor in tensors], np.int64)
    flat = ListColumn.from_counts(shapes.prod(axis=1), concat_columns([tensor.reshape(-1) for tensor in tensors]))
    return from_tensor_components(_infer_indexed_type(column_type, keys), make_uniform_lists(shapes), flat)


def _normalize_indices(indices: Array | int, sizes: Array | int) -> Int64Array:
    """Resolves negative indices. Raises ExpressionError for one that is out of range."""
    indices, sizes = np.broadcast_arrays(indices, sizes)
    if (is_out_of_range := (indices >= sizes) | (indices < -sizes)).any():
        raise ExpressionError(
            f"index {indices[is_out_of_range][0]} is out of range for length {sizes[is_out_of_range][0]}"
        )
    return np.where(indices < 0, indices + sizes, indices)


def _slice_lists(lists: ListColumn, start: Array | int | None, stop: Array | int | None, step: int) -> ListColumn:
    """Slices each list by Python's rules."""
    sizes, min_index = lists.counts, -(step < 0)
    bounds = (-_MAX_INDEX, _MAX_INDEX) if step > 0 else (_MAX_INDEX, -_MAX_INDEX)
    first, last = (
        np.clip(bound + sizes * (bound < 0), min_index, sizes + min_index)
        for bound in (bounds[0] if start is None else start, bounds[1] if stop is None else stop)
    )
    counts, starts = np.maximum(-((first - last) // step), 0), lists.offsets[:-1] + np.maximum(first, 0)
    if step == 1:
        return ListColumn.from_counts(counts, lists.items.take_ranges(starts, counts))
    offsets = lengths_to_offsets(counts)
    item_indices = np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)
    return ListColumn(offsets, lists.items.take(np.repeat(starts, counts) + item_indices * step))


def _cast_index(term: Term) -> Term:
    require_dtype(INTEGER_DTYPES, term)
    return cast_term(term, "int64")


def _slice_per_row(x: Term, key: Slice) -> Term:
    """A slice whose bounds differ from row to row."""
    bounds = [None if bound is None else _cast_index(bound) for bound in key[:2]]
    if not all(bound.is_scalar for bound in bounds if bound):
        raise ExpressionError("each bound of a slice must be a scalar integer")
    step = _to_numpy_key(Slice(step=key.step)).step or 1

    def evaluate(context: EvaluationContext) -> Column:
        start, stop = (None if bound is None else get_numeric_values(bound.evaluate(context)) for bound in bounds)
        return _slice_lists(to_list_column(x.evaluate(context), x.column_type), start, stop, step)

    return make_term(x.column_type.item_type.with_leading_dim(None), evaluate, x, *filter(None, bounds))


def _take_by_index(x: Term, index: Term) -> Term:
    index, table = _cast_index(index), x.constant

    def take_from_constant(_: EvaluationContext, leaf: NumericColumn) -> LeafColumn:
        assert table is not None
        return as_leaf(to_list_column(table, x.column_type).items).take(
            _normalize_indices(leaf.values, x.column_type.dims[0])
        )

    def take_from_row(context: EvaluationContext) -> Column:
        lists = to_list_column(x.evaluate(context), x.column_type)
        return lists.items.take(
            lists.offsets[:-1] + _normalize_indices(get_numeric_values(index.evaluate(context)), lists.counts)
        )

    if table is not None and x.physical_layout is PhysicalLayout.FIXED and len(x.column_type.dims) == 1:
        return apply_elementwise(take_from_constant, x.dtype, index)
    if not index.is_scalar:
        raise ExpressionError(f"an index of {index.column_type} can only index a constant list")
    return make_term(x.column_type.item_type, take_from_row, x, index)


def _filter_by_mask(x: Term, mask: Term) -> Term:
    if mask.physical_layout not in (PhysicalLayout.FIXED, PhysicalLayout.LIST) or len(mask.shape or ()) != 1:
        raise ExpressionError(f"a mask must have one dimension, unlike {mask.column_type}")

    def evaluate(context: EvaluationContext) -> Column:
        lists, flags = (
            to_list_column(x.evaluate(context), x.column_type),
            to_list_column(mask.evaluate(context), mask.column_type),
        )
        if len(mismatches := np.flatnonzero(lists.counts != flags.counts)):
            raise ExpressionError(
                f"the mask has {flags.counts[mismatches[0]]} values for a list of {lists.counts[mismatches[0]]}"
            )
        selected_indices = np.flatnonzero(get_numeric_values(flags.items))
        return ListColumn(np.searchsorted(selected_indices, lists.offsets), lists.items.take(selected_indices))

    return make_term(x.column_type.item_type.with_leading_dim(None), evaluate, x, mask)
