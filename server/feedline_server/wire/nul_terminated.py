"""Encodes short strings with a NUL after each, which a client decodes with a single `split`."""

import numpy as np

from feedline.schema import BINARY_DTYPES, Array, Schema
from feedline_server.columnar.binary_concat_buffer import BinaryConcatBuffer
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.columnar.layout import LeafColumn, map_leaf
from feedline_server.columnar.lazy_buffer import LazyBuffer

#: The mean length up to which searching for terminators is cheaper than slicing by lengths.
_MAX_MEAN_LENGTH = 48


class _NulTerminatedColumn(BinaryColumn):
    """A column that is only encoded. If a value contains a NUL, its buffers have no terminators."""

    __slots__ = ()

    def get_lazy_buffers(self) -> list[Array | LazyBuffer]:
        data = BinaryConcatBuffer(self.chunks, self.lengths, nul_terminated=True).materialize()
        has_embedded_nul = np.count_nonzero(data) + self.lengths.size != len(data)
        return super().get_lazy_buffers() if has_embedded_nul else [self.lengths.ravel(), data]


def with_nul_terminated_strings(block: Block, schema: Schema) -> Block:
    """Returns `block` with its columns of short strings marked for this encoding. Pass it only to `encode_frame`."""
    names = [name for name, column_type in schema.items() if column_type.dtype in BINARY_DTYPES and block.row_count]
    return block.with_columns({name: map_leaf(block.columns[name], _mark_short_strings) for name in names})


def _mark_short_strings(leaf: LeafColumn) -> LeafColumn:
    assert isinstance(leaf, BinaryColumn)
    is_short = leaf.lengths.sum() < _MAX_MEAN_LENGTH * leaf.lengths.size
    return _NulTerminatedColumn.from_chunks(leaf.chunks, leaf.lengths) if is_short else leaf
