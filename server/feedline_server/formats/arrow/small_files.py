"""Reads and converts many small table files in one call, since a call costs as much as a thousand short rows.

This is only a fast path. After any irregularity the files are read separately, which also reports any error.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import Schema
from feedline_server.columnar.block import Block, gather_from_sources
from feedline_server.columnar.schema_merge import conform_block
from feedline_server.formats.arrow.columns import BatchConverter
from feedline_server.formats.base import MAX_COALESCED_SPLITS
from feedline_server.formats.slices import MAX_SLICE_BYTES
from feedline_server.fs.file import File
from feedline_server.fs.file_set import FileSet
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.environment import RuntimeEnvironment

#: A source with fewer files reads them separately.
MIN_FILE_COUNT = 16
#: A file's location is the id of its group, shifted by this many bits, plus the index of its first row in the group.
_ROW_BITS = 28
#: The id for the files that are read separately, and the location of a file that has not been decoded.
_NO_GROUP = -1


@runtime_checkable
class CoalescibleFile(Protocol):
    file: File
    file_set: FileSet
    converter: BatchConverter
    row_count: int
    is_small: bool
    #: An upper bound, with dictionaries expanded.
    max_decoded_bytes: int

    def read_table(self, contents: pa.Buffer) -> pa.Table:
        """Returns all rows for `converter`, given the file's bytes. Raises Arrow's errors."""


class SmallTableReader:
    """Decodes the files that a take needs as groups. A group is one entry of the memory cache, and is never rebuilt.

    Another epoch may need the files in another order, so the files of an evicted group join new groups.
    """

    def __init__(self, files: Mapping[int, CoalescibleFile], schema: Schema, environment: RuntimeEnvironment) -> None:
        """`files` is keyed by file index. None of them is empty."""
        self._files, self._file_indices, self._schema = [*files.values()], np.array([*files]), schema
        self._cache, self._cache_key = environment.memory_cache, object()
        self._max_group_bytes = environment.settings.block_bytes
        self._offsets = lengths_to_offsets(np.array([file.row_count for file in self._files]))
        self._locations, self._group_ids = np.full(len(files), _NO_GROUP), itertools.count()

    def take(self, indices: Int64Array, take_separately: Callable[[Int64Array], Block]) -> Block:
        """Returns the rows at `indices`. `take_separately` does the same for those that this class cannot read."""
        row_files = self._offsets.searchsorted(indices, "right") - 1
        needed_files, inverse = np.unique(row_files, return_inverse=True)
        locations = self._locations[needed_files]
        cached_groups = self._find_cached_groups(locations >> _ROW_BITS)
        is_cached = np.isin(locations >> _ROW_BITS, [*cached_groups])
        for file_number in needed_files[is_cached].tolist():
            self._files[file_number].file.check_version()

        locations[~is_cached], new_groups = _NO_GROUP, {}
        for file_numbers in self._form_groups(needed_files[~is_cached].tolist()):
            new_groups[group_id := next(self._group_ids)] = file_numbers
            first_rows = lengths_to_offsets(self._offsets[file_numbers + 1] - self._offsets[file_numbers])[:-1]
            locations[needed_files.searchsorted(file_numbers)] = group_id << _ROW_BITS | first_rows
        group_rows = indices + ((locations & (1 << _ROW_BITS) - 1) - self._offsets[needed_files])[inverse]

        def take_from_group(group_id: int, positions: Int64Array) -> Block:
            block = cached_groups.get(group_id)
            if (file_numbers := new_groups.get(group_id)) is not None and (block := self._decode_files(file_numbers)):
                self._cache.put((self._cache_key, group_id), block)
                self._locations[file_numbers] = locations[needed_files.searchsorted(file_numbers)]
            if block is None:
                return take_separately(indices[positions])
            rows = block.take(group_rows[positions])
            return rows.compact() if group_id in new_groups and 4 * rows.row_count < block.row_count else rows

        return gather_from_sources((locations >> _ROW_BITS)[inverse], np.arange(len(indices)), take_from_group)

    def _find_cached_groups(self, group_ids: Int64Array) -> dict[int, Block]:
        blocks = {group_id: self._cache.find((self._cache_key, group_id)) for group_id in {*group_ids.tolist()}}
        return {group_id: block for group_id, block in blocks.items() if block is not None}

    def _form_groups(self, file_numbers: list[int]) -> Iterator[Int64Array]:
        """Divides the small ones of these files into groups of a bounded size, each with one converter."""
        group: list[int] = []
        stored_bytes = decoded_bytes = 0
        for file_number in file_numbers:
            file = self._files[file_number]
            if not file.is_small or file.max_decoded_bytes > MAX_SLICE_BYTES:
                continue
            stored_bytes, decoded_bytes = stored_bytes + file.file.size, decoded_bytes + file.max_decoded_bytes
            if group and (
                len(group) == MAX_COALESCED_SPLITS
                or stored_bytes > self._max_group_bytes
                or decoded_bytes > MAX_SLICE_BYTES
                or file.converter is not self._files[group[0]].converter
            ):
                yield np.array(group)
                group, stored_bytes, decoded_bytes = [], file.file.size, file.max_decoded_bytes
            group.append(file_number)
        if group:
            yield np.array(group)

    def _decode_files(self, file_numbers: Int64Array) -> Block | None:
        """Returns all rows of the files, or None if they must be read separately."""
        files = [self._files[file_number] for file_number in file_numbers.tolist()]
        sizes, converter = np.array([file.file.size for file in files]), files[0].converter
        contents = files[0].file_set.read_ranges(self._file_indices[file_numbers], np.zeros_like(sizes), sizes)
        data, ranges = pa.py_buffer(contents.data), zip(files, contents.starts.tolist(), strict=True)
        try:
            tables = [file.read_table(data.slice(start, file.file.size)) for file, start in ranges]
            if any(table.num_rows != file.row_count for table, file in zip(tables, files, strict=True)):
                return None
            batches = pa.concat_tables(tables).combine_chunks().to_batches()
            if len(batches) != 1:
                return None
            return conform_block(converter.convert(batches[0]), converter.schema, self._schema)
        except pa.ArrowException, OSError, UnicodeDecodeError, DataLossError, InvalidArgumentError:
            return None
