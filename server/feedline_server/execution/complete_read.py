"""Reads rows from a cursor for a caller that cannot use a partial result."""

from collections.abc import Callable

import numpy as np

from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.execution.cursor import Cursor, time_slice
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.task_context import get_context


def call_in_time_slice[T](read: Callable[..., T], *arguments: object) -> T:
    """Calls a scan or a reader so that it reads little more than it needs. Raises if the call is cancelled."""
    get_context().group.raise_if_interrupted()
    with time_slice():
        return read(*arguments)


def take_all(cursor: Cursor, indices: Int64Array) -> Block:
    """Returns the rows at the ascending `indices`, up to the cursor's end. It stops if its call is cancelled."""
    blocks = []
    while len(indices) and not cursor.is_past_end(int(indices[0])):
        blocks.append(call_in_time_slice(cursor.take, indices))
        indices = indices[blocks[-1].row_count :]
    return concat_blocks(blocks)


def take_row(cursor: Cursor, index: int) -> Block:
    """Returns row `index`, or no row if the cursor ends before it."""
    return take_all(cursor, np.array([index]))
