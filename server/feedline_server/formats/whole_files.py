"""Reads each file as one row."""

import copy
from collections.abc import Set
from typing import Self

import numpy as np

from feedline.schema import ColumnType
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, Column, NumericColumn
from feedline_server.formats.base import FormatContext, RandomAccessReader
from feedline_server.kernels.jit import Int64Array

_COLUMN_TYPES = {"path": ColumnType("string"), "data": ColumnType("bytes"), "label": ColumnType("int64")}
#: An estimate of the size of a row without its data.
_METADATA_BYTES = 64


class WholeFileReader(RandomAccessReader):
    def __init__(self, context: FormatContext, labels: Int64Array | None) -> None:
        self._files, self._settings, self._labels = context.files, context.plan_context.settings, labels
        available = [name for name in _COLUMN_TYPES if name != "label" or labels is not None]
        self.schema = {name: _COLUMN_TYPES[name] for name in context.select_columns(available)}
        self._sizes = np.array(self._files.pins.sizes, np.int64)
        self.split_row_counts, self.split_file_indices = np.ones_like(self._sizes), np.arange(len(self._sizes))
        self.row_bytes = _METADATA_BYTES + (int(self._sizes.mean()) if "data" in self.schema else 0)

    def with_projection(self, columns: Set[str]) -> Self:
        """Without `data`, no file is read."""
        reader = copy.copy(self)
        reader.schema = {name: column_type for name, column_type in self.schema.items() if name in columns}
        reader.row_bytes = self.row_bytes if "data" in columns else _METADATA_BYTES
        return reader

    def take(self, indices: Int64Array) -> Block:
        return Block(len(indices), {name: self._read_column(name, indices) for name in self.schema})

    def _read_column(self, name: str, indices: Int64Array) -> Column:
        if name == "label" and self._labels is not None:
            return NumericColumn(self._labels[indices])
        if name == "path":
            return BinaryColumn.from_values([self._files.pins.names[index].encode() for index in indices.tolist()])
        sizes = self._sizes[indices]
        largest_path = self._files.get_path(int(indices[sizes.argmax()]))
        self._settings.enforce_limit("max_element_bytes", int(sizes.max()), f"{largest_path} takes")
        return self._files.read_ranges(indices, np.zeros_like(indices), sizes)
