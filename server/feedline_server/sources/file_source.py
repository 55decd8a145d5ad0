"""The base class of sources that read many files. It orders their splits and adds their partition columns."""

from abc import abstractmethod
from collections.abc import Sequence, Set
from typing import ClassVar, Self

import numpy as np
from google.protobuf.message import Message

from feedline._wire.frames import lengths_to_offsets
from feedline._wire.info import UNKNOWN
from feedline.errors import InvalidArgumentError
from feedline.schema import Array
from feedline.v1.sources_pb2 import FileOptions
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import get_min_row_bytes
from feedline_server.common.digest import copy_without_defaults, copy_without_fields
from feedline_server.common.validation import select_columns
from feedline_server.execution.block_sizer import get_target_block_bytes
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.origins import get_relative_names, make_origins
from feedline_server.execution.properties import Access, PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.execution.skipping import is_skipping
from feedline_server.formats.base import FormatContext, RandomAccessReader, SplitReader, resolve_columns
from feedline_server.formats.checked_splits import CheckedSplitReader
from feedline_server.formats.partitions import PartitionColumns
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.listing import Listing, find_files, get_absolute_path
from feedline_server.fs.pinning import check_files_for_resume
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key, permute_indices
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import SourceNode
from feedline_server.sources.interleave import InterleaveLayout, InterleaveScan
from feedline_server.sources.interleave_order import GroupedOrder
from feedline_server.sources.skipped_rows import SkippedRowCounter

_MAX_CYCLE_LENGTH = 4096


