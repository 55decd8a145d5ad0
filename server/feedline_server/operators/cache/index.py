"""What a server knows about the chunks of one cache. It does no I/O, and is not thread-safe."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline.v1.cache_pb2 import CacheChunkHeader, CacheManifest
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.cache.chunks import ChunkId, RowLocations


class CacheLayout(NamedTuple):
    #: The name of the cache's entry. It is a digest of everything that determines the chunks.
    key: str
    partition_count: int
    #: If the input is indexed: its length, and the row count of each partition but the last.
    length: int | None = None
    rows_per_partition: int = 0


class ChunkTable(NamedTuple):
    """The chunks whose row indices in the output are known, in ascending order. It is immutable."""

    starts: Int64Array
    stops: Int64Array
    partition_indices: Int64Array
    chunk_indices: Int64Array
    #: The index of each chunk's first row in its partition.
    first_rows: Int64Array

    def find_chunks(self, indices: Int64Array) -> Int64Array:
        """Returns the index in this table of each row's chunk, or -1 if it has none."""
        if not len(self.starts):
            return np.full(len(indices), -1)
        chunks = self.starts.searchsorted(indices, "right") - 1
        return np.where(indices < self.stops[chunks], chunks, -1)

    def locate_rows(self, indices: Int64Array, chunks: Int64Array) -> RowLocations:
        """`indices` are ascending, and `chunks` is their result of `find_chunks`."""
        bounds = np.concatenate([[0], np.flatnonzero(chunks[1:] != chunks[:-1]) + 1, [len(chunks)]])
        used, chunk_rows = chunks[bounds[:-1]], indices - self.starts[chunks]
        chunk_ids = [
            *map(ChunkId, self.partition_indices[used].tolist(), self.chunk_indices[used].tolist(), strict=True)
        ]
        partition_rows = chunk_rows + self.first_rows[chunks]
        return RowLocations(chunk_ids, bounds, self.partition_indices[chunks], partition_rows, chunk_rows)


