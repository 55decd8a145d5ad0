"""Batches in which rows of unequal shape are padded to the largest."""

import math
from collections.abc import Mapping

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, Array, ColumnType, PhysicalLayout, Schema, to_numpy_dtype
from feedline.v1.operators_pb2 import Pad
from feedline_server.columnar.block import Block
from feedline_server.columnar.column_group import ColumnGroup
from feedline_server.columnar.column_map import UNGROUPED, GroupedColumns
from feedline_server.columnar.columns import (
    BinaryColumn,
    Column,
    ListColumn,
    NumericColumn,
    TensorColumn,
    get_min_row_bytes,
    get_numeric_values,
)
from feedline_server.columnar.layout import LeafColumn, as_leaf, from_tensor_components, to_tensor_column
from feedline_server.columnar.stack import make_shape_error, prepend_batch_sizes, stack_column
from feedline_server.common.settings import Settings
from feedline_server.common.validation import require_at_least, require_column
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, kernel
from feedline_server.kernels.memory import as_bytes, copy_bytes


class BatchPadder:
    """Stacks rows of `schema` into batches. It pads the columns in `pads`, and adds a column of their sizes."""

    def __init__(self, pads: Mapping[str, Pad], schema: Schema, settings: Settings) -> None:
        for name in sorted(pads.keys() - {"*"}):
            require_column(name, schema)
        self._padders = {
            name: _ColumnPadder(name, column_type, pads[name if name in pads else "*"], name in pads, settings)
            for name, column_type in schema.items()
            if name in pads or ("*" in pads and is_padded_by_wildcard(column_type))
        }
        self._padders_by_sizes_name = {padder.sizes_name: padder for padder in self._padders.values()}
        for name in sorted(self._padders_by_sizes_name.keys() & schema.keys()):
            raise InvalidArgumentError(f"padding adds a column {name!r}, which the input already has; rename that one")
        #: The minimum size of a row's padded columns.
        self.min_row_bytes = sum(get_min_row_bytes(padder.row_type) for padder in self._padders.values())

    def get_batch_schema(self, schema: Schema, batch_size: int | None) -> Schema:
        """`schema` may have more columns than the constructor's. Those are not padded."""
        batch_schema = {}
        for name, column_type in schema.items():
            if padder := self._padders.get(name):
                batch_schema[name] = padder.get_batch_type(batch_size)
                batch_schema[padder.sizes_name] = padder.sizes_type.with_leading_dim(batch_size)
            else:
                batch_schema[name] = column_type.with_leading_dim(batch_size)
        return batch_schema

    def stack_rows(self, block: Block, batch_sizes: Int64Array, schema: Schema) -> Block:
        """Returns a block of batches. `schema` is all or part of the result of `get_batch_schema`."""
        batch_offsets, columns = lengths_to_offsets(batch_sizes), block.columns
        provenance = block.merge_provenance(batch_offsets)
        group = columns.group if isinstance(columns, GroupedColumns) else None
        if isinstance(columns, GroupedColumns) and isinstance(group, ColumnGroup) and group.row_ids.ndim == 1:
            member_indices = {name: columns.member_indices.get(name, UNGROUPED) for name in schema}
            ungrouped_schema = {name: schema[name] for name, index in member_indices.items() if index == UNGROUPED}
            if name := next((name for name in schema if name not in ungrouped_schema), None):
                stacked_group = stack_column(name, group, batch_offsets, schema[name])
                ungrouped = self._stack_columns(block, batch_offsets, ungrouped_schema)
                return Block(
                    len(batch_sizes), GroupedColumns(member_indices, stacked_group, ungrouped), None, provenance
                )
        return Block(len(batch_sizes), self._stack_columns(block, batch_offsets, schema), None, provenance)

    def _stack_columns(self, block: Block, batch_offsets: Int64Array, schema: Schema) -> dict[str, Column]:
        columns = {}
        for name, batch_type in schema.items():
            if padder := self._padders.get(name):
                columns[name] = padder.pad_and_stack(block.columns[name], batch_offsets, batch_type)
            elif padder := self._padders_by_sizes_name.get(name):
                sizes = padder.get_sizes(block.columns[padder.name])
                columns[name] = stack_column(name, sizes, batch_offsets, batch_type)
            else:
                columns[name] = stack_column(name, block.columns[name], batch_offsets, batch_type)
        return columns


