"""One cache's chunks in the store, as this server sees them. Other servers write and delete them too."""

import math
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from feedline.errors import DataLossError
from feedline.v1.cache_pb2 import CacheChunkHeader, CacheManifest
from feedline_server.operators.cache.chunks import Chunk, ChunkId, is_chunk_intact, read_header
from feedline_server.operators.cache.index import CacheLayout, ChunkIndex, ChunkTable
from feedline_server.operators.cache.space import SpaceManager
from feedline_server.runtime.concurrent_io import MAX_CONCURRENT_REQUESTS, map_concurrently

_MANIFEST_INTERVAL_SECONDS = 10.0


class CacheEntry:
    """Keeps a ChunkIndex in step with the store. It is thread-safe."""

    def __init__(self, layout: CacheLayout, space: SpaceManager) -> None:
        self.key, self._space, self.storage = layout.key, space, space.storage
        #: Guards `index`, and is notified when that changes. No I/O happens while it is held.
        self.condition = threading.Condition()
        self.index = ChunkIndex(layout)
        self._manifest_name, self._manifest_read_time = f"{layout.key}/manifest", -math.inf

    def get_table(self) -> ChunkTable:
        with self.condition:
            return self.index.get_table()

    def get_needed_chunk(self, partition_index: int) -> int | None:
        with self.condition:
            return self.index.get_needed_chunk(partition_index)

    def load_manifest(self) -> None:
        """Learns all chunks with one read, if some server has completed the cache."""
        if not self.index.unfinished_partitions:
            return
        data = self.storage.read(self._manifest_name) or b""
        if (
            zlib.crc32(data[4:]).to_bytes(4) == data[:4]
            and (manifest := CacheManifest.FromString(data[4:])).key == self.key
        ):
            with self.condition:
                self.index.add_manifest(manifest)
                self.condition.notify_all()
        self._manifest_read_time = time.monotonic()

    def refresh_partition(self, partition_index: int) -> None:
        """Learns the partition's chunks that other servers, or earlier processes, have written."""
        if time.monotonic() > self._manifest_read_time + _MANIFEST_INTERVAL_SECONDS:
            self.load_manifest()
        with self.condition:
            damaged_chunks = sorted(self.index.damaged_chunks.get(partition_index, ()))
        for chunk_id in map(partial(ChunkId, partition_index), damaged_chunks):
            if not is_chunk_intact(self.storage, self.key, chunk_id):
                break
            with self._updating_index():
                self.index.set_damaged(chunk_id, False)
        probe_count = 1
        while partition_index in self.index.unfinished_partitions and self._read_headers(partition_index, probe_count):
            probe_count = min(2 * probe_count, MAX_CONCURRENT_REQUESTS)

    def report_damage(self, chunk_ids: Iterable[ChunkId]) -> None:
        with self._updating_index():
            for chunk_id in chunk_ids:
                self.index.set_damaged(chunk_id, True)

    def find_previous_header(self, chunk_id: ChunkId) -> CacheChunkHeader | None:
        """Returns the nearest earlier header that is intact, if any. The chunks in between are reported as damaged."""
        for chunk_index in reversed(range(chunk_id.chunk_index)):
            if header := self._check_header(chunk_id._replace(chunk_index=chunk_index)):
                return header
        return None

    def store_chunk(self, chunk: Chunk) -> bool:
        """Writes a chunk. Returns whether the next one is now the first of its partition that must be computed."""
        header = chunk.header
        chunk_id, next_id = (ChunkId(header.partition_index, header.chunk_index + step) for step in (0, 1))
        with self.condition:
            if self.index.contradicts(header):
                raise self.make_nondeterminism_error()
        self._space.write_chunk(chunk_id.get_name(self.key), chunk.data)
        # An evicted partition is filled again without waiting for a reader to miss each chunk.
        if next_id.chunk_index < self.index.count_chunks(header.partition_index):
            self._check_header(next_id)
        with self._updating_index():
            self.index.add_chunk(header)
            self.index.set_damaged(chunk_id, False)
        if header.is_last:
            return False
        self.refresh_partition(header.partition_index)
        return self.get_needed_chunk(header.partition_index) == next_id.chunk_index

    def write_manifest(self) -> None:
        """Writes the manifest if all chunks are known. Without one, the next server reads every chunk's header."""
        with self.condition:
            if self.index.unfinished_partitions:
                return
            data = self.index.to_manifest().SerializeToString()
        self.storage.write(self._manifest_name, zlib.crc32(data).to_bytes(4) + data)

    def make_nondeterminism_error(self) -> DataLossError:
        return DataLossError(
            f"its input gave other rows than when {self.storage.location}/{self.key} was first filled; make the "
            "functions before it deterministic, and create the dataset again with replace=True"
        )

    def _check_header(self, chunk_id: ChunkId) -> CacheChunkHeader | None:
        """Returns a known chunk's header, or reports the chunk as damaged."""
        if (header := read_header(self.storage, self.key, chunk_id)) is None:
            self.report_damage([chunk_id])
        return header

    def _read_headers(self, partition_index: int, count: int) -> bool:
        """Adds up to `count` chunks after the known ones to the index, and returns whether all of them exist."""
        first_chunk = self.index.count_chunks(partition_index)
        chunk_ids = [ChunkId(partition_index, first_chunk + offset) for offset in range(count)]
        for header in map_concurrently(partial(read_header, self.storage, self.key), chunk_ids):
            if header is None:
                return False
            with self._updating_index():
                if self.index.contradicts(header):
                    return False
                self.index.add_chunk(header)
        return True

    @contextmanager
    def _updating_index(self) -> Iterator[None]:
        with self.condition:
            yield
            self.condition.notify_all()
