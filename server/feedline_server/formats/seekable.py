"""Random access to files in which any row can be read directly. Each file is one split."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Schema
from feedline_server.columnar.block import Block, gather_from_chunks
from feedline_server.columnar.schema_merge import conform_block, merge_schemas
from feedline_server.formats.base import RandomAccessReader
from feedline_server.fs.file import File
from feedline_server.kernels.jit import Int64Array


class SeekableFile(Protocol):
    file: File
    schema: Schema
    row_count: int
    row_bytes: int

    def take(self, indices: Int64Array) -> Block: ...


class SeekableReader[F: SeekableFile](RandomAccessReader):
    def __init__(self, files: Mapping[int, F]) -> None:
        """`files` is keyed by file index."""
        first, *others = self._files = [*files.values()]
        self.schema = first.schema
        for other in others:
            self.schema = merge_schemas(self.schema, other.schema, first.file.path, other.file.path)
        self.split_row_counts = np.array([file.row_count for file in self._files])
        self.split_file_indices = np.array([*files])
        self.row_bytes = max(file.row_bytes for file in self._files)
        self._offsets = lengths_to_offsets(self.split_row_counts)

    def take(self, indices: Int64Array) -> Block:
        return gather_from_chunks(self._offsets, indices, self._take_from_split)

    def _take_from_split(self, split_index: int, indices: Int64Array) -> Block:
        file = self._files[split_index]
        return conform_block(file.take(indices), file.schema, self.schema)