class FileSource[S: Message](SourceNode[S]):
    """It is indexed if its format has random access and no read skips errors. The row order is the same either way."""

    reads_files = True
    #: These four are the fields of FileSelection.
    suffixes: ClassVar[tuple[str, ...]] = ()
    ambiguous_suffixes: ClassVar[tuple[str, ...]] = ()
    is_opaque: ClassVar[bool] = False
    skips_metadata: ClassVar[bool] = False
    #: The indices of the splits in each group of `with_file_groups`. Empty: all splits form one group.
    _split_groups: Sequence[Int64Array] = ()
    #: Whether `with_file_groups` has omitted files. Another copy of the source then has all of them, and checks them.
    _omits_files = False
    #: The part of the split order that a sequential source reads.
    _split_range = slice(None)

    @abstractmethod
    def open_reader(self, context: FormatContext) -> RandomAccessReader | SplitReader: ...

    def get_patterns(self, context: PlanContext) -> Sequence[str]:
        return [*getattr(self.spec, "paths", ())]

    def plan(self, context: PlanContext) -> PlanProperties:
        options = self._options = _normalize_options(getattr(self.spec, "options", FileOptions()))
        self._cycle_length = options.interleave or 1
        self._memory_cache = context.environment.memory_cache
        self._files = context.pin_files(lambda: self.list_files(context))
        partitions = self._partitions = self.open_partitions(context, is_enabled=not options.HasField("partitions"))
        columns = getattr(self.spec, "columns", ())
        format_context = FormatContext(
            context, self._files, columns, partitions.schema, bool(options.on_error), self._cycle_length
        )
        reader = self.open_reader(format_context)

        # A column that the files store takes precedence over a partition of the same name.
        self._partition_names = [
            name for name in partitions.schema if name not in reader.schema and (name in columns or not columns)
        ]
        partitions.pin_base_partitions(self._partition_names, context)
        schema = reader.schema | {name: partitions.schema[name] for name in self._partition_names}
        reshuffles = options.shuffle_parts and (options.reshuffle or not options.HasField("reshuffle"))
        properties = self.properties.replace(
            schema=select_columns(schema, resolve_columns(columns, schema)),
            row_bytes=reader.row_bytes,
            epoch_dependent=reshuffles,
            order_epoch_dependent=reshuffles,
        )
        #: False in a projection to partition columns, which reads no file if the source is indexed.
        self._has_stored_columns = True
        if isinstance(reader, SplitReader) or (format_context.skips_errors and not reader.omits_corrupt_rows):
            self._split_reader = (
                reader if isinstance(reader, SplitReader) else CheckedSplitReader(reader, format_context)
            )
            # A projection keeps this size, since the block boundaries determine the cursor states.
            self._block_bytes = get_target_block_bytes(context.settings, reader.schema)
            return properties.replace(access=Access.SEQUENTIAL, cardinality=UNKNOWN)
        self._reader, self._offsets = reader, lengths_to_offsets(reader.split_row_counts)
        #: For each split, what to add to the stored index of one of its rows to get the row's index in its file.
        self._file_row_shifts = reader.get_first_rows() - self._offsets[:-1]
        access = Access.RANDOM_PREFERS_ORDER if reader.prefers_order else Access.RANDOM
        return properties.replace(access=access, cardinality=int(self._offsets[-1]))

    @property
    def held_bytes(self) -> int:
        return self._get_reader().disk_cache_bytes

    def get_canonical_spec(self) -> Message:
        spec = copy_without_fields(self.spec, "options")
        options = copy_without_fields(self._options, "base_directories", "max_error_rate")
        options = copy_without_defaults(options, seed=0, reshuffle=True)
        if options.ListFields():
            spec.MergeFrom(type(spec)(options=options))  # type: ignore[call-arg]
        return spec

    def with_projection(self, columns: Set[str]) -> Self:
        if self._options.on_error:  # Corruption in any column determines which rows are skipped.
            return self
        schema = {name: column_type for name, column_type in self.schema.items() if name in columns}
        partition_names = [name for name in self._partition_names if name in columns]
        stored_columns = schema.keys() - partition_names
        if not self.is_indexed:
            return self.copy_with(
                _split_reader=self._split_reader.with_projection(stored_columns),
                _partition_names=partition_names,
                properties=self.properties.replace(schema=schema),
            )
        reader = self._reader.with_projection(stored_columns)
        min_row_bytes = sum(map(get_min_row_bytes, schema.values()))
        row_bytes = max(reader.row_bytes if stored_columns else 0, min_row_bytes, 1)
        return self.copy_with(
            _reader=reader,
            _partition_names=partition_names,
            _has_stored_columns=bool(stored_columns),
            properties=self.properties.replace(schema=schema, row_bytes=row_bytes),
        )

    def with_random_access(self) -> Self:
        return self.copy_with(_reader=self._reader.with_random_access(self.label)) if self._has_stored_columns else self

    def with_file_groups(self, file_groups: Int64Array) -> Self:
        """Returns a source that reads each group of files in turn, as if it had only those. It may be this one.

        `file_groups` has the number of each file's group, or -1 for a file that is not read. If the result is another
        node, the caller must give it a `cache_key` of its own.
        """
        split_groups = file_groups[self._get_reader().split_file_indices]
        numbers = np.unique(split_groups[split_groups >= 0])
        is_stored_order = not self._options.shuffle_parts and self._cycle_length == 1
        if (np.diff(split_groups, prepend=0) >= 0).all() and (is_stored_order or len(numbers) < 2):
            return self
        groups = [np.flatnonzero(split_groups == number) for number in numbers] or [numbers]
        row_count = int(self._reader.split_row_counts[split_groups >= 0].sum()) if self.is_indexed else UNKNOWN
        properties = self.properties.replace(cardinality=row_count)
        return self.copy_with(_split_groups=groups, _omits_files=bool(file_groups.min() < 0), properties=properties)

    def get_split_sizes(self) -> Int64Array | None:
        if self._options.on_error or self._cycle_length > 1:
            return None
        file_indices = self._split_reader.split_file_indices
        sizes: Int64Array = np.array(self._files.pins.sizes)[file_indices] // np.bincount(file_indices)[file_indices]
        return sizes[np.concatenate(self._get_split_orders(0))]

    def with_split_range(self, start: int, stop: int) -> Self:
        return self.copy_with(_split_range=slice(start, stop))

    def check_resume(self) -> None:
        if not self._omits_files:
            check_files_for_resume(self._files)

    def prepare(self) -> None:
        if self._has_stored_columns:
            self._get_reader().prepare()

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        reader = self._split_reader
        split_orders = [order[self._split_range] for order in self._get_split_orders(epoch)]
        layout = InterleaveLayout(split_orders, self._cycle_length, self._block_bytes)
        skipped = SkippedRowCounter(self, self._options, reader.row_count, self._files.total_bytes, context, epoch)
        return InterleaveScan(self.index, reader, layout, self._complete_block, skipped, context, position, state)

    def take(self, indices: Int64Array, epoch: int) -> Block:
        indices = self._get_stored_indices(indices, epoch)
        block = self._reader.take(indices) if self._has_stored_columns else Block(len(indices), {})
        file_indices = (
            self._reader.split_file_indices[self._find_splits(indices)] if self._partition_names else indices[:0]
        )
        return self._complete_block(block, file_indices)

    def get_origins(self, indices: Int64Array, epoch: int) -> Array:
        indices = self._get_stored_indices(indices, epoch)
        splits = self._find_splits(indices)
        return make_origins(
            self.index, self._reader.split_file_indices[splits], indices + self._file_row_shifts[splits]
        )

    def get_file_names(self) -> Sequence[str]:
        return get_relative_names(self._files.pins)

    def get_file_path(self, file_index: int) -> str:
        return self._files.get_path(file_index)

    def get_file_row_counts(self) -> tuple[Int64Array, Int64Array] | None:
        if self._options.shuffle_parts or self._cycle_length > 1:
            return None
        splits = np.concatenate(self._get_split_orders(0))
        file_indices = self._reader.split_file_indices[splits]
        offsets = lengths_to_offsets(self._reader.split_row_counts[splits])
        first_splits = np.flatnonzero(np.diff(file_indices, prepend=-1))
        return file_indices[first_splits], np.diff(offsets[first_splits], append=offsets[-1])

    def get_partition_values(self) -> Block | None:
        if not self._partition_names:
            return None
        return Block(
            len(self._files), self._partitions.take_columns(self._partition_names, np.arange(len(self._files)))
        )

    def open_partitions(self, context: PlanContext, is_enabled: bool) -> PartitionColumns:
        return PartitionColumns(context.pins, is_enabled)

    def list_files(self, context: PlanContext) -> Listing:
        has_partitions = not self._options.HasField("partitions")
        selection = FileSelection(
            self.suffixes, self.ambiguous_suffixes, self.is_opaque, self.skips_metadata, has_partitions
        )
        listing = find_files(context.roots, self.get_patterns(context), selection)
        if directories := self._options.base_directories:
            listing.base_directories = {get_absolute_path(context.roots, directory) for directory in directories}
        return listing

    def _get_reader(self) -> RandomAccessReader | SplitReader:
        return self._reader if self.is_indexed else self._split_reader

    def _find_splits(self, stored_indices: Int64Array) -> Int64Array:
        return np.searchsorted(self._offsets, stored_indices, "right") - 1

    def _get_stored_indices(self, indices: Int64Array, epoch: int) -> Int64Array:
        """Maps this node's row indices to the reader's."""
        if not self._options.shuffle_parts and self._cycle_length == 1 and not self._split_groups:
            return indices

        def create_order() -> GroupedOrder:
            return GroupedOrder(self._offsets, self._get_split_orders(epoch), self._cycle_length)

        key = self.cache_key, "order", epoch if self.properties.epoch_dependent else 0
        return self._memory_cache.get_or_load(key, create_order).get_stored_indices(indices)

    def _get_split_orders(self, epoch: int) -> Sequence[Int64Array]:
        """Returns the split indices of each group, in the order in which `epoch` reads them."""
        groups = self._split_groups or [np.arange(len(self._get_reader().split_file_indices))]
        if not self._options.shuffle_parts:
            return groups
        key = np.uint64(derive_key("parts", self._options.seed, epoch if self.properties.epoch_dependent else 0))
        return [splits[permute_indices(np.arange(len(splits)), len(splits), len(splits), key)] for splits in groups]

    def _complete_block(self, block: Block, file_indices: Int64Array) -> Block:
        """Adds the partition columns to a reader's block, and removes the columns outside the schema."""
        if self._partition_names:
            block = block.with_columns(self._partitions.take_columns(self._partition_names, file_indices))
        return block.select(self.schema)


def _normalize_options(options: FileOptions) -> FileOptions:
    """Validates `options`, and returns a copy in which every default is unset."""
    if options.HasField("interleave") and not 1 <= options.interleave <= _MAX_CYCLE_LENGTH:
        raise InvalidArgumentError(f"interleave is {options.interleave}; it must be from 1 to {_MAX_CYCLE_LENGTH:,}")
    if not options.shuffle_parts and (options.seed or options.HasField("reshuffle")):
        raise InvalidArgumentError("seed and reshuffle are for the order of the parts; add shuffle_parts=True")
    if not is_skipping(options):
        options = copy_without_fields(options, "on_error")
    return copy_without_defaults(options, interleave=1, partitions=True)
