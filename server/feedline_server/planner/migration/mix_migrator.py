"""Migrates a mix. A node that is not a mix counts as an *implicit* one, whose only input it is."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline._wire.info import INFINITE
from feedline.v1.migration_pb2 import Cut, MixHistory, MixInputHistory, NodeHistory, RemovedMixInput
from feedline_server.common.digest import copy_without_fields
from feedline_server.execution.properties import Access
from feedline_server.operators.mix.operator import Mix
from feedline_server.operators.mix.scan import InputPosition
from feedline_server.operators.mix.timeline import MixPhase
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node
from feedline_server.planner.migration.history import extend_history, get_input_history
from feedline_server.planner.migration.input_matching import MixInput, match_inputs
from feedline_server.planner.migration.mixes import clip_phases, encode_phases, get_spec_inputs, get_spec_phases
from feedline_server.planner.migration.node_pair import NodePair


def migrate_mix(pair: NodePair, migrate_node: Callable[[NodePair], NodeHistory]) -> NodeHistory:
    """As `migrate_node`, which it calls for the inputs."""
    return _MixMigrator(pair).migrate(migrate_node)


class _MixMigrator:
    """Inputs are identified by their index in `MixHistory.inputs`, which never changes."""

    def __init__(self, pair: NodePair) -> None:
        self._pair = pair
        self._history, is_now_implicit = _align_mixes(pair)
        old_mix = self._history.mix
        self._mix = MixHistory(
            seed=old_mix.seed, continues_when_exhausted=old_mix.continues_when_exhausted, is_implicit=is_now_implicit
        )
        self._old_inputs = [*map(self._describe_old_input, old_mix.inputs)]
        builder = pair.migration.new_builder
        self._new_inputs = [MixInput.from_node(builder, *named) for named in get_spec_inputs(pair.new, self._mix)]

    def migrate(self, migrate_node: Callable[[NodePair], NodeHistory]) -> NodeHistory:
        pair, old_history = self._pair, self._history
        self._check_options()
        spec_indices = self._match_inputs()
        old_histories = [get_input_history(old_history, index) for index in range(len(self._old_inputs))]
        histories = old_histories.copy()
        for index, spec_index in sorted(spec_indices.items()):
            if index < len(histories):
                histories[index] = self._migrate_input(index, self._new_inputs[spec_index], migrate_node)
            elif (node := self._new_inputs[spec_index].find_node()[1]).properties.reads_external_state:
                raise pair.create_refusal(f"its new input {node.label} reads a table")
        for index in range(max(len(histories), max(spec_indices) + 1)):
            self._mix.inputs.append(self._create_entry(index, spec_indices.get(index)))
        changed_inputs = [index for index, history in enumerate(histories) if history != old_histories[index]]
        cuts = [*self._create_cut(changed_inputs, spec_indices)]
        history = extend_history(old_history, pair.migration.generation, histories, cuts)
        history.mix.CopyFrom(self._mix)
        if not history.cuts and not history.inputs:
            return NodeHistory()
        return history if cuts or changed_inputs or history.mix != pair.history.mix else pair.history

    @functools.cached_property
    def _positions(self) -> Sequence[InputPosition]:
        """The position of each old input at the cut."""
        pair = self._pair
        mix: Node[Any] = pair.old_builder.build_mix(pair.old, self._history, pair.generations)
        mix = pair.prepare_node(mix) if self._mix.continues_when_exhausted else mix
        assert isinstance(mix, Mix)
        return mix.locate_inputs(pair.migration.context, pair.epoch, pair.state, pair.row)

    def _describe_old_input(self, entry: MixInputHistory) -> MixInput:
        builder = self._pair.old_builder
        if not entry.HasField("removed"):
            return MixInput.from_node(builder, *get_spec_inputs(self._pair.old, self._history.mix)[entry.index])
        find_node = functools.partial(builder.find_removed_input, entry.removed)
        return MixInput(entry.removed.name, entry.removed.digest, find_node, is_removed=True)

    def _check_options(self) -> None:
        new, mix = self._pair.new, self._mix
        if isinstance(new, Mix) and not mix.is_implicit:
            if new.spec.seed != mix.seed:
                raise self._pair.create_refusal(f"its seed changed from {mix.seed} to {new.spec.seed}")
            if new.stops_when_exhausted == mix.continues_when_exhausted:
                raise self._pair.create_refusal("its on_exhausted changed")

    def _match_inputs(self) -> dict[int, int]:
        """Returns, by input, its index in the new version's spec. New inputs are numbered after the old ones."""
        matches = match_inputs(self._pair, self._old_inputs, self._new_inputs)
        was_implicit = self._history.mix.is_implicit
        if not matches and was_implicit and self._mix.is_implicit:  # Comparing the two nodes names the difference.
            matches = {0: next(index for index, old in enumerate(self._old_inputs) if not old.is_removed)}
        if not matches and (was_implicit or self._mix.is_implicit):
            raise self._pair.create_refusal(f"the state's version has {self._pair.old.label} in its position")
        spec_indices = {index: spec_index for spec_index, index in matches.items()}
        new_spec_indices = [index for index in range(len(self._new_inputs)) if index not in matches]
        return spec_indices | dict(enumerate(new_spec_indices, len(self._old_inputs)))

    def _migrate_input(self, index: int, new: MixInput, migrate_node: Callable[[NodePair], NodeHistory]) -> NodeHistory:
        old, history = self._old_inputs[index], get_input_history(self._history, index)
        if old.is_removed and old.digest == new.digest:
            return history
        old_builder, old_node = old.find_node()
        source = self._pair.create_input_pair(
            old_node,
            new.find_node()[1],
            history,
            lambda _: self._positions[index].row,
            lambda: self._positions[index].state,
            old_builder=old_builder,
        )
        return migrate_node(source)

    def _create_entry(self, index: int, spec_index: int | None) -> MixInputHistory:
        """Returns an input's entry after the migration, and records whether it has been added or removed."""
        pair, old = self._pair, self._old_inputs[index] if index < len(self._old_inputs) else None
        if spec_index is not None:
            if old is None or old.is_removed:
                effect = "is new, and begins at its first row" if old is None else "returns at its earlier offset"
                pair.record_change(f"input {_format_name(self._new_inputs[spec_index])} {effect}")
            return MixInputHistory(index=spec_index)
        assert old is not None
        if old.is_removed:
            return self._history.mix.inputs[index]
        pair.record_change(f"input {_format_name(old)} is removed, and keeps its offset")
        node = pair.old_builder.build_node(
            old.find_node()[1], get_input_history(self._history, index), pair.generations
        )
        removed = RemovedMixInput(
            name=old.name,
            version=pair.old_builder.plan.fingerprint,
            digest=old.digest,
            generation=pair.migration.generation,
            # A cache is indexed only while it is complete.
            is_indexed=node.is_indexed and all(upstream.kind != "cache" for upstream in walk_upstream(node)),
            prefers_order=node.properties.access is Access.RANDOM_PREFERS_ORDER,
            row_count=node.cardinality if isinstance(node.cardinality, int) else None,
            is_infinite=node.cardinality is INFINITE,
        )
        return MixInputHistory(removed=removed)

    def _create_cut(self, changed_inputs: Sequence[int], spec_indices: dict[int, int]) -> Iterator[Cut]:
        """Yields a cut, unless the new version's weights produce the rows since the previous one."""
        pair, old_mix = self._pair, self._history.mix
        old_phases, new_phases = get_spec_phases(pair.old, old_mix), get_spec_phases(pair.new, self._mix)
        is_same = old_phases == new_phases
        if not is_same:
            self._record_weights(old_phases, new_phases, spec_indices)
        if not pair.has_earlier_passes:  # Otherwise the old phases are needed for all rows of those passes.
            start = max((cut.row for cut in pair.generations.select_cuts(self._history)), default=0)
            # A mix that has ended did so because of the weights at its end.
            stop = 0 if is_same else pair.row + (pair.count_rows(pair.row + 1) == pair.row)
            is_same = clip_phases(old_phases, start, stop) == clip_phases(new_phases, start, stop)
        is_same &= old_mix.is_implicit == self._mix.is_implicit
        row_counts = {index: self._positions[index].row for index in changed_inputs if old_mix.continues_when_exhausted}
        if is_same and not row_counts:
            return
        if not is_same:
            self._check_consumers([old for index, old in enumerate(self._old_inputs) if index not in spec_indices])
        phases = old_phases if pair.has_earlier_passes else clip_phases(old_phases, start, pair.row)
        yield Cut(
            row=pair.row, phases=encode_phases(phases), input_row_counts=row_counts, was_implicit=old_mix.is_implicit
        )

    def _check_consumers(self, removed_inputs: Sequence[MixInput]) -> None:
        pair = self._pair
        removed_uses = sum((_count_uses(old.find_node()[1]) for old in removed_inputs if not old.is_removed), Counter())
        for node in pair.consumers:
            if node.kind in ("split", "cache") or (node.kind == "shuffle" and not node.spec.HasField("window")):
                raise pair.create_refusal(
                    f"{node.label} needs all of its rows, so its weights and inputs cannot change within a pass; "
                    f"apply {node.kind} to each input instead"
                )
            if node.kind == "bucket" and node.get_canonical_spec().HasField("allow_duplicates"):
                uses = _count_uses(node)
                if any(count < uses[source] for source, count in removed_uses.items()):
                    raise pair.create_refusal(
                        f"a removed input shares a source with another, and {node.label} keeps their duplicates "
                        "apart; give the input the weight 0 instead"
                    )

    def _record_weights(self, old: list[MixPhase], new: list[MixPhase], spec_indices: dict[int, int]) -> None:
        inputs = dict(enumerate(self._old_inputs)) | {index: self._new_inputs[i] for index, i in spec_indices.items()}

        def format_weights(phases: list[MixPhase]) -> str:
            phase = [phase for phase in phases if phase.start <= self._pair.row][-1]
            shares = (quota / sum(phase.quotas) for quota in phase.quotas)
            names = (_format_name(inputs[index]) for index in phase.input_indices)
            return ", ".join(f"{name} {100 * share:.4g}%" for name, share in zip(names, shares, strict=True))

        if (old_weights := format_weights(old)) != (new_weights := format_weights(new)):
            self._pair.record_change(f"from its row {self._pair.row:,}, {new_weights} (was {old_weights})")
        if old[1:] != new[1:]:
            self._pair.record_change("its schedule changed")


