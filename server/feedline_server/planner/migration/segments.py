"""Nodes that group rows, and whose input has grown after they had begun their last, short group.

That group must stay as it was, so the node begins a new *segment* with the added rows. Cursor states keep their layout.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline_server.columnar.block import EMPTY_BLOCK, Block, gather_from_chunks
from feedline_server.execution.batcher import count_batches
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.batch import Batch
from feedline_server.operators.bucket.operator import Bucket
from feedline_server.operators.pack.operator import Pack
from feedline_server.operators.shuffle import Shuffle
from feedline_server.plan.node import Node
from feedline_server.planner.migration.row_range import RowRange


class Segment(NamedTuple):
    """The first output row and the first input row of a segment."""

    row: int = 0
    input_row: int = 0


class _Segmented(Node[Any]):
    #: The segments after the first. A copy without any produces one segment.
    segments: Sequence[Segment] = ()

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        if self.segments and (self.is_indexed or isinstance(self, Batch)):
            return _SegmentCursor(self, context, epoch, state)
        return super().open(context, epoch, state)

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        if self.segments:
            return _SegmentScan(self, context, epoch, position, state)
        return super().create_scan(context, epoch, position, state)

    def get_bounds(self, index: int) -> tuple[Segment, Segment | None]:
        """Returns a segment and the next one, if there is one."""
        segment = self.segments[index - 1] if index else Segment()
        return segment, self.segments[index] if index < len(self.segments) else None


class _SegmentedShuffle(_Segmented, Shuffle):
    pass


class _SegmentedPack(_Segmented, Pack):
    pass


class _SegmentedBucket(_Segmented, Bucket):
    pass


class _SegmentedBatch(_Segmented, Batch):
    pass


_CLASSES_BY_KIND = {cls.kind: cls for cls in (_SegmentedShuffle, _SegmentedPack, _SegmentedBucket, _SegmentedBatch)}


def add_segments(node: Node[Any], segments: Sequence[Segment]) -> Node[Any]:
    """Returns a copy of a shuffle, pack, bucket or batch that begins a new group at each of `segments`."""
    properties, last = node.properties, segments[-1]
    if isinstance(node, Batch) and isinstance(input_rows := node.input.cardinality, int):
        batch_count = count_batches(input_rows - last.input_row, node.spec.size, node.spec.drop_remainder)
        properties = properties.replace(cardinality=last.row + batch_count)
    segmented: Node[Any] = object.__new__(_CLASSES_BY_KIND[node.kind])
    vars(segmented).update(vars(node), segments=segments, properties=properties)
    return segmented


class _SegmentCursor(Cursor):
    """For a node whose cursor state is that of its input, or empty."""

    def __init__(self, node: _Segmented, context: ExecutionContext, epoch: int, state: bytes) -> None:
        super().__init__("")
        self._node, self._context, self._epoch = node, context, epoch
        self._starts = [0, *(segment.row for segment in node.segments)]
        self._index, self._cursor = 0, self._open_segment(0, state)

    @property
    def length(self) -> int | None:
        if self._index < len(self._node.segments) or self._cursor.length is None:
            return self._node.length
        return self._starts[-1] + self._cursor.length

    def save_state(self) -> bytes:
        return self._cursor.save_state()

    def fetch_rows(self, indices: Int64Array) -> Block:
        if self._node.is_indexed:
            return gather_from_chunks(
                np.array(self._starts), indices, lambda index, rows: self._open_segment(index, b"").take(rows)
            )
        if (index := bisect_right(self._starts, int(indices[0])) - 1) != self._index:
            self._index, self._cursor = index, self._open_segment(index, self._cursor.save_state())
        return self._cursor.take(indices - self._starts[index])

    def _open_segment(self, index: int, state: bytes) -> Cursor:
        node, (segment, next_segment) = self._node, self._node.get_bounds(index)
        rows = RowRange(node.input, segment.input_row, next_segment.input_row if next_segment else None)
        end = next_segment.row if next_segment else node.cardinality
        properties = node.properties.replace(cardinality=end - segment.row if isinstance(end, int) else end)
        return node.copy_with(inputs=(rows,), segments=(), properties=properties).open(
            self._context, self._epoch, state
        )


class _SegmentScan(Scan):
    """Runs the node's own scan up to the end of each segment, and continues from the state that it has there."""

    def __init__(self, node: _Segmented, context: ExecutionContext, epoch: int, position: int, state: bytes) -> None:
        self._node, self._context, self._epoch, self.position = node, context, epoch, position
        self._open_segment(bisect_left([segment.row for segment in node.segments], position), state)

    def save_state(self) -> bytes:
        return self._scan.save_state()

    def seek_forward(self, index: int) -> None:
        self._scan.seek_forward(min(index, self._next_segment.row) if self._next_segment else index)
        self.position = self._scan.position

    def read_block(self) -> Block | None:
        self._scan.max_window_count = self.max_window_count
        block = self._scan.read_block()
        self.position = self._scan.position
        if block is not None:
            self._scan.position += block.row_count
        elif self._next_segment:
            self._open_segment(self._index + 1, self._scan.save_state())
            return EMPTY_BLOCK
        return block

    def _open_segment(self, index: int, state: bytes) -> None:
        self._index, (segment, self._next_segment) = index, self._node.get_bounds(index)
        node = self._node.copy_with(segments=(), first_row=segment.input_row)
        if self._next_segment:
            node = node.with_inputs([RowRange(node.input, 0, self._next_segment.input_row)])
        self._scan = node.create_scan(self._context, self._epoch, self.position, state)
