"""The format of a chunk: a prefix, a table with one entry for each row, the rows' records, and a CacheChunkHeader.

Each record has a checksum, so a row is verified without reading the rest of its chunk. Where a chunk ends depends only
on its rows, so any server can compute it again.
"""

import struct
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import ResourceExhaustedError
from feedline.schema import Array
from feedline.v1.cache_pb2 import CacheChunkHeader
from feedline_server.common.settings import MIB
from feedline_server.fs.checksums import compute_checksums
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.operators.cache.records import Records
from feedline_server.operators.cache.storage import RangeRequest, Storage

#: It is part of every key. Increment it when the format, the stored columns or the chunk boundaries change.
FORMAT = 1
#: A chunk ends with the row that brings it to this size.
CHUNK_BYTES = 8 * MIB
#: The first partition's chunks start this small and then grow, so that the first rows arrive soon.
_MIN_CHUNK_ROWS = 4
#: The header's offset, size and CRC-32.
_PREFIX = struct.Struct("<3I")
_MAX_HEADER_BYTES = 64 * MIB
#: A table entry has three uint32: the record's offset, size and salted CRC-32C.
_ENTRY_BYTES = 12


class ChunkId(NamedTuple):
    partition_index: int
    chunk_index: int

    def get_name(self, key: str) -> str:
        return f"{get_partition_directory(key, self.partition_index)}/{self.chunk_index}.chunk"


class Chunk(NamedTuple):
    header: CacheChunkHeader
    data: bytes


class RowLocations(NamedTuple):
    """Rows in ascending order. Those in `chunk_ids[i]` are from index `bounds[i]` to `bounds[i + 1]`."""

    chunk_ids: list[ChunkId]
    bounds: Int64Array
    #: For each row.
    partition_indices: Int64Array
    partition_rows: Int64Array
    chunk_rows: Int64Array


class DamagedChunksError(Exception):
    """Chunks are missing or corrupt."""

    def __init__(self, chunk_ids: list[ChunkId]) -> None:
        self.chunk_ids = chunk_ids


def get_data_directory(key: str) -> str:
    """Returns the directory of everything that is deleted when the entry is evicted."""
    return f"{key}/data"


def get_partition_directory(key: str, partition_index: int) -> str:
    return f"{get_data_directory(key)}/{partition_index}"


