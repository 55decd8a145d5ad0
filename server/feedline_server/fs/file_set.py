"""The pinned files of one source."""

import copy
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import FailedPreconditionError
from feedline.schema import Array
from feedline.v1.store_pb2 import FileVersions, Pins
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.columnar.grouping import group_indices
from feedline_server.fs.checksums import compute_checksums, get_covered_ranges, get_covered_sizes, is_pinned_by_etag
from feedline_server.fs.data_roots import DataRoots, is_url
from feedline_server.fs.file import REPIN_HINT, File, FileVersionTable, InMemoryFile, get_etag_version
from feedline_server.fs.open_file import open_file
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.runtime.concurrent_io import iterate_concurrently
from feedline_server.runtime.progress import track_progress

_REVALIDATION_BATCH_FILES = 256
#: The capacity of the cache of File objects. Reopening an object costs a request, so the capacity is larger for a
#: source that fits the range cache.
_MAX_OPEN_FILES, _MAX_OPEN_CACHED_OBJECTS = 1 << 14, 1 << 19
#: Checksums are computed for this many files at a time, or for about this many bytes.
_BATCH_FILES, _BATCH_BYTES = 1024, 2 << 20
#: Two writes within one tick of the file system's clock get the same timestamps. Some clocks have whole seconds.
_TICK_NANOSECONDS, _COARSE_TICK_NANOSECONDS = 10**7, 10**9

UNVERIFIED_CHANGE_MESSAGE = (
    "has changed its modification time or ETag, and its source is too large for full checksums. If it was only "
    "touched or copied, accept it with client.repin(name, version=) or `feedline repin`"
)


