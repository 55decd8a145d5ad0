"""Builds the plan that a migrated stream executes, from its version's plan and its history."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from feedline._wire.info import INFINITE, UNKNOWN
from feedline.errors import FailedPreconditionError, NotFoundError
from feedline.v1.migration_pb2 import NodeHistory, RemovedMixInput
from feedline.v1.state_pb2 import Fingerprint
from feedline.v1.store_pb2 import Pins
from feedline_server.common.digest import compute_digest
from feedline_server.execution.cursor import annotate_errors
from feedline_server.fs.data_roots import DataRoots
from feedline_server.operators.batch import Batch
from feedline_server.operators.concatenate import Concatenate
from feedline_server.operators.repeat import Repeat
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node, RowWiseNode
from feedline_server.plan.scan_node import ScanNode
from feedline_server.planner.builder import Plan
from feedline_server.planner.migration.history import (
    LATEST_GENERATION,
    Generations,
    get_file_generations,
    get_input_history,
)
from feedline_server.planner.migration.mixes import MigratedMix, get_spec_inputs, is_first_implicit, list_phases
from feedline_server.planner.migration.passes import MigratedRepeat, list_pass_generations
from feedline_server.planner.migration.removed_input import RemovedInput, UnloadedInput
from feedline_server.planner.migration.row_range import RowRange, list_part_ranges
from feedline_server.planner.migration.segments import Segment, add_segments
from feedline_server.planner.optimizer import optimize, plan_projection
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.sources.file_source import FileSource


class VersionLoader(NamedTuple):
    environment: RuntimeEnvironment
    #: Returns the plan of one of the dataset's versions. Raises FailedPreconditionError if the store lacks it.
    load_plan: Callable[[Fingerprint], Plan]
    #: Whether removed inputs are planned at once where that is possible, and not when their rows are first read.
    loads_removed_inputs: bool = False


def get_row_node(plan: Plan) -> Node[Any]:
    """Returns the unoptimized node whose rows a position counts."""
    return plan.nodes[-1].input if isinstance(plan.nodes[-1], Batch) else plan.nodes[-1]


class MigratedPlan(Plan):
    """Only its `output` differs from the version's plan. Its nodes keep their indices and digests."""

    def __init__(self, plan: Plan, history: NodeHistory, loader: VersionLoader) -> None:
        vars(self).update(vars(plan))
        builder = NodeBuilder(plan, loader)
        rows = builder.build_node(get_row_node(plan), history, Generations())
        self._set_output(builder.replan_node(plan.nodes[-1], [rows]) if plan.final_batch else rows)
        self._leakage_error = plan._leakage_error


