"""Kernels that encode and decode segments. A segment is one row's share of one of a column's buffers.

It is a varint, `decoded size << 3 | encoding`, followed by the encoded bytes. Token ids, segment ids and positions
take 12 bytes per token in memory, and little more than 2 in segments.
"""

import numpy as np

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray, Int64Array, OutByteArray, OutInt64Array, UInt64, inline, kernel
from feedline_server.kernels.memory import copy_bytes

#: The encodings. In _RUNS, each arithmetic sequence of 4-byte integers is its length, its first value and its step.
_RAW, _RUNS, _FROM_4_TO_2_BYTES, _FROM_8_TO_2_BYTES, _FROM_8_TO_4_BYTES = range(5)
MAX_SEGMENT_HEADER_BYTES = 10
#: A shorter segment is stored raw, because examining it would take longer than reading it.
_MIN_ENCODED_BYTES = 16
#: Runs are abandoned once they are too many for the values so far plus `_SAMPLE_LENGTH`.
_MIN_MEAN_RUN_LENGTH, _SAMPLE_LENGTH = 16, 128
#: A run is extended by this many values at a time, in a loop that is vectorized.
_STRIP_LENGTH = 64


@inline
def _combine_bits(values: Array) -> UInt64:
    bits = values.dtype.type(0)
    for i in range(len(values)):
        bits = values.dtype.type(bits | values[i])
    return np.uint64(bits)


@inline
def _convert_integers(source: Array, out: Array) -> None:
    if len(source) < len(out):  # This check lets the loop be vectorized.
        raise IndexError("a segment is outside its buffer")
    for i in range(len(out)):
        out[i] = source[i]


@inline
def _is_sequence(values: Array, first: UInt64, step: UInt64) -> bool:
    difference = np.uint32(0)
    for i in range(len(values)):
        difference = np.uint32(difference | (values[i] ^ np.uint32(first + step * np.uint32(i))))
    return bool(difference == 0)


@inline
def _encode_runs(values: Array, out: Array) -> int:
    """Returns the number of bytes written, or 0 if the runs are too short."""
    start = run_count = 0
    while start < len(values):
        if run_count >= min(len(values), start + _SAMPLE_LENGTH) // _MIN_MEAN_RUN_LENGTH:
            return 0
        stop = start + 1
        step = np.uint32(values[min(stop, len(values) - 1)] - values[start])
        while stop + _STRIP_LENGTH <= len(values) and _is_sequence(
            values[stop : stop + _STRIP_LENGTH], np.uint32(values[stop - 1] + step), step
        ):
            stop += _STRIP_LENGTH
        while stop < len(values) and values[stop] == np.uint32(values[stop - 1] + step):
            stop += 1
        out[3 * run_count], out[3 * run_count + 1], out[3 * run_count + 2] = stop - start, values[start], step
        start, run_count = stop, run_count + 1
    return 12 * run_count


@inline
def _decode_runs(runs: Array, out: Array) -> int:
    """Returns the number of bytes read."""
    start = run_count = 0
    while start < len(out):
        run = out[start : start + np.int64(runs[3 * run_count])]
        first, step = runs[3 * run_count + 1], runs[3 * run_count + 2]
        for i in range(len(run)):
            run[i] = np.uint32(first + step * np.uint32(i))
        start, run_count = start + len(run), run_count + 1
    return 12 * run_count


@inline
def _read_header(records: ByteArray, position: int) -> tuple[int, int, int]:
    """Returns a segment's decoded size, its encoding, and the position of its encoded bytes."""
    header = shift = 0
    while records[position] >= 128:
        header |= int(np.int64(records[position]) & 127) << shift
        position, shift = position + 1, shift + 7
    header |= int(np.int64(records[position])) << shift
    return header >> 3, header & 7, position + 1


@kernel
def encode_segments(data: ByteArray, offsets: Int64Array, integer_bytes: int, out: OutByteArray) -> Int64Array:
    """Encodes the bytes between each pair of consecutive `offsets`, and returns the segments' offsets in `out`.

    `integer_bytes` is the item size if `data` holds integers, and otherwise 0.
    """
    out_offsets = np.zeros(len(offsets), np.int64)
    for row in range(len(offsets) - 1):
        start, size, position = offsets[row], offsets[row + 1] - offsets[row], out_offsets[row]
        header = size << 3
        while header >= 128:
            out[position] = header & 127 | 128
            header, position = header >> 7, position + 1
        out[position] = header
        encoding, encoded_size, position = _RAW, size, position + 1
        if integer_bytes == 4 and size >= _MIN_ENCODED_BYTES:
            values = data[start : start + size].view(np.uint32)
            run_bytes = _encode_runs(values, out[position : position + size].view(np.uint32))
            if run_bytes:
                encoding, encoded_size = _RUNS, run_bytes
            elif _combine_bits(values) < 1 << 16:
                encoding, encoded_size = _FROM_4_TO_2_BYTES, size // 2
                _convert_integers(values, out[position : position + encoded_size].view(np.uint16))
        elif integer_bytes == 8 and size >= _MIN_ENCODED_BYTES:
            wide_values = data[start : start + size].view(np.uint64)
            bits = _combine_bits(wide_values)
            if bits < 1 << 16:
                encoding, encoded_size = _FROM_8_TO_2_BYTES, size // 4
                _convert_integers(wide_values, out[position : position + encoded_size].view(np.uint16))
            elif bits < 1 << 32:
                encoding, encoded_size = _FROM_8_TO_4_BYTES, size // 2
                _convert_integers(wide_values, out[position : position + encoded_size].view(np.uint32))
        if encoding == _RAW:
            copy_bytes(data, start, out, position, size)
        out[out_offsets[row]] |= encoding
        out_offsets[row + 1] = position + encoded_size
    return out_offsets


@kernel
def count_decoded_bytes(records: ByteArray, positions: Int64Array) -> int:
    """Returns the total decoded size of the segments at `positions`."""
    total_size = 0
    for position in positions:
        total_size += _read_header(records, position)[0]
    return total_size


@kernel
def decode_segments(records: ByteArray, positions: OutInt64Array, out: OutByteArray) -> None:
    """Decodes the segments at `positions` consecutively into `out`, and advances each position past its segment."""
    start = 0
    for row in range(len(positions)):
        size, encoding, position = _read_header(records, positions[row])
        encoded_size, stop = size, start + size
        if encoding == _RAW:
            copy_bytes(records, position, out, start, size)
        elif encoding == _RUNS:
            runs = records[position : len(records) - (len(records) - position) % 4].view(np.uint32)
            encoded_size = _decode_runs(runs, out[start:stop].view(np.uint32))
        elif encoding == _FROM_8_TO_4_BYTES:
            encoded_size = size // 2
            source = records[position : position + encoded_size].view(np.uint32)
            _convert_integers(source, out[start:stop].view(np.uint64))
        else:
            encoded_size = size // 2 if encoding == _FROM_4_TO_2_BYTES else size // 4
            narrow_source = records[position : position + encoded_size].view(np.uint16)
            if encoding == _FROM_4_TO_2_BYTES:
                _convert_integers(narrow_source, out[start:stop].view(np.uint32))
            else:
                _convert_integers(narrow_source, out[start:stop].view(np.uint64))
        positions[row], start = position + encoded_size, stop
