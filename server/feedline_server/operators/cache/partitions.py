"""Divides a cache's input into partitions: consecutive runs of its rows that can be computed independently.

That is possible if the input is an indexed node or a file source, followed by nodes that process each row without
regard to its index or to other rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from feedline_server.common.settings import MIB
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, StridedCursor
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.filter import Filter
from feedline_server.plan.node import Node, RowWiseNode, SourceNode

#: An input has this many partitions, unless their sizes would be outside the limits below.
_TARGET_PARTITION_COUNT, _MAX_PARTITION_COUNT = 32, 1 << 16
#: The lower limits: for an indexed node, and for files.
MIN_PARTITION_ROWS, MIN_PARTITION_BYTES = 256, 16 * MIB
_MAX_PARTITION_BYTES = 256 * MIB


class Partitioning(NamedTuple):
    #: The node that is divided, and the nodes from there to the cache.
    leaf: Node[Any]
    chain: Sequence[Node[Any]]
    #: The row indices of an indexed leaf, or the split indices of a file source, at which partitions start and end.
    #: Empty if the input cannot be divided.
    bounds: Sequence[int]

    @property
    def partition_count(self) -> int:
        return max(len(self.bounds) - 1, 1)

    def build_partition(self, partition_index: int) -> Node[Any]:
        node = self.leaf
        if self.partition_count > 1:
            start, stop = self.bounds[partition_index : partition_index + 2]
            is_file_source = isinstance(node, SourceNode) and not node.is_indexed
            node = (
                cast(SourceNode[Any], node).with_split_range(start, stop)
                if is_file_source
                else _RowRange(node, start, stop)
            )
        for downstream in self.chain:
            node = downstream.with_inputs([node])
        return node


def plan_partitions(node: Node[Any]) -> Partitioning:
    chain: list[Node[Any]] = []
    while not node.is_indexed and _is_partitionable(node):
        chain.insert(0, node)
        node = node.input
    if (length := node.length) is not None:
        row_count = _choose_partition_size(length, MIN_PARTITION_ROWS, _MAX_PARTITION_BYTES // node.row_bytes)
        return Partitioning(node, chain, [*range(0, length, row_count), length])
    sizes = node.get_split_sizes() if isinstance(node, SourceNode) else None
    return Partitioning(node, chain, [] if sizes is None else _group_splits(sizes))


def _is_partitionable(node: Node[Any]) -> bool:
    """The rows that on_error="skip" drops are limited for a whole pass, so a node with it is not."""
    if isinstance(node, RowWiseNode):
        return not (node.uses_position or node.skips_rows)
    if isinstance(node, Filter):
        return not node.is_random
    return node.kind == "unbatch" or (node.kind == "split" and node.spec.by != "position")


def _choose_partition_size(total_size: int, min_size: int, max_size: int) -> int:
    size = min(max(-(-total_size // _TARGET_PARTITION_COUNT), min_size), max_size)
    return max(size, -(-total_size // _MAX_PARTITION_COUNT), 1)


def _group_splits(sizes: Int64Array) -> list[int]:
    partition_bytes = _choose_partition_size(int(sizes.sum()), MIN_PARTITION_BYTES, _MAX_PARTITION_BYTES)
    groups = (sizes.cumsum() - sizes) // partition_bytes
    return [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(sizes)]


class _RowRange(Node[Any]):
    """The rows of an indexed node from `start` to `stop`."""

    forwards_columns = True

    def __init__(self, source: Node[Any], start: int, stop: int) -> None:
        super().__init__(source.spec, [source], source.label, source.index)
        self.digest, self.cache_key, self._start = source.digest, source.cache_key, start
        self.properties = source.properties.replace(cardinality=stop - start)
        self.freeze()

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return StridedCursor(self.label, self.input.open(context, epoch, b""), self._start, max_rows=self.length)
