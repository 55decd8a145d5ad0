"""Maps the consumed rows of mix, concatenate and repeat to those of their inputs."""

from collections.abc import Iterator

import numpy as np

from feedline_server.execution.complete_read import take_all
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, unpack_state
from feedline_server.execution.origins import ROW, SOURCE
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.concatenate import Concatenate
from feedline_server.operators.mix.operator import Mix
from feedline_server.operators.repeat import Repeat
from feedline_server.plan.tracing import get_provenance_items, list_named_inputs
from feedline_server.streaming.provenance.scan_replay import InputProbe
from feedline_server.streaming.provenance.selection import Consumed, Selection


def map_mix(node: Mix, consumed: Consumed, context: ExecutionContext) -> Iterator[Consumed]:
    positions = node.locate_inputs(context, consumed.epoch, consumed.state, consumed.rows.prefix)
    input_indices, rows = _locate_extra_rows(node, consumed, context)
    for index, (source, names) in enumerate(list_named_inputs(node, consumed.names)):
        prefix, state = positions[index]
        yield Consumed(source, names, consumed.epoch, Selection(prefix, rows[input_indices == index]), state)


def _locate_extra_rows(node: Mix, consumed: Consumed, context: ExecutionContext) -> tuple[Int64Array, Int64Array]:
    """Returns each extra row's input, and its index in that input."""
    extras, timeline = consumed.rows.extras, node.timeline
    if len(extras) and not node.stops_when_exhausted:
        probes = [InputProbe(source, index) for index, source in enumerate(node.inputs)]
        cursor = node.with_inputs(probes).open(context, consumed.epoch, consumed.state)
        items = get_provenance_items(take_all(cursor, np.sort(extras)))
        return items[:, SOURCE], items[:, ROW]
    phase_indices = np.searchsorted(timeline.starts, extras, "right") - 1
    input_indices, rows = np.empty_like(extras), np.empty_like(extras)
    for phase_index in np.flatnonzero(np.bincount(phase_indices)).tolist():
        is_in_phase = phase_indices == phase_index
        ordinals, rows[is_in_phase] = timeline.locate_rows(phase_index, extras[is_in_phase])
        input_indices[is_in_phase] = np.array(timeline.phases[phase_index].input_indices)[ordinals]
    return input_indices, rows


def map_concatenate(node: Concatenate, consumed: Consumed, context: ExecutionContext) -> Iterator[Consumed]:
    """A sequential part of unknown length is read to its end, unless the state shows where it ended."""
    (saved_part, saved_start), (saved_state,) = unpack_state(consumed.state, 2, 1)
    (prefix, extras), start = consumed.rows, 0
    for index, source in enumerate(node.parts):
        rows = Selection(max(prefix - start, 0), extras[extras >= start] - start)
        part = consumed._replace(node=source, rows=rows, state=saved_state if index == saved_part else b"")
        length = saved_start - start if index + 1 == saved_part else None
        if length is None and rows.size:
            length = part.find_length(context)
        yield part.limit_rows(length)
        start = MAX_INDEX if length is None else min(start + length, MAX_INDEX)


def map_repeat(node: Repeat, consumed: Consumed, context: ExecutionContext) -> tuple[int, list[Consumed]]:
    """Returns the index of the pass that has the next row, and the consumed rows of that pass and of later ones."""
    prefix, extras = consumed.rows
    current, passes = node.locate_pass(context, consumed.epoch, consumed.state, prefix), []
    while len(extras):
        later = node.locate_pass(context, consumed.epoch, consumed.state, int(extras.max()))
        if later.pass_index == current.pass_index:
            break
        rows = Selection(0, extras[extras >= later.start] - later.start)
        passes.append(Consumed(later.input, consumed.names, later.epoch, rows, b""))
        extras = extras[extras < later.start]
    rows = Selection(prefix - current.start, extras - current.start)
    return current.pass_index, [Consumed(current.input, consumed.names, current.epoch, rows, current.state), *passes]
