"""Writes blocks to one memory-mapped file, for random access to data that can only be decoded sequentially.

The files are anonymous, so they disappear however the server exits, and no other process can truncate them.
"""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import BinaryIO

import numpy as np

from feedline._wire.frames import align_size, split_buffers
from feedline.schema import Schema
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import column_from_buffers
from feedline_server.kernels.memory import as_bytes


def write_spill_file(
    blocks: Iterable[Block], schema: Schema, directory: str | None, reserve_bytes: Callable[[int], None]
) -> Block:
    """Returns the concatenation of `blocks`, of which there must be at least one, as a view of a file in `directory`.

    `reserve_bytes` is called with the size of each block before it is written. Raises OSError if a write fails.
    """
    with tempfile.TemporaryFile(dir=directory) as block_file, tempfile.TemporaryFile(dir=directory) as buffer_file:
        row_count, sizes_by_block = 0, []
        for block in blocks:
            buffers = [buffer for name in schema for buffer in block.columns[name].get_buffers()]
            row_count += block.row_count
            reserve_bytes(sum(buffer.nbytes for buffer in buffers))
            sizes_by_block.append([block_file.write(as_bytes(buffer).data) for buffer in buffers])
        buffer_sizes = _regroup_by_buffer(block_file, buffer_file, sizes_by_block)
        data = np.frombuffer(mmap.mmap(buffer_file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    views = split_buffers(data, buffer_sizes)
    columns = {name: column_from_buffers(column_type, row_count, views) for name, column_type in schema.items()}
    return Block.from_table(row_count, columns)


def _regroup_by_buffer(block_file: BinaryIO, buffer_file: BinaryIO, sizes_by_block: list[list[int]]) -> list[int]:
    """Copies the data so that each buffer is contiguous, and returns the buffers' sizes.

    It copies backwards and truncates `block_file` after each block, so the data is on disk only once.
    """
    buffer_sizes: list[int] = np.sum(sizes_by_block, axis=0).tolist()
    starts = np.cumsum([0, *map(align_size, buffer_sizes)])
    offsets = (starts[:-1] + buffer_sizes).tolist()
    buffer_file.truncate(int(starts[-1]) + 1)
    for sizes in reversed(sizes_by_block):
        block_offset = block_file.seek(-sum(sizes), os.SEEK_END)
        for index, size in enumerate(sizes):
            offsets[index] -= size
            buffer_file.seek(offsets[index])
            buffer_file.write(block_file.read(size))
        block_file.truncate(block_offset)
    buffer_file.flush()
    return buffer_sizes