def is_padded_by_wildcard(column_type: ColumnType) -> bool:
    return _has_variable_shape(column_type) and column_type.layout != "ragged"


def _has_variable_shape(column_type: ColumnType) -> bool:
    return column_type.shape is None or None in column_type.shape


class _ColumnPadder:
    """Pads one column. Unless `is_named`, `pad` is the wildcard's, whose length applies only to lists."""

    def __init__(self, name: str, column_type: ColumnType, pad: Pad, is_named: bool, settings: Settings) -> None:
        self.name, self._type, self._settings = name, column_type, settings
        shape, layout, description = column_type.shape, column_type.layout, f"column {name!r} is {column_type}"
        if layout == "ragged":
            raise InvalidArgumentError(f"{description}; lists of lists cannot be padded, so remove it from pad")
        if not _has_variable_shape(column_type) and (not shape or layout == "sparse"):
            raise InvalidArgumentError(f"{description}, which has nothing to pad; remove it from pad")
        self._is_list = (
            layout == "dense" and bool(shape) and column_type.physical_layout is not PhysicalLayout.VARIABLE_SHAPE
        )
        self._length = pad.length if pad.HasField("length") and (is_named or self._is_list) else None
        self.row_type = column_type
        if self._length is not None:
            require_at_least(1, f"the length to pad {name!r} to", self._length)
            if not self._is_list:
                raise InvalidArgumentError(f"{description}; only a list can be padded to a given length")
            self.row_type = column_type.item_type.with_leading_dim(self._length)
        self.sizes_name = f"{name}_length" if self._is_list else f"{name}_shape"
        self.sizes_type = ColumnType("int64", () if self._is_list else (None if shape is None else len(shape),))
        self._fill_value = None if layout == "sparse" else _parse_fill_value(name, column_type.dtype, pad)

    def get_batch_type(self, batch_size: int | None) -> ColumnType:
        shape = self.row_type.shape
        return self._type.with_shape(None if shape is None else (batch_size, *shape), self._type.layout)

    def get_sizes(self, column: Column) -> Column:
        """Returns each row's length or shape before padding."""
        dims = to_tensor_column(column, self._type).components[0]
        if self._is_list:
            return NumericColumn(get_numeric_values(dims.items)[dims.offsets[:-1]])
        return dims if self._type.shape is None else as_leaf(dims.items).reshape(len(dims), len(self._type.shape))

    def pad_and_stack(self, column: Column, batch_offsets: Int64Array, batch_type: ColumnType) -> Column:
        dims, values, *coordinates = to_tensor_column(column, self._type).components
        batch_sizes, max_shapes = np.diff(batch_offsets), self._compute_padded_shapes(dims, batch_offsets)
        padded_dims = max_shapes.take(np.repeat(np.arange(len(batch_sizes)), batch_sizes))
        if self._fill_value is None:
            return stack_column(self.name, TensorColumn(padded_dims, values, *coordinates), batch_offsets, batch_type)
        batch_dims = prepend_batch_sizes(max_shapes, batch_sizes)
        value_counts = np.multiply.reduceat(_flatten_dims(batch_dims).astype(np.float64), batch_dims.offsets[:-1])
        batch_bytes = int(value_counts.max()) * get_min_row_bytes(ColumnType(self._type.dtype))
        self._settings.enforce_limit("max_element_bytes", batch_bytes, f"padded, a batch of column {self.name!r} takes")

        def pad_array(source: Array, fill_value: Array | int) -> Array:
            out = np.full(int(value_counts.sum()), fill_value, source.dtype)
            flat_dims, flat_padded_dims = _flatten_dims(dims), _flatten_dims(padded_dims)
            _copy_into_padded(as_bytes(source), dims.offsets, flat_dims, flat_padded_dims, out.itemsize, as_bytes(out))
            return out

        items: LeafColumn = as_leaf(values.items)
        if isinstance(items, NumericColumn):
            items = NumericColumn(pad_array(items.values, self._fill_value))
        else:
            items = BinaryColumn.concat([items, BinaryColumn.from_values([self._fill_value.tobytes()])])
            starts, lengths = (pad_array(array[:-1], array[-1]) for array in (items.starts, items.lengths))
            items = BinaryColumn(starts, lengths, items.data)
        batch_values = ListColumn.from_counts(value_counts.astype(np.int64), items)
        return from_tensor_components(batch_type, batch_dims, batch_values)

    def _compute_padded_shapes(self, dims: ListColumn, batch_offsets: Int64Array) -> ListColumn:
        """Returns, for each batch, the shape that its rows are padded to."""
        first_shapes = dims.take(batch_offsets[:-1])
        if len(mismatches := np.flatnonzero(dims.counts != np.repeat(first_shapes.counts, np.diff(batch_offsets)))):
            raise make_shape_error(self.name, dims, mismatches[0], "padding needs equal ranks")
        max_dims = _compute_max_dims(batch_offsets, dims.offsets, _flatten_dims(dims), first_shapes.offsets)
        if self._length is not None:
            if (max_length := int(max_dims[first_shapes.offsets[:-1]].max())) > self._length:
                raise InvalidArgumentError(
                    f"column {self.name!r} has a list of {max_length:,}, longer than the {self._length:,} to pad to; "
                    f"truncate text with tokenize(max_length={self._length}), which keeps the special tokens, and "
                    f"lists without special tokens with map and a slice such as [:{self._length}]"
                )
            max_dims[first_shapes.offsets[:-1]] = self._length
        return ListColumn(first_shapes.offsets, NumericColumn(max_dims))