class ChunkIndex:
    """A chunk is known once it and all earlier chunks of its partition have been seen. It may be damaged since."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        #: The length of the output, once it is known, and the number of rows in the known chunks.
        self.length, self.row_count = layout.length, 0
        #: An ordered set of the partitions whose last chunk is not known.
        self.unfinished_partitions = dict.fromkeys(range(layout.partition_count))
        #: By partition, the known chunks that were found missing or corrupt. No set is empty.
        self.damaged_chunks: dict[int, set[int]] = {}
        self.skipped_rows: dict[int, int] = {}
        #: For each partition, the first row of each known chunk, and then the end of the last.
        self._offsets = [[0] for _ in range(layout.partition_count)]
        #: The index in the output at which each partition starts, as far as that is known.
        known_count = 1 if layout.length is None else layout.partition_count
        self._partition_starts = [index * layout.rows_per_partition for index in range(known_count)]
        self._table = ChunkTable(*np.empty((5, 0), np.int64))
        self._new_table_rows: list[tuple[int, ...]] = []

    def get_table(self) -> ChunkTable:
        if self._new_table_rows:
            columns = np.concatenate([self._table, np.array(self._new_table_rows).T], axis=1)
            self._table = ChunkTable(*columns.take(np.argsort(columns[0], kind="stable"), axis=1))
            self._new_table_rows = []
        return self._table

    def count_chunks(self, partition_index: int) -> int:
        return len(self._offsets[partition_index]) - 1

    def get_needed_chunk(self, partition_index: int) -> int | None:
        """Returns the index of the partition's first chunk that must be computed, if any."""
        if damaged := self.damaged_chunks.get(partition_index):
            return min(damaged)
        return self.count_chunks(partition_index) if partition_index in self.unfinished_partitions else None

    def select_last_rows(self, indices: Int64Array) -> Int64Array:
        """Returns a few of the ascending `indices`, which have the same `find_missing_partitions` as all of them."""
        if self.layout.length is None:
            return indices[-1:]
        return indices[np.flatnonzero(np.diff(indices // self.layout.rows_per_partition, append=-1))]

    def find_missing_partitions(self, indices: Int64Array) -> list[int]:
        """Returns the partitions that must advance before all rows at `indices` are known or known not to exist."""
        missing = indices[self.get_table().find_chunks(indices) < 0]
        if self.layout.length is not None:
            return [*map(int, np.unique(missing // self.layout.rows_per_partition))]
        return [len(self._partition_starts) - 1] if len(missing) and self.length is None else []

    def contradicts(self, header: CacheChunkHeader) -> bool:
        """Whether the chunk has other rows than the known chunks imply."""
        partition_index, offsets = header.partition_index, self._offsets[header.partition_index]
        if header.chunk_index >= len(offsets):
            return partition_index not in self.unfinished_partitions
        if header.chunk_index == len(offsets) - 1:
            return partition_index not in self.unfinished_partitions or header.first_row != offsets[-1]
        start, stop = offsets[header.chunk_index : header.chunk_index + 2]
        is_last = header.chunk_index == len(offsets) - 2 and partition_index not in self.unfinished_partitions
        return (header.first_row, header.row_count, header.is_last) != (start, stop - start, is_last)

    def add_chunk(self, header: CacheChunkHeader) -> None:
        """Records a chunk that exists, and does not contradict the index."""
        if header.chunk_index == self.count_chunks(header.partition_index):
            self._append_chunks(header.partition_index, [header.row_count], header.is_last)
            self._merge_skipped_rows(header.skipped_rows)

    def set_damaged(self, chunk_id: ChunkId, is_damaged: bool) -> None:
        chunk_indices = self.damaged_chunks.pop(chunk_id.partition_index, set())
        (chunk_indices.add if is_damaged else chunk_indices.discard)(chunk_id.chunk_index)
        if chunk_indices:
            self.damaged_chunks[chunk_id.partition_index] = chunk_indices

    def add_manifest(self, manifest: CacheManifest) -> None:
        for partition_index in [*self.unfinished_partitions]:
            row_counts = manifest.partitions[partition_index].row_counts[self.count_chunks(partition_index) :]
            self._append_chunks(partition_index, row_counts, is_last=True)
        self._merge_skipped_rows(manifest.skipped_rows)

    def to_manifest(self) -> CacheManifest:
        partitions = [CacheManifest.Partition(row_counts=np.diff(offsets).tolist()) for offsets in self._offsets]
        return CacheManifest(key=self.layout.key, partitions=partitions, skipped_rows=self.skipped_rows)

    def _merge_skipped_rows(self, counts: Mapping[int, int]) -> None:
        increased = {pass_id: count for pass_id, count in counts.items() if count > self.skipped_rows.get(pass_id, 0)}
        self.skipped_rows = self.skipped_rows | increased  # Readers use it without the lock.

    def _append_chunks(self, partition_index: int, row_counts: Sequence[int], is_last: bool) -> None:
        offsets, first_chunk = self._offsets[partition_index], self.count_chunks(partition_index)
        for row_count in row_counts:
            offsets.append(offsets[-1] + row_count)
            self.row_count += row_count
        if is_last:
            del self.unfinished_partitions[partition_index]
        starts = self._partition_starts
        if partition_index < len(starts):
            self._add_to_table(partition_index, first_chunk)
        while self.length is None and (last_index := len(starts) - 1) not in self.unfinished_partitions:
            stop = starts[-1] + self._offsets[last_index][-1]
            if len(starts) == self.layout.partition_count:
                self.length = stop
            else:
                starts.append(stop)
                self._add_to_table(last_index + 1, 0)

    def _add_to_table(self, partition_index: int, first_chunk: int) -> None:
        base, offsets = self._partition_starts[partition_index], self._offsets[partition_index][first_chunk:]
        self._new_table_rows += [
            (base + start, base + stop, partition_index, chunk_index, start)
            for chunk_index, (start, stop) in enumerate(pairwise(offsets), first_chunk)
            if stop > start
        ]
