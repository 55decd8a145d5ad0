"""Sequential access to the files of a record format."""

from collections.abc import Iterator, Set
from typing import Self

import numpy as np

from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.formats.base import ReadResult, SplitReader
from feedline_server.formats.records.decoding import get_prefetch_depth, iter_decoded
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.records.small_files import count_small_files, decode_coalesced
from feedline_server.kernels.jit import Int64Array

#: Resuming inside a compressed file decompresses this many bytes between chances to end the time slice.
_SEEK_STEP_BYTES = 16 << 20


class RecordSplitReader(SplitReader):
    """Each file is a split, and offsets count its decompressed bytes."""

    def __init__(self, format: RecordFormat) -> None:
        self._format, self.schema = format, format.schema
        self.split_file_indices = np.arange(len(format.context.files))

    def with_projection(self, columns: Set[str]) -> Self:
        # Without any column, the first is still needed to count the rows.
        return type(self)(self._format.with_projection(columns or {next(iter(self.schema))}))

    def read_split(self, split_index: int, offset: int, target_bytes: int) -> Iterator[ReadResult]:
        format = self._format
        stream = format.open_file(split_index)
        layout = format.get_layout(stream)
        while not stream.advance_toward(offset, _SEEK_STEP_BYTES):
            yield ReadResult(EMPTY_BLOCK, offset)
        offset = format.align_offset(stream, offset)
        depth = get_prefetch_depth(format.settings.threads, format.context.cycle_length)
        for blocks, next_offset, skipped in iter_decoded(format, stream, layout, offset, target_bytes, depth):
            yield ReadResult(concat_blocks(blocks), next_offset, skipped)

    def count_small_splits(self, split_indices: Int64Array, max_bytes: int) -> int:
        return count_small_files(self._format.context.files, split_indices, max_bytes)

    def read_coalesced(self, split_indices: Int64Array) -> tuple[Block, Int64Array] | None:
        records = decode_coalesced(self._format, split_indices, self._format.get_layout)
        return records and (records.decoded, records.record_counts)
