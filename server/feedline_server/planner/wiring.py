"""Resolves the inputs of a pipeline's nodes, and validates the shape of the graph."""

from collections.abc import Mapping

from feedline.errors import InvalidArgumentError
from feedline.v1 import pipeline_pb2
from feedline_server.common.settings import Settings
from feedline_server.execution.cursor import annotate_errors
from feedline_server.planner.registry import load_node_classes


def format_node_label(index: int, node: pipeline_pb2.Node) -> str:
    return f"node {repr(node.id) if node.id else index} ({node.WhichOneof('op') or 'no operator'})"


def resolve_inputs(pipeline: pipeline_pb2.Pipeline, settings: Settings) -> list[list[int]]:
    """Returns the indices of each node's inputs."""
    if not pipeline.nodes:
        raise InvalidArgumentError("the pipeline has no nodes; start it with a source, such as range")
    settings.enforce_limit("max_nodes", len(pipeline.nodes), "the number of nodes is")
    indices_by_id: dict[str, int] = {}
    input_indices: list[list[int]] = []
    tree_sizes: list[int] = []
    for index, node in enumerate(pipeline.nodes):
        with annotate_errors(format_node_label(index, node)):
            input_indices.append(_resolve_node_inputs(index, node, indices_by_id))
            tree_sizes.append(1 + sum(tree_sizes[input_index] for input_index in input_indices[-1]))
            settings.enforce_limit("max_nodes", tree_sizes[-1], "the nodes that it reads, counting each use, number")
            if node.id and indices_by_id.setdefault(node.id, index) != index:
                raise InvalidArgumentError(f"node {indices_by_id[node.id]} has the same id; ids must differ")
    if unused := set(range(len(input_indices) - 1)).difference(*input_indices):
        with annotate_errors(format_node_label(min(unused), pipeline.nodes[min(unused)])):
            raise InvalidArgumentError("no node reads it; remove it, or give it an id and name that in `inputs`")
    return input_indices


def _resolve_node_inputs(index: int, node: pipeline_pb2.Node, indices_by_id: Mapping[str, int]) -> list[int]:
    kind = node.WhichOneof("op")
    if kind is None:
        raise InvalidArgumentError(f"it needs one of the operators {', '.join(sorted(load_node_classes()))}")
    node_class = load_node_classes()[kind]
    arity = node_class.arity and node_class.arity + node_class.side_input_count
    for name in node.inputs:
        if name not in indices_by_id:
            raise InvalidArgumentError(f"its input {name!r} is not the id of an earlier node")
    inputs = [indices_by_id[name] for name in node.inputs] or ([index - 1] if arity == 1 and index else [])
    if len(inputs) < 2 if arity is None else len(inputs) != arity:
        expected = {None: "two or more inputs", 0: "no input", 1: "one input", 2: "two inputs"}[arity]
        raise InvalidArgumentError(f"it takes {expected} but has {len(inputs)}; `inputs` lists ids of earlier nodes")
    return inputs
