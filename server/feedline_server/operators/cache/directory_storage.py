"""A cache store in a directory, which may be on a network file system."""

import errno
import fcntl
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from numba import types

from feedline.errors import FailedPreconditionError, ResourceExhaustedError
from feedline.schema import Array
from feedline_server.common.settings import GIB, format_size
from feedline_server.fs.local_file import OPEN_FLAGS, pread_ranges
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, kernel
from feedline_server.operators.cache.storage import LEASE_TIMEOUT_SECONDS, Lease, RangeRequest, Storage, StoredObject
from feedline_server.store import posix

_open = types.ExternalFunction("open", types.intc(types.uintp, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))

#: Writes leave this fraction of the file system free, up to the maximum, since commits may need the same disk.
_RESERVED_FRACTION, _MAX_RESERVED_BYTES = 0.1, 2 * GIB
_TEMPORARY_SUFFIX = ".tmp"


class DirectoryStorage(Storage):
    def __init__(self, location: str) -> None:
        super().__init__(os.path.abspath(location))
        self._directory = Path(self.location)

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError), open(self._directory / name, "rb") as file:
            file.seek(start)
            return file.read(size)
        return None

    def read_ranges(self, request: RangeRequest) -> tuple[ByteArray, Array]:
        paths = os.fsencode("".join([f"{self.location}/{name}\0" for name in request.names]))
        out = np.empty(int(request.sizes.sum()), np.uint8)
        arguments = OPEN_FLAGS, request.bounds, request.starts, request.sizes, out
        return out, _read_file_ranges(np.frombuffer(paths, np.uint8), *arguments)

    def write(self, name: str, data: bytes) -> None:
        path = self._directory / name
        with self._translate_errors():
            self._create_directory(path.parent)
            usage = shutil.disk_usage(self._directory)
            reserved_bytes = min(int(usage.total * _RESERVED_FRACTION), _MAX_RESERVED_BYTES)
            if data and usage.total and usage.free - len(data) < reserved_bytes:
                raise OSError(errno.ENOSPC, f"the last {format_size(reserved_bytes)} of its disk are reserved")
            posix.replace_file(path, path.with_name(uuid.uuid4().hex + _TEMPORARY_SUFFIX), data, durable=False)

    def delete(self, name: str) -> None:
        with self._translate_errors():
            (self._directory / name).unlink(missing_ok=True)

    def clear(self, directory: str) -> None:
        shutil.rmtree(self._directory / directory, ignore_errors=True)

    def list_objects(self, directory: str) -> Iterator[StoredObject]:
        root = f"{self.location}/{directory}/"
        for parent, _, names in os.walk(root):
            for name in names:
                with self._translate_errors(), suppress(FileNotFoundError):
                    status = os.stat(path := os.path.join(parent, name))
                    yield StoredObject(path.removeprefix(root), status.st_size, status.st_mtime)

    def list_directories(self) -> list[str]:
        with self._translate_errors(), suppress(FileNotFoundError):
            return os.listdir(self._directory)
        return []

    def acquire_lease(self, directory: str) -> Lease | None:
        """The lock ends with its process. The modification time covers a process that is alive but has stopped."""
        path = self._directory / directory
        with self._translate_errors(), ExitStack() as cleanup:
            self._create_directory(path)
            descriptor = os.open(path / "lease", os.O_RDWR | os.O_CREAT, 0o666)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.time() < os.fstat(descriptor).st_mtime + LEASE_TIMEOUT_SECONDS:
                    return None
            else:
                for temporary_path in path.glob(f"*{_TEMPORARY_SUFFIX}"):  # Its writer was killed.
                    temporary_path.unlink(missing_ok=True)
            (lease := _FileLease(descriptor)).renew()
            cleanup.pop_all()
            return lease

    def _create_directory(self, path: Path) -> None:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in posix.NO_SPACE_ERRNOS:
                raise ResourceExhaustedError(
                    f"cannot write to the cache store {self.location}: {error.strerror}. The rows that are cached "
                    "remain valid; free some space there, or give the server a --cache-store with more room"
                ) from None
            raise FailedPreconditionError(
                f"cannot use the cache store {self.location}: {error}; check the server's --cache-store"
            ) from None


class _FileLease:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def renew(self) -> None:
        with suppress(OSError):  # On NFS, another server may have deleted the file.
            os.utime(self._descriptor)

    def release(self) -> None:
        os.close(self._descriptor)


@kernel
def _read_file_ranges(
    paths: ByteArray, flags: int, bounds: Int64Array, starts: Int64Array, sizes: Int64Array, out: OutByteArray
) -> Array:
    """`paths` are NUL-terminated. Returns, for each file, whether reading it failed."""
    has_failed, path_offset, output_offset = np.ones(len(bounds) - 1, np.bool_), 0, 0
    for index in range(len(has_failed)):
        first, stop = bounds[index], bounds[index + 1]
        descriptor = _open(paths.ctypes.data + np.uintp(path_offset), np.intc(flags))
        if descriptor >= 0:
            has_failed[index] = pread_ranges(descriptor, starts[first:stop], sizes[first:stop], out, output_offset) < 0
            _close(descriptor)
        for range_index in range(first, stop):
            output_offset += sizes[range_index]
        while paths[path_offset]:
            path_offset += 1
        path_offset += 1
    return has_failed
