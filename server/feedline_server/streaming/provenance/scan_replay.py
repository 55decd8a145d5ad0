"""Finds the input rows that a stateful node has consumed, by running its scan from a cursor state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, time_slice, unpack_state
from feedline_server.execution.origins import ROW
from feedline_server.execution.scan import Scan, ScanChunk
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.node import Node
from feedline_server.plan.source_groups import get_group_indices
from feedline_server.plan.tracing import LabelingNode, get_provenance_items, make_provenance
from feedline_server.runtime.task_context import get_context
from feedline_server.streaming.provenance.selection import Consumed, Selection


class InputProbe(LabelingNode):
    """Labels each row with the input's index, its source group and its own index. It records how it was opened."""

    _input_index: int
    _openings: list[tuple[bytes, Cursor]]

    def __init__(self, node: Node[Any], input_index: int = 0, group_keys: Sequence[int] = ()) -> None:
        super().__init__(node, group_keys=group_keys, _input_index=input_index, _openings=[])

    def open_input(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        self._openings.append((state, cursor := super().open_input(context, epoch, state)))
        return cursor

    def label_rows(self, block: Block, indices: Int64Array, context: ExecutionContext) -> Block:
        groups = 0 if block.provenance is None else get_group_indices(block)
        return block.with_provenance(make_provenance(block.row_count, self._input_index, groups, indices))

    @property
    def opening_state(self) -> bytes:
        return self._openings[-1][0] if self._openings else b""

    def get_input_length(self) -> int:
        """Call it after the scan has read its input to the end."""
        return self.input.length or self._openings[-1][1].length or 0


class ScanReplay(NamedTuple):
    #: The scan's state at the start of the chunk that has the first row outside the selection's prefix.
    chunk_state: bytes
    #: The rows of the prefix that are in that chunk, and the extra rows.
    prefix_rows: Block
    extra_rows: Block
    #: The first row outside the prefix. Empty at the end of the scan.
    next_row: Block
    #: Whether the chunk is one window of the input, whose rows the scan reorders.
    is_window: bool

    def select_input_rows(self, probe: InputProbe) -> Selection:
        """Returns the consumed rows of the only input. Those that were dropped before the next row are included."""
        if not self.next_row.row_count:
            return Selection(probe.get_input_length())
        if self.is_window:
            (prefix,), _ = unpack_state(self.chunk_state, 1, 0)
            rows = concat_blocks([self.prefix_rows, self.extra_rows])
        else:  # An input row that also contributes to the next row is not consumed yet.
            prefix, rows = int(get_provenance_items(self.next_row)[0, ROW]), self.extra_rows
        indices = np.unique(get_provenance_items(rows)[:, ROW])
        return Selection(prefix, indices[indices >= prefix])


def replay_scan(consumed: Consumed, node: Node[Any], context: ExecutionContext) -> ScanReplay:
    """`node` has the rows and cursor states of `consumed.node`, and reads its input through a probe."""
    (position,), (scan_state,) = unpack_state(consumed.state, 1, 1)
    scan, prefix = node.create_scan(context, consumed.epoch, position, scan_state), consumed.rows.prefix
    scan.max_window_count = 1
    first_chunk = chunk = _read_until(scan, prefix)
    extras, extra_blocks = np.sort(consumed.rows.extras), []
    while len(extras) and not chunk.is_last:
        count = int(extras.searchsorted(chunk.stop))
        extra_blocks.append(chunk.block.take(extras[:count] - chunk.start))
        if len(extras := extras[count:]):
            chunk = _read_until(scan, int(extras[0]))
    prefix_rows = next_row = EMPTY_BLOCK
    if not first_chunk.is_last:
        count = prefix - first_chunk.start
        prefix_rows, next_row = (first_chunk.block.take(rows) for rows in np.split(np.arange(count + 1), [count]))
    is_window = node.kind in ("shuffle", "bucket") or (node.kind == "pack" and node.spec.mode == "best_fit")
    return ScanReplay(first_chunk.state, prefix_rows, concat_blocks(extra_blocks), next_row, is_window)


def _read_until(scan: Scan, index: int) -> ScanChunk:
    """Returns the chunk that has row `index`, or the last chunk."""
    while True:
        get_context().group.raise_if_interrupted()
        with time_slice():
            chunk = scan.read_chunk(index)
        if chunk.stop > index or chunk.is_last:
            return chunk
