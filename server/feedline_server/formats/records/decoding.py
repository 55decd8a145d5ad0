"""Decodes one file's records in order, and skips the corrupt ones under on_error="skip"."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from feedline.errors import FeedlineError, ResourceExhaustedError
from feedline_server.formats.base import END_OFFSET, SkippedRange
from feedline_server.formats.decoded_stream import DecodedStream
from feedline_server.formats.records.boundaries import FileLayout, RecordBoundaries, decode_with_bisection
from feedline_server.formats.records.format import RecordFormat
from feedline_server.kernels.jit import ByteArray
from feedline_server.runtime.prefetch import OrderedPrefetcher

#: A window's offset, its records, and the results of `decode_with_bisection` with offsets in the file.
type _WindowOutcomes[T] = tuple[int, RecordBoundaries, list[tuple[int, T | FeedlineError]]]


class DecodedWindow[T](NamedTuple):
    #: The decoded runs of valid records.
    results: list[T]
    next_offset: int
    skipped: list[SkippedRange]


def iter_decoded[T](
    format: RecordFormat,
    stream: DecodedStream,
    layout: FileLayout[T],
    offset: int,
    target_bytes: int,
    prefetch_depth: int,
) -> Iterator[DecodedWindow[T]]:
    """Yields windows of about `target_bytes` from `offset` on, decoding up to `prefetch_depth` of them ahead.

    An error that cannot be skipped is raised after the records that precede it have been yielded.
    """

    def decode_window(window: tuple[int, ByteArray, RecordBoundaries]) -> _WindowOutcomes[T]:
        window_offset, data, records = window
        outcomes: list[tuple[int, T | FeedlineError]] = []
        for start, outcome in decode_with_bisection(layout.decode, data, records.starts, records.stops):
            outcomes.append((window_offset + start, outcome))
            if isinstance(outcome, FeedlineError) and not format.can_skip(outcome):
                break
        return window_offset, records, outcomes

    prefetcher: OrderedPrefetcher[_WindowOutcomes[T]] = format.environment.create_prefetcher(max_tasks=0)
    if prefetch_depth and not (stream.is_seekable and stream.file.size - offset <= target_bytes):
        prefetcher.task_bytes = 2 * target_bytes  # A window's bytes and its decoded columns.
        reservation = format.environment.reserve_memory(f"decoding {stream.file.path} ahead")
        with suppress(ResourceExhaustedError):  # Without the memory, windows are decoded on demand.
            reservation.resize(min(prefetch_depth * prefetcher.task_bytes, prefetcher.max_bytes or sys.maxsize))
            prefetcher.max_tasks = prefetch_depth + 1
    windows = format.iter_boundaries(stream, layout.split, max(offset, layout.data_offset), target_bytes)
    for window_offset, records, outcomes in prefetcher.map_items(decode_window, windows):
        results: list[T] = []
        skipped = []
        for start, outcome in outcomes:
            if not isinstance(outcome, FeedlineError):
                results.append(outcome)
            elif format.can_skip(outcome):
                location = f"{stream.file.path}, at {stream.describe_offset(start)}"
                skipped.append(SkippedRange(f"a record of {location}: {outcome}"))
            else:
                yield DecodedWindow(results, start, skipped)
                raise format.add_error_location(outcome, stream, start)
        next_offset = window_offset + records.consumed_bytes
        yield DecodedWindow(results, next_offset, skipped)
        if records.error_message:
            error = format.create_split_error(records, stream, window_offset)
            if not format.can_skip(error):
                raise error
            remainder = SkippedRange(f"the rest of {error}", lost_bytes=stream.count_lost_bytes(next_offset))
            yield DecodedWindow([], END_OFFSET, [remainder])


def get_prefetch_depth(thread_count: int, open_file_count: int) -> int:
    """Returns the number of windows to decode ahead in each of `open_file_count` files that are read concurrently."""
    return -(-thread_count // open_file_count) if thread_count > 1 else 0
