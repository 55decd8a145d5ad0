"""Reads a random-access format sequentially, without its corrupt splits."""

from collections.abc import Iterator

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.formats.base import (
    END_OFFSET,
    FormatContext,
    RandomAccessReader,
    ReadResult,
    SkippedRange,
    SplitReader,
)
from feedline_server.kernels.jit import Int64Array

#: Splits up to this size are read together.
_SMALL_SPLIT_BYTES = 64 << 10


class CheckedSplitReader(SplitReader):
    """Decodes a whole split before it returns any of its rows. Each file that failed to open is a trailing split."""

    def __init__(self, reader: RandomAccessReader, context: FormatContext) -> None:
        self._reader, self._offsets = reader, lengths_to_offsets(reader.split_row_counts)
        self._corrupt_files = [
            SkippedRange(f"a file: {error}", lost_bytes=context.files.pins.sizes[file_index])
            for file_index, error in context.corrupt_files.items()
        ]
        self._first_rows = np.pad(reader.get_first_rows(), (0, len(context.corrupt_files)))
        self._file_sizes = context.files.pins.sizes
        self.schema, self.row_count = reader.schema, int(self._offsets[-1])
        self.split_file_indices = np.concatenate(
            [reader.split_file_indices, np.array([*context.corrupt_files], np.int64)]
        )

    def prepare(self) -> None:
        self._reader.prepare()

    def get_first_row(self, split_index: int) -> int:
        return int(self._first_rows[split_index])

    def read_split(self, split_index: int, offset: int, target_bytes: int) -> Iterator[ReadResult]:
        if split_index >= (readable_count := len(self._reader.split_row_counts)):
            yield ReadResult(EMPTY_BLOCK, END_OFFSET, [self._corrupt_files[split_index - readable_count]])
            return
        try:
            for _ in self._read_rows(split_index, 0, target_bytes) if not offset else ():
                yield ReadResult(EMPTY_BLOCK, 0)
        except DataLossError as error:
            row_count = int(self._reader.split_row_counts[split_index])
            yield ReadResult(EMPTY_BLOCK, END_OFFSET, [SkippedRange(f"{row_count:,} rows: {error}", row_count)])
        else:
            yield from self._read_rows(split_index, offset, target_bytes)

    def count_small_splits(self, split_indices: Int64Array, max_bytes: int) -> int:
        """Only the first split of a file qualifies, since the origins of coalesced rows count from 0."""
        row_counts, total_bytes = self._reader.split_row_counts, 0
        for count, split_index in enumerate(split_indices.tolist()):
            if split_index >= len(row_counts) or self._first_rows[split_index] or not row_counts[split_index]:
                return count
            decoded_bytes = int(row_counts[split_index]) * max(self._reader.row_bytes, 8)
            total_bytes += (size := max(decoded_bytes, self._file_sizes[self.split_file_indices[split_index]]))
            if size > _SMALL_SPLIT_BYTES or total_bytes > max_bytes:
                return count
        return len(split_indices)

    def read_coalesced(self, split_indices: Int64Array) -> tuple[Block, Int64Array] | None:
        row_counts = self._reader.split_row_counts[split_indices]
        shifts = self._offsets[split_indices] - lengths_to_offsets(row_counts)[:-1]
        try:
            return self._reader.take(np.arange(row_counts.sum()) + np.repeat(shifts, row_counts)), row_counts
        except DataLossError, InvalidArgumentError:
            return None

    def _read_rows(self, split_index: int, offset: int, target_bytes: int) -> Iterator[ReadResult]:
        row_count = int(self._reader.split_row_counts[split_index])
        step = max(target_bytes // max(self._reader.row_bytes, 8), 1)
        for start in range(offset, row_count, step):
            stop = min(start + step, row_count)
            yield ReadResult(self._reader.take(self._offsets[split_index] + np.arange(start, stop)), stop)