def _align_mixes(pair: NodePair) -> tuple[NodeHistory, bool]:
    """Returns the old history with `mix` set, and whether the mix is implicit in the new version."""
    old, new, history = pair.old, pair.new, pair.history
    adds_mix = isinstance(new, Mix) and (not isinstance(old, Mix) or _is_input(old, new))
    if history.mix.is_implicit:
        return history, not adds_mix
    if adds_mix:
        mix = _describe_mix(new, input_count=1)
        mix.is_implicit = True
        return NodeHistory(last_generation=history.last_generation, inputs=[history], mix=mix), False
    if not history.HasField("mix"):
        history = copy_without_fields(history)
        history.mix.CopyFrom(_describe_mix(old, len(old.inputs)))
    return history, not isinstance(new, Mix) or _is_input(new, old)


def _describe_mix(node: Node[Any], input_count: int) -> MixHistory:
    return MixHistory(
        inputs=[MixInputHistory(index=index) for index in range(input_count)],
        seed=node.spec.seed,
        continues_when_exhausted=node.spec.on_exhausted == "continue",
    )


def _is_input(node: Node[Any], mix: Node[Any]) -> bool:
    return any(input_node.digest == node.digest for input_node in mix.inputs)


def _count_uses(node: Node[Any]) -> Counter[Node[Any]]:
    """Returns the number of paths from `node` to each of its sources."""
    return sum(map(_count_uses, node.inputs), Counter()) if node.inputs else Counter([node])


def _format_name(mix_input: MixInput) -> str:
    return repr(mix_input.name) if mix_input.name else mix_input.find_node()[1].label
