"""Maps the consumed rows of a node to those of its inputs. The work does not depend on how many rows there are."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline_server.execution.batcher import get_batch_row_indices
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, unpack_state
from feedline_server.kernels.random import permute_indices
from feedline_server.operators.batch import Batch
from feedline_server.operators.concatenate import Concatenate
from feedline_server.operators.mix.operator import Mix
from feedline_server.operators.shard import Shard
from feedline_server.operators.shuffle import Shuffle
from feedline_server.operators.skip import Skip
from feedline_server.operators.split.operator import Split
from feedline_server.operators.tabular.operator import Sample, Window
from feedline_server.operators.take import Take
from feedline_server.operators.unbatch import Unbatch
from feedline_server.operators.zip import Zip
from feedline_server.plan.node import Node, RowWiseNode
from feedline_server.planner.migration.removed_input import RemovedInput
from feedline_server.planner.migration.row_range import RowRange
from feedline_server.planner.migration.segments import Segment
from feedline_server.streaming.provenance.combining import map_concatenate, map_mix
from feedline_server.streaming.provenance.scan_replay import InputProbe, replay_scan
from feedline_server.streaming.provenance.selection import Consumed, Selection


@functools.singledispatch
def map_to_inputs(node: Node[Any], consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    """`node` is `consumed.node`, and is not a repeat. This default is for a scan with one input."""
    # With late materialization, the first input is the filter that selects the rows of the second.
    scan_node = node if len(node.row_inputs) == len(node.inputs) else node.input
    replay = replay_scan(consumed, scan_node.with_inputs([probe := InputProbe(scan_node.input)]), context)
    return [consumed.for_input(replay.select_input_rows(probe), probe.opening_state)]


_map_scan = map_to_inputs.dispatch(object)


def get_reader_input_state(scan_cursor_state: bytes) -> bytes:
    """Returns the input's state from that of a node whose scan has the state of an InputReader."""
    _, (scan_state,) = unpack_state(scan_cursor_state, 0, 1)
    return unpack_state(scan_state, 0, 1)[1][0]


map_to_inputs.register(Mix, map_mix)
map_to_inputs.register(Concatenate, map_concatenate)


