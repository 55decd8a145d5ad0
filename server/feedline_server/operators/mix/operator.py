"""The mix operator."""

import math
from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from feedline._wire.info import INFINITE, UNKNOWN, Cardinality
from feedline.errors import InvalidArgumentError
from feedline.v1 import language_pb2
from feedline_server.columnar.block import Block, gather_from_chunks, gather_from_sources
from feedline_server.columnar.schema_merge import conform_block
from feedline_server.common.validation import get_choice, require_valid_cardinality
from feedline_server.execution.complete_read import call_in_time_slice
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor, unpack_state
from feedline_server.execution.properties import Access, PlanProperties, merge_properties
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import merge_input_schemas, require_not_declared_infinite
from feedline_server.operators.mix.scan import InputPosition, MixScan, read_input_positions
from feedline_server.operators.mix.schedule import compute_quotas
from feedline_server.operators.mix.timeline import MixPhase, MixTimeline
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import get_random_access
from feedline_server.plan.node import Node

_MAX_SCHEDULE_LENGTH = 1000


class Mix(Node[language_pb2.Mix]):
    kind = "mix"
    arity = None
    forwards_columns = True
    timeline: MixTimeline
    stops_when_exhausted: bool
    #: The number of leading rows before which no input is exhausted, as far as that is known without reading them.
    seekable_row_count: int

    def plan(self, context: PlanContext) -> PlanProperties:
        self.input_names = _validate_names([*self.spec.names], len(self.inputs))
        self.timeline = MixTimeline(_parse_phases(self.spec, len(self.inputs)), len(self.inputs), self.spec.seed)
        schema = merge_input_schemas(self.inputs, context)
        self.stops_when_exhausted = get_choice(self.spec, "on_exhausted", ["stop", "continue"]) == "stop"
        for node in self.get_active_inputs().values():
            if context.is_new and node.cardinality == 0:
                require_not_declared_infinite(node)
        return self._plan_rows(first_phase=0).replace(schema=schema)

    def _plan_rows(self, first_phase: int) -> PlanProperties:
        """Returns the properties with their cardinality and access. The rows before `first_phase` all exist."""
        active_inputs, access = self.get_active_inputs().values(), Access.SEQUENTIAL
        if self.stops_when_exhausted:
            cardinality, self.seekable_row_count = self._find_end(first_phase)
            is_indexed = all(node.is_indexed for node in active_inputs)
            merged = merge_properties([node.properties for node in active_inputs])
            access = get_random_access(self) if is_indexed else merged.access
        else:
            cardinality, self.seekable_row_count = self._sum_cardinalities(first_phase), 0
        return self.properties.replace(cardinality=cardinality, access=access)

    def _find_end(self, first_phase: int) -> tuple[Cardinality, int]:
        """Returns the cardinality and the `seekable_row_count` of a mix that stops at the first exhausted input."""
        timeline, seekable_row_count = self.timeline, MAX_INDEX
        for phase_index, phase in enumerate(timeline.phases[first_phase:], first_phase):
            if not all(self.inputs[index].is_indexed for index in phase.input_indices):
                seekable_row_count = min(seekable_row_count, phase.start)
            counts = {index: self.inputs[index].cardinality for index in phase.input_indices}
            if UNKNOWN in counts.values():
                return UNKNOWN, seekable_row_count
            lengths = {index: count for index, count in counts.items() if isinstance(count, int)}
            if lengths and (end := timeline.find_first_missing_row(phase_index, lengths)) is not None:
                return require_valid_cardinality(end), min(seekable_row_count, end)
        return INFINITE, seekable_row_count

    def _sum_cardinalities(self, first_phase: int) -> Cardinality:
        """Returns the cardinality of a mix that ends when all inputs of a phase are exhausted."""
        phases = self.timeline.phases
        counts = [[self.inputs[index].cardinality for index in phase.input_indices] for phase in phases]
        if all(INFINITE in phase_counts for phase_counts in counts[first_phase:]):
            return INFINITE
        if len(phases) > 1 or UNKNOWN in counts[0]:
            return UNKNOWN
        return require_valid_cardinality(sum(count for count in counts[0] if isinstance(count, int)))

    def get_active_inputs(self) -> dict[int, Node[Any]]:
        """Returns the inputs whose weight is not always 0, by index. The others are never read."""
        return {index: self.inputs[index] for index in self.timeline.used_inputs}

    def get_canonical_spec(self) -> language_pb2.Mix:
        def get_weights(phase: MixPhase) -> list[int]:
            quotas = dict(zip(phase.input_indices, phase.quotas, strict=True))
            return [quotas.get(index, 0) for index in range(len(self.inputs))]

        first_phase, *later_phases = self.timeline.phases
        return language_pb2.Mix(
            weights=get_weights(first_phase),
            seed=self.spec.seed,
            on_exhausted="" if self.stops_when_exhausted else "continue",
            schedule=[language_pb2.Mix.Change(start=phase.start, weights=get_weights(phase)) for phase in later_phases],
        )

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        reads_all_rows = not self.stops_when_exhausted and len(self.timeline.phases) == 1
        if self.properties.order_epoch_dependent and not reads_all_rows:
            return True
        return any(node.depends_on_epoch(columns) for node in self.get_active_inputs().values())

    def get_period(self, columns: Set[str]) -> int | None:
        phase, round_count = self.timeline.phases[-1], 0
        for index, quota in zip(phase.input_indices, phase.quotas, strict=True):
            if not (period := self.inputs[index].get_period(columns)):
                return None
            round_count = max(round_count, period // quota + 3)
        return phase.start + round_count * sum(phase.quotas)

    def conform_input(self, input_index: int, block: Block) -> Block:
        return conform_block(block, self.inputs[input_index].schema, self.schema)

    def list_saved_inputs(self, position: int) -> Sequence[int]:
        """Returns the inputs that a scan's state at row `position` has. Later phases do not affect the result."""
        return self.timeline.list_inputs_before(position)

    def locate_inputs(self, context: ExecutionContext, epoch: int, state: bytes, row: int) -> list[InputPosition]:
        """Returns each input's position before `row`, which must not exceed the length, given a cursor state for it.

        It reads rows only if the mix continues after an input is exhausted.
        """
        (position,), (scan_state,) = unpack_state(b"" if self.is_indexed else state, 1, 1)
        if self.stops_when_exhausted:
            offsets = self.timeline.count_input_rows(row)
        else:
            scan = MixScan(self, context, epoch, position, scan_state, stop=row)
            while not call_in_time_slice(scan.read_chunk, row).is_last:
                pass
            offsets = [input_position.row for input_position in scan.input_positions]
        return [*map(InputPosition.move_to, read_input_positions(self, position, scan_state), offsets, strict=True)]

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return _IndexedCursor(self, context, epoch)

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return MixScan(self, context, epoch, position, state)


def _validate_names(names: Sequence[str], input_count: int) -> tuple[str, ...]:
    if names and len(names) != input_count:
        raise InvalidArgumentError(f"it has {input_count} inputs but {len(names)} names; give one each, or none")
    for name in names:
        if not 0 < len(name) <= 200 or not name.isprintable():
            raise InvalidArgumentError(f"an input's name is {name[:200]!r}; it must be 1 to 200 printable characters")
        if names.count(name) > 1:
            raise InvalidArgumentError(f"two inputs have the name {name!r}; names must differ")
    return tuple(names) or ("",) * input_count


def _parse_phases(spec: language_pb2.Mix, input_count: int) -> list[MixPhase]:
    """Validates the weights and the schedule. An entry that does not change the quotas begins no phase."""
    if len(spec.schedule) > _MAX_SCHEDULE_LENGTH:
        raise InvalidArgumentError(
            f"schedule has {len(spec.schedule):,} entries; the maximum is {_MAX_SCHEDULE_LENGTH:,}, so use fewer steps"
        )
    phases, previous_start = [_parse_phase(0, spec.weights, input_count, "weights")], 0
    for change in spec.schedule:
        if not previous_start < change.start < MAX_INDEX:
            raise InvalidArgumentError(
                f"schedule has the index {change.start}; its indices must ascend from 1 or more, and be below 2^63 - 1"
            )
        phase = _parse_phase(change.start, change.weights, input_count, f"schedule[{change.start}]")
        if phase._replace(start=phases[-1].start) != phases[-1]:
            phases.append(phase)
        previous_start = change.start
    return phases


def _parse_phase(start: int, weights: Sequence[float], input_count: int, field: str) -> MixPhase:
    if len(weights) != input_count:
        raise InvalidArgumentError(f"it has {input_count} inputs but {field} has {len(weights)} weights; give one each")
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise InvalidArgumentError(
            f"{field} is {[*weights]}; each weight must be finite and at least 0, and one above 0"
        )
    quotas = compute_quotas([*weights])
    return MixPhase(start, tuple(np.flatnonzero(quotas).tolist()), tuple(quotas[quotas > 0].tolist()))


class _IndexedCursor(Cursor):
    def __init__(self, node: Mix, context: ExecutionContext, epoch: int) -> None:
        super().__init__(node.label)
        self._node, self._length, self._phase_starts = node, node.length, np.array(node.timeline.starts)
        self._cursors = {
            index: input_node.open(context, epoch, b"") for index, input_node in node.get_active_inputs().items()
        }

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        return gather_from_chunks(self._phase_starts, indices, self._take_from_phase)

    def _take_from_phase(self, phase_index: int, offsets: Int64Array) -> Block:
        timeline = self._node.timeline
        phase = timeline.phases[phase_index]

        def take_from_input(ordinal: int, indices: Int64Array) -> Block:
            input_index = phase.input_indices[ordinal]
            return self._node.conform_input(input_index, self._cursors[input_index].take(indices))

        rows = offsets + phase.start if phase_index else offsets
        return gather_from_sources(*timeline.locate_rows(phase_index, rows), take_from_input)
