"""Parses the headers of Arrow IPC messages, so that a large compressed record batch can be decompressed to a file.

Arrow decompresses a whole record batch into memory, and does not expose its size beforehand. The functions here raise
one of `HEADER_ERRORS` for a malformed header.
"""

import struct
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.schema import Array
from feedline_server.fs.file import File

HEADER_ERRORS = (struct.error, ValueError, IndexError)
#: The location of a message in the footer of the file format.
BLOCK_DTYPE = np.dtype([("offset", "<i8"), ("header_bytes", "<i4"), ("padding", "<i4"), ("body_bytes", "<i8")])
_BUFFER_DTYPE = np.dtype([("offset", "<i8"), ("size", "<i8")])
_RECORD_BATCH_TYPE = 3
_CODECS = ("lz4", "zstd")
#: A buffer of a compressed batch starts with its decompressed size, or with this if it is stored uncompressed.
_UNCOMPRESSED_PREFIX = -1
_COPY_BYTES = 4 << 20
#: Neither LZ4 nor Zstandard expands data by a larger factor.
MAX_COMPRESSION_RATIO = 1 << 15


class _Table(NamedTuple):
    """A FlatBuffers table. Its arrays are writable views of `data`."""

    data: bytearray
    position: int

    @classmethod
    def dereference(cls, data: bytearray, position: int) -> _Table:
        return cls(data, position + struct.unpack_from("<I", data, position)[0])

    def find_field(self, field_id: int) -> int:
        """Returns the field's position in `data`, or 0 if it is absent."""
        vtable = self.position - struct.unpack_from("<i", self.data, self.position)[0]
        if 4 + 2 * field_id >= struct.unpack_from("<H", self.data, vtable)[0]:
            return 0
        offset: int = struct.unpack_from("<H", self.data, vtable + 4 + 2 * field_id)[0]
        return offset and self.position + offset

    def get_integer(self, field_id: int, struct_format: str) -> int:
        return (position := self.find_field(field_id)) and struct.unpack_from(struct_format, self.data, position)[0]

    def get_table(self, field_id: int) -> _Table | None:
        return self.dereference(self.data, position) if (position := self.find_field(field_id)) else None

    def get_array(self, field_id: int, dtype: np.dtype[np.void]) -> Array:
        if not (vector := self.get_table(field_id)):
            return np.empty(0, dtype)
        return np.frombuffer(self.data, dtype, struct.unpack_from("<I", *vector)[0], vector.position + 4)


class Footer:
    """The end of a file in the file format. Changes to `dictionaries` and `batches` are changes to `data`."""

    def __init__(self, file: File) -> None:
        (size,) = struct.unpack("<I", read_checked_range(file, file.size - 10, 4))
        self.data = read_checked_range(file, file.size - 10 - size, size + 10)
        table = _Table.dereference(self.data, 0)
        self.dictionaries, self.batches = table.get_array(2, BLOCK_DTYPE), table.get_array(3, BLOCK_DTYPE)


class CompressedBatch:
    """The header of a compressed record batch."""

    def __init__(self, file: File, offset: int, header: bytearray, message: _Table, batch: _Table, codec: str) -> None:
        self._file, self._header, self._message, self._codec = file, header, message, codec
        self.row_count, self._buffers = batch.get_integer(0, "<q"), batch.get_array(2, _BUFFER_DTYPE)
        self._buffer_indices = np.flatnonzero(self._buffers["size"])
        self._starts = offset + len(header) + self._buffers["offset"][self._buffer_indices]
        self._stored_sizes = self._buffers["size"][self._buffer_indices]
        if ((self._starts < 0) | (self._stored_sizes < 8) | (self._stored_sizes > file.size - self._starts)).any():
            raise ValueError("a buffer is outside the file")
        prefixes = file.read_ranges(self._starts, np.full_like(self._starts, 8)).view("<i8")
        if ((prefixes < _UNCOMPRESSED_PREFIX) | (prefixes > MAX_COMPRESSION_RATIO * self._stored_sizes)).any():
            raise ValueError("a buffer has an impossible decompressed size")
        self._prefixes = prefixes.tolist()
        self.decompressed_bytes: int = sum(map(max, self._prefixes, self._stored_sizes.tolist(), strict=True))

    def write_decompressed(self, out: BinaryIO) -> tuple[int, int]:
        """Appends the message with its buffers uncompressed, and returns the sizes of its header and body.

        It can be called once. Raises OSError if a buffer is corrupt.
        """
        header_start = out.tell()
        body_start = out.seek(header_start + len(self._header))
        buffers = zip(
            self._buffer_indices, self._starts.tolist(), self._stored_sizes.tolist(), self._prefixes, strict=True
        )
        for index, start, stored_size, prefix in buffers:
            stream = pa.PythonFile(self._file.open_stream(), "r").get_stream(start + 8, stored_size - 8)
            size = stored_size - 8 if prefix == _UNCOMPRESSED_PREFIX else prefix
            if prefix != _UNCOMPRESSED_PREFIX:
                stream = pa.CompressedInputStream(stream, self._codec)
            self._buffers[index] = out.tell() - body_start, size + 8
            out.write(struct.pack("<q", _UNCOMPRESSED_PREFIX))
            for copied_bytes in range(0, size, _COPY_BYTES):
                if out.write(stream.read_buffer(count := min(_COPY_BYTES, size - copied_bytes))) < count:
                    raise OSError("a buffer is shorter than its header says")
            out.write(bytes(-size % 8))
        body_bytes = out.tell() - body_start
        struct.pack_into("<q", self._header, self._message.find_field(3), body_bytes)
        out.seek(header_start)
        out.write(self._header)
        out.seek(body_start + body_bytes)
        return len(self._header), body_bytes


def read_compressed_batch(file: File, offset: int) -> CompressedBatch | None:
    """Returns None unless the message at `offset` is a compressed record batch."""
    marker, size = struct.unpack("<iI", read_checked_range(file, offset, 8))
    if marker != -1:  # The framing before Arrow 0.15, which had no compression.
        return None
    message = _Table.dereference(header := read_checked_range(file, offset, 8 + size), 8)
    if message.get_integer(1, "B") != _RECORD_BATCH_TYPE or not message.get_integer(3, "<q"):
        return None
    if not (batch := message.get_table(2)) or not (compression := batch.get_table(3)):
        return None
    return CompressedBatch(file, offset, header, message, batch, _CODECS[compression.get_integer(0, "B")])


def get_row_count(message: pa.Message) -> int:
    """Returns the number of rows in a record batch message, which Arrow has verified."""
    batch = _Table.dereference(bytearray(message.metadata), 0).get_table(2)
    return batch.get_integer(0, "<q") if batch else 0


def read_checked_range(file: File, start: int, size: int) -> bytearray:
    if not 0 <= start <= file.size - size:
        raise ValueError("a message is outside the file")
    return bytearray(file.read_at(start, size).data)
