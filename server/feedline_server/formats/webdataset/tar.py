"""Parses a tar file (ustar, GNU or pax), and groups its members into WebDataset samples.

A member's key is its path up to the first dot of its base name. Its field is the rest, in lower case.
"""

from typing import NamedTuple

import numpy as np

from feedline.errors import DataLossError
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.records.boundaries import MAX_RECORDS_PER_CALL, RecordBoundaries
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, UInt64, inline, kernel
from feedline_server.kernels.memory import copy_bytes, load_word

_BLOCK_BYTES = 512
_MAX_NAME_BYTES = 1 << 16
#: The statuses of `_read_member`. A link is named like a file, but has no contents. A sparse file whose map fits in its
#: GNU header counts as a link, and any other is a _SPARSE_FILE.
_FILE, _LINK, _SPARSE_FILE, _OTHER, _INCOMPLETE, _END_MARKER, _CORRUPT, _NO_END_MARKER, _TRAILING_DATA = range(9)
#: The length of a _SPARSE_FILE's contents.
SPARSE_LENGTH = -2
_ERROR_MESSAGES = {
    _CORRUPT: "a member's header is corrupt, or this is not a tar file",
    _NO_END_MARKER: "the file is truncated: it lacks tar's end-of-archive marker",
    _TRAILING_DATA: "data follows a block of zeros, which is tar's end-of-archive marker",
}
_PATH, _SIZE, _USTAR = (np.uint64(int.from_bytes(word, "little")) for word in (b"path=", b"size=", b"ustar\0"))
#: The start of every pax key for sparse files, and the end of GNU.sparse.name.
_GNU_SPARSE, _NAME = (np.uint64(int.from_bytes(word, "little")) for word in (b"GNU.s", b"name="))
_SLASH, _DOT, _UNDERSCORE = b"/._"
_PAX, _GNU_NAME, _GNU_LINK, _SPARSE = b"xLKS"


class Members(NamedTuple):
    sample_indices: Int64Array
    keys: BinaryColumn
    fields: BinaryColumn
    #: Null for a link.
    contents: BinaryColumn


