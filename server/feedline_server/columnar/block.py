"""Blocks: many rows of every column. Operators pass blocks, never single rows."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from feedline.schema import Array
from feedline_server.columnar.column_map import GroupedColumns, group_columns
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn, concat_columns, get_numeric_values
from feedline_server.columnar.gather_buffer import GatherBuffer, has_wide_rows
from feedline_server.columnar.grouping import group_indices
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.memory import is_contiguous_range

#: The bool column that tail="pad" adds. It is false for the rows that only complete the last step.
VALID_COLUMN = "_valid"


class Block(NamedTuple):
    """Immutable columns of equal length. A block without rows need not have columns.

    Reading a column by name may copy it. To pass columns on unread, use `with_columns`, `rename` or `select`.
    """

    row_count: int
    columns: Mapping[str, Column]
    #: The source, file and row index of each row, if a consumer has requested them.
    origins: Array | None = None
    #: In a traced plan, a ListColumn of the source rows that each row is made of (plan/tracing.py). Between several
    #: sources and a pack, GroupLabels (plan/source_groups.py).
    provenance: Column | None = None

    @classmethod
    def from_table(cls, row_count: int, columns: dict[str, Column]) -> Block:
        """For sources. Groups many numeric scalar columns, so that later steps do not take time for each of them."""
        return cls(row_count, group_columns(columns))

    @property
    def nbytes(self) -> int:
        nbytes = sum(column.nbytes for column in self._get_physical_columns())
        return nbytes if self.provenance is None else nbytes + self.provenance.nbytes

    @property
    def is_resident(self) -> bool:
        """Whether every column only references rows that stay in memory anyway."""
        return bool(self.row_count) and all(column.is_resident for column in self._get_physical_columns())

    def with_columns(self, columns: Mapping[str, Column]) -> Block:
        """Replaces the columns of these names, and appends those that are new."""
        if isinstance(self.columns, GroupedColumns):
            return Block(self.row_count, self.columns.with_columns(columns), self.origins, self.provenance)
        return Block(self.row_count, {**self.columns, **columns}, self.origins, self.provenance)

    def rename(self, names: Mapping[str, str]) -> Block:
        """`names` maps old names to new ones. Columns that it omits keep their names."""
        if isinstance(self.columns, GroupedColumns):
            return Block(self.row_count, self.columns.rename(names), self.origins, self.provenance)
        columns = {names.get(name, name): column for name, column in self.columns.items()}
        return Block(self.row_count, columns, self.origins, self.provenance)

    def select(self, names: Collection[str]) -> Block:
        """Keeps only the columns in `names`, which must all exist. Their order is unspecified."""
        if not self.row_count or (isinstance(self.columns, GroupedColumns) and len(names) == len(self.columns)):
            return self
        return Block(self.row_count, {name: self.columns[name] for name in names}, self.origins, self.provenance)

    def with_origins(self, origins: Array | None) -> Block:
        return self if origins is self.origins else Block(self.row_count, self.columns, origins, self.provenance)

    def with_provenance(self, provenance: Column | None) -> Block:
        return self if provenance is self.provenance else Block(self.row_count, self.columns, self.origins, provenance)

    def merge_provenance(self, offsets: Int64Array) -> ListColumn | None:
        """Returns the provenance of rows of which the ith is made of the rows `offsets[i]` to `offsets[i + 1]`."""
        lists = cast("ListColumn | None", self.provenance)
        return None if lists is None else ListColumn(lists.offsets[offsets], lists.items)

    def slice(self, start: int, stop: int) -> Block:
        if start == 0 and stop == self.row_count:
            return self
        return self._map_columns(stop - start, lambda column: column.slice(start, stop))

    def take(self, indices: Int64Array) -> Block:
        if not len(indices):
            return EMPTY_BLOCK
        if is_contiguous_range(indices):
            return self.slice(int(indices[0]), int(indices[-1]) + 1)
        return self._map_columns(len(indices), lambda column: column.take(indices))

    def take_lazy(self, indices: Int64Array) -> Block:
        """Like `take`, for a block that stays in memory anyway: the result may refer to it instead of copying."""
        arrays = [
            column.values
            for column in self._get_physical_columns()
            if isinstance(column, NumericColumn) and has_wide_rows(column.values)
        ]
        is_tracked = self.origins is not None or self.provenance is not None
        if not len(indices) or len(arrays) < len(self.columns) or is_tracked:
            return self.take(indices)
        columns = (NumericColumn(GatherBuffer.from_array(array, indices, is_source_resident=True)) for array in arrays)
        return Block(len(indices), dict(zip(self.columns, columns, strict=True)))

    def compact(self) -> Block:
        """Returns the same rows without references to the larger buffers that they were selected from."""
        return self._map_columns(self.row_count, lambda column: column.compact())

    def _get_physical_columns(self) -> Iterable[Column]:
        columns = self.columns
        return [columns.group, *columns.ungrouped.values()] if isinstance(columns, GroupedColumns) else columns.values()

    def _map_columns(self, row_count: int, function: Callable[[Column], Column]) -> Block:
        origins = None if self.origins is None else get_numeric_values(function(NumericColumn(self.origins)))
        provenance = None if self.provenance is None else function(self.provenance)
        if isinstance(self.columns, GroupedColumns):
            return Block(row_count, self.columns.map_columns(function), origins, provenance)
        return Block(row_count, {name: function(column) for name, column in self.columns.items()}, origins, provenance)


EMPTY_BLOCK = Block(0, {})
#: With fewer runs of equal source indices than this, it is worth checking whether the rows are already grouped.
_MAX_CHECKED_RUNS = 64


def concat_blocks(blocks: Sequence[Block]) -> Block:
    blocks = [block for block in blocks if block.row_count]
    if len(blocks) < 2:
        return blocks[0] if blocks else EMPTY_BLOCK
    row_count = sum(block.row_count for block in blocks)
    columns = _combine_columns(blocks, concat_columns)
    return Block(row_count, columns, _concat_origins(blocks), _concat_provenance(blocks))


def concat_and_take(blocks: Sequence[Block], indices: Int64Array) -> Block:
    """`concat_blocks(blocks).take(indices)`, column by column, so that each is reordered while in the CPU cache."""
    blocks = [block for block in blocks if block.row_count]
    if len(blocks) == 1:
        return blocks[0].take(indices)
    columns = _combine_columns(blocks, lambda columns: concat_columns(columns).take(indices))
    origins, provenance = _concat_origins(blocks), _concat_provenance(blocks)
    return Block(
        len(indices),
        columns,
        None if origins is None else origins[indices],
        None if provenance is None else provenance.take(indices),
    )


def _concat_origins(blocks: Sequence[Block]) -> Array | None:
    return None if blocks[0].origins is None else np.concatenate([block.origins for block in blocks])


def _concat_provenance(blocks: Sequence[Block]) -> Column | None:
    if blocks[0].provenance is None:
        return None
    return concat_columns(cast("list[Column]", [block.provenance for block in blocks]))


def _combine_columns(blocks: Sequence[Block], combine: Callable[[list[Column]], Column]) -> Mapping[str, Column]:
    def combine_by_name(names: Iterable[str]) -> dict[str, Column]:
        return {name: combine([block.columns[name] for block in blocks]) for name in names}

    first = blocks[0].columns
    if isinstance(first, GroupedColumns) and all(first.has_same_layout(block.columns) for block in blocks):
        groups = [cast(GroupedColumns, block.columns).group for block in blocks]
        return GroupedColumns(first.member_indices, combine(groups), combine_by_name(first.ungrouped))
    return combine_by_name(first)


def gather_from_sources(
    source_indices: Int64Array, row_indices: Int64Array, take: Callable[[int, Int64Array], Block]
) -> Block:
    """Returns a block whose row i is row `row_indices[i]` of source `source_indices[i]`.

    `take(source_index, row_indices)` is called once for each source that is used.
    """
    boundaries = np.flatnonzero(source_indices[1:] != source_indices[:-1]) + 1
    if len(boundaries) < _MAX_CHECKED_RUNS:
        run_sources = [int(source_indices[0]), *source_indices[boundaries].tolist()]
        if len(set(run_sources)) == len(run_sources):
            return concat_blocks([*map(take, run_sources, np.split(row_indices, boundaries), strict=True)])
    order, used_sources, offsets = group_indices(source_indices)
    inverse_order = np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    blocks = [*map(take, used_sources.tolist(), np.split(row_indices[order], offsets[1:-1]), strict=True)]
    return concat_and_take(blocks, inverse_order)


def gather_from_chunks(offsets: Int64Array, indices: Int64Array, take: Callable[[int, Int64Array], Block]) -> Block:
    """Returns the rows at `indices` of consecutive chunks that start at `offsets`.

    `take(chunk_index, indices)` receives indices within the chunk.
    """
    if len(offsets) == 1 or indices.max() < offsets[1]:
        return take(0, indices)
    chunk_indices = np.searchsorted(offsets, indices, side="right") - 1
    return gather_from_sources(chunk_indices, indices - offsets[chunk_indices], take)
