"""A file's bytes after decompression and, for text, after transcoding to UTF-8."""

import codecs
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.errors import InvalidArgumentError
from feedline_server.formats.compression import CHUNK_BYTES, DecompressionContext, Decompressor
from feedline_server.fs.file import File
from feedline_server.kernels.jit import ByteArray

#: Files up to this size are read in one call.
SMALL_FILE_BYTES = 256 << 10
#: A tar file ends with up to this many bytes of zero padding, which hold no rows.
_MAX_PADDING_BYTES = 11 << 10


def read_magic_bytes(file: File) -> bytes:
    return file.read_at(0, min(file.size, 12)).tobytes()


def open_arrow_input(file: File) -> pa.NativeFile | io.RawIOBase:
    """Reads a small file into memory, since Arrow makes several reads and each is slow through a Python file."""
    if file.size > SMALL_FILE_BYTES:
        return file.open_stream()
    return pa.BufferReader(pa.py_buffer(file.read_at(0, file.size)))


def normalize_encoding(name: str) -> str:
    """Returns "" for UTF-8, and otherwise `name`. Raises InvalidArgumentError if it is not a text encoding."""
    try:
        "a".encode(name or "utf-8")
    except LookupError, ValueError:
        raise InvalidArgumentError(f"encoding is {name!r}; it must name a text encoding, such as 'cp1252'") from None
    return "" if codecs.lookup(name or "utf-8").name.startswith("utf-8") else name


class Window(NamedTuple):
    data: ByteArray
    #: Whether the stream ends with `data`.
    is_last: bool
    #: Set if the stream ends early because it is corrupt.
    corruption_error: str = ""


class DecodedStream:
    """Random access by decoded offset. A compressed file is sequential, so seeking backwards restarts it."""

    #: The buffered decoded bytes, their offset, and the chunks that follow them.
    _buffer: bytes
    _buffer_offset: int
    _chunks: Iterator[bytes]
    _decompressor: Decompressor

    def __init__(
        self, file: File, compression: str, encoding: str = "", context: DecompressionContext | None = None
    ) -> None:
        """`context` is required if `compression` or `encoding` is set."""
        self.file, self._compression, self._encoding, self._context = file, compression, encoding, context
        self.is_seekable = not (compression or encoding)
        self._restart()

    def describe_offset(self, offset: int) -> str:
        return f"offset {offset:,}{'' if self.is_seekable else ' of its decoded bytes'}"

    def get_line_number(self, offset: int) -> int:
        step = 16 * CHUNK_BYTES
        windows = (self.read_window(start, min(step, offset - start)) for start in range(0, offset, step))
        return 1 + sum(int(np.count_nonzero(window.data == ord("\n"))) for window in windows)

    def advance_toward(self, offset: int, max_bytes: int) -> bool:
        """Decodes up to `max_bytes` toward `offset`. Returns whether `offset` is now cheap to reach."""
        stop = self._buffer_offset + len(self._buffer)
        return self.is_seekable or offset <= stop + max_bytes or self.read_window(stop + max_bytes, 1).is_last

    def read_window(self, offset: int, size: int) -> Window:
        """Returns `size` bytes from `offset`, or fewer at the end of the stream."""
        if self.is_seekable:
            size = max(min(size, self.file.size - offset), 0)
            return Window(self.file.read_at(offset, size), offset + size >= self.file.size)
        if offset < self._buffer_offset:
            self._restart()
        stop = self._buffer_offset + len(self._buffer)
        parts = [self._buffer[offset - self._buffer_offset :]]
        while stop <= offset + size and (chunk := next(self._chunks, b"")):
            parts += [chunk[max(offset - stop, 0) :]] if stop + len(chunk) > offset else []
            stop += len(chunk)
        self._buffer_offset, self._buffer = min(offset, stop), b"".join(parts)
        is_last = stop <= offset + size
        return Window(
            np.frombuffer(self._buffer, np.uint8)[:size],
            is_last,
            self._decompressor.corruption_error if is_last else "",
        )

    def count_lost_bytes(self, offset: int) -> int:
        """Estimates how many stored bytes follow the decoded `offset`.

        It decompresses the file again, so that the result does not depend on how far this stream has read ahead.
        """
        if self.is_seekable:
            tail_size = min(self.file.size - offset, _MAX_PADDING_BYTES)
            tail = self.file.read_at(self.file.size - tail_size, tail_size).tobytes()
            return self.file.size - offset - (tail_size - len(tail.rstrip(b"\0")))
        if not offset:
            return self.file.size
        decompressor = self._create_decompressor()
        decoded_size = stored_size = 0
        for chunk in self._iter_chunks(decompressor):
            decoded_size, stored_size = decoded_size + len(chunk), decompressor.stored_offset
            if decoded_size > offset:
                break
        return self.file.size - stored_size * offset // decoded_size

    def _restart(self) -> None:
        self._buffer_offset, self._buffer = 0, b""
        self._decompressor = self._create_decompressor()
        self._chunks = self._iter_chunks(self._decompressor)

    def _create_decompressor(self) -> Decompressor:
        return Decompressor(self.file, self._compression, self._context)

    def _iter_chunks(self, decompressor: Decompressor) -> Iterator[bytes]:
        chunks = decompressor.iter_chunks()
        return _transcode_chunks(chunks, self._encoding, self.file.path) if self._encoding else chunks


def _transcode_chunks(chunks: Iterator[bytes], encoding: str, path: str) -> Iterator[bytes]:
    try:
        yield from (text.encode() for text in codecs.iterdecode(chunks, encoding))
    except UnicodeError as error:
        raise InvalidArgumentError(f"{path} is not in the encoding {encoding!r} ({error}); fix encoding=") from None
