"""Groups the rows of each window into batches of similar length."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import FLOAT_DTYPES, Schema
from feedline.v1 import language_pb2, operators_pb2
from feedline_server.columnar.block import Block, concat_blocks, gather_from_sources
from feedline_server.columnar.columns import ListColumn, NumericColumn, get_numeric_values
from feedline_server.columnar.key_index import find_first_equal_rows
from feedline_server.columnar.layout import to_tensor_column
from feedline_server.columnar.pad import BatchPadder
from feedline_server.columnar.schema_merge import conform_block
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.settings import Settings
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX
from feedline_server.execution.origins import count_earlier_duplicates
from feedline_server.execution.window_scan import WindowScan
from feedline_server.kernels.jit import Int64Array, kernel
from feedline_server.kernels.memory import copy_ranges
from feedline_server.plan.node import Node

#: Durations are rounded up to milliseconds, and then handled as lengths.
_TICKS_PER_SECOND = 1000


def create_padders(
    spec: language_pb2.Bucket, names: Sequence[str], row_schema: Schema, settings: Settings
) -> list[BatchPadder]:
    """Returns a padder for each boundary that the columns `names` are padded to, and a last one for other batches."""
    pads, padders = dict(spec.pad), []
    if spec.pad_to_boundary:
        for name in names:
            pads.setdefault(name, pads.get("*", operators_pb2.Pad()))
        for boundary in spec.boundaries:
            boundary_pads = {name: copy_without_fields(pads[name]) for name in names}
            for pad in boundary_pads.values():
                pad.length = boundary
            padders.append(BatchPadder(pads | boundary_pads, row_schema, settings))
    return [*padders, BatchPadder(pads, row_schema, settings)]


class BucketScan(WindowScan):
    def __init__(
        self,
        spec: language_pb2.Bucket,
        padders: Sequence[BatchPadder],
        source: Node[Any],
        context: ExecutionContext,
        epoch: int,
        state: bytes,
    ) -> None:
        """`spec` is normalized: `window` is set, and `allow_duplicates` is set only if duplicates must be separated."""
        context = dataclasses.replace(context, tracks_origins=spec.HasField("allow_duplicates"))
        super().__init__(source, spec.window, context, epoch, state)
        self._spec, self._padders, self._row_schema = spec, padders, source.schema
        self._schema = padders[-1].get_batch_schema(source.schema, None)
        self._length_names = [spec.column, *spec.more_columns] if spec.column or not spec.by else []
        types = [source.schema[name] for name in self._length_names]
        self._has_durations = any(column.shape == () and column.dtype in FLOAT_DTYPES for column in types)
        self._boundaries = np.array(spec.boundaries, np.int64) * (_TICKS_PER_SECOND if self._has_durations else 1)

    def arrange_windows(self, blocks: list[Block], start: int) -> Block:
        spec, block = self._spec, concat_blocks(blocks)
        columns = [self._get_lengths(block, name, start) for name in self._length_names]
        lengths = np.column_stack(columns or [np.zeros(block.row_count, np.int64)])
        max_lengths = lengths.max(axis=1)
        buckets = np.searchsorted(self._boundaries, max_lengths)
        if spec.pad_to_boundary:
            lengths = np.maximum(lengths, np.append(self._boundaries, 0)[buckets, None])
        max_tokens = spec.max_tokens or round(spec.max_duration * _TICKS_PER_SECOND) or MAX_INDEX
        for row in np.flatnonzero(lengths.sum(axis=1) > max_tokens)[:1]:
            if self._has_durations:
                raise InvalidArgumentError(
                    f"row {start + row:,} takes {lengths[row].sum() / _TICKS_PER_SECOND:g} seconds, but max_duration "
                    f"is {spec.max_duration:g}; raise max_duration, or drop long rows with filter"
                )
            raise InvalidArgumentError(
                f"row {start + row:,} takes {lengths[row].sum():,} tokens, but max_tokens is {max_tokens:,}; "
                "raise max_tokens, truncate long rows with tokenize(max_length=), or drop them with filter"
            )
        groups = np.arange(block.row_count) // spec.window
        if block.origins is not None:  # The nth occurrences of rows in a window form a separate group.
            groups = groups * block.row_count + count_earlier_duplicates(block.origins, groups)
        if spec.by:
            groups = find_first_equal_rows([NumericColumn(groups), *(block.columns[name] for name in spec.by)])
        groups = groups * (len(self._boundaries) + 1) + buckets
        order = np.argsort(groups, kind="stable") if spec.boundaries else np.lexsort((max_lengths, groups))
        offsets = _find_batch_offsets(
            groups[order], lengths.take(order, axis=0).ravel(), lengths.shape[1], spec.size or MAX_INDEX, max_tokens
        )
        first_rows = np.minimum.reduceat(order, offsets[:-1])

        def stack_batches(padder_index: int, batches: Int64Array) -> Block:
            counts, padder = offsets[batches + 1] - offsets[batches], self._padders[padder_index]
            schema = padder.get_batch_schema(self._row_schema, None)
            rows = block.take(copy_ranges(order, offsets[batches], counts))
            return conform_block(padder.stack_rows(rows, counts, schema), schema, self._schema)

        batches = np.argsort(first_rows)
        padder_indices = np.minimum(buckets[first_rows[batches]], len(self._padders) - 1)
        return gather_from_sources(padder_indices, batches, stack_batches)

    def _get_lengths(self, block: Block, name: str, start: int) -> Int64Array:
        column, column_type = block.columns[name], self._row_schema[name]
        if isinstance(column, ListColumn):
            return column.counts
        if self._has_durations:
            seconds = get_numeric_values(column).astype(np.float64)
            for row in np.flatnonzero(~((seconds >= 0) & (seconds <= 1e12)))[:1]:
                raise InvalidArgumentError(
                    f"row {start + row:,} has the duration {seconds[row]} in column {name!r}; filter such rows"
                )
            return np.ceil(seconds * _TICKS_PER_SECOND).astype(np.int64)
        if not column_type.shape:
            return get_numeric_values(column).astype(np.int64)
        dims = to_tensor_column(column, column_type).components[0]
        return np.asarray(get_numeric_values(dims.items)[dims.offsets[:-1]])


@kernel
def _find_batch_offsets(
    groups: Int64Array, lengths: Int64Array, column_count: int, max_rows: int, max_tokens: int
) -> Int64Array:
    """Returns the offsets of greedily filled batches, each within one group and within both limits.

    `lengths` is [rows, column_count], flattened.
    """
    offsets, padded_lengths = np.zeros(len(groups) + 1, np.int64), np.zeros(column_count, np.int64)
    batch = 0
    for row in range(len(groups)):
        row_count, row_tokens = row - offsets[batch], 0
        for column in range(column_count):
            padded_lengths[column] = max(padded_lengths[column], lengths[row * column_count + column])
            row_tokens += padded_lengths[column]
        is_full = row_count == max_rows or row_count >= max_tokens // max(row_tokens, 1)
        if row_count and (is_full or groups[row] != groups[row - 1]):
            batch += 1
            offsets[batch] = row
            for column in range(column_count):
                padded_lengths[column] = lengths[row * column_count + column]
    offsets[batch + 1] = len(groups)
    return offsets[: batch + 2]
