"""Partition pruning: a filter does not read the files whose Hive partition values fail its predicate.

The source must be indexed. A cursor state counts the input rows of pruned files too, and the row count of a sequential
file is unknown until it has been read.
"""

import time
from typing import Any

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Array
from feedline_server.columnar.block import Block
from feedline_server.execution.block_sizer import BlockSizer
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import pack_state, unpack_state
from feedline_server.execution.origins import FILE
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.enumerate import Enumerate
from feedline_server.operators.filter import Filter
from feedline_server.operators.rename import Rename
from feedline_server.operators.select import Select
from feedline_server.plan.node import Node, SourceNode
from feedline_server.planner.rules.base import transform_up


def prune_partitions(output: Node[Any]) -> Node[Any]:
    return transform_up(output, _rewrite_filter)


def _rewrite_filter(node: Node[Any]) -> Node[Any]:
    if not isinstance(node, Filter):
        return node
    # The source column for each column of the predicate.
    source_names = {name: name for name in node.predicate.required_columns}
    source = node.input
    while isinstance(source, Select | Rename | Enumerate):  # These preserve row indices and evaluate no expression.
        source_names = {name: old for name, new in source_names.items() for old in source.get_input_columns({new})}
        source = source.input
    if not (isinstance(source, SourceNode) and source.length) or (partitions := source.get_partition_values()) is None:
        return node
    columns = {name: partitions.columns[old] for name, old in source_names.items() if old in partitions.columns}
    if not columns:
        return node
    file_mask = node.evaluate_conjuncts(Block(partitions.row_count, columns))
    return node if file_mask.all() else _PrunedFilter(node, source, file_mask)


class _PrunedFilter(Filter):
    _source: SourceNode[Any]
    _file_mask: Array
    _ranges: tuple[Int64Array, Int64Array]

    def __init__(self, original: Filter, source: SourceNode[Any], file_mask: Array) -> None:
        """Row i of the input is row i of `source`. `file_mask` is false for each pruned file."""
        vars(self).update(
            vars(original), _source=source, _file_mask=file_mask, _ranges=_get_row_ranges(source, file_mask)
        )

    def describe(self) -> str:
        return f"{self.label} on {np.count_nonzero(self._file_mask):,} of {len(self._file_mask):,} files"

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return _PrunedFilterScan(self, context, epoch, position, state)

    def find_candidates(self, start: int, max_rows: int, epoch: int) -> tuple[Int64Array, int] | None:
        """Returns the next input indices from `start` that are not pruned, and the next `start`. None at the end."""
        starts, stops = self._ranges
        if (range_index := int(stops.searchsorted(start, "right"))) == len(stops):
            return None
        start = max(start, int(starts[range_index]))
        indices = np.arange(start, stop := min(start + max_rows, int(stops[-1])))
        return indices[self._file_mask[self._source.get_origins(indices, epoch)[:, FILE]]], stop


def _get_row_ranges(source: SourceNode[Any], file_mask: Array) -> tuple[Int64Array, Int64Array]:
    """Returns the starts and stops of ascending index ranges that cover all rows of the files in `file_mask`."""
    if (file_row_counts := source.get_file_row_counts()) is None:
        return np.array([0]), np.array([source.length])
    file_indices, row_counts = file_row_counts
    offsets, is_kept = lengths_to_offsets(row_counts), file_mask[file_indices]
    return offsets[:-1][is_kept], offsets[1:][is_kept]


class _PrunedFilterScan(Scan):
    """Its state has the layout of a FilterScan's state over an indexed input: the next input row."""

    def __init__(self, node: _PrunedFilter, context: ExecutionContext, epoch: int, position: int, state: bytes) -> None:
        self._node, self._epoch, self.position = node, epoch, position
        (self._input_row,), _ = unpack_state(state, 1, 1)
        self._cursor = node.input.open(context, epoch, b"")
        self._sizer = BlockSizer(context, node.input, initial_rows=1024)

    def save_state(self) -> bytes:
        return pack_state([self._input_row], [b""])

    def read_block(self) -> Block | None:
        start_time, row_count = time.monotonic(), self._sizer.row_count
        if (candidates := self._node.find_candidates(self._input_row, row_count, self._epoch)) is None:
            return None
        indices, self._input_row = candidates
        block = self._cursor.take(indices)
        self._sizer.record_block(block.row_count or row_count, block.nbytes, start_time)
        if not block.row_count:
            return block
        return block.take(np.flatnonzero(self._node.compute_mask(block, indices, self._epoch)))
