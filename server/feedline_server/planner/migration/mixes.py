"""A mix whose weights and inputs differ between generations."""

from collections.abc import Sequence
from typing import Any

from feedline.errors import DataLossError
from feedline.v1 import language_pb2
from feedline.v1.migration_pb2 import MixHistory, MixPhaseHistory, NodeHistory
from feedline_server.columnar.block import Block
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor, UnaryCursor, pack_state, unpack_state
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.mix.operator import Mix
from feedline_server.operators.mix.scan import InputPosition, pack_input_positions
from feedline_server.operators.mix.schedule import MAX_ROUND_SIZE
from feedline_server.operators.mix.timeline import MixPhase, MixTimeline
from feedline_server.plan.node import Node
from feedline_server.planner.migration.history import Generations

#: The first number of a state that `_TaggingCursor` has wrapped. No other state begins with it.
_STATE_TAG = 2**64 - 1


def get_spec_inputs(node: Node[Any], mix: MixHistory) -> list[tuple[Node[Any], str]]:
    """Returns the inputs that the mix has in the version of `node`, with their names."""
    return [(node, "")] if mix.is_implicit else [*zip(node.inputs, node.input_names, strict=True)]


def get_spec_phases(node: Node[Any], mix: MixHistory) -> list[MixPhase]:
    """Returns the phases that the mix has in the version of `node`. Their indices refer to `mix.inputs`."""
    indices = {entry.index: index for index, entry in enumerate(mix.inputs) if not entry.HasField("removed")}
    phases = node.timeline.phases if isinstance(node, Mix) and not mix.is_implicit else [MixPhase(0, (0,), (1,))]
    return [phase._replace(input_indices=tuple(map(indices.__getitem__, phase.input_indices))) for phase in phases]


def clip_phases(phases: Sequence[MixPhase], start: int, stop: int) -> list[MixPhase]:
    """Returns the phases that have rows from `start` to `stop`. The first begins at `start`, even if none did."""
    stops = [*(phase.start for phase in phases[1:]), MAX_INDEX]
    return [
        phase._replace(start=max(phase.start, start))
        for phase, phase_stop in zip(phases, stops, strict=False)
        if max(phase.start, start) < min(phase_stop, stop)
    ]


def encode_phases(phases: Sequence[MixPhase]) -> list[MixPhaseHistory]:
    """The first start is omitted, since the previous cut determines it."""
    return [
        MixPhaseHistory(start=phase.start if index else 0, inputs=phase.input_indices, quotas=phase.quotas)
        for index, phase in enumerate(phases)
    ]


def list_phases(node: Node[Any], history: NodeHistory, generations: Generations) -> list[MixPhase]:
    """Returns the phases of one pass: those before each cut, and those of its last generation."""
    cuts, next_cut = generations.select_cuts(history), generations.find_next_cut(history)
    last_phases = _decode_phases(next_cut.phases) if next_cut else get_spec_phases(node, history.mix)
    starts = [0, *(cut.row for cut in cuts)]
    phases = clip_phases(last_phases, starts[-1], MAX_INDEX)[::-1]
    row_limits: dict[int, int] = {}
    for start, cut in reversed([*zip(starts, cuts, strict=False)]):
        row_limits = row_limits | dict(cut.input_row_counts)
        earlier_phases = clip_phases(_decode_phases(cut.phases), start, cut.row)
        phases += [phase._replace(row_limits=row_limits) for phase in reversed(earlier_phases)]
    return phases[::-1]


def is_first_implicit(history: NodeHistory, generations: Generations) -> bool:
    """Whether the pipeline had no mix here when the pass began."""
    cut = Generations(last=generations.first).find_next_cut(history)
    return cut.was_implicit if cut else history.mix.is_implicit


def _decode_phases(phases: Sequence[MixPhaseHistory]) -> list[MixPhase]:
    if not all(0 < sum(phase.quotas) <= MAX_ROUND_SIZE for phase in phases):
        raise DataLossError("the position's history has invalid weights; copy the whole position")
    return [MixPhase(phase.start, tuple(phase.inputs), tuple(phase.quotas)) for phase in phases]


class MigratedMix(Mix):
    """Its inputs are those of `MixHistory.inputs`.

    If the pass began without a mix, a cursor state may still be that of the only input. Its own states are tagged.
    """

    def __init__(
        self,
        node: Node[Any],
        named_inputs: Sequence[tuple[Node[Any], str]],
        history: NodeHistory,
        generations: Generations,
    ) -> None:
        """`node` is the mix in the position's version, or else the only input that remains."""
        mix, cuts = history.mix, generations.select_cuts(history)
        inputs, self.input_names = zip(*named_inputs, strict=True)
        label = f"the earlier mix at {node.label}" if mix.is_implicit else node.label
        super().__init__(language_pb2.Mix(seed=mix.seed), inputs, label, node.index)
        self.timeline = MixTimeline(list_phases(node, history, generations), len(inputs), mix.seed)
        self.stops_when_exhausted = not mix.continues_when_exhausted
        first_open_phase = self.timeline.find_phase(cuts[-1].row) if cuts else 0
        self.properties = self._plan_rows(first_open_phase).replace(schema=node.schema)
        self._tag: list[int] | None = None
        self._unmixed_row_count = 0
        if is_first_implicit(history, generations):
            self._tag = [_STATE_TAG, cuts[0].generation if cuts else 0]
            self._unmixed_row_count = cuts[0].row if cuts else MAX_INDEX
            self.seekable_row_count = max(self.seekable_row_count, self._unmixed_row_count)

    def list_saved_inputs(self, position: int) -> Sequence[int]:
        return super().list_saved_inputs(max(position, min(self._unmixed_row_count, 1)))

    def locate_inputs(self, context: ExecutionContext, epoch: int, state: bytes, row: int) -> list[InputPosition]:
        return super().locate_inputs(context, epoch, self._get_untagged_state(state), row)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        cursor = super().open(context, epoch, self._get_untagged_state(state))
        return cursor if self._tag is None or self.is_indexed else _TaggingCursor(cursor, self._tag)

    def _get_untagged_state(self, state: bytes) -> bytes:
        """Converts the only input's state to one at row 0. The scan then seeks to a row for which it is valid."""
        if self._tag is None:
            return state
        tag, (tagged_state,) = unpack_state(state, 2, 1)
        if tag == self._tag:
            return tagged_state
        return pack_state([0], [pack_input_positions(0, False, [InputPosition(0, state)])])


class _TaggingCursor(UnaryCursor):
    def __init__(self, source: Cursor, tag: Sequence[int]) -> None:
        super().__init__("", source)
        self._tag = tag

    def save_state(self) -> bytes:
        return pack_state(self._tag, [self.source.save_state()])

    def fetch_rows(self, indices: Int64Array) -> Block:
        return self.source.take(indices)
