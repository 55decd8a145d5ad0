"""Reads the first records of a format's files, for schema inference."""

from collections.abc import Callable, Iterator

import numpy as np

from feedline_server.formats.base import END_OFFSET, MAX_COALESCED_SPLITS
from feedline_server.formats.decoded_stream import DecodedStream
from feedline_server.formats.records.boundaries import FileLayout
from feedline_server.formats.records.decoding import get_prefetch_depth, iter_decoded
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.records.small_files import count_small_files, decode_coalesced
from feedline_server.kernels.jit import ByteArray
from feedline_server.runtime.progress import track_progress

#: The size of one sample. Inferred schemas, and so fingerprints, depend on it.
SAMPLE_BYTES = 4 << 20


def iter_samples[T](
    format: RecordFormat,
    get_layout: Callable[[DecodedStream], FileLayout[T]],
    max_bytes: int,
    is_redundant: Callable[[T, ByteArray], bool] | None = None,
) -> Iterator[T]:
    """Yields the records of about the first `max_bytes` of the files, decoded by the layouts from `get_layout`.

    Inference may depend on how records are grouped into samples. Small files therefore share a sample only if
    `is_redundant(sample, data)` confirms that it leaves the inferred schema unchanged.
    """
    files, remaining_bytes = format.context.files, max_bytes
    file_indices = np.arange(len(files))
    # The ends of the last range of files that was tried as one sample, and of the last one that was accepted.
    attempted_stop, coalesced_stop = 1, 0
    for file_index in track_progress("inferring column types", "files", range(len(files))):
        if is_redundant and file_index >= attempted_stop:
            candidates = file_indices[file_index:][: min(file_index, MAX_COALESCED_SPLITS)]
            file_count = count_small_files(files, candidates, SAMPLE_BYTES)
            attempted_stop = file_index + file_count
            records = decode_coalesced(format, candidates[:file_count], get_layout) if file_count > 1 else None
            if records and records.consumed_bytes < remaining_bytes and is_redundant(records.decoded, records.data):
                yield records.decoded
                coalesced_stop, remaining_bytes = attempted_stop, remaining_bytes - records.consumed_bytes
        if file_index < coalesced_stop:
            continue
        stream, consumed_bytes = format.open_file(file_index), 0
        sample_bytes = max(min(SAMPLE_BYTES, remaining_bytes), 1)
        depth = get_prefetch_depth(format.settings.threads, 1) if remaining_bytes > SAMPLE_BYTES else 0
        for samples, next_offset, _ in iter_decoded(format, stream, get_layout(stream), 0, sample_bytes, depth):
            yield from samples
            consumed_bytes = consumed_bytes if next_offset == END_OFFSET else next_offset
            if samples and consumed_bytes >= remaining_bytes:
                return
        remaining_bytes -= consumed_bytes
