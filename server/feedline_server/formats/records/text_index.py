"""Random access to the records of uncompressed CSV, JSON and text files."""

from collections.abc import Set
from typing import Self

import numpy as np

from feedline_server.columnar.block import Block, gather_from_sources
from feedline_server.formats.base import SkippedRange
from feedline_server.formats.records.boundaries import RecordDecoder
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.records.index import IndexedRecordReader
from feedline_server.kernels.jit import Int64Array


class IndexedTextReader(IndexedRecordReader):
    """Text decoders take records in file order, and files with another dialect or column order have their own."""

    omits_corrupt_rows = True

    def __init__(self, format: RecordFormat, options_digest: str) -> None:
        super().__init__(format, options_digest)
        #: By file index. Finding one reads the file's head, so it is done on first use.
        self._decoders: dict[int, RecordDecoder[Block]] = {}

    @property
    def skipped_ranges(self) -> list[SkippedRange]:
        return [skipped_range for file in self._files if (skipped_range := file.skipped_range)]

    def with_projection(self, columns: Set[str]) -> Self:
        reader = super().with_projection(columns)
        reader._decoders = {}
        return reader

    def take(self, indices: Int64Array) -> Block:
        order, positions = np.argsort(indices), np.arange(len(indices))
        ranges = self._get_ranges(indices[order])
        decoders, decoder_indices = self._find_decoders(ranges[:, 0])
        block = gather_from_sources(
            decoder_indices, positions, lambda index, rows: self._read_records(ranges[rows], decoders[index])
        )
        inverse_order = np.empty_like(order)
        inverse_order[order] = positions
        return block.take(inverse_order)

    def _find_decoders(self, file_indices: Int64Array) -> tuple[list[RecordDecoder[Block]], Int64Array]:
        """Returns the distinct decoders of the ascending `file_indices`, and the index of each record's decoder."""
        format, run_starts = self._format, np.flatnonzero(np.diff(file_indices, prepend=-1))
        distinct_files = file_indices[run_starts].tolist()
        if new_files := [file_index for file_index in distinct_files if file_index not in self._decoders]:
            layouts = format.context.files.map_files(
                lambda file: format.get_layout(format.open_stream(file)), new_files
            )
            self._decoders.update(zip(new_files, (layout.decode for layout in layouts), strict=True))
        decoders: dict[RecordDecoder[Block], int] = {}
        run_decoders = [decoders.setdefault(self._decoders[file_index], len(decoders)) for file_index in distinct_files]
        return [*decoders], np.repeat(run_decoders, np.diff(run_starts, append=len(file_indices)))
