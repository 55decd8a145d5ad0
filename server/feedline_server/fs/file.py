"""The interface of a pinned file or object."""

import hashlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from feedline.errors import FailedPreconditionError, FeedlineError
from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.memory import copy_ranges

REPIN_HINT = (
    "Restore it to continue; or create the dataset again with replace=True, which makes a new version on which "
    "earlier positions are refused"
)


#: A file's modification and status change times in nanoseconds, or the hash of an object's ETag and 1.
type FileVersion = tuple[int, int]


def get_etag_version(etag: str) -> FileVersion:
    """Returns the version for `etag`, ignoring quotes: some services add them in headers but not in listings."""
    return int.from_bytes(hashlib.blake2b(etag.strip('"').encode(), digest_size=8).digest()), 1


class FileVersionTable:
    """For each file of a source, the last version that is known to have the pinned contents."""

    def __init__(self, file_count: int, verify: Callable[[Int64Array], None] = lambda file_indices: None) -> None:
        """`verify(file_indices)` is called for files at another version. It updates their `versions`, or raises."""
        #: A second component of 0 marks a file that has not been read. Its first observed version counts as pinned.
        self.versions = np.zeros((file_count, 2), np.uint64)
        self.verify = verify
        #: Whether any file has been found to differ from its pins.
        self.has_mismatch = False

    def get_version(self, file_index: int) -> FileVersion:
        modified, changed = self.versions[file_index].tolist()
        return modified, changed

    def find_mismatches(self, file_indices: Int64Array, versions: Array) -> Int64Array:
        """Returns those of the distinct `file_indices` whose known versions differ from `versions`."""
        is_unread = self.versions[file_indices, 1] == 0
        self.versions[file_indices[is_unread]] = versions[is_unread]
        return file_indices.compress((self.versions[file_indices] != versions).any(axis=1))


class File(ABC):
    """A file whose reads are checked against its pinned version. Any thread may read it."""

    def __init__(self, path: str, size: int, version_table: FileVersionTable, file_index: int) -> None:
        self.path, self.size, self._version_table, self._file_index = path, size, version_table, file_index
        self.has_changed = False

    @property
    @abstractmethod
    def cache_key(self) -> Hashable:
        """Identifies the file's contents in caches."""

    @property
    def content_id(self) -> bytes | None:
        """A hash of the contents that is known without reading them, if there is one."""
        return None

    @abstractmethod
    def check_version(self) -> None:
        """Raises FailedPreconditionError if the file has changed. Call it after using cached data from the file."""

    @abstractmethod
    def read_ranges(self, starts: Int64Array, sizes: Int64Array) -> ByteArray:
        """Returns the concatenated byte ranges. Raises FailedPreconditionError if the file has changed."""

    def revalidate(self) -> None:
        """Like `check_version`, but never relies on a recent result."""
        self.check_version()

    def read_uncached(self, starts: Int64Array, sizes: Int64Array) -> ByteArray:
        """Like `read_ranges`, but without caching or read-ahead."""
        return self.read_ranges(starts, sizes)

    def read_at(self, start: int, size: int) -> ByteArray:
        return self.read_ranges(np.array([start]), np.array([size]))

    def open_stream(self) -> io.RawIOBase:
        """Returns a file object for libraries. It holds no descriptor between reads, so it need not be closed."""
        return _FileStream(self)

    def _require_pinned_size(self, size: int) -> None:
        if size != self.size:
            raise self._record_change(f"has {size:,} bytes but had {self.size:,} when it was pinned")

    def _require_pinned_version(self, version: FileVersion) -> None:
        """Raises unless the file has its pinned contents at `version`."""
        if version == self._version_table.get_version(self._file_index):
            return
        file_indices, versions = np.array([self._file_index]), np.array([version], np.uint64)
        if len(self._version_table.find_mismatches(file_indices, versions)):
            self._version_table.verify(file_indices)
            if version != self._version_table.get_version(self._file_index):
                raise self._record_change()

    def _record_change(self, description: str = "changed while it was being read") -> FeedlineError:
        self.has_changed = self._version_table.has_mismatch = True
        return FailedPreconditionError(f"{self.path} {description}. {REPIN_HINT}")


class InMemoryFile(File):
    """A file that was read completely and checked at that time. Nothing derived from it is cached."""

    cache_key = ""

    def __init__(self, path: str, data: ByteArray) -> None:
        self.path, self.size, self._data = path, len(data), data

    def check_version(self) -> None:
        pass

    def read_ranges(self, starts: Int64Array, sizes: Int64Array) -> ByteArray:
        return copy_ranges(self._data, starts, sizes)

    def read_at(self, start: int, size: int) -> ByteArray:
        return self._data[start : start + size]


class _FileStream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def read_buffer(self, size: int = -1) -> ByteArray:
        """Arrow prefers this method to `read`, which saves a copy."""
        remaining_bytes = max(self._file.size - self._position, 0)
        data = self._file.read_at(self._position, remaining_bytes if size < 0 else min(size, remaining_bytes))
        self._position += len(data)
        return data

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).tobytes()

    def readinto(self, buffer: Any) -> int:
        data = self.read_buffer(len(buffer))
        buffer[: len(data)] = data.data
        return len(data)
