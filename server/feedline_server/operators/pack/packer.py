"""Builds the columns of packs from their segments. Both of pack's modes use it."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from feedline._builder.labels import IGNORE_INDEX
from feedline.errors import InvalidArgumentError
from feedline.schema import Array, ColumnType, Schema
from feedline.v1 import language_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn
from feedline_server.columnar.schema_merge import conform_block
from feedline_server.kernels.jit import Int64Array, kernel

LABELS_COLUMN = "labels"


class Segments(NamedTuple):
    #: Ascending offsets in the flat values of the packs. Each pack begins with a segment.
    starts: Int64Array
    lengths: Int64Array
    #: For each segment, its document's `keep` columns and provenance. None if the packs need neither.
    documents: Block | None


def get_segment_schema(spec: language_pb2.Pack) -> Schema:
    """Returns the columns that describe the segments."""
    if spec.segments == "lengths":
        return {"segment_lengths": ColumnType("int32", (None,))}
    schema = dict.fromkeys(["segment_ids", "positions"], ColumnType("int32", (spec.length,)))
    if spec.segments == "cu_seqlens":
        schema |= {"cu_seqlens": ColumnType("int32", (None,)), "max_seqlen": ColumnType("int32")}
    return schema


@dataclass(frozen=True)
class Packer:
    """`spec` has its defaults set. `columns` are those of `spec.columns`, and the one that `spec.labels` names."""

    spec: language_pb2.Pack
    columns: Schema
    pads: dict[str, Array]

    def flatten_documents(self, block: Block, start: int) -> tuple[Int64Array, list[NumericColumn]]:
        """Returns each document's length, and each column's concatenated values. `block` begins at row `start`."""
        list_schema = {name: ColumnType(column_type.dtype, (None,)) for name, column_type in self.columns.items()}
        columns = conform_block(block, self.columns, list_schema).columns
        lists = {name: cast(ListColumn, columns[name]) for name in self.columns}
        first_name, *other_names = lists
        lengths = lists[first_name].counts
        for name in other_names:
            for row in np.flatnonzero(lists[name].counts != lengths)[:1]:
                raise InvalidArgumentError(
                    f"row {start + row:,} has {lengths[row]:,} values in {first_name!r} but "
                    f"{lists[name].counts[row]:,} in {name!r}; columns that are packed together must have equal lengths"
                )
        return lengths, [cast(NumericColumn, column.items) for column in lists.values()]

    def select_document_columns(self, block: Block, is_traced: bool) -> Block | None:
        """Returns the `keep` columns of `block`, with its provenance if `is_traced`. None if the packs need neither."""
        if not self.spec.keep and not is_traced:
            return None
        columns = {name: block.columns[name] for name in self.spec.keep}
        return Block(block.row_count, columns, None, block.provenance if is_traced else None)

    def allocate_packs(self, pack_count: int) -> list[Array]:
        """Returns a flat array for each column, filled with its pad value."""
        return [np.full(pack_count * self.spec.length, pad) for pad in self.pads.values()]

    def build_block(self, values: list[NumericColumn], segments: Segments) -> Block:
        """Returns the packs `values` with the columns that derive from their `segments`."""
        pack_count, packed = len(values[0]), dict(zip(self.columns, values, strict=True))
        columns: dict[str, Column] = {name: packed[name] for name in self.spec.columns}
        if self.spec.labels:
            columns[LABELS_COLUMN] = self._mask_labels(packed[self.spec.labels], segments)
        columns |= self._build_segment_columns(segments, pack_count)
        if (documents := segments.documents) is None:
            return Block(pack_count, columns)
        offsets = self._find_pack_offsets(segments.starts, pack_count)
        columns |= {name: ListColumn(offsets, column) for name, column in documents.columns.items()}
        return Block(pack_count, columns, None, documents.merge_provenance(offsets))

    def _find_pack_offsets(self, starts: Int64Array, pack_count: int) -> Int64Array:
        """Returns the index in `starts` of each pack's first entry, and then the number of entries."""
        return np.searchsorted(starts, np.arange(pack_count + 1) * self.spec.length)

    def _mask_labels(self, source: NumericColumn, segments: Segments) -> NumericColumn:
        labels = source.values.astype(np.int64, order="C")
        labels.reshape(-1)[segments.starts] = IGNORE_INDEX
        token_counts = np.add.reduceat(segments.lengths, self._find_pack_offsets(segments.starts, len(labels))[:-1])
        labels[np.arange(self.spec.length) >= token_counts[:, None]] = IGNORE_INDEX
        return NumericColumn(labels)

    def _build_segment_columns(self, segments: Segments, pack_count: int) -> dict[str, Column]:
        pack_length, (starts, lengths, _) = self.spec.length, segments
        if self.spec.segments == "lengths":
            pack_offsets = self._find_pack_offsets(starts, pack_count)
            return {"segment_lengths": ListColumn(pack_offsets, NumericColumn(lengths.astype(np.int32)))}
        offsets, ids, steps = _compute_segment_runs(starts, lengths, pack_length, pack_count * pack_length)
        zeros, shape = np.zeros_like(ids), (pack_count, pack_length)
        has_cu_seqlens = self.spec.segments == "cu_seqlens"
        columns: dict[str, Column] = {
            "segment_ids": NumericColumn.from_sequences(offsets, ids, zeros, shape),
            "positions": NumericColumn.from_sequences(offsets, zeros, zeros + 1 if has_cu_seqlens else steps, shape),
        }
        if has_cu_seqlens:
            pack_offsets = self._find_pack_offsets(offsets[:-1], pack_count)
            bounds = np.insert(offsets[:-1] % pack_length, pack_offsets[1:], pack_length).astype(np.int32)
            columns["cu_seqlens"] = ListColumn(pack_offsets + np.arange(pack_count + 1), NumericColumn(bounds))
            max_lengths = np.maximum.reduceat(np.diff(offsets), pack_offsets[:-1])
            columns["max_seqlen"] = NumericColumn(max_lengths.astype(np.int32))
        return columns


@kernel
def _compute_segment_runs(
    starts: Int64Array, lengths: Int64Array, pack_length: int, token_count: int
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Returns the offsets, segment ids and position steps of the runs of segments and padding. Padding has 0 and 0."""
    offsets, ids = np.empty(2 * len(starts) + 1, np.int64), np.zeros(2 * len(starts), np.int64)
    run = segment_id = 0
    for i in range(len(starts)):
        segment_id = segment_id + 1 if starts[i] % pack_length else 1
        offsets[run], ids[run], offsets[run + 1] = starts[i], segment_id, starts[i] + lengths[i]
        next_start = starts[i + 1] if i + 1 < len(starts) else token_count
        run += 1 if offsets[run + 1] == next_start else 2
    offsets[run] = token_count
    return offsets[: run + 1], ids[:run], np.minimum(ids[:run], 1)