def split_samples(data: ByteArray, is_last: bool, raw_sparse: bool = False) -> RecordBoundaries:
    """With `raw_sparse`, the extended headers of sparse files are not interpreted."""
    starts, stops = np.empty((2, min(len(data) // _BLOCK_BYTES + 1, MAX_RECORDS_PER_CALL)), np.int64)
    count, consumed_bytes, status, error_offset = _find_samples(data, is_last, raw_sparse, starts, stops)
    return RecordBoundaries(
        starts[:count], stops[:count], consumed_bytes, _ERROR_MESSAGES.get(status, ""), error_offset
    )


def list_members(data: ByteArray, starts: Int64Array, stops: Int64Array, raw_sparse: bool = False) -> Members:
    """Returns the members of the samples between `starts` and `stops`. Raises DataLossError for a corrupt header."""
    size = int((stops - starts).sum())
    table, names = np.empty(6 * (size // _BLOCK_BYTES), np.int64), np.empty(size + _MAX_NAME_BYTES, np.uint8)
    count, names_size = _list_members(data, raw_sparse, starts, stops, table, names)
    if count < 0:
        raise DataLossError(_ERROR_MESSAGES[_CORRUPT])
    samples, keys, dots, ends, bodies, sizes = np.ascontiguousarray(table[: 6 * count].reshape(-1, 6).T)
    names = names[:names_size].copy()
    return Members(
        samples,
        BinaryColumn(keys, dots - keys, names),
        BinaryColumn(dots + 1, ends - dots - 1, names),
        BinaryColumn(bodies, sizes, data),
    )


@inline
def _parse_number(data: ByteArray, start: int, stop: int, base: int) -> tuple[int, int]:
    """Returns the number after any leading spaces, and its end offset."""
    value = 0
    while start < stop and data[start] == 32:
        start += 1
    while start < stop and 48 <= data[start] < 48 + base and value < 1 << 56:
        value = value * base + int(data[start]) - 48
        start += 1
    return value, start


@inline
def _sum_bytes(data: ByteArray, start: int, stop: int) -> int:
    low_bytes, total = np.uint64(0x00FF00FF00FF00FF), np.uint64(0)
    for offset in range(start, stop, 8):
        word: UInt64 = load_word(data, offset, offset + 8)
        total += (word & low_bytes) + (word >> np.uint64(8) & low_bytes)
    pairs = (total & np.uint64(0x0000FFFF0000FFFF)) + (total >> np.uint64(16) & np.uint64(0x0000FFFF0000FFFF))
    return int(np.int64((pairs >> np.uint64(32)) + (pairs & np.uint64(0xFFFFFFFF))))


@inline
def _copy_c_string(data: ByteArray, start: int, stop: int, name: OutByteArray, offset: int) -> int:
    """Copies up to the first zero byte, and returns the end of the copy."""
    end = start
    while end < stop and data[end]:
        end += 1
    copy_bytes(data, start, name, offset, end - start)
    return offset + end - start


@kernel
def _read_member(
    data: ByteArray, raw_sparse: bool, offset: int, name: OutByteArray, name_start: int
) -> tuple[int, int, int, int]:
    """Reads a member's headers, and writes its name to `name[name_start:]`.

    Returns its status, the offset of its contents (or of the error), their size, and the end of its name.
    """
    end, pax_size, member_start, is_sparse, has_sparse_name = name_start, -1, offset, False, False
    while True:
        if offset + _BLOCK_BYTES > len(data):
            return _INCOMPLETE, offset, 0, 0
        total = _sum_bytes(data, offset, offset + _BLOCK_BYTES)
        if total == 0 and offset == member_start:
            return _END_MARKER, offset, 0, 0
        if (
            total - _sum_bytes(data, offset + 148, offset + 156) + 8 * 32
            != _parse_number(data, offset + 148, offset + 156, 8)[0]
        ):
            return _CORRUPT, offset, 0, 0
        size, type_flag, body = (
            _parse_number(data, offset + 124, offset + 136, 8)[0],
            data[offset + 156],
            offset + _BLOCK_BYTES,
        )
        if data[offset + 124] == 0x80:  # GNU's form for large sizes.
            for index in range(offset + 129, offset + 136):
                size = size << 8 | int(data[index])
        if type_flag != _PAX and type_flag != _GNU_NAME and type_flag != _GNU_LINK:
            break
        if size > len(data) - body:
            return _INCOMPLETE, offset, 0, 0
        if type_flag == _GNU_NAME:
            if size > _MAX_NAME_BYTES:
                return _CORRUPT, offset, 0, 0
            end = _copy_c_string(data, body, body + size, name, name_start)
        line = body
        while type_flag == _PAX and line < body + size:  # Each is "LENGTH key=value\n".
            length, space = _parse_number(data, line, body + size, 10)
            if not space + 3 < line + length <= body + size:
                return _CORRUPT, offset, 0, 0
            key = load_word(data, space + 1, min(space + 6, line + length))
            value = space + 6 if key == _PATH and not has_sparse_name else 0
            if key == _SIZE:
                pax_size = _parse_number(data, space + 6, line + length, 10)[0]
            elif key == _GNU_SPARSE and not raw_sparse:
                is_sparse = True
                if space + 17 < line + length and load_word(data, space + 12, space + 17) == _NAME:
                    value, has_sparse_name = space + 17, True
            if value:
                if length > _MAX_NAME_BYTES:
                    return _CORRUPT, offset, 0, 0
                end = _copy_c_string(data, value, line + length - 1, name, name_start)
            line += length
        offset = body + size + -size % _BLOCK_BYTES
    if end == name_start:
        if load_word(data, offset + 257, offset + 263) == _USTAR and data[offset + 345]:
            end = _copy_c_string(data, offset + 345, offset + 500, name, name_start) + 1
            name[end - 1] = _SLASH
        end = _copy_c_string(data, offset, offset + 100, name, end)
    size = size if pax_size < 0 else pax_size
    is_extended = type_flag == _SPARSE and not raw_sparse and data[offset + 482] != 0
    while is_extended:  # The sparse map continues in blocks that `size` does not include.
        if body + _BLOCK_BYTES > len(data):
            return _INCOMPLETE, offset, 0, 0
        is_sparse, is_extended, body = True, data[body + 504] != 0, body + _BLOCK_BYTES
    if is_sparse:
        return _SPARSE_FILE, body, size, end
    if 49 <= type_flag <= 54:  # Links, devices, directories and pipes have no contents, whatever their size.
        return _LINK if type_flag <= 50 else _OTHER, body, 0, end
    return (
        _FILE if type_flag == 0 or type_flag == 48 or type_flag == 55 else _LINK if type_flag == _SPARSE else _OTHER,
        body,
        size,
        end,
    )


@inline
def _find_key_end(name: ByteArray, name_start: int, end: int) -> int:
    """Returns the end of the key, or -1 if the member is in no sample: hidden, without a dot, or in `__x__/`."""
    dot, base_name_start, root_end = -1, name_start, end
    for offset in range(name_start, end):
        if name[offset] == _SLASH:
            dot, base_name_start, root_end = -1, offset + 1, min(root_end, offset)
        elif name[offset] == _DOT and dot < 0:
            dot = offset
    if (
        root_end - name_start >= 4
        and name[name_start] == name[name_start + 1] == name[root_end - 2] == name[root_end - 1] == _UNDERSCORE
    ):
        return -1
    return -1 if dot == base_name_start else dot


@inline
def _are_ranges_equal(data: ByteArray, start: int, other: ByteArray, other_start: int, size: int) -> bool:
    for offset in range(size):  # noqa: SIM110
        if data[start + offset] != other[other_start + offset]:
            return False
    return True


@kernel
def _find_samples(
    data: ByteArray, is_last: bool, raw_sparse: bool, starts: OutInt64Array, stops: OutInt64Array
) -> tuple[int, int, int, int]:
    """Fills `starts` and `stops`. Returns the number of samples, the consumed bytes, a status and its offset.

    A sample is complete once the next sample's first header, or the end-of-archive marker, has been read.
    """
    name, key = np.empty(_MAX_NAME_BYTES, np.uint8), np.empty(_MAX_NAME_BYTES, np.uint8)
    offset = count = consumed_bytes = 0
    key_size = -1  # No sample is open.
    while True:
        status, body, size, end = _read_member(data, raw_sparse, offset, name, 0)
        if status == _END_MARKER:
            count += key_size >= 0
            while body < len(data) and data[body] == 0:
                body += 1
            if body < len(data):
                return count, offset, _TRAILING_DATA, body - body % _BLOCK_BYTES
            # One zero block stays unconsumed, so that the next call knows that the archive has ended.
            return count, len(data) if is_last else body - body % _BLOCK_BYTES - _BLOCK_BYTES, _END_MARKER, 0
        if status > _OTHER:
            return (
                count,
                consumed_bytes,
                _NO_END_MARKER if is_last and offset == len(data) and key_size >= 0 else status,
                body,
            )
        dot = -1 if status == _OTHER else _find_key_end(name, 0, end)
        if dot >= 0 and (dot != key_size or not _are_ranges_equal(name, 0, key, 0, dot)):
            count += key_size >= 0
            if count == len(starts):
                return count, offset, _INCOMPLETE, 0
            starts[count], consumed_bytes, key_size = offset, offset, dot
            copy_bytes(name, 0, key, 0, dot)
        offset = body + size + -size % _BLOCK_BYTES
        if dot >= 0:
            stops[count] = offset
        if key_size < 0 and offset <= len(data):
            consumed_bytes = offset


@kernel
def _list_members(
    data: ByteArray, raw_sparse: bool, starts: Int64Array, stops: Int64Array, table: OutInt64Array, names: OutByteArray
) -> tuple[int, int]:
    """Writes six integers for each member to `table`. Returns their count or -1, and the used size of `names`."""
    count = names_size = 0
    for sample in range(len(starts)):
        offset, first_member = starts[sample], count
        while offset < stops[sample]:
            status, body, size, end = _read_member(data, raw_sparse, offset, names, names_size)
            offset = body + size + -size % _BLOCK_BYTES
            if status > _OTHER or offset > stops[sample]:
                return -1, 0
            dot = -1 if status == _OTHER else _find_key_end(names, names_size, end)
            if dot >= 0:
                for index in range(dot, end):
                    names[index] += 32 if 65 <= names[index] <= 90 else 0
                length = size if status == _FILE else SPARSE_LENGTH if status == _SPARSE_FILE else -1
                for index, value in enumerate((sample, names_size, dot, end, body, length)):
                    table[6 * count + index] = value
                count, names_size = count + 1, end
        if count == first_member:
            return -1, 0
    return count, names_size