class ChunkBuilder:
    """Divides one partition's records into chunks."""

    def __init__(self, key: str, first_chunk: ChunkId, first_row: int) -> None:
        self._key, (self._partition_index, self._chunk_index), self._first_row = key, first_chunk, first_row
        self._pending: list[Records] = []
        self._row_count = self.nbytes = 0

    def add_records(self, records: Records, state: bytes, skipped_rows: Mapping[int, int]) -> list[Chunk]:
        """Returns the chunks that are now known to be complete. `state` is a cursor state from before `records`."""
        data, offsets = records
        chunks, start, cumulative_bytes = [], 0, offsets + _ENTRY_BYTES * np.arange(len(offsets))
        while start < len(offsets) - 1:
            if self.nbytes >= CHUNK_BYTES or self._row_count == self._get_max_rows():
                chunks.append(self.finish_chunk(state, skipped_rows))
            stop = int(cumulative_bytes.searchsorted(cumulative_bytes[start] + CHUNK_BYTES - self.nbytes))
            stop = min(stop, len(offsets) - 1, start + self._get_max_rows() - self._row_count)
            self._pending.append(
                Records(data[offsets[start] : offsets[stop]], offsets[start : stop + 1] - offsets[start])
            )
            self._row_count += stop - start
            self.nbytes += int(cumulative_bytes[stop] - cumulative_bytes[start])
            start = stop
        return chunks

    def finish_chunk(self, next_state: bytes | None, skipped_rows: Mapping[int, int]) -> Chunk:
        """Returns a chunk of the pending records. `next_state` is None at the end of the partition."""
        header = CacheChunkHeader(
            key=self._key,
            partition_index=self._partition_index,
            chunk_index=self._chunk_index,
            first_row=self._first_row,
            row_count=self._row_count,
            is_last=next_state is None,
            next_state=next_state,
            skipped_rows=skipped_rows,
        )
        if (header_offset := _PREFIX.size + self.nbytes) >= 2**32:
            raise ResourceExhaustedError("a row takes 4 GiB or more, which a cache cannot store; cache before batch")
        serialized_header = header.SerializeToString()
        prefix = _PREFIX.pack(header_offset, len(serialized_header), zlib.crc32(serialized_header))
        table = _build_table(header, self._pending)
        data = b"".join([prefix, table.tobytes(), *(records.data.data for records in self._pending), serialized_header])
        self._chunk_index, self._first_row = self._chunk_index + 1, self._first_row + self._row_count
        self._pending, self._row_count, self.nbytes = [], 0, 0
        return Chunk(header, data)

    def _get_max_rows(self) -> int:
        return CHUNK_BYTES if self._partition_index else max(self._first_row // 2, _MIN_CHUNK_ROWS)


def read_header(storage: Storage, key: str, chunk_id: ChunkId) -> CacheChunkHeader | None:
    """Returns None if the chunk is missing, or if its header is corrupt."""
    name = chunk_id.get_name(key)
    if len(prefix := storage.read(name, 0, _PREFIX.size) or b"") < _PREFIX.size:
        return None
    offset, size, checksum = _PREFIX.unpack(prefix)
    data = storage.read(name, offset, size) if 0 < size <= _MAX_HEADER_BYTES else None
    if data is None or (len(data), zlib.crc32(data)) != (size, checksum):
        return None
    header = CacheChunkHeader.FromString(data)
    return header if (header.key, header.partition_index, header.chunk_index) == (key, *chunk_id) else None


def is_chunk_intact(storage: Storage, key: str, chunk_id: ChunkId) -> bool:
    if (header := read_header(storage, key, chunk_id)) is None:
        return False
    data = np.frombuffer(storage.read(chunk_id.get_name(key)) or b"", np.uint8)
    if len(data) < (records_offset := _PREFIX.size + _ENTRY_BYTES * header.row_count):
        return False
    table = data[_PREFIX.size : records_offset].view("<u4").reshape(-1, 3)
    records = Records(data[records_offset:], lengths_to_offsets(table[:, 1].astype(np.int64)))
    return bool(records.offsets[-1] <= len(records.data)) and np.array_equal(table, _build_table(header, [records]))


def read_records(storage: Storage, key: str, rows: RowLocations, working_set_bytes: int) -> Records:
    """Returns the verified records of `rows`. Raises DamagedChunksError if any is missing or corrupt."""
    names = [chunk_id.get_name(key) for chunk_id in rows.chunk_ids]

    def read_ranges(starts: Int64Array, sizes: Int64Array) -> ByteArray:
        data, has_failed = storage.read_ranges(RangeRequest(names, rows.bounds, starts, sizes, working_set_bytes))
        raise_if_damaged(has_failed)
        return data

    def raise_if_damaged(is_damaged: Array) -> None:
        if is_damaged.any():
            raise DamagedChunksError([rows.chunk_ids[index] for index in np.flatnonzero(is_damaged)])

    def check_rows(is_invalid: Array) -> None:
        raise_if_damaged(np.logical_or.reduceat(is_invalid, rows.bounds[:-1]))

    entries = read_ranges(_PREFIX.size + _ENTRY_BYTES * rows.chunk_rows, np.full(len(rows.chunk_rows), _ENTRY_BYTES))
    starts, sizes, checksums = entries.view("<u4").reshape(-1, 3).T.astype(np.int64, order="C")
    check_rows((starts > _PREFIX.size + CHUNK_BYTES + _ENTRY_BYTES) | (sizes == 0))
    records = Records(read_ranges(starts, sizes), lengths_to_offsets(sizes))
    check_rows(checksums != compute_checksums(*records) ^ _get_salts(key, rows.partition_indices, rows.partition_rows))
    return records


def _build_table(header: CacheChunkHeader, pieces: list[Records]) -> Array:
    no_rows = np.empty(0, np.int64)
    sizes = np.concatenate([no_rows, *(np.diff(records.offsets) for records in pieces)])
    checksums = np.concatenate([no_rows, *(compute_checksums(*records) for records in pieces)])
    starts = _PREFIX.size + _ENTRY_BYTES * len(sizes) + lengths_to_offsets(sizes)[:-1]
    salts = _get_salts(header.key, header.partition_index, header.first_row + np.arange(len(sizes)))
    return np.column_stack([starts, sizes, checksums ^ salts]).astype("<u4")


def _get_salts(key: str, partition_indices: Int64Array | int, partition_rows: Int64Array) -> Int64Array:
    """A salt identifies a row, so that a valid record of another row fails its checksum."""
    return (zlib.crc32(key.encode()) + partition_indices * 0x9E3779B1 + partition_rows) & 0xFFFFFFFF
