"""Decodes the records of many small files in one call, since a call costs as much as a thousand short records.

This is only a fast path. After any irregularity the caller reads the files separately, which also reports any error.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline.errors import FeedlineError, UnavailableError
from feedline_server.formats.decoded_stream import SMALL_FILE_BYTES, DecodedStream
from feedline_server.formats.records.boundaries import FileLayout
from feedline_server.formats.records.format import RecordFormat
from feedline_server.fs.file_set import FileSet
from feedline_server.kernels.jit import ByteArray, Int64Array

#: The maximum total size of the files after decompression.
_MAX_DECODED_BYTES = 32 << 20
_LINE_FEED = np.frombuffer(b"\n", np.uint8)


class CoalescedRecords[T](NamedTuple):
    decoded: T
    data: ByteArray
    #: The number of records in each file.
    record_counts: Int64Array
    #: The sum, over the files, of the offset after the last record.
    consumed_bytes: int


def count_small_files(files: FileSet, file_indices: Int64Array, max_bytes: int) -> int:
    """Returns how many of the leading files are small and total at most `max_bytes`."""
    total_bytes = 0
    for count, file_index in enumerate(file_indices):
        total_bytes += (size := files.pins.sizes[file_index])
        if size > SMALL_FILE_BYTES or total_bytes > max_bytes:
            return count
    return len(file_indices)


def decode_coalesced[T](
    format: RecordFormat, file_indices: Int64Array, get_layout: Callable[[DecodedStream], FileLayout[T]]
) -> CoalescedRecords[T] | None:
    """Returns all records of the files, or None if the files must be read separately."""
    try:
        return _concat_and_decode(format, file_indices, get_layout) if format.can_concatenate_files else None
    except UnavailableError:
        raise  # Reading the files separately would only repeat the retries.
    except FeedlineError:
        return None


def _concat_and_decode[T](
    format: RecordFormat, file_indices: Int64Array, get_layout: Callable[[DecodedStream], FileLayout[T]]
) -> CoalescedRecords[T] | None:
    buffers, boundaries, file_offsets = [], [], []
    decode, total_bytes, consumed_bytes = None, 0, 0
    for file in format.context.files.load_files(file_indices):
        layout = get_layout(stream := format.open_stream(file))
        data, is_last, corruption_error = stream.read_window(layout.data_offset, _MAX_DECODED_BYTES - total_bytes)
        records, decode = layout.split(data, is_last), decode or layout.decode
        is_complete = is_last and records.consumed_bytes >= len(data)
        if corruption_error or records.error_message or not is_complete or layout.decode != decode:
            return None
        buffers.append(data)
        boundaries.append(records)
        file_offsets.append(total_bytes)
        total_bytes += len(data)
        consumed_bytes += len(data) and layout.data_offset + len(data)
        if format.has_lines and len(records.stops) and records.stops[-1] == len(data) and data[-1] not in b"\r\n":
            buffers.append(_LINE_FEED)  # Otherwise the last line would merge with the next file's first.
            records.stops[-1] += 1
            total_bytes += 1
    data, record_counts = np.concatenate(buffers), np.array([len(records.starts) for records in boundaries])
    shifts = np.repeat(file_offsets, record_counts)
    if decode is None or not len(shifts):
        return None
    starts = np.concatenate([records.starts for records in boundaries]) + shifts
    stops = np.concatenate([records.stops for records in boundaries]) + shifts
    return CoalescedRecords(decode(data, starts, stops), data, record_counts, consumed_bytes)