class NodeBuilder:
    """Derives unoptimized nodes from those of one plan."""

    def __init__(self, plan: Plan, loader: VersionLoader) -> None:
        self.plan, self.loader = plan, loader
        self._nodes: dict[tuple[Node[Any], str], Node[Any]] = {}

    def get_pins(self, node: Node[Any]) -> Pins:
        return self.plan.pins.get(node.index) or Pins()

    def build_node(self, node: Node[Any], history: NodeHistory, generations: Generations) -> Node[Any]:
        """Returns a node with the rows of a pass of `node` that ran under `generations`."""
        if history.last_generation <= generations.first:
            return node
        if generations.last >= history.last_generation:
            generations = generations._replace(last=LATEST_GENERATION)
        serialized = history.SerializeToString(deterministic=True).hex()
        cache_key = compute_digest(None, node.cache_key, serialized, *map(str, generations))
        if (node, cache_key) not in self._nodes:
            with annotate_errors(node.label):
                built, has_same_rows = self._derive_node(node, history, generations)
            self._nodes[node, cache_key] = built.copy_with(
                digest=node.digest,
                cache_key=node.cache_key if has_same_rows else cache_key,
                properties=built.properties.replace(is_migrated=True),
            )
        return self._nodes[node, cache_key]

    def _derive_node(self, node: Node[Any], history: NodeHistory, generations: Generations) -> tuple[Node[Any], bool]:
        """Also returns whether the result has the rows of `node`."""
        cuts = generations.select_cuts(history)
        if history.HasField("mix"):
            mix = self.build_mix(node, history, generations)
            if is_first_implicit(history, generations) and not cuts:
                only_input = mix.inputs[mix.timeline.used_inputs[0]]
                return only_input, only_input.cache_key == node.cache_key
            return mix, False
        if isinstance(node, FileSource):
            added = get_file_generations(history, len(self.get_pins(node).names))
            source = node.with_file_groups(np.where(added > generations.last, -1, np.maximum(added, generations.first)))
            return source, source is node
        if isinstance(node, Repeat):
            runs, input_history = list_pass_generations(node, history, generations), get_input_history(history, 0)
            pass_inputs = {index: self.build_node(node.input, input_history, run) for index, run in runs.items()}
            return (node, True) if node.count == 0 else (MigratedRepeat(node, pass_inputs), False)
        if node.kind == "cache":  # Its old rows are a prefix of its new ones.
            next_cut = generations.find_next_cut(history)
            return (RowRange(node, 0, next_cut.row), False) if next_cut else (node, True)

        plain_inputs = node.parts if isinstance(node, Concatenate) else node.inputs
        inputs = [
            self.build_node(input_node, get_input_history(history, index), generations)
            for index, input_node in enumerate(plain_inputs)
        ]
        has_same_rows = not cuts and all(
            new.cache_key == old.cache_key for new, old in zip(inputs, plain_inputs, strict=True)
        )
        if isinstance(node, Concatenate):
            ranges = [RowRange(inputs[part], start, stop) for part, start, stop in list_part_ranges(len(inputs), cuts)]
            return self.replan_node(node, ranges if cuts else inputs), has_same_rows
        if has_same_rows:
            return node.with_inputs(inputs), True
        derived = self.replan_node(node, inputs)
        return add_segments(derived, [Segment(cut.row, cut.input_row) for cut in cuts]) if cuts else derived, False

    def replan_node(self, node: Node[Any], inputs: Sequence[Node[Any]]) -> Node[Any]:
        """Returns `node` over `inputs`, which have the columns of its own inputs and may have other rows."""
        source = inputs[0].properties
        derived: Node[Any]
        # Planning these again could load a tokenizer or a plugin, and would only change the properties below.
        if isinstance(node, ScanNode) or (isinstance(node, RowWiseNode) and node.skips_rows and not node.is_indexed):
            is_infinite = node.cardinality is INFINITE and source.cardinality is INFINITE
            derived = node.with_inputs(inputs)
            planned = source.replace(access=node.properties.access, cardinality=INFINITE if is_infinite else UNKNOWN)
        elif isinstance(node, RowWiseNode):
            derived, planned = node.with_inputs(inputs), source
        else:
            derived = type(node)(node.spec, inputs, node.label, node.index)
            planned = derived.plan(self.create_context(node))
        properties = node.properties.replace(
            cardinality=planned.cardinality,
            access=planned.access,
            epoch_dependent=planned.epoch_dependent or node.properties.epoch_dependent,
            order_epoch_dependent=planned.order_epoch_dependent or node.properties.order_epoch_dependent,
            is_migrated=True,
        )
        return derived.copy_with(properties=properties, digest=node.digest, cache_key=node.cache_key, _is_frozen=True)

    def build_mix(self, node: Node[Any], history: NodeHistory, generations: Generations) -> MigratedMix:
        """Returns the mix of `history`, even if it has only ever had one input in this pass."""
        spec_inputs, named_inputs = get_spec_inputs(node, history.mix), []
        used_inputs = {index for phase in list_phases(node, history, generations) for index in phase.input_indices}
        for index, entry in enumerate(history.mix.inputs):
            input_history = get_input_history(history, index)
            if entry.HasField("removed"):
                removed = self._build_removed_input(
                    entry.removed, node, input_history, generations, index in used_inputs
                )
                named_inputs.append((removed, entry.removed.name))
            else:
                input_node, name = spec_inputs[entry.index]
                named_inputs.append((self.build_node(input_node, input_history, generations), name))
        return MigratedMix(node, named_inputs, history, generations).freeze()

    def find_removed_input(self, removed: RemovedMixInput) -> tuple[NodeBuilder, Node[Any]]:
        """Returns the builder for the last version that had an input, and its node there."""
        plan = self.loader.load_plan(removed.version)
        return NodeBuilder(plan, self.loader), next(node for node in plan.nodes if node.digest == removed.digest)

    def _build_removed_input(
        self, removed: RemovedMixInput, mix: Node[Any], history: NodeHistory, generations: Generations, is_used: bool
    ) -> Node[Any]:
        def load_input() -> RemovedInput:
            builder, node = self.find_removed_input(removed)
            return RemovedInput(builder.build_node(node, history, generations), removed.generation)

        # The properties in `removed` are those of the pass during which it was removed.
        if is_used and history.last_generation and generations.last < removed.generation:
            return load_input()
        if self.loader.loads_removed_inputs:
            with suppress(FailedPreconditionError, NotFoundError):
                return load_input()
        return UnloadedInput(removed, mix, load_input)

    def create_context(self, node: Node[Any]) -> PlanContext:
        """The nodes that are planned again read no files. Only a split's pinned row count depends on its input."""
        environment, pins = self.loader.environment, copy.copy(self.get_pins(node))
        pins.inferred.pop("row count", None)
        return PlanContext(environment, DataRoots([], environment.settings), pins, False, plan_projection, optimize)
