"""Detects a file's compression, and decompresses it with memory that is charged to the memory pool.

Arrow decompresses gzip, zstd, bzip2 and LZ4, and so defines which bytes precede a corruption. The standard library
decompresses what Arrow cannot: xz, zstd windows over 128 MiB, and gzip with trailing padding.
"""

import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from feedline.errors import InvalidArgumentError, ResourceExhaustedError
from feedline_server.formats.read_policy import ReadPolicy
from feedline_server.fs.file import File
from feedline_server.runtime.environment import RuntimeEnvironment

CHUNK_BYTES = 64 << 10
#: The `ReadPolicy` feature of valid streams that format 1 treated as corrupt. Its wording is pinned.
EXTENDED_STREAM = "a long zstd window, a leading skippable frame or gzip padding"

_GZIP, _ZSTD, _LZ4 = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18"
_CODECS = {_GZIP: "gzip", _ZSTD: "zstd", _LZ4: "lz4", b"\xfd7zXZ\0": "xz"}
_CODECS |= {b"BZh%d%s" % (level, magic): "bz2" for level in range(1, 10) for magic in (b"1AY&SY", b"\x17rE8P\x90")}
_SKIPPABLE_FRAMES = tuple(bytes([low_byte]) + b"\x2a\x4d\x18" for low_byte in range(0x50, 0x60))
_ARROW_MAX_WINDOW_BYTES = 1 << 27
_ZSTD_HEADER_BYTES = 18
#: More zero bytes than any gzip trailer ends with.
_GZIP_PADDING = bytes(10)
#: The filter flags in an xz block header: LZMA2's id, the size of its properties, and its dictionary size.
_LZMA2_FLAGS = re.compile(rb"\x21\x01([\0-\x28])")
_READ_BUFFER_BYTES = 16 * CHUNK_BYTES
#: The history of the codecs whose header does not state it: a deflate window, and a bzip2 or LZ4 block.
_HISTORY_BYTES = {"gzip": 32 << 10, "bz2": 4 << 20, "lz4": 4 << 20}
_RESERVATION_STEP_BYTES = 256 << 10


class DecompressionContext(NamedTuple):
    environment: RuntimeEnvironment
    policy: ReadPolicy
    #: Whether to yield every byte that precedes a corruption. That takes a second pass once one is found.
    is_exact: bool


def detect_codec(head: bytes) -> str:
    """Returns the codec of a file that begins with `head`, or "" if it is not compressed."""
    return next((name for magic, name in _CODECS.items() if head.startswith(magic)), "")


def detect_codec_after_skippable_frames(file: File, head: bytes) -> str:
    """Returns "zstd" or "lz4" if the file begins with a skippable frame, which both codecs have. Otherwise ""."""
    offset = 0
    while head.startswith(_SKIPPABLE_FRAMES):
        offset += 8 + int.from_bytes(head[4:8], "little")
        head = _read_range(file, offset, 8)
    return "" if not offset else "lz4" if head.startswith(_LZ4) else "zstd"


def is_extended_stream(file: File) -> bool:
    """Whether the head or the tail of the file shows an `EXTENDED_STREAM`."""
    head = _read_range(file, 0, _ZSTD_HEADER_BYTES)
    if head.startswith(_GZIP):
        return _read_tail(file, len(_GZIP_PADDING)) == _GZIP_PADDING
    return head.startswith(_SKIPPABLE_FRAMES) or _get_window_size(head) > _ARROW_MAX_WINDOW_BYTES


