"""Finds the first row of a node's input that may change, given the node's own.

Each result is the latest row that would be correct, so input rows that the node has dropped count as consumed. Every
valid cursor state is at or before that row, which makes the result independent of the state.
"""

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from feedline.schema import ColumnType
from feedline.v1 import transforms_pb2
from feedline_server.columnar.columns import get_numeric_values
from feedline_server.columnar.layout import to_list_column
from feedline_server.execution.complete_read import call_in_time_slice, take_row
from feedline_server.execution.cursor import MAX_INDEX, unpack_state
from feedline_server.execution.input_reader import InputReader
from feedline_server.operators.enumerate import Enumerate
from feedline_server.operators.unique.operator import Unique
from feedline_server.plan.node import Node, RowWiseNode
from feedline_server.planner.migration.node_pair import NodePair
from feedline_server.planner.migration.segments import Segment

_ROW_COLUMN = "<input row>"
#: A block of many windows is read again in blocks of this fraction of them, to find the window that has a row.
_REFINEMENT_FACTOR = 16


class InputRow(NamedTuple):
    row: int
    #: If the input ends there, within a group of rows that the node has begun: the node's own length.
    segment_stop: int | None = None


def may_need_segment(node: Node[Any]) -> bool:
    """Whether the last rows of `node` can depend on where its input ends."""
    return node.kind in ("shuffle", "bucket", "batch") or (node.kind == "pack" and not node.spec.drop_remainder)


def find_input_row(pair: NodePair, source: NodePair) -> InputRow:
    """`source` is the pair of the input. Raises InexactMigrationError for a node without a rule."""
    node, spec = pair.old, pair.old.spec
    if isinstance(node, RowWiseNode):
        return InputRow(_find_selected_row(pair, source) if _is_skipping(node) else pair.row)
    match node.kind:
        case "take" | "zip":
            return InputRow(pair.row)
        case "skip":
            return InputRow(source.count_rows(pair.row + spec.count))
        case "shard":
            return InputRow(source.count_rows(pair.row * spec.count + spec.index))
        case "filter" | "unique" | "split" | "unbatch":
            return InputRow(_find_selected_row(pair, source))
        case "shuffle":
            return _find_shuffled_row(pair, source)
        case "batch":
            return _find_batched_row(pair, source)
        case "pack" if spec.mode != "best_fit":
            return _find_packed_row(pair)
        case "pack" | "bucket":
            return _find_window_row(pair)
    raise pair.create_refusal("its input has changed, and it does not support that")


def find_input_state(pair: NodePair, input_index: int) -> bytes:
    """Returns the cursor state of one of the node's inputs, from the node's own."""
    node, state = pair.current, pair.state
    if node.is_indexed:
        return b""
    if isinstance(node, Unique):
        return node.find_input_state(pair.migration.context, pair.epoch, pair.row)
    if node.kind in ("skip", "shard", "batch") or (isinstance(node, RowWiseNode) and not _is_skipping(node)):
        return state
    state = _get_part(state, 0)  # That of a take's input, or of a scan.
    if node.kind == "unbatch":
        state = _get_part(state, 0)
    return state if node.kind == "take" else _get_part(state, input_index)


def _is_skipping(node: RowWiseNode[Any]) -> bool:
    return node.skips_rows and not node.is_indexed


def _get_part(state: bytes, index: int) -> bytes:
    return unpack_state(state, 0, index + 1)[1][index]


def _find_selected_row(pair: NodePair, source: NodePair) -> int:
    """Reads one row from a copy of the node whose input has a column with its row indices."""
    node = pair.current
    counter = Enumerate(transforms_pb2.Enumerate(column=_ROW_COLUMN), node.inputs, "", node.input.index)
    counter.properties = counter.plan(pair.old_builder.create_context(node))
    properties = node.properties.replace(schema=node.schema | {_ROW_COLUMN: ColumnType("int64")})
    probe = pair.prepare_node(node.copy_with(inputs=(counter.freeze(),), properties=properties), {_ROW_COLUMN})
    if not (block := take_row(probe.open(pair.migration.context, pair.epoch, pair.state), pair.row)).row_count:
        return source.count_rows(MAX_INDEX)
    # An unbatch may have delivered the earlier items of that input row.
    return int(get_numeric_values(block.columns[_ROW_COLUMN])[0]) + (node.kind == "unbatch")


