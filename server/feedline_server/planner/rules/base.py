"""Helpers for writing rules."""

from collections.abc import Callable, Sequence
from typing import Any

from feedline_server.execution.properties import PlanProperties
from feedline_server.plan.node import Node


def transform_up(output: Node[Any], rewrite: Callable[[Node[Any]], Node[Any]]) -> Node[Any]:
    """Returns the plan in which each node is replaced by `rewrite(node)`, inputs first. Shared nodes stay shared."""
    results: dict[Node[Any], Node[Any]] = {}

    def transform(node: Node[Any]) -> Node[Any]:
        if node not in results:
            results[node] = rewrite(node.with_inputs([transform(input_node) for input_node in node.inputs]))
        return results[node]

    return transform(output)


class DerivedNode(Node[Any]):
    """A node that a rule creates. Its errors and metrics are attributed to a node of the spec."""

    def __init__(self, original: Node[Any], inputs: Sequence[Node[Any]], properties: PlanProperties) -> None:
        super().__init__(original.spec, inputs, original.label, original.index)
        self.digest, self.cache_key, self.properties = original.digest, original.cache_key, properties
        self.freeze()
