"""Turns the messages of a pipeline into planned and frozen nodes."""

from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any

from google.protobuf import unknown_fields

from feedline.errors import InvalidArgumentError
from feedline.v1 import pipeline_pb2
from feedline.v1.store_pb2 import Pins
from feedline_server.columnar.columns import get_min_row_bytes
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.settings import Settings
from feedline_server.execution.cursor import annotate_errors
from feedline_server.execution.properties import PlanProperties
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file_set import FileSet
from feedline_server.operators.chat.operator import preload_tokenizer
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node, SourceNode
from feedline_server.planner.cache_lengths import (
    plan_execution,
)
from feedline_server.planner.fingerprint import Fingerprinter
from feedline_server.planner.json_columns import find_json_columns
from feedline_server.planner.offset_indexes import find_sources_to_index
from feedline_server.planner.optimizer import plan_projection
from feedline_server.planner.registry import load_node_classes
from feedline_server.planner.wiring import format_node_label, resolve_inputs
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.sources.text_source import request_offset_index


class NodePlanner:
    """It keeps the pins and no nodes, so a node can keep it without forming a reference cycle."""

    def __init__(self, pipeline: pipeline_pb2.Pipeline, environment: RuntimeEnvironment, roots: DataRoots) -> None:
        self._pipeline, self._environment, self._roots = pipeline, environment, roots
        #: Both are by node index.
        self.pins: dict[int, Pins] = {}
        self.file_sets: dict[int, FileSet] = {}

    def plan_nodes(self, stored_pins: Mapping[int, Pins] | None, fingerprinter: Fingerprinter) -> list[Node[Any]]:
        """Returns the nodes in pipeline order. It pins their inputs, or verifies that they match `stored_pins`."""
        pipeline, is_new = self._pipeline, stored_pins is None
        input_indices = resolve_inputs(pipeline, self._environment.settings)
        json_columns = find_json_columns(pipeline, input_indices)
        nodes: list[Node[Any]] = []
        for message in pipeline.nodes:
            if is_new and message.HasField("tokenize_chat"):  # Compiling a tokenizer releases the GIL.
                context = self._create_context(None, is_new)
                self._environment.scheduler.compute.submit(preload_tokenizer, message.tokenize_chat, context)

        def get_inputs(index: int) -> list[Node[Any]]:
            return [nodes[input_index] for input_index in input_indices[index]]

        def plan_node(index: int, pins: Pins | None) -> Node[Any]:
            context = self._create_context(pins, is_new)
            context.json_columns = json_columns.get(index, {})
            node = _build_node(index, pipeline.nodes[index], get_inputs(index), context, fingerprinter.add_node)
            if context.pins.ListFields():
                self.pins[index] = context.pins
            if context.file_set:
                self.file_sets[index] = context.file_set
            return node

        def add_offset_indexes(source_indices: Set[int]) -> None:
            """Plans the sources again with an offset index, and then the nodes that read them."""
            replanned: set[int] = set()
            for index in range(min(source_indices), len(nodes)):
                if index in source_indices:
                    request_offset_index(source_pins := self.pins[index])
                    nodes[index] = plan_node(index, source_pins)
                    replanned.add(index)
                elif replanned.intersection(input_indices[index]):
                    self.pins.pop(index, None)
                    nodes[index] = plan_node(index, None)
                    replanned.add(index)

        for index, message in enumerate(pipeline.nodes):
            if is_new and (source_indices := find_sources_to_index(message, get_inputs(index))):
                add_offset_indexes(source_indices)
            nodes.append(plan_node(index, (stored_pins or {}).get(index)))
        return nodes

    def replan_node(self, node: Node[Any], inputs: list[Node[Any]]) -> Node[Any]:
        """Plans `node` again over `inputs`, and keeps its digests."""
        context = self._create_context(copy_without_fields(self.pins.get(node.index, Pins())), is_new=False)
        message = self._pipeline.nodes[node.index]
        return _build_node(
            node.index, message, [*inputs, *node.side_inputs], context, lambda *_: (node.digest, node.cache_key)
        )

    def _create_context(self, pins: Pins | None, is_new: bool) -> PlanContext:
        plan_input = partial(plan_execution, self.replan_node, self._environment.settings.optimize)
        return PlanContext(self._environment, self._roots, pins, is_new, plan_projection, plan_input)


def _build_node(
    index: int,
    message: pipeline_pb2.Node,
    inputs: list[Node[Any]],
    context: PlanContext,
    get_digests: Callable[[Node[Any], Pins], tuple[str, str]],
) -> Node[Any]:
    """Returns the planned and frozen node. It gets its digests at once, since planning a later node may read it."""
    label, kind = format_node_label(index, message), message.WhichOneof("op")
    assert kind is not None
    spec = getattr(message, kind)
    with annotate_errors(label):
        if len(unknown_fields.UnknownFieldSet(spec)):
            raise InvalidArgumentError("it sets a field that this server does not know; upgrade the server")
        node = load_node_classes()[kind](spec, inputs, label, index)
        node.properties = _complete_properties(node, node.plan(context), context.settings)
        context.finish_planning()
        node.digest, node.cache_key = get_digests(node, context.pins)
    return node.freeze()


def _complete_properties(node: Node[Any], properties: PlanProperties, settings: Settings) -> PlanProperties:
    """Applies the checks and derivations that are the same for all nodes to the `properties` that `plan` returned."""
    min_row_bytes = sum(map(get_min_row_bytes, properties.schema.values()))
    settings.enforce_limit("max_element_bytes", min_row_bytes if properties.cardinality else 0, "each element takes")
    origin_error = properties.origin_error
    if node.merges_rows:
        origin_error = f"each element of {node.label} is made of several rows. Split before it, or give key="
    elif not node.inputs and not isinstance(node, SourceNode):
        origin_error = f"{node.label} reads a table, whose rows have keys but no index. Give key='key'"
    return properties.replace(
        row_bytes=max(properties.row_bytes, min_row_bytes, 1),
        origin_error=origin_error,
        classes=properties.classes if "label" in properties.schema else (),
    )
