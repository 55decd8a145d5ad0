"""Traversals of a plan: a node's upstream nodes, and the columns from which its columns derive."""

from collections.abc import Iterator, Set
from typing import Any

from feedline_server.execution.properties import Access
from feedline_server.plan.node import Node, RowWiseNode


def walk_upstream(node: Node[Any], stops_at_caches: bool = False) -> Iterator[Node[Any]]:
    """Yields `node` and every node that it reads, once each. `stops_at_caches` omits those that only a fill reads."""
    visited, stack = {node}, [node]
    while stack:
        yield (node := stack.pop())
        if stops_at_caches and node.kind == "cache":
            continue
        unvisited = [input_node for input_node in dict.fromkeys(node.inputs) if input_node not in visited]
        stack += unvisited
        visited.update(unvisited)


def trace_columns(node: Node[Any], columns: Set[str]) -> Iterator[tuple[Node[Any], Set[str]]]:
    """Yields `node` with `columns`, then each upstream node with those of its columns from which `columns` derive."""
    stack = [(node, columns)]
    while stack:
        node, columns = stack.pop()
        yield node, columns
        input_columns = node.get_input_columns(columns)
        for input_node in node.inputs:
            if present := input_columns & input_node.schema.keys():
                stack.append((input_node, present))


def find_position_writers(node: Node[Any], columns: Set[str]) -> Iterator[RowWiseNode[Any]]:
    """Yields the nodes that compute one of `columns` from the row index: enumerate, and random transforms."""
    for writer, traced in trace_columns(node, columns):
        if isinstance(writer, RowWiseNode) and writer.uses_position and traced & writer.written_columns:
            yield writer


def find_shuffles(node: Node[Any]) -> frozenset[Node[Any]]:
    """Returns the nodes at or upstream of `node` for which `get_shuffle_options` is not None."""
    return frozenset(upstream for upstream in walk_upstream(node) if get_shuffle_options(upstream) is not None)


def get_shuffle_options(node: Node[Any]) -> Any:
    """Returns the message with `seed` and `reshuffle` of a shuffle, or of a source with shuffle_parts. Else None."""
    if node.kind == "shuffle":
        return node.spec
    options = getattr(node.spec, "options", None)
    return options if options is not None and options.shuffle_parts else None


def get_random_access(node: Node[Any]) -> Access:
    """Returns the access of a `node` that is indexed although it has a sequential input, which it never reads."""

    def prefers_order(node: Node[Any]) -> bool:
        access = node.properties.access
        if access is Access.SEQUENTIAL and node.kind != "shuffle":
            return any(map(prefers_order, node.inputs))
        return access is Access.RANDOM_PREFERS_ORDER

    return Access.RANDOM_PREFERS_ORDER if any(map(prefers_order, node.inputs)) else Access.RANDOM
