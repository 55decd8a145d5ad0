"""Reads many local files in one call, without the GIL. For small files, Python overhead would dominate otherwise.

It requires Linux's statx, whose result has the same layout on every architecture.
"""

import ctypes
import functools
import os
import stat

import numpy as np
from numba import types

from feedline.errors import PermissionDeniedError
from feedline.schema import Array
from feedline.v1.store_pb2 import Pins
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.local_file import OPEN_FLAGS, pread_ranges
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutUInt64Array, inline, kernel
from feedline_server.kernels.placement import allocate_bytes

if not hasattr(ctypes.CDLL(None), "statx"):
    raise ImportError("this system has no statx")

_open = types.ExternalFunction("open", types.intc(types.uintp, types.intc))
_close = types.ExternalFunction("close", types.intc(types.intc))
_statx = types.ExternalFunction("statx", types.intc(types.intc, types.uintp, types.intc, types.uintc, types.uintp))
#: The mask is STATX_TYPE, STATX_MTIME, STATX_CTIME and STATX_SIZE.
_AT_EMPTY_PATH, _STATX_MASK = 0x1000, 0x1 | 0x40 | 0x80 | 0x200
_FILE_TYPE_MASK, _REGULAR_FILE = 0o170000, stat.S_IFREG


class BatchReader:
    def __init__(self, pins: Pins, file_sizes: Int64Array, roots: DataRoots) -> None:
        self._pins, self._file_sizes, self._roots = pins, file_sizes, roots

    def read_ranges(
        self, file_indices: Int64Array, bounds: Int64Array, starts: Int64Array, sizes: Int64Array
    ) -> tuple[ByteArray, Array] | None:
        """Returns the concatenated ranges and each file's version. `bounds` delimits the ranges of each file.

        Returns None if a file is a symbolic link or cannot be read, so that LocalFile handles it.
        """
        resolve_directory = functools.cache(
            lambda directory: self._roots.resolve_path(f"{self._pins.base}/{directory}") + "/"
        )
        names = (name.rpartition("/") for name in map(self._pins.names.__getitem__, file_indices.tolist()))
        try:
            paths = np.frombuffer(
                os.fsencode("".join([f"{resolve_directory(directory)}{name}\0" for directory, _, name in names])), "u1"
            )
        except OSError, PermissionDeniedError:
            return None
        out, file_statuses = allocate_bytes(int(sizes.sum())), np.empty((len(file_indices), 3), np.uint64)
        if not _read_files(paths, OPEN_FLAGS | os.O_NOFOLLOW, bounds, starts, sizes, out, file_statuses.ravel()):
            return None
        return (
            (out, file_statuses[:, :2]) if np.array_equal(file_statuses[:, 2], self._file_sizes[file_indices]) else None
        )


@inline
def _get_file_status(descriptor: int, statx_buffer: OutUInt64Array) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Returns the version and size of a regular file, and otherwise zeros. The last word of `statx_buffer` is zero."""
    empty_path, half_word_bits = statx_buffer.ctypes.data + np.uintp(8 * (len(statx_buffer) - 1)), np.uint64(32)
    failed = _statx(
        np.intc(descriptor), empty_path, np.intc(_AT_EMPTY_PATH), np.uintc(_STATX_MASK), statx_buffer.ctypes.data
    )
    if (
        failed
        or np.int64(statx_buffer[0]) & _STATX_MASK != _STATX_MASK
        or np.int64(statx_buffer[3] >> half_word_bits) & _FILE_TYPE_MASK != _REGULAR_FILE
    ):
        return np.uint64(0), np.uint64(0), np.uint64(0)
    modified = statx_buffer[14] * np.uint64(10**9) + (statx_buffer[15] << half_word_bits >> half_word_bits)
    changed = statx_buffer[12] * np.uint64(10**9) + (statx_buffer[13] << half_word_bits >> half_word_bits)
    return modified, max(changed, np.uint64(1)), statx_buffer[5]


@kernel
def _read_files(
    paths: ByteArray,
    flags: int,
    bounds: Int64Array,
    starts: Int64Array,
    sizes: Int64Array,
    out: OutByteArray,
    file_statuses: OutUInt64Array,
) -> bool:
    """`paths` are NUL-terminated. Returns False if a read fails, or if a file's status changes during it."""
    path_offset, output_offset, statx_buffer = 0, 0, np.zeros(33, np.uint64)
    for file_index in range(len(bounds) - 1):
        descriptor = _open(paths.ctypes.data + np.uintp(path_offset), np.intc(flags))
        if descriptor < 0:
            return False
        first, stop, file_status = (
            bounds[file_index],
            bounds[file_index + 1],
            _get_file_status(descriptor, statx_buffer),
        )
        output_offset = (
            pread_ranges(descriptor, starts[first:stop], sizes[first:stop], out, output_offset)
            if file_status[1]
            else -1
        )
        is_unchanged = output_offset >= 0 and _get_file_status(descriptor, statx_buffer) == file_status
        _close(descriptor)
        if not is_unchanged:
            return False
        file_statuses[3 * file_index], file_statuses[3 * file_index + 1], file_statuses[3 * file_index + 2] = (
            file_status
        )
        while paths[path_offset]:
            path_offset += 1
        path_offset += 1
    return True
