"""Reads NumPy's .npy files."""

import math
import tokenize
from collections.abc import Iterator

import numpy as np
from numpy.lib import format as npy

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import Array, ColumnType
from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.columnar.tensors import column_from_array, get_dtype_name
from feedline_server.common.digest import compute_digest
from feedline_server.formats.base import VERSION_CHECK_ROWS, FormatContext
from feedline_server.formats.seekable import SeekableReader
from feedline_server.formats.signatures import (
    create_unsupported_error,
    open_supported_files,
    reject_other_format_on_error,
)
from feedline_server.fs.file import File
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.progress import track_progress
from feedline_server.runtime.scheduler import io_pool
from feedline_server.runtime.task_context import get_context

_MAGIC_BYTES = len(npy.MAGIC_PREFIX)
#: Files whose mean size is below this are cached as one block.
_SMALL_FILE_BYTES = 128 << 10
#: NumPy's default of 10,000 is less than the header of a wide structured array.
_MAX_HEADER_BYTES = 1 << 20
_PROGRESS_DESCRIPTION = "filling the cache of arrays"


class _NpyFile:
    def __init__(self, file: File, environment: RuntimeEnvironment, fits_memory: bool) -> None:
        """`fits_memory` is whether the file's whole source may be kept in the array cache."""
        self.file, self._environment = file, environment
        with file.open_stream() as stream, reject_other_format_on_error(file, "npy"):
            try:
                version = npy.read_magic(stream)
                read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
                shape, is_fortran_order, self._dtype = read_header(stream, _MAX_HEADER_BYTES)
            except (ValueError, TypeError, SyntaxError, tokenize.TokenError, MemoryError) as error:
                raise DataLossError(f"{file.path} is corrupt or is not a .npy file, at offset 0: {error}") from None
            self._data_offset = stream.tell()
        if not shape or min(shape) < 0:
            raise InvalidArgumentError(
                f"{file.path} has the unsupported shape {shape}; it needs a first dimension to be sliced along"
            )
        self.row_count, self._row_shape = shape[0], shape[1:]
        self.schema = {"value": ColumnType(get_dtype_name(self._dtype, file.path), self._row_shape)}
        self.row_bytes = math.prod(self._row_shape) * self._dtype.itemsize
        if (stop := self._data_offset + self.row_count * self.row_bytes) != file.size:
            if stop < file.size - _MAGIC_BYTES and file.read_at(stop, _MAGIC_BYTES).tobytes() == npy.MAGIC_PREFIX:
                raise create_unsupported_error(file.path, "several arrays in one file")
            raise DataLossError(
                f"{file.path} ends at offset {file.size:,}, but the array in its header ends at "
                f"{stop:,}; it is truncated, or has trailing data"
            )
        self._is_fortran_order = is_fortran_order and len(shape) > 1
        self._fits_memory, self.cache_key = fits_memory, ("npy", file.cache_key)
        self.uses_disk_cache = self._is_fortran_order and not fits_memory

    def prepare(self) -> None:
        """Loads a Fortran-ordered array now. Another one loads in the background, and is read directly meanwhile."""
        if self.row_count and self._is_fortran_order:
            self._load_array()
        elif self.row_count and self._fits_memory and self._environment.array_cache.find(self.cache_key) is None:
            io_pool.submit(self._load_array)

    def take(self, indices: Int64Array) -> Block:
        array_cache = self._environment.array_cache
        cached: Block | None = self._load_array() if self._is_fortran_order else array_cache.find(self.cache_key)
        if cached is not None:
            block = cached.take_lazy(indices) if self._fits_memory else cached.take(indices)
            self.file.check_version()
            return block
        starts = self._data_offset + indices * self.row_bytes
        return self._to_block(len(indices), self.file.read_ranges(starts, np.full(len(indices), self.row_bytes)))

    def _load_array(self) -> Block:
        if self._fits_memory:
            return self._environment.array_cache.get_or_load(self.cache_key, self._read_array)
        return self._environment.disk_cache.get_or_fill(self.cache_key, self._iterate_transposed, self.schema)

    def _read_array(self) -> Block:
        return self._to_block(self.row_count, self.file.read_at(self._data_offset, self.row_count * self.row_bytes))

    def _iterate_transposed(self) -> Iterator[Block]:
        """Yields the rows of a Fortran-ordered array, in which each row is strided across the whole file."""
        item_bytes = self._dtype.itemsize
        step = max(4 * self._environment.settings.block_bytes // max(self.row_bytes, 1), 1)
        starts = self._data_offset + np.arange(math.prod(self._row_shape)) * self.row_count * item_bytes
        for first_row in range(0, self.row_count, step):
            row_count = min(step, self.row_count - first_row)
            data = self.file.read_ranges(starts + first_row * item_bytes, np.full(len(starts), row_count * item_bytes))
            yield self._to_block(row_count, data)

    def _to_block(self, row_count: int, data: ByteArray) -> Block:
        shape = row_count, *self._row_shape
        array: Array = np.ndarray(shape, self._dtype, data, order="F" if self._is_fortran_order else "C")
        return Block(row_count, {"value": column_from_array(array)})


class NpyReader(SeekableReader[_NpyFile]):
    def __init__(self, context: FormatContext) -> None:
        files, environment = context.files, context.plan_context.environment
        fits_memory = files.total_bytes <= environment.array_cache.capacity // 2
        super().__init__(open_supported_files(context, lambda index: _NpyFile(files[index], environment, fits_memory)))
        self._environment = environment
        #: The key of all rows in the array cache, if the files are small enough to be cached as one block.
        self._combined_key = None
        if fits_memory and len(files) > 1 and files.total_bytes < _SMALL_FILE_BYTES * len(files):
            self._combined_key = compute_digest(None, *(str(file.cache_key) for file in self._files))
        fits_disk = files.total_bytes <= environment.disk_cache.capacity
        self._pinned_keys = [file.cache_key for file in self._files if file.uses_disk_cache and fits_disk]

    @property
    def disk_cache_bytes(self) -> int:
        return sum(file.row_count * file.row_bytes for file in self._files if file.uses_disk_cache)

    def prepare(self) -> None:
        if self._pinned_keys:
            get_context().group.retain([*map(self._environment.disk_cache.pin, self._pinned_keys)])
        if self._combined_key:
            self._load_combined_rows()
            return
        for file in track_progress(_PROGRESS_DESCRIPTION, "files", self._files):
            file.prepare()

    def take(self, indices: Int64Array) -> Block:
        if not self._combined_key:
            return super().take(indices)
        for index in set(self._offsets.searchsorted(indices[:VERSION_CHECK_ROWS], "right").tolist()):
            self._files[index - 1].file.check_version()
        return self._load_combined_rows().take_lazy(indices)

    def _load_combined_rows(self) -> Block:
        def read_all_files() -> Block:
            files = enumerate(track_progress(_PROGRESS_DESCRIPTION, "files", self._files))
            return concat_blocks(
                [self._take_from_split(index, np.arange(file.row_count)) for index, file in files if file.row_count]
            )

        return self._environment.array_cache.get_or_load(self._combined_key, read_all_files)
