"""Converts blocks to Arrow record batches in the stored layout of an export."""

import numpy as np
import pyarrow as pa

from feedline.schema import ColumnType, Schema
from feedline_server.columnar.arrow_arrays import to_arrow
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn, TensorColumn
from feedline_server.columnar.layout import as_leaf, to_tensor_column
from feedline_server.formats.export.layout import get_stored_columns, is_decomposed


def to_record_batch(block: Block, schema: Schema) -> pa.RecordBatch:
    arrays: dict[str, pa.Array] = {}
    for name, column_type in schema.items():
        column = block.columns[name]
        if is_decomposed(column_type):
            tensor = column if isinstance(column, TensorColumn) else to_tensor_column(column, column_type)
            stored = [
                *map(
                    _to_arrow_array,
                    tensor.components,
                    ColumnType(column_type.dtype, None, column_type.layout).child_types,
                    strict=True,
                )
            ]
        else:
            stored = [_to_arrow_array(column, column_type)]
        arrays.update(zip(get_stored_columns(name, column_type), stored, strict=True))
    return pa.record_batch(arrays)


def _to_arrow_array(column: Column, column_type: ColumnType) -> pa.Array:
    if isinstance(column, ListColumn):
        return pa.LargeListArray.from_arrays(column.offsets, _to_arrow_array(column.items, column_type.item_type))
    leaf, dims = as_leaf(column), column_type.dims
    if isinstance(leaf, NumericColumn) and column_type.dtype == "bfloat16":
        leaf = NumericColumn(leaf.values.astype(np.float32))
    elif isinstance(leaf, NumericColumn) and leaf.values.dtype.kind == "c":
        leaf, dims = NumericColumn(leaf.values.ravel().view(leaf.values.real.dtype)), (*dims, 2)
    array = to_arrow(leaf, column_type.dtype)
    for size in reversed(dims):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