class Decompressor:
    """One pass over a file. Chunk sizes are fixed, so the offset of a corruption depends only on the file."""

    def __init__(self, file: File, codec: str, context: DecompressionContext | None) -> None:
        self._file, self._codec, self._context = file, codec, context
        self._byte_count = 0
        #: Why the chunks ended early. Empty if the stream is intact.
        self.corruption_error = ""

    @property
    def stored_offset(self) -> int:
        """The number of compressed bytes that have been consumed."""
        return self._raw.tell()

    def iter_chunks(self) -> Iterator[bytes]:
        if self._codec == "xz":
            yield from self._iter_remaining(self._iter_xz)
            return
        for chunk_bytes in (CHUNK_BYTES, 1) if self._context and self._context.is_exact else (CHUNK_BYTES,):
            try:
                yield from self._iter_arrow(chunk_bytes)
                return
            except (OSError, pa.ArrowInvalid) as error:
                if decoder := self._find_fallback_decoder(str(error)):
                    yield from self._iter_remaining(decoder)
                    return
                self._handle_error(error)

    def _open_raw(self) -> io.BufferedReader[io.RawIOBase]:
        self._raw = io.BufferedReader(self._file.open_stream(), _READ_BUFFER_BYTES)
        return self._raw

    def _iter_arrow(self, chunk_bytes: int) -> Iterator[bytes]:
        raw = self._open_raw()
        history_bytes = _get_history_size(self._codec, raw.peek(_ZSTD_HEADER_BYTES))
        stream = pa.PythonFile(raw, "r")
        stream = pa.CompressedInputStream(stream, self._codec) if self._codec else stream
        self._arrow_stream = stream  # It closes `_raw` when it is collected.
        for _ in range(self._byte_count // CHUNK_BYTES):
            stream.read(CHUNK_BYTES)
        for chunk in self._charge_memory(iter(lambda: stream.read(chunk_bytes), b""), history_bytes):
            self._byte_count += len(chunk)
            yield chunk

    def _charge_memory(self, chunks: Iterator[bytes], history_bytes: int) -> Iterator[bytes]:
        """Yields a decoder's `chunks`, and reserves its buffers. They occupy memory only as far as they are filled."""
        assert self._context
        environment, description = self._context.environment, f"decompressing {self._file.path}"
        reservation, reserved_bytes, filled_bytes = None, 0, 0
        for chunk in chunks:
            filled_bytes = min(filled_bytes + len(chunk), history_bytes + _READ_BUFFER_BYTES)
            if filled_bytes >= reserved_bytes + _RESERVATION_STEP_BYTES:
                reservation = reservation or environment.reserve_memory(description)
                reservation.resize(reserved_bytes := filled_bytes)
            yield chunk

    def _find_fallback_decoder(self, arrow_error: str) -> Callable[[], Iterator[bytes]] | None:
        if self._codec == "zstd" and "requires too much memory" in arrow_error:
            decoder = self._iter_zstd
        elif self._codec == "gzip" and self._is_padded_gzip():
            decoder = self._iter_gzip
        else:
            return None
        assert self._context
        return decoder if self._context.policy.accepts_file(EXTENDED_STREAM, self._file.path) else None

    def _iter_remaining(self, decoder: Callable[[], Iterator[bytes]]) -> Iterator[bytes]:
        """Yields the output of `decoder` that follows the bytes already yielded."""
        skip_count = self._byte_count
        try:
            for chunk in decoder():
                if len(chunk) > skip_count:
                    yield chunk[skip_count:]
                skip_count = max(skip_count - len(chunk), 0)
        except (EOFError, lzma.LZMAError, zstd.ZstdError) as error:
            self._handle_error(error)

    def _handle_error(self, error: Exception) -> None:
        """Sets `corruption_error` if `error` means corruption, and raises otherwise."""
        self._file.check_version()
        path, codec, reason = self._file.path, self._codec, str(error)
        if "Memory usage limit" in reason:
            raise ResourceExhaustedError(f"the xz dictionary of {path} exceeds the server's --max-memory") from None
        if "Dictionary mismatch" in reason or "unsupported options" in reason:
            assert self._context
            message = f"{path} has an unsupported {codec} dictionary or filter ({reason}); recompress it without one"
            if isinstance(unsupported := self._context.policy.create_unsupported_error(message), InvalidArgumentError):
                raise unsupported from None
        self.corruption_error = f"its {codec} stream is corrupt or truncated ({reason})"

    def _is_padded_gzip(self) -> bool:
        if _read_tail(self._file, 1) == b"\0":
            with contextlib.suppress(EOFError, OSError, zlib.error):
                raw = io.BufferedReader(self._file.open_stream(), _READ_BUFFER_BYTES)
                gzip.GzipFile(fileobj=raw).seek(0, io.SEEK_END)
                return True
        return False

    def _iter_gzip(self) -> Iterator[bytes]:
        stream = gzip.GzipFile(fileobj=self._open_raw())
        return self._charge_memory(iter(lambda: stream.read(CHUNK_BYTES), b""), _HISTORY_BYTES["gzip"])

    def _iter_xz(self) -> Iterator[bytes]:
        """`lzma.open` is not used because it ignores whatever follows padding or a corrupt stream header."""
        assert self._context
        raw, data = self._open_raw(), b""
        while data := data or raw.read(CHUNK_BYTES):
            if data := data.lstrip(b"\0"):
                decoder = lzma.LZMADecompressor(memlimit=self._context.environment.settings.max_memory)
                yield from self._charge_memory(_iter_frame(decoder, data, raw), _get_history_size("xz", data))
                data = decoder.unused_data

    def _iter_zstd(self) -> Iterator[bytes]:
        parameter = zstd.DecompressionParameter.window_log_max
        raw, data = self._open_raw(), b""
        while data := data if len(data) >= _ZSTD_HEADER_BYTES else data + raw.read(CHUNK_BYTES):
            decoder = zstd.ZstdDecompressor(options={parameter: parameter.bounds()[1]})
            yield from self._charge_memory(_iter_frame(decoder, data, raw), _get_window_size(data))
            data = decoder.unused_data


def _iter_frame(decoder: lzma.LZMADecompressor | zstd.ZstdDecompressor, data: bytes, raw: BinaryIO) -> Iterator[bytes]:
    """Yields the output of one frame, which begins with `data` and continues in `raw`."""
    while True:
        yield decoder.decompress(data, CHUNK_BYTES)
        if decoder.eof:
            return
        data = raw.read(CHUNK_BYTES) if decoder.needs_input else b""
        if decoder.needs_input and not data:
            raise EOFError("the file ends inside a frame")


def _get_history_size(codec: str, head: bytes) -> int:
    """Estimates how many bytes of output the decoder of a stream that begins with `head` keeps in memory."""
    if codec == "xz" and (match := _LZMA2_FLAGS.search(head, 14, 64)):
        return (2 | match[1][0] & 1) << (match[1][0] // 2 + 11)
    return _get_window_size(head) if codec == "zstd" else _HISTORY_BYTES.get(codec, 0)


def _get_window_size(frame: bytes) -> int:
    """Returns the window size in a zstd frame header (RFC 8878, section 3.1.1.1), or 0 if `frame` has none."""
    if not frame.startswith(_ZSTD) or len(frame) < 6:
        return 0
    if not frame[4] & 0x20:
        return (8 + (frame[5] & 7)) << (7 + (frame[5] >> 3))
    try:
        return zstd.get_frame_info(frame).decompressed_size or 0  # The window of a single segment is its content.
    except zstd.ZstdError:
        return 0


def _read_range(file: File, offset: int, size: int) -> bytes:
    return file.read_at(offset, min(size, file.size - offset)).tobytes() if offset < file.size else b""


def _read_tail(file: File, size: int) -> bytes:
    return _read_range(file, max(file.size - size, 0), size)
