"""Reads Parquet page headers, which Arrow does not expose."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline_server.fs.file import File
from feedline_server.kernels.jit import ByteArray, kernel
from feedline_server.kernels.memory import load_word

#: The type codes of Thrift's compact protocol.
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
#: For each type of data page, the field of PageHeader that holds its own header.
_DATA_HEADER_FIELDS = {0: 5, 3: 8}
#: The page type that readers skip, as a zigzag varint.
_INDEX_PAGE = 2
_MAX_DEPTH = 4
#: The type of a dictionary page, and the field of PageHeader that holds its own header.
_DICTIONARY_PAGE, _DICTIONARY_HEADER_FIELD = 2, 7
#: For each type of data page, the field of its own header that holds the encoding.
_ENCODING_FIELDS = {0: 2, 3: 4}
_DICTIONARY_ENCODINGS = (2, 8)
_HEADER_BUFFER_BYTES, _MAX_SCANNED_PAGES = 256, 4
#: What `_read_struct` and the use of its result raise for a malformed header.
_HEADER_ERRORS = (LookupError, TypeError, ValueError, OverflowError)


class DictionarySizes(NamedTuple):
    """The lengths in bytes of the values in a dictionary page."""

    mean_length: int
    max_length: int


def find_empty_pages(file: File, column: pq.ColumnChunkMetaData) -> Iterator[int]:
    """Yields the offset of the type in the header of each data page without values, up to a malformed header.

    Arrow's reader can mistake such a page for the end of its column.
    """
    offset = _get_first_page_offset(column)
    stop = min(offset + column.total_compressed_size, file.size)
    stream = io.BufferedReader(file.open_stream())
    try:
        while 0 <= offset < stop:
            stream.seek(offset)
            is_type_first = stream.peek(1)[0] == 1 << 4 | _I32
            header = _read_struct(stream, 0)
            if is_type_first and header[1] in _DATA_HEADER_FIELDS and header[_DATA_HEADER_FIELDS[header[1]]][1] == 0:
                yield offset + 1
            offset = stream.tell() + max(header[3], 0)
    except _HEADER_ERRORS:
        return


def measure_dictionary(file: File, column: pq.ColumnChunkMetaData, min_expansion_bytes: int) -> DictionarySizes | None:
    """Returns the value lengths in the dictionary page of a BYTE_ARRAY `column`.

    Returns None if repeated values cannot add `min_expansion_bytes` to the column, or if it has no readable
    dictionary page. Decoding reports any corruption.
    """
    stream = io.BufferedReader(file.open_stream(), _HEADER_BUFFER_BYTES)
    try:
        stream.seek(_get_first_page_offset(column))
        if (header := _read_struct(stream, 0))[1] != _DICTIONARY_PAGE:
            return None
        page_start, page_bytes, stored_bytes = stream.tell(), header[2], header[3]
        value_count = header[_DICTIONARY_HEADER_FIELD][1]
        if not 0 < 4 * value_count <= page_bytes <= column.total_uncompressed_size:
            return None
        if not 0 < stored_bytes <= file.size - page_start:
            return None
        stream.seek(page_start + stored_bytes)
        repeat_count = _count_dictionary_references(stream, column.num_values) - value_count
    except _HEADER_ERRORS:
        return None
    total_length = max_length = page_bytes - 4 * value_count
    # A dictionary can have unused values, and then a negative count says nothing about the repeats.
    if 0 <= repeat_count * max_length < min_expansion_bytes:
        return None
    page = file.read_at(page_start, stored_bytes)
    with suppress(pa.ArrowException, OSError, ValueError):  # Such as for LZ4 with Hadoop's framing.
        if column.compression != "UNCOMPRESSED":
            codec = "lz4_raw" if column.compression == "LZ4" else column.compression
            page = np.frombuffer(pa.decompress(page.data, page_bytes, codec), np.uint8)
        max_length = min(_find_max_length(page), total_length)
    if 0 <= repeat_count * max_length < min_expansion_bytes:
        return None
    return DictionarySizes(total_length // value_count, max_length)


def _count_dictionary_references(stream: io.BufferedReader[Any], value_count: int) -> int:
    """Returns an upper bound on the dictionary-encoded values in the data pages at `stream`'s position.

    Writers switch to another encoding once the dictionary is full, which for long distinct values is after a page.
    """
    count = 0
    for _ in range(_MAX_SCANNED_PAGES):
        if count >= value_count or (header := _read_struct(stream, 0))[1] not in _DATA_HEADER_FIELDS:
            break
        data_header = header[_DATA_HEADER_FIELDS[header[1]]]
        if data_header[_ENCODING_FIELDS[header[1]]] not in _DICTIONARY_ENCODINGS:
            return count
        count += data_header[1]
        stream.seek(header[3], os.SEEK_CUR)
    return value_count


@kernel
def _find_max_length(page: ByteArray) -> int:
    """Each value of `page` is a 32-bit little-endian length and that many bytes."""
    offset = max_length = 0
    while offset + 4 <= len(page):
        length = int(np.int64(load_word(page, offset, offset + 4)))
        offset, max_length = offset + 4 + length, max(max_length, length)
    return max_length


def _get_first_page_offset(column: pq.ColumnChunkMetaData) -> int:
    return min(filter(None, (column.dictionary_page_offset, column.data_page_offset)), default=0)


def _read_varint(stream: io.BufferedReader[Any]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("the varint is too long")


def _read_integer(stream: io.BufferedReader[Any]) -> int:
    value = _read_varint(stream)
    return value >> 1 ^ -(value & 1)


def _read_struct(stream: io.BufferedReader[Any], depth: int) -> dict[int, Any]:
    """Returns the integer and struct fields, by field id."""
    fields: dict[int, Any] = {}
    field_id = 0
    while byte := stream.read(1)[0]:
        field_id = field_id + (byte >> 4) if byte >> 4 else _read_integer(stream)
        field_type = byte & 15
        if field_type in (_I16, _I32, _I64):
            fields[field_id] = _read_integer(stream)
        elif field_type == _STRUCT and depth < _MAX_DEPTH:
            fields[field_id] = _read_struct(stream, depth + 1)
        elif field_type == _BINARY:
            stream.seek(_read_varint(stream), os.SEEK_CUR)
        elif field_type not in (_TRUE, _FALSE):
            raise ValueError(f"a page header has a field of type {field_type}")
    return fields


class StreamWithoutEmptyPages(io.RawIOBase):
    """The file, with the pages that `find_empty_pages` found marked as index pages."""

    def __init__(self, file: File, type_offsets: Sequence[int]) -> None:
        self._stream, self._type_offsets = file.open_stream(), type_offsets

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, size = self._stream.tell(), self._stream.readinto(buffer) or 0
        for offset in self._type_offsets:
            if start <= offset < start + size:
                buffer[offset - start] = _INDEX_PAGE
        return size