def _find_segment(pair: NodePair) -> tuple[Segment, int]:
    """Returns the segment that has the node's row, and the input row at which it stops."""
    segments = [Segment(), *(Segment(cut.row, cut.input_row) for cut in pair.generations.select_cuts(pair.history))]
    index = bisect_right(segments, pair.row, key=lambda segment: segment.row)
    return segments[index - 1], segments[index].input_row if index < len(segments) else MAX_INDEX


def _create_result(pair: NodePair, input_row: int, group_size: int, length: int) -> InputRow:
    """`length` is the number of rows that the node makes of the input rows before `input_row`."""
    cuts = pair.generations.select_cuts(pair.history)
    segment_rows = max(input_row - (cuts[-1].input_row if cuts else 0), 0)
    return InputRow(input_row, length if segment_rows % group_size else None)


def _find_shuffled_row(pair: NodePair, source: NodePair) -> InputRow:
    (first_row, _), stop = _find_segment(pair)
    window_size = pair.old.spec.window or MAX_INDEX
    input_row = source.count_rows(min(pair.row + (first_row - pair.row) % window_size, stop))
    return _create_result(pair, input_row, window_size, input_row)


def _find_batched_row(pair: NodePair, source: NodePair) -> InputRow:
    segment, stop = _find_segment(pair)
    size, drops_remainder = pair.old.spec.size, pair.old.spec.drop_remainder
    input_row = min(segment.input_row + (pair.row - segment.row) * size, stop)
    row_count = source.count_rows(input_row + size * drops_remainder)
    has_next_batch = row_count == input_row + size
    return _create_result(pair, input_row if has_next_batch else row_count, size, pair.row)


def _find_window_row(pair: NodePair) -> InputRow:
    """For a WindowScan whose output rows per window vary. A window that has begun is finished."""
    node, row = pair.prepare_node(pair.current), pair.row
    window_size, max_window_count = pair.old.get_canonical_spec().window, MAX_INDEX  # type: ignore[attr-defined]
    (position,), (state,) = unpack_state(pair.state, 1, 1)
    while True:
        scan = node.create_scan(pair.migration.context, pair.epoch, position, state)
        scan.max_window_count = max_window_count
        while (chunk := call_in_time_slice(scan.read_chunk, row)).stop <= row and not chunk.is_last:
            pass
        start, stop = (unpack_state(scan_state, 1, 0)[0][0] for scan_state in (chunk.state, scan.save_state()))
        if stop - start <= window_size:
            return _create_result(pair, start if chunk.start == row else stop, window_size, chunk.stop)
        position, state = chunk.start, chunk.state
        max_window_count = max((stop - start) // window_size // _REFINEMENT_FACTOR, 1)


def _find_packed_row(pair: NodePair) -> InputRow:
    """For a pack that splits documents. A document that has begun is finished."""
    source, spec = pair.prepare_node(pair.current).input, pair.old.spec
    (position,), (scan_state,) = unpack_state(pair.state, 1, 1)
    (input_row, consumed_tokens), (input_state,) = unpack_state(scan_state, 2, 1)
    if (segment := _find_segment(pair)[0]).row > position:
        position, input_row, consumed_tokens = segment.row, segment.input_row, 0
    remaining_tokens = (pair.row - position) * spec.length + consumed_tokens
    reader, name = InputReader(source, pair.migration.context, pair.epoch, input_row, input_state), spec.columns[0]
    while (block := call_in_time_slice(reader.read_block)) is not None:
        if block.row_count:
            ends = np.cumsum([0, *to_list_column(block.columns[name], source.schema[name]).counts.tolist()])
            if remaining_tokens < ends[-1]:
                index = int(ends.searchsorted(remaining_tokens, "right")) - 1
                return InputRow(reader.position - block.row_count + index + int(ends[index] < remaining_tokens))
            remaining_tokens -= int(ends[-1])
    return _create_result(pair, reader.position, MAX_INDEX, pair.row)  # The last pack may have been padded.
