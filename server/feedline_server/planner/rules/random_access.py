"""Random access: a source that decodes chunks is switched to random access where its rows are reordered."""

from typing import Any

from feedline_server.execution.cursor import annotate_errors
from feedline_server.execution.properties import Access
from feedline_server.operators.shuffle import Shuffle
from feedline_server.plan.node import Node, SourceNode
from feedline_server.planner.rules.base import transform_up


def enable_random_access(output: Node[Any]) -> Node[Any]:
    """Raises InvalidArgumentError if a shuffled source does not fit the disk cache."""
    return transform_up(output, _rewrite_reader)


def _rewrite_reader(node: Node[Any]) -> Node[Any]:
    if not ((isinstance(node, Shuffle) or node.needs_random_access) and node.is_indexed):
        return node
    with annotate_errors(node.label):
        return node.with_inputs([_with_random_access(node.input)])


def _with_random_access(node: Node[Any]) -> Node[Any]:
    """Returns a copy, so that other consumers of `node` still read it in order."""
    if node.properties.access is not Access.RANDOM_PREFERS_ORDER:
        return node
    if isinstance(node, SourceNode):
        node = node.with_random_access()
    else:
        node = node.with_inputs([_with_random_access(input_node) for input_node in node.inputs])
    return node.copy_with(properties=node.properties.replace(access=Access.RANDOM))