def _flatten_dims(dims: ListColumn) -> Int64Array:
    return np.ascontiguousarray(get_numeric_values(dims.items))


def _parse_fill_value(name: str, dtype: str, pad: Pad) -> Array:
    """Returns the value to pad with. For strings it is the bytes, and 0 means the empty string."""
    value = getattr(pad, pad.WhichOneof("fill") or "value")
    if dtype in BINARY_DTYPES and (isinstance(value, str) or value == 0):
        return np.frombuffer(pad.text.encode(), np.uint8)
    if dtype not in BINARY_DTYPES and not isinstance(value, str):
        with np.errstate(all="ignore"):
            converted = np.array(value).astype(to_numpy_dtype(dtype))
        is_integral = dtype in ("bool", *INTEGER_DTYPES)
        if converted.item() == value if is_integral else np.isfinite(converted) == math.isfinite(value):
            return converted
    raise InvalidArgumentError(
        f"column {name!r} is {dtype}, which cannot hold the pad value {value!r}; give it a separate value in pad"
    )


@kernel
def _compute_max_dims(
    batch_offsets: Int64Array, dim_offsets: Int64Array, dims: Int64Array, out_offsets: Int64Array
) -> Int64Array:
    out = np.zeros(out_offsets[-1], np.int64)
    for batch in range(len(batch_offsets) - 1):
        for row in range(batch_offsets[batch], batch_offsets[batch + 1]):
            for axis in range(dim_offsets[row + 1] - dim_offsets[row]):
                i = out_offsets[batch] + axis
                out[i] = max(out[i], dims[dim_offsets[row] + axis])
    return out


@kernel
def _copy_into_padded(
    source: ByteArray,
    dim_offsets: Int64Array,
    dims: Int64Array,
    padded_dims: Int64Array,
    item_size: int,
    out: OutByteArray,
) -> None:
    """Copies each row to the origin of a row of its padded shape."""
    source_offset = row_offset = 0
    for row in range(len(dim_offsets) - 1):
        # The trailing dimensions that need no padding, and the one before them, form one contiguous run.
        first_axis, last_axis, inner_bytes = dim_offsets[row], dim_offsets[row + 1] - 1, item_size
        while last_axis >= first_axis and dims[last_axis] == padded_dims[last_axis]:
            inner_bytes *= dims[last_axis]
            last_axis -= 1
        run_bytes = padded_run_bytes = inner_bytes
        if last_axis >= first_axis:
            run_bytes, padded_run_bytes = inner_bytes * dims[last_axis], inner_bytes * padded_dims[last_axis]
        run_count = padded_run_count = 1
        for axis in range(first_axis, last_axis):
            run_count, padded_run_count = run_count * dims[axis], padded_run_count * padded_dims[axis]
        for run in range(run_count if run_bytes else 0):
            out_offset, stride, quotient = row_offset, padded_run_bytes, run
            for axis in range(last_axis - 1, first_axis - 1, -1):
                out_offset += quotient % dims[axis] * stride
                quotient, stride = quotient // dims[axis], stride * padded_dims[axis]
            copy_bytes(source, source_offset, out, out_offset, run_bytes)
            source_offset += run_bytes
        row_offset += padded_run_count * padded_run_bytes
