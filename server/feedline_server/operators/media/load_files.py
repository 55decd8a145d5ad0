"""The load_files operator."""

import functools
import os
from collections.abc import Set

import numpy as np

from feedline.errors import InvalidArgumentError, NotFoundError
from feedline.schema import ColumnType
from feedline.v1 import media_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.columnar.layout import LeafColumn, as_leaf, flatten_rows, map_leaf
from feedline_server.common.validation import get_choice, require_column
from feedline_server.execution.properties import PlanProperties
from feedline_server.fs.data_roots import join_path
from feedline_server.fs.file_set import FileSet
from feedline_server.fs.listing import find_named_files, get_absolute_path
from feedline_server.fs.pinning import check_files_for_resume
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.media.named_files import read_possible_values
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class LoadFiles(RowWiseNode[media_pb2.LoadFiles]):
    kind = "load_files"
    is_expensive = only_decodes = True

    def plan(self, context: PlanContext) -> PlanProperties:
        from feedline_server.columnar.hash_index import HashIndex

        spec, self._settings = self.spec, context.settings
        self._output, self._on_missing = spec.output or "data", get_choice(spec, "on_missing", ["error", "null"])
        require_column(spec.column, self.schema)
        if (column_type := self.schema[spec.column]).dtype != "string":
            raise InvalidArgumentError(f"column {spec.column!r} is {column_type}; it must hold paths as strings")
        if self._output != spec.column and self._output in self.schema:
            raise InvalidArgumentError(f"there is a column {self._output!r} already; give output= another name")
        self._files, pins = self._pin_files(context), context.pins
        #: The directory of relative paths, and the prefix of all pinned paths.
        self._directory, self._prefix = "".join(pins.base_directories), os.path.join(pins.base, "")
        self._name_index = HashIndex(BinaryColumn.from_values([name.encode() for name in pins.names]))
        self._sizes = np.array(pins.sizes, np.int64)
        return self.properties.replace(
            schema=self.schema | {self._output: ColumnType("bytes", column_type.shape, column_type.layout)},
            row_bytes=self.row_bytes + int(self._sizes.sum()) // max(len(self._sizes), 1),
        )

    def _pin_files(self, context: PlanContext) -> FileSet | None:
        """Returns None if no row names a file."""
        if context.pins.names or not context.is_new:
            return context.resolve_files([]) if context.pins.names else None
        directory = get_absolute_path(context.roots, self.spec.directory or ".")
        values: set[str | None] = set()
        for block in read_possible_values(self.input, self.spec.column, context):
            values.update(_to_strings(as_leaf(flatten_rows(block.columns[self.spec.column]).items)))
            context.settings.enforce_limit("max_files", len(values), "the number of files is at least")
        paths = sorted({join_path(directory, value) for value in values if value})
        listing = find_named_files(context.roots, paths, directory)
        missing = [path for path in paths if path not in listing.sizes]
        if missing and (self._on_missing == "error" or not listing.paths):
            hint = "" if missing[0].isascii() else " Its Unicode normalization (NFC or NFD) must equal the file name's."
            raise NotFoundError(
                f"{missing[0]!r} is not a file, and {len(missing):,} of the {len(paths):,} paths in column "
                f"{self.spec.column!r} are not.{hint} If the paths are relative to another directory, give "
                "directory=; otherwise give on_missing='null'"
            )
        if self._on_missing == "error" and not all(values):
            raise InvalidArgumentError(
                f"column {self.spec.column!r} has a missing or empty path; give on_missing='null', or filter such rows"
            )
        return context.pin_files(lambda: listing) if paths else None

    def get_canonical_spec(self) -> media_pb2.LoadFiles:
        """The directory is only the location of the data."""
        return media_pb2.LoadFiles(column=self.spec.column, output=self._output, on_missing=self._on_missing)

    @property
    def written_columns(self) -> Set[str]:
        return {self._output}

    @property
    def read_columns(self) -> Set[str]:
        return {self.spec.column}

    def check_resume(self) -> None:
        if self._files:
            check_files_for_resume(self._files)

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        return block.with_columns({self._output: map_leaf(block.columns[self.spec.column], self._read_files)})

    def _read_files(self, paths: LeafColumn) -> BinaryColumn:
        values = _to_strings(paths)
        to_path = functools.partial(join_path, self._directory)
        names = [to_path(value).removeprefix(self._prefix).encode() if value else None for value in values]
        file_indices = self._name_index.find_indices(BinaryColumn.from_values(names))
        is_found = file_indices >= 0
        if self._on_missing == "error" and not is_found.all():
            raise NotFoundError(f"{values[is_found.argmin()]!r} was not among the paths when the dataset was created")
        starts, lengths, data = np.zeros(len(values), np.int64), np.full(len(values), -1), np.empty(0, np.uint8)
        if self._files and is_found.any():
            sizes = lengths[is_found] = self._sizes[file_indices := file_indices[is_found]]
            largest_path = self._files.get_path(int(file_indices[sizes.argmax()]))
            self._settings.enforce_limit("max_element_bytes", int(sizes.max()), f"{largest_path} takes")
            contents = self._files.read_ranges(file_indices, np.zeros_like(sizes), sizes)
            starts[is_found], data = contents.starts, contents.data
        return BinaryColumn(starts, lengths, data).reshape(*paths.shape)


def _to_strings(leaf: LeafColumn) -> list[str | None]:
    from feedline_server.columnar.arrow_arrays import to_arrow

    values: list[str | None] = to_arrow(leaf, "string").to_pylist()
    return values
