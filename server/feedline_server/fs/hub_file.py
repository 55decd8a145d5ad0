"""A file of one commit on the Hugging Face Hub. It cannot change, and is downloaded when its rows are first read."""

import os
from collections.abc import Hashable

import numpy as np

from feedline.errors import DataLossError
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file import File, FileVersionTable
from feedline_server.fs.local_file import OPEN_FLAGS, pread_ranges
from feedline_server.fs.object_file import read_merged_ranges
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.placement import allocate_bytes
from feedline_server.runtime.single_flight import SingleFlight

#: The first few small reads of a large file are range requests, so that reading its header or footer downloads little.
_MIN_LARGE_FILE_BYTES, _MAX_RANGE_REQUESTS, _MAX_RANGE_FRACTION = 1 << 20, 4, 1 / 16


class HubFile(File):
    def __init__(
        self, path: str, size: int, version_table: FileVersionTable, file_index: int, roots: DataRoots
    ) -> None:
        super().__init__(path, size, version_table, file_index)
        self._repository, self._key = roots.locate_repository(path)
        self._local_path, self._downloads = self._repository.find_cached_file(self._key), SingleFlight()
        self._request_count = self._requested_bytes = 0

    @property
    def cache_key(self) -> Hashable:
        return self.path

    @property
    def content_id(self) -> bytes:
        return self._version_table.get_version(self._file_index)[0].to_bytes(8)

    def check_version(self) -> None:
        pass

    def read_ranges(self, starts: Int64Array, sizes: Int64Array) -> ByteArray:
        if not sizes.any():
            return np.empty(0, np.uint8)
        if not (local_path := self._local_path) or not os.path.exists(local_path):
            self._request_count += len(starts)
            self._requested_bytes += int(sizes.sum())
            is_small = (
                self._request_count <= _MAX_RANGE_REQUESTS and self._requested_bytes <= _MAX_RANGE_FRACTION * self.size
            )
            if is_small and self.size >= _MIN_LARGE_FILE_BYTES:
                return read_merged_ranges(self._fetch_range, starts, sizes)
            local_path = self._local_path = self._downloads.load("", lambda: self._repository.download_file(self._key))
        out, descriptor = allocate_bytes(int(sizes.sum())), os.open(local_path, OPEN_FLAGS)
        try:
            if os.fstat(descriptor).st_size != self.size or pread_ranges(descriptor, starts, sizes, out, 0) < 0:
                raise DataLossError(
                    f"the cached copy of {self.path} is incomplete; delete {os.path.realpath(local_path)}"
                )
        finally:
            os.close(descriptor)
        return out

    def _fetch_range(self, start: int, stop: int) -> ByteArray:
        if len(data := self._repository.fetch_range(self._key, start, stop)) != stop - start:
            raise DataLossError(f"{self.path} lacks the bytes from {start:,} to {stop:,}")
        return np.frombuffer(data, np.uint8)