@map_to_inputs.register(RowWiseNode)
def _map_row_wise(node: RowWiseNode[Any], consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    if node.skips_rows and not node.is_indexed:
        return _map_scan(node, consumed, context)
    return [consumed.for_input(consumed.rows, consumed.state)]


@map_to_inputs.register(RemovedInput)
def _map_removed_input(node: RemovedInput, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    return [consumed.for_input(consumed.rows, consumed.state)]


@map_to_inputs.register(RowRange)
def _map_row_range(node: RowRange, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    """The result includes the input's rows before the range."""
    prefix, extras = consumed.rows
    return [consumed.for_input(Selection(node.start + prefix, node.start + extras), consumed.state)]


def _map_segments(node: Node[Any], segments: Sequence[Segment], consumed: Consumed) -> Iterator[Consumed]:
    """Yields one node for each segment of a migrated batch or shuffle, which reads that segment's input rows."""
    prefix, extras = consumed.rows
    for segment, following in zip([Segment(), *segments], [*segments, None], strict=True):
        source = RowRange(node.input, segment.input_row, following.input_row if following else None)
        end = following.row if following else node.cardinality
        properties = node.properties.replace(cardinality=end - segment.row if isinstance(end, int) else end)
        rows = Selection(max(prefix - segment.row, 0), extras[extras >= segment.row] - segment.row)
        state = b"" if following and following.row <= prefix else consumed.state
        part = node.copy_with(inputs=(source,), segments=(), properties=properties)
        yield consumed._replace(node=part, rows=rows, state=state).limit_rows(following and following.row - segment.row)


@map_to_inputs.register(Take)
def _map_take(node: Take, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    return [consumed.for_input(consumed.rows, unpack_state(consumed.state, 0, 1)[1][0])]


@map_to_inputs.register(Skip)
@map_to_inputs.register(Shard)
def _map_slice(node: Skip | Shard, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    first, stride = (node.spec.count, 1) if isinstance(node, Skip) else (node.spec.index, node.spec.count)
    rows = Selection(first + consumed.rows.prefix * stride, first + consumed.rows.extras * stride)
    return [consumed.for_input(rows, consumed.state).clip_to_length(context)]


@map_to_inputs.register(Batch)
def _map_batch(node: Batch, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    if segments := getattr(node, "segments", ()):
        return _map_segments(node, segments, consumed)
    prefix, extras = consumed.rows
    rows = Selection(prefix * node.spec.size, get_batch_row_indices(extras, node.spec.size) if len(extras) else extras)
    return [consumed.for_input(rows, consumed.state).clip_to_length(context)]


@map_to_inputs.register(Unbatch)
def _map_unbatch(node: Unbatch, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    if not node.is_indexed:
        return _map_scan(node, consumed, context)
    size = node.rows_per_element or 1
    return [consumed.for_input(Selection(consumed.rows.prefix // size, np.unique(consumed.rows.extras // size)))]


@map_to_inputs.register(Shuffle)
def _map_shuffle(node: Shuffle, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    if segments := getattr(node, "segments", ()):
        return _map_segments(node, segments, consumed) if node.is_indexed else _map_scan(node, consumed, context)
    rows, window_size = consumed.rows, node.window_size
    start, state = rows.prefix - rows.prefix % window_size, get_reader_input_state(consumed.state)
    last_row = int(rows.extras.max(initial=rows.prefix))
    # The permutation of the last window depends on where the input ends.
    windows = Selection(min(last_row - last_row % window_size + window_size, MAX_INDEX))
    stop = consumed.for_input(windows, state).clip_to_length(context).rows.prefix
    if rows.prefix >= stop:
        return [consumed.for_input(Selection(stop), state)]
    extras = permute_indices(rows.list_rows(start), stop, window_size, node.get_permutation_key(consumed.epoch))
    return [consumed.for_input(Selection(start, extras), state)]


@map_to_inputs.register(Split)
def _map_split(node: Split, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    if not (node.is_indexed or node.is_by_position):
        return _map_scan(node, consumed, context)
    consumed = consumed._replace(epoch=0) if node.is_by_position else consumed
    index, (prefix, extras) = node.get_index(consumed.epoch), consumed.rows
    if node.is_indexed:
        return [consumed.for_input(Selection(0, index.locate_rows(consumed.rows.list_rows())))]
    rows = index.locate_rows(np.append(extras, prefix))
    return [consumed.for_input(Selection(int(rows[-1]), rows[:-1]), consumed.state).clip_to_length(context)]


@map_to_inputs.register(Sample)
def _map_sample(node: Sample, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    """A row counts once for each time that it was drawn."""
    return [consumed.for_input(Selection(0, node.locate_rows(consumed.rows.list_rows(), consumed.epoch)))]


@map_to_inputs.register(Window)
def _map_window(node: Window, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    """A row counts once, however many windows contain it."""
    windows, rows = consumed.rows.list_rows(), np.empty(0, np.int64)
    while len(windows):
        count = max(len(rows), 1 << 20) // node.spec.size + 1
        rows, windows = np.union1d(rows, node.locate_rows(windows[:count])), windows[count:]
    return [consumed.for_input(Selection(0, rows))]


@map_to_inputs.register(Zip)
def _map_zip(node: Zip, consumed: Consumed, context: ExecutionContext) -> Iterable[Consumed]:
    _, (scan_state,) = unpack_state(consumed.state, 0, 1)
    _, states = unpack_state(scan_state, 0, len(node.inputs))
    return [consumed._replace(node=source, state=state) for source, state in zip(node.inputs, states, strict=True)]
