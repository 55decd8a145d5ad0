"""Restores a block from the flat buffers of its columns, as exports receive them and caches store them."""

import itertools
from collections.abc import Iterator

import numpy as np

from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import column_from_buffers
from feedline_server.kernels.jit import ByteArray


def block_from_buffers(schema: Schema, row_count: int, buffers: Iterator[ByteArray]) -> Block:
    """Consumes only the buffers of the columns of `schema`."""
    return Block(
        row_count, {name: column_from_buffers(column_type, row_count, buffers) for name, column_type in schema.items()}
    )


def create_empty_block(schema: Schema) -> Block:
    """Returns a block that has the columns of `schema` and no rows."""
    return block_from_buffers(schema, 0, itertools.repeat(np.empty(0, np.uint8)))
