"""Builds a plan from a pipeline spec: resolves and pins its inputs, validates, fingerprints, and then optimizes."""

import copy
from collections.abc import Mapping
from typing import Any

from feedline._wire.info import cardinality_to_proto
from feedline.errors import InvalidArgumentError
from feedline.schema import schema_to_proto
from feedline.v1 import pipeline_pb2, service_pb2
from feedline.v1.store_pb2 import Pins, StoredPlan
from feedline_server.execution.cursor import annotate_errors
from feedline_server.execution.properties import Access
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.pinning import are_files_current
from feedline_server.operators.batch import Batch
from feedline_server.plan.node import Node
from feedline_server.planner.alignment_check import check_alignment
from feedline_server.planner.cache_lengths import (
    apply_lengths,
    find_lengths,
    wait_for_required_lengths,
)
from feedline_server.planner.fingerprint import Fingerprinter
from feedline_server.planner.leakage_check import check_leakage
from feedline_server.planner.node_planner import NodePlanner
from feedline_server.planner.optimizer import optimize
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.store.migrations import PLAN_FORMAT


class Plan:
    """A dataset's nodes, pins and fingerprint. Only `output` and the nodes that it reads are executed."""

    #: The optimized form of the last node.
    output: Node[Any]
    #: `output`, if it is a batch. Streams apply it themselves, so that a position counts rows at any batch size.
    final_batch: Batch | None

    def __init__(
        self,
        pipeline: pipeline_pb2.Pipeline,
        environment: RuntimeEnvironment,
        roots: DataRoots,
        pins: Mapping[int, Pins] | None = None,
    ) -> None:
        """Pins the inputs if `pins` is None. Otherwise, verifies that they match `pins`, which are by node index."""
        self.pipeline, self._settings = pipeline, environment.settings
        self._node_planner, fingerprinter = NodePlanner(pipeline, environment, roots), Fingerprinter()
        #: The unoptimized nodes, in pipeline order.
        self.nodes = self._node_planner.plan_nodes(pins, fingerprinter)
        self.pins, self.file_sets = self._node_planner.pins, self._node_planner.file_sets
        self.has_caches = any(message.HasField("cache") for message in pipeline.nodes)
        self._plans_by_lengths: dict[frozenset[tuple[int, int]], Plan] = {}
        self._leakage_errors = check_leakage(self.nodes)
        self.fingerprint, self.format_1_fingerprint = fingerprinter.get_fingerprints(self.nodes[-1])
        self._set_output(self.nodes[-1])

    def _set_output(self, node: Node[Any]) -> None:
        self._leakage_error = self._leakage_errors.get(node)
        self.output = optimize(node) if self._settings.optimize else node
        self.final_batch = self.output if isinstance(self.output, Batch) else None

    @property
    def row_node(self) -> Node[Any]:
        """The node whose rows a position counts."""
        return self.final_batch.input if self.final_batch else self.output

    @property
    def batch_size(self) -> int:
        """The size of the final batch, or 0 if there is none."""
        return self.final_batch.spec.size if self.final_batch else 0

    def get_subplan(self, name: str) -> Plan:
        """Returns a plan whose output is the node with the id or index `name`. It keeps this plan's fingerprint."""
        nodes_by_name = {str(node.index): node for node in self.nodes}
        nodes_by_name.update(zip((message.id for message in self.pipeline.nodes), self.nodes, strict=True))
        if name not in nodes_by_name:
            labels = ", ".join(node.label for node in self.nodes[:50])
            raise InvalidArgumentError(f"there is no node {name!r}; give the id or number of one of: {labels}")
        subplan = copy.copy(self)
        subplan._set_output(nodes_by_name[name])
        return subplan

    def with_batch_size(self, size: int, drop_remainder: bool) -> Plan:
        """Returns a plan with the same rows and fingerprint, whose final batch has `size` and `drop_remainder`."""
        assert self.final_batch is not None
        resized = copy.copy(self)
        with annotate_errors(self.final_batch.label):
            resized.output = resized.final_batch = self.final_batch.with_size(size, drop_remainder, self._settings)
        return resized

    def with_cache_lengths(self, waits_for_caches: bool) -> Plan:
        """Returns a plan with the same rows, in which the caches whose lengths are now known are indexed.

        With `waits_for_caches`, it first waits for those that a global shuffle reads, so the result can be executed.
        """
        if waits_for_caches:
            wait_for_required_lengths(self.nodes[-1])
        if not (lengths := find_lengths(self.nodes[-1])):
            return self
        if (key := frozenset(lengths.items())) not in self._plans_by_lengths:
            plan = copy.copy(self)
            plan.nodes, plan._plans_by_lengths = apply_lengths(self.nodes, lengths, self._node_planner.replan_node), {}
            plan._leakage_errors = {plan.nodes[node.index]: error for node, error in self._leakage_errors.items()}
            plan._set_output(plan.nodes[-1])
            self._plans_by_lengths.setdefault(key, plan)
        return self._plans_by_lengths[key]

    def check_alignment(self) -> None:
        """Raises InvalidArgumentError for accidentally correlated or misaligned nodes. Stored datasets are exempt."""
        for node in self.nodes:
            with annotate_errors(node.label):
                check_alignment(node)

    def check_epoch(self, epoch: int) -> None:
        """Raises InvalidArgumentError if reading `epoch` would leak held-out rows."""
        if epoch and self._leakage_error:
            raise InvalidArgumentError(self._leakage_error)

    def is_current(self) -> bool:
        """Whether no file has changed since the plan was built."""
        return all(map(are_files_current, self.file_sets.values()))

    def to_stored_plan(self) -> StoredPlan:
        return StoredPlan(pipeline=self.pipeline, pins=self.pins, format=PLAN_FORMAT)

    def to_dataset_message(self) -> service_pb2.Dataset:
        """Returns the dataset's description, without its name, version and pipeline."""
        properties, row_count = self.nodes[-1].properties, self.row_node.cardinality
        return service_pb2.Dataset(
            columns=schema_to_proto(properties.schema),
            cardinality=cardinality_to_proto(properties.cardinality),
            indexed=properties.access is not Access.SEQUENTIAL,
            external_state=properties.reads_external_state,
            fingerprint=self.fingerprint,
            batch_size=self.batch_size,
            classes=properties.classes,
            row_count=row_count if isinstance(row_count, int) else None,
            drop_remainder=self.final_batch is not None and self.final_batch.spec.drop_remainder,
        )