class FileSet:
    """Every read is checked against the file's pinned version. A file at another version must match its checksum."""

    def __init__(self, pins: Pins, roots: DataRoots) -> None:
        self.pins, self._roots = pins, roots
        self.is_remote = is_url(pins.base)
        self._sizes = np.array(pins.sizes, np.int64)
        self._covered_sizes = get_covered_sizes(pins)
        self.total_bytes = int(self._sizes.sum())
        self._fits_range_cache = self.is_remote and self.total_bytes <= roots.settings.bucket_cache_bytes
        self._set_version_table(FileVersionTable(len(self), self._verify_contents))
        if pins.HasField("versions"):
            self._load_versions()
        self._batch_reader = None
        with suppress(ImportError):
            from feedline_server.fs.batch_read import BatchReader

            self._batch_reader = None if self.is_remote else BatchReader(pins, self._sizes, roots)

    def __len__(self) -> int:
        return len(self.pins.names)

    def __iter__(self) -> Iterator[File]:
        for first in range(0, len(self), _REVALIDATION_BATCH_FILES):
            file_indices = range(first, min(first + _REVALIDATION_BATCH_FILES, len(self)))
            if self.is_remote:
                self.map_files(lambda file: file.cache_key, file_indices)
            yield from map(self.__getitem__, file_indices)

    def __getitem__(self, file_index: int) -> File:
        return self._get_file(file_index)

    @property
    def has_changed(self) -> bool:
        """Whether a read has found a file that differs from its pins."""
        return self._version_table.has_mismatch

    def get_path(self, file_index: int) -> str:
        return os.path.join(self.pins.base, self.pins.names[file_index])

    def map_files[T](self, function: Callable[[File], T], file_indices: Iterable[int]) -> list[T]:
        """Returns `function(file)` for each of `file_indices`."""
        return [*self._iterate_results(lambda file_index: function(self[file_index]), [*file_indices])]

    def map_with_progress[T](
        self, description: str, function: Callable[[int], T], file_indices: Sequence[int]
    ) -> list[T]:
        """Returns `function(file_index)` for each of `file_indices`, and reports progress as `description`."""
        results = self._iterate_results(function, file_indices)
        return [result for _, result in zip(track_progress(description, "files", file_indices), results, strict=True)]

    def _iterate_results[T](self, function: Callable[[int], T], items: Sequence[int]) -> Iterator[T]:
        """Runs the calls concurrently for objects, where each request is a network round trip."""
        return iterate_concurrently(function, items) if self.is_remote else map(function, items)

    def read_ranges(self, file_indices: Int64Array, starts: Int64Array, sizes: Int64Array) -> BinaryColumn:
        """Returns one value for each byte range, read from the corresponding file. Each file is opened once."""
        order, distinct_indices, bounds = group_indices(file_indices)
        output_starts = np.empty_like(order)
        output_starts[order] = lengths_to_offsets(sizes[order])[:-1]
        data = self._read_grouped_ranges(distinct_indices, bounds, starts[order], sizes[order])
        return BinaryColumn(output_starts, sizes, data)

    def load_files(self, file_indices: Int64Array) -> list[File]:
        """Reads the files completely into memory."""
        sizes = self._sizes[file_indices]
        contents = self.read_ranges(file_indices, np.zeros_like(sizes), sizes)
        ranges = zip(file_indices.tolist(), contents.starts.tolist(), sizes.tolist(), strict=True)
        return [
            InMemoryFile(self.get_path(file_index), contents.data[start : start + size])
            for file_index, start, size in ranges
        ]

    def check_files(self, file_indices: Sequence[int]) -> None:
        """Raises FailedPreconditionError if one of these distinct files has changed."""
        if self.is_remote:
            self.map_files(lambda file: file.revalidate(), file_indices)
        else:
            zeros = np.zeros(len(file_indices), np.int64)
            self._read_grouped_ranges(np.array(file_indices), np.arange(len(file_indices) + 1), zeros, zeros)

    def pin_versions(self, etags: Mapping[str, str]) -> None:
        """Writes each file's checksum and current version into the pins. `etags` are from a listing, by URL."""
        file_indices = np.arange(len(self))
        checksums, versions = np.zeros(len(self), np.int64), np.zeros((len(self), 2), np.uint64)
        if is_pinned_by_etag(self.pins):
            listed_etags = (etags.get(self.get_path(file_index)) for file_index in range(len(self)))
            versions[:] = [get_etag_version(etag) if etag else (0, 0) for etag in listed_etags]
            file_indices = file_indices[versions[:, 1] == 0]
        if len(file_indices):
            checksums[file_indices], versions[file_indices] = self._checksum_files(file_indices)
        modified, changed = (column.astype("<u8").tobytes() for column in versions.T)
        self.pins.versions.CopyFrom(
            FileVersions(modified=modified, changed=changed, checksums=checksums.astype("<u4").tobytes())
        )
        self._load_versions()

    def _load_versions(self) -> None:
        pinned = self.pins.versions
        self._pinned_checksums = np.frombuffer(pinned.checksums, "<u4")
        self._pinned_modified = self._version_table.versions[:, 0] = np.frombuffer(pinned.modified, "<u8")
        self._version_table.versions[:, 1] = np.frombuffer(pinned.changed, "<u8")

    def _set_version_table(self, version_table: FileVersionTable) -> None:
        def open_by_index(file_index: int) -> File:
            return open_file(
                self.get_path(file_index),
                self.pins.sizes[file_index],
                version_table,
                file_index,
                self._roots,
                self._fits_range_cache,
            )

        self._version_table = version_table
        self._get_file = functools.lru_cache(_MAX_OPEN_CACHED_OBJECTS if self._fits_range_cache else _MAX_OPEN_FILES)(
            open_by_index
        )

    def _read_grouped_ranges(
        self,
        file_indices: Int64Array,
        bounds: Int64Array,
        starts: Int64Array,
        sizes: Int64Array,
        bypass_cache: bool = False,
    ) -> ByteArray:
        def read_file(index: int) -> ByteArray:
            file, ranges = self[int(file_indices[index])], slice(bounds[index], bounds[index + 1])
            return (file.read_uncached if bypass_cache else file.read_ranges)(starts[ranges], sizes[ranges])

        if len(file_indices) == 1:
            return read_file(0)
        for _ in range(2):
            if not (batch_reader := self._batch_reader) or not (
                result := batch_reader.read_ranges(file_indices, bounds, starts, sizes)
            ):
                self._batch_reader = None
                break
            data, versions = result
            if not len(mismatches := self._version_table.find_mismatches(file_indices, versions)):
                return data
            self._version_table.verify(mismatches)
        return np.concatenate([*self._iterate_results(read_file, range(len(file_indices)))])

    def _verify_contents(self, file_indices: Int64Array) -> None:
        """Accepts the current versions of these files if their contents are as pinned, and otherwise raises."""
        try:
            checksums, versions = self._checksum_files(file_indices)
            for file_index in file_indices[checksums != self._pinned_checksums[file_indices]][:1].tolist():
                raise FailedPreconditionError(
                    f"{self.get_path(file_index)} has changed since it was pinned. {REPIN_HINT}"
                )
            is_sampled = self._covered_sizes[file_indices] < self._sizes[file_indices]
            for file_index in file_indices[is_sampled & (versions[:, 0] != self._pinned_modified[file_indices])][
                :1
            ].tolist():
                raise FailedPreconditionError(f"{self.get_path(file_index)} {UNVERIFIED_CHANGE_MESSAGE}. {REPIN_HINT}")
        except FailedPreconditionError:
            self._version_table.has_mismatch = True
            raise
        self._version_table.versions[file_indices] = versions

    def _checksum_files(self, file_indices: Int64Array) -> tuple[Int64Array, Array]:
        """Returns the checksums of the files' current contents, and the corresponding versions."""
        start_time = time.time_ns()
        checksums, versions = self._read_checksums(file_indices)
        change_times = versions[:, 1].astype(np.int64)
        tick = _TICK_NANOSECONDS if (change_times % 10**9).any() else _COARSE_TICK_NANOSECONDS
        if (is_recent := change_times > start_time - tick).any():
            time.sleep(tick / 1e9)
            checksums[is_recent], versions[is_recent] = self._read_checksums(file_indices[is_recent])
        return checksums, versions

    def _read_checksums(self, file_indices: Int64Array) -> tuple[Int64Array, Array]:
        unpinned = copy.copy(self)
        unpinned._set_version_table(FileVersionTable(len(self)))

        def checksum_batch(batch: Int64Array) -> Int64Array:
            covered_sizes = self._covered_sizes[batch]
            data = unpinned._read_grouped_ranges(
                batch, *get_covered_ranges(self._sizes[batch], covered_sizes), bypass_cache=True
            )
            return compute_checksums(data, lengths_to_offsets(covered_sizes))

        # The objects of one batch are fetched concurrently; for local files, the batches are read concurrently.
        costs = np.maximum(self._covered_sizes[file_indices] * (not self.is_remote), _BATCH_BYTES // _BATCH_FILES)
        batches = np.split(file_indices, np.flatnonzero(np.diff(np.cumsum(costs) // _BATCH_BYTES)) + 1)
        results = (map if self.is_remote else iterate_concurrently)(checksum_batch, batches)
        progress = track_progress("computing checksums", "batches of files", batches)
        checksums = np.concatenate([result for _, result in zip(progress, results, strict=True)])
        return checksums, unpinned._version_table.versions[file_indices]
