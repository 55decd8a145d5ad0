"""batch(padding_free=True): the sequences of a batch in one row, as Hugging Face models take them."""

from typing import Any

import numpy as np

from feedline._builder.labels import IGNORE_INDEX
from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.schema import INTEGER_DTYPES, Array, ColumnType, PhysicalLayout, Schema
from feedline_server.columnar.block import VALID_COLUMN, Block
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn, TensorColumn, get_numeric_values
from feedline_server.columnar.layout import as_leaf, to_list_column
from feedline_server.columnar.stack import stack_column
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node

_OUTPUT_SCHEMA = {
    **dict.fromkeys(["input_ids", "labels", "position_ids"], ColumnType("int64", (1, None))),
    "seq_idx": ColumnType("int32", (1, None)),
    **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], ColumnType("int32", (None,))),
    **dict.fromkeys(["max_length_q", "max_length_k"], ColumnType("int64")),
}
_TOKEN_BYTES = 3 * 8 + 4
#: The columns of packs that the output replaces.
_SEGMENT_COLUMNS = ("segment_ids", "segment_lengths", "positions", "cu_seqlens", "max_seqlen")


class PaddingFreeStacker:
    """Has the interface of BatchPadder. A *sequence* is a segment if the rows are packs, and otherwise a row."""

    def __init__(self, source: Node[Any]) -> None:
        self._schema = schema = source.schema
        self._tokens_name = "tokens" if "tokens" in schema else "input_ids"
        if self._tokens_name not in schema:
            raise InvalidArgumentError(
                "padding_free needs the token ids in a column 'tokens' or 'input_ids', but the columns are "
                f"{', '.join(map(repr, schema))}; tokenize the text, or rename the column"
            )
        self._labels_name = "labels" if "labels" in schema else self._tokens_name
        self._segments_name = next((name for name in _SEGMENT_COLUMNS[:2] if name in schema), None)
        reads_pack = any(node.kind == "pack" for node in walk_upstream(source))
        if self._segments_name == "segment_ids" and not reads_pack and "positions" not in schema:
            raise InvalidArgumentError(
                "the column 'segment_ids' may not be that of packs, in which 0 marks padding; for packs keep their "
                "column 'positions' too, and otherwise drop 'segment_ids' with select"
            )
        if reads_pack and not self._segments_name:
            raise InvalidArgumentError(
                "padding_free needs the packs' column 'segment_ids' or 'segment_lengths' to separate their documents; "
                "keep it in select, and do not rename it"
            )
        for name in filter(None, (self._tokens_name, self._labels_name, self._segments_name)):
            if not _is_vector(schema[name]) or schema[name].dtype not in INTEGER_DTYPES:
                raise InvalidArgumentError(
                    f"column {name!r} is {schema[name]}; with padding_free each row must hold one list of integers"
                )
        #: The size of a row in the output, if its length is fixed and it has no padding.
        self.min_row_bytes = _TOKEN_BYTES * sum(schema[self._tokens_name].dims)
        self._replaced_names = {self._tokens_name, self._labels_name, *(_SEGMENT_COLUMNS * bool(self._segments_name))}
        for name in sorted(schema.keys() - self._replaced_names):
            if name in _OUTPUT_SCHEMA:
                raise InvalidArgumentError(
                    f"padding_free adds a column {name!r} of its own; drop or rename the input's"
                )
            if self._segments_name and schema[name].physical_layout not in (PhysicalLayout.FIXED, PhysicalLayout.LIST):
                raise InvalidArgumentError(f"column {name!r} is {schema[name]}, which padding_free cannot flatten")

    def get_batch_schema(self, schema: Schema, batch_size: int | None) -> Schema:
        other_types = {
            name: self._get_batch_type(column_type, batch_size)
            for name, column_type in schema.items()
            if name not in self._replaced_names
        }
        return _OUTPUT_SCHEMA | other_types

    def _get_batch_type(self, column_type: ColumnType, batch_size: int | None) -> ColumnType:
        if not self._segments_name:
            return column_type.with_leading_dim(batch_size)
        if self._is_per_token(column_type):
            return column_type.with_shape((1, None))
        return column_type if column_type.physical_layout is PhysicalLayout.LIST else column_type.with_leading_dim(None)

    def _is_per_token(self, column_type: ColumnType) -> bool:
        is_fixed = column_type.physical_layout is PhysicalLayout.FIXED
        return is_fixed and column_type.shape == self._schema[self._tokens_name].shape

    def stack_rows(self, block: Block, batch_sizes: Int64Array, schema: Schema) -> Block:
        tokens, labels = (self._get_lists(block, name) for name in (self._tokens_name, self._labels_name))
        _require_counts(labels, tokens.counts, self._labels_name, "token")
        sequences, mask = self._find_sequences(block, tokens)
        lengths, row_offsets = get_numeric_values(sequences.items).astype(np.int64), lengths_to_offsets(batch_sizes)
        sequence_offsets, starts = sequences.offsets[row_offsets], lengths_to_offsets(lengths)
        token_offsets, sequence_counts = starts[sequence_offsets], np.diff(sequence_offsets)
        shapes = np.column_stack([np.ones_like(batch_sizes), np.diff(token_offsets)])
        dims = ListColumn(np.arange(0, shapes.size + 1, 2), NumericColumn(shapes.ravel()))

        def make_rows(values: Column) -> Column:
            return TensorColumn(dims, ListColumn(token_offsets, values))

        def remove_padding(lists: ListColumn) -> Array:
            return get_numeric_values(lists.items)[mask]

        label_values = remove_padding(labels).astype(np.int64)
        label_values[starts[:-1][lengths > 0]] = IGNORE_INDEX
        if VALID_COLUMN in block.columns and VALID_COLUMN not in self._schema:
            is_valid = get_numeric_values(block.columns[VALID_COLUMN])
            label_values[np.repeat(~is_valid, np.diff(starts[sequences.offsets]))] = IGNORE_INDEX
        batch_indices = np.repeat(np.arange(len(batch_sizes)), sequence_counts)
        sequence_indices = np.arange(len(lengths)) - sequence_offsets[batch_indices]
        bounds = np.insert(starts[1:] - token_offsets[batch_indices], sequence_offsets[:-1], 0).astype(np.int32)
        cumulative_lengths = ListColumn.from_counts(sequence_counts + 1, NumericColumn(bounds))
        max_lengths = np.zeros(len(batch_sizes), np.int64)
        np.maximum.at(max_lengths, batch_indices, lengths)
        columns: dict[str, Column] = {
            "input_ids": make_rows(NumericColumn(remove_padding(tokens).astype(np.int64, copy=False))),
            "labels": make_rows(NumericColumn(label_values)),
            "position_ids": make_rows(NumericColumn(np.arange(starts[-1]) - np.repeat(starts[:-1], lengths))),
            "seq_idx": make_rows(NumericColumn(np.repeat(sequence_indices.astype(np.int32), lengths))),
            **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], cumulative_lengths),
            **dict.fromkeys(["max_length_q", "max_length_k"], NumericColumn(max_lengths)),
        }
        for name in schema.keys() - columns.keys():
            column = block.columns[name]
            if not self._segments_name:
                columns[name] = stack_column(name, column, row_offsets, schema[name])
            elif isinstance(column, ListColumn):
                _require_counts(column, sequences.counts, name, "segment")
                columns[name] = ListColumn(sequence_offsets, column.items)
            elif schema[name].shape == (1, None):
                values = as_leaf(column).reshape(len(tokens.items))
                columns[name] = make_rows(values.take(np.arange(len(values))[mask]))
            else:
                columns[name] = ListColumn(
                    sequence_offsets, column.take(np.repeat(np.arange(block.row_count), sequences.counts))
                )
        provenance = block.merge_provenance(row_offsets)
        return Block(len(batch_sizes), {name: columns[name] for name in schema}, None, provenance)

    def _get_lists(self, block: Block, name: str) -> ListColumn:
        return to_list_column(block.columns[name], self._schema[name])

    def _find_sequences(self, block: Block, tokens: ListColumn) -> tuple[ListColumn, Array | slice]:
        """Returns the lengths of each row's sequences, and an index that selects their tokens from `tokens.items`."""
        if not self._segments_name:
            return ListColumn(np.arange(len(tokens) + 1), NumericColumn(tokens.counts)), slice(None)
        segments = self._get_lists(block, self._segments_name)
        if self._segments_name == "segment_ids":
            _require_counts(segments, tokens.counts, "segment_ids", "token")
            sequences, mask = convert_segment_ids(segments)
        else:
            lengths = get_numeric_values(segments.items)
            token_counts = np.diff(lengths_to_offsets(lengths)[segments.offsets])
            if (lengths < 0).any() or (token_counts > tokens.counts).any():
                raise InvalidArgumentError(
                    "the column 'segment_lengths' does not fit its pack; leave it as pack made it"
                )
            run_lengths = np.column_stack([token_counts, tokens.counts - token_counts]).ravel()
            sequences, mask = segments, np.repeat(np.tile([True, False], len(tokens)), run_lengths)
        return sequences, slice(None) if mask.all() else mask


def convert_segment_ids(segment_ids: ListColumn) -> tuple[ListColumn, Array]:
    """Returns the lengths of each pack's segments, and for each token whether it is in a segment."""
    ids = get_numeric_values(segment_ids.items)
    is_boundary = np.ones(len(ids) + 1, bool)
    np.not_equal(ids[1:], ids[:-1], out=is_boundary[1:-1])
    is_boundary[segment_ids.offsets] = True
    bounds = np.flatnonzero(is_boundary)
    is_segment = ids[bounds[:-1]] != 0
    offsets = np.searchsorted(bounds[:-1][is_segment], segment_ids.offsets)
    return ListColumn(offsets, NumericColumn(np.diff(bounds)[is_segment])), ids != 0


def _is_vector(column_type: ColumnType) -> bool:
    return column_type.layout == "dense" and len(column_type.shape or ()) == 1


def _require_counts(lists: ListColumn, expected: Int64Array, name: str, unit: str) -> None:
    for row in np.flatnonzero(lists.counts != expected)[:1]:
        raise InvalidArgumentError(
            f"a row has {expected[row]:,} {unit}s but {lists.counts[row]:,} values in column {name!r}; with "
            f"padding_free it must have one value for each {unit}, so correct it, or drop it with select"
        )
