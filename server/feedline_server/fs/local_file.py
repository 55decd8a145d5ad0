"""A local file. Its version is its size and its modification and status change times.

The inode number is not used, because it is not stable on bucket mounts.

Files are read with pread and never mapped: accessing a mapped file after it is truncated kills the process.
"""

import os
import stat
from collections.abc import Hashable

import numpy as np
from numba import types

from feedline.errors import FeedlineError, InvalidArgumentError, PermissionDeniedError
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file import File, FileVersion, FileVersionTable
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, kernel
from feedline_server.kernels.placement import allocate_bytes

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))

#: Without O_NONBLOCK, opening a FIFO that has replaced the file would block.
OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
#: A read is repeated if the file gets a new version with the same contents meanwhile, as after chmod.
_READ_ATTEMPTS = 3


def _get_version(status: os.stat_result) -> FileVersion:
    return status.st_mtime_ns % 2**64, status.st_ctime_ns % 2**64 or 1


class LocalFile(File):
    def __init__(
        self, path: str, size: int, version_table: FileVersionTable, file_index: int, roots: DataRoots
    ) -> None:
        """Checks that the file is under a root and has its pinned contents."""
        super().__init__(path, size, version_table, file_index)
        self._roots = roots
        self._resolve_path()
        self._cache_key = self._real_path, size, self._version

    @property
    def cache_key(self) -> Hashable:
        return self._cache_key

    def check_version(self) -> None:
        status = self._get_status(self.path)
        if _get_version(status) != self._version or status.st_size != self.size:
            self._resolve_path()

    def read_ranges(self, starts: Int64Array, sizes: Int64Array) -> ByteArray:
        out = allocate_bytes(int(sizes.sum()))
        for _ in range(_READ_ATTEMPTS):
            version = self._version
            try:
                is_read = self._read_version(version, starts, sizes, out)
            except OSError as error:
                error_type = PermissionDeniedError if isinstance(error, PermissionError) else FeedlineError
                raise error_type(f"cannot read {self.path}: {error.strerror or error}") from None
            finally:
                self.check_version()
            if is_read and version == self._version:
                return out
        raise self._record_change()

    def _read_version(self, version: FileVersion, starts: Int64Array, sizes: Int64Array, out: OutByteArray) -> bool:
        """Fills `out`, unless the file is at another version."""
        descriptor = os.open(self._real_path, OPEN_FLAGS)
        try:
            if _get_version(os.fstat(descriptor)) != version:
                return False
            if pread_ranges(descriptor, starts, sizes, out, 0) < 0:
                raise OSError("pread failed or returned too few bytes")
            return True
        finally:
            os.close(descriptor)

    def _resolve_path(self) -> None:
        real_path = self._roots.resolve_path(self.path)
        status = self._get_status(real_path)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidArgumentError(f"{self.path} is not a regular file")
        self._require_pinned_size(status.st_size)
        self._require_pinned_version(version := _get_version(status))
        self._real_path, self._version = real_path, version

    def _get_status(self, path: str) -> os.stat_result:
        try:
            return os.stat(path)
        except OSError as error:
            raise self._record_change(f"is gone ({error.strerror})") from None


@kernel
def pread_ranges(descriptor: int, starts: Int64Array, sizes: Int64Array, out: OutByteArray, output_offset: int) -> int:
    """Fills `out` from `output_offset`, merging adjacent ranges. Returns the end offset, or -1 on failure."""
    index = 0
    while index < len(starts):
        start, size = starts[index], sizes[index]
        index += 1
        while index < len(starts) and starts[index] == start + size:
            size += sizes[index]
            index += 1
        if size < 0 or output_offset + size > len(out):
            return -1
        while size:
            read_size = _pread(np.intc(descriptor), out.ctypes.data + np.uintp(output_offset), size, start)
            if read_size <= 0:
                return -1
            output_offset, start, size = output_offset + read_size, start + read_size, size - read_size
    return output_offset
