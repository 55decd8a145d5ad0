"""Reads Megatron-LM's pairs of .bin and .idx files."""

import struct

import numpy as np

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import ColumnType
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import ListColumn, NumericColumn
from feedline_server.common.settings import Settings
from feedline_server.formats.base import FormatContext, RandomAccessReader
from feedline_server.formats.seekable import SeekableReader
from feedline_server.formats.signatures import (
    create_unsupported_error,
    open_supported_files,
    read_head,
    reject_other_format,
)
from feedline_server.fs.file import File
from feedline_server.kernels.jit import Int64Array

SUFFIXES = (".bin", ".idx")
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"), 1))


def open_megatron_reader(spec: formats_pb2.ReadMegatron, context: FormatContext) -> RandomAccessReader:
    files, settings = context.files, context.plan_context.settings
    file_indices = {name: index for index, name in enumerate(files.pins.names)}
    for name, index in file_indices.items():
        if not name.endswith(SUFFIXES) or any(name[:-4] + suffix not in file_indices for suffix in SUFFIXES):
            raise InvalidArgumentError(f"{files.get_path(index)} is not one of a pair of .bin and .idx files")
    idx_by_bin = {
        index: file_indices[name[:-4] + ".idx"] for name, index in file_indices.items() if name.endswith(".bin")
    }

    def open_pair(file_index: int) -> _MegatronFile:
        return _MegatronFile(files[file_index], files[idx_by_bin[file_index]], spec, settings)

    return SeekableReader(open_supported_files(context, open_pair, idx_by_bin))


class _MegatronFile:
    """After its header, the index has each sequence's length, then its offset, then each document's first sequence.

    Only the entries of the requested rows are read and validated.
    """

    def __init__(self, file: File, index_file: File, spec: formats_pb2.ReadMegatron, settings: Settings) -> None:
        self.file, self._index_file, self._settings = file, index_file, settings
        header = index_file.read_at(0, min(_HEADER.size, index_file.size)).tobytes()
        magic, version, dtype_code, self._sequence_count, boundary_count = _HEADER.unpack(header.ljust(_HEADER.size))
        if magic != b"MMIDIDX\0\0" or len(header) < _HEADER.size:
            reject_other_format(read_head(index_file), index_file.path, "Megatron index")
            raise self._create_corruption_error(0, "it lacks the magic bytes of a Megatron index")
        if version != 1 or dtype_code not in _DTYPES:
            raise create_unsupported_error(index_file.path, f"index version {version} with dtype code {dtype_code}")
        self._dtype = np.dtype(_DTYPES[dtype_code]).newbyteorder("<")
        self._offsets_start = _HEADER.size + 4 * self._sequence_count
        self._boundaries_start = self._offsets_start + 8 * self._sequence_count
        end = self._boundaries_start + 8 * boundary_count
        if not boundary_count or index_file.size not in (end, end + self._sequence_count):
            raise self._create_corruption_error(index_file.size, f"its header says that it ends at {end:,}")
        if self._read_entries(self._boundaries_start, 8, np.array([0, boundary_count - 1])).tolist() != [
            0,
            self._sequence_count,
        ]:
            raise self._create_corruption_error(self._boundaries_start, "its documents do not cover its sequences")
        stop = int(self._get_end_offsets(np.array([self._sequence_count]))[0])
        if stop != file.size or stop % self._dtype.itemsize:
            raise DataLossError(f"{file.path} ends at offset {file.size:,}, but {index_file.path} says at {stop:,}")
        token_count = file.size // self._dtype.itemsize
        self._length, self._stride = spec.length, min(spec.stride or spec.length, token_count + 1)
        self.schema = {"tokens": ColumnType(_DTYPES[dtype_code], (spec.length or None,))}
        self.row_count: int = (
            max((token_count - spec.length) // self._stride + 1, 0) if spec.length else boundary_count - 1
        )
        self.row_bytes: int = spec.length * self._dtype.itemsize or file.size // max(self.row_count, 1)

    def take(self, indices: Int64Array) -> Block:
        item_bytes = self._dtype.itemsize
        if self._length:
            data = self.file.read_ranges(indices * (self._stride * item_bytes), np.full(len(indices), self.row_bytes))
            return Block(len(indices), {"tokens": NumericColumn(data.view(self._dtype).reshape(-1, self._length))})
        first_sequences, stop_sequences = (
            self._read_entries(self._boundaries_start, 8, np.column_stack([indices, indices + 1]).ravel())
            .reshape(-1, 2)
            .T
        )
        self._require_valid_documents(
            (first_sequences >= 0) & (first_sequences <= stop_sequences) & (stop_sequences <= self._sequence_count),
            indices,
        )
        starts, stops = self._get_end_offsets(first_sequences), self._get_end_offsets(stop_sequences)
        is_valid = (starts >= 0) & (starts <= stops) & (stops <= self.file.size) & ((starts | stops) % item_bytes == 0)
        is_nonempty = first_sequences < stop_sequences
        is_valid[is_nonempty] &= starts[is_nonempty] == self._read_entries(
            self._offsets_start, 8, first_sequences[is_nonempty]
        )
        self._require_valid_documents(is_valid, indices)
        sizes = stops - starts
        self._settings.enforce_limit("max_element_bytes", int(sizes.max()), f"a document of {self.file.path} takes")
        tokens = NumericColumn(self.file.read_ranges(starts, sizes).view(self._dtype))
        return Block(len(indices), {"tokens": ListColumn.from_counts(sizes // item_bytes, tokens)})

    def _get_end_offsets(self, sequence_counts: Int64Array) -> Int64Array:
        """Returns, for each count, the offset at which that many leading sequences end."""
        stops, last_sequences = np.zeros(len(sequence_counts), np.int64), sequence_counts[sequence_counts > 0] - 1
        lengths = self._read_entries(_HEADER.size, 4, last_sequences)
        stops[sequence_counts > 0] = (
            self._read_entries(self._offsets_start, 8, last_sequences) + lengths * self._dtype.itemsize
        )
        return stops

    def _read_entries(self, start: int, item_bytes: int, entry_indices: Int64Array) -> Int64Array:
        if not len(entry_indices):
            return entry_indices
        first, span = int(entry_indices.min()), int(np.ptp(entry_indices)) + 1
        if span <= 64 * len(entry_indices):
            entries = self._index_file.read_at(start + first * item_bytes, span * item_bytes).view(f"<i{item_bytes}")[
                entry_indices - first
            ]
        else:
            entries = self._index_file.read_ranges(
                start + entry_indices * item_bytes, np.full(len(entry_indices), item_bytes)
            ).view(f"<i{item_bytes}")
        return entries.astype(np.int64)

    def _require_valid_documents(self, is_valid: np.ndarray, indices: Int64Array) -> None:
        if not is_valid.all():
            document = int(indices[is_valid.argmin()])
            raise self._create_corruption_error(
                self._boundaries_start + 8 * document, f"the entries of document {document} do not agree"
            )

    def _create_corruption_error(self, offset: int, reason: str) -> DataLossError:
        return DataLossError(f"{self._index_file.path} is corrupt at offset {offset:,}: {reason}")
