"""Makes the nodes after a cache indexed, once the cache's length is known.

Until then their access is DEFERRED, and they run as sequential nodes. Each of them produces the same rows either way
and ignores a cursor state when it is indexed, so a position that was saved on either plan resumes on the other.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline_server.execution.cursor import annotate_errors
from feedline_server.execution.properties import Access
from feedline_server.operators.cache.operator import Cache
from feedline_server.operators.checks import require_not_declared_infinite
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node
from feedline_server.planner.optimizer import optimize

#: Plans a node again over other inputs, and keeps its digests.
type Replanner = Callable[[Node[Any], list[Node[Any]]], Node[Any]]


def wait_for_required_lengths(output: Node[Any]) -> None:
    """Waits until each cache that is read in random order has a length. All of them are filled meanwhile."""
    caches = [
        upstream
        for node in walk_upstream(output, stops_at_caches=True)
        if node.needs_random_access and node.properties.access is Access.DEFERRED
        for upstream in walk_upstream(node, stops_at_caches=True)
        if isinstance(upstream, Cache) and upstream.find_length() is None
    ]
    for cache in caches:
        cache.prepare()
    for cache in caches:
        cache.wait_for_length()


def find_lengths(output: Node[Any]) -> dict[int, int]:
    """Returns, by node index, the lengths that were unknown at planning time and are known now."""
    caches = (node for node in walk_upstream(output) if isinstance(node, Cache) and not node.is_indexed)
    return {cache.index: length for cache in caches if (length := cache.find_length()) is not None}


def apply_lengths(nodes: Sequence[Node[Any]], lengths: Mapping[int, int], replan: Replanner) -> list[Node[Any]]:
    """Returns a replacement for each of the unoptimized `nodes`."""
    results: dict[Node[Any], Node[Any]] = {}

    def get_result(node: Node[Any]) -> Node[Any]:
        if node not in results:
            results[node] = rewrite(node, [*map(get_result, node.inputs)])
        return results[node]

    def rewrite(node: Node[Any], inputs: list[Node[Any]]) -> Node[Any]:
        if isinstance(node, Cache):
            return (node.with_length(lengths[node.index]) if node.index in lengths else node).with_inputs(inputs)
        if node.properties.access is not Access.DEFERRED or tuple(inputs) == node.inputs:
            return node.with_inputs(inputs)
        for original, result in zip(node.inputs, inputs, strict=True):
            if len(inputs) > 1 and result is not original and result.cardinality == 0:
                with annotate_errors(node.label):  # The sequential form of the node raises this too.
                    require_not_declared_infinite(result)
        return replan(node, inputs)

    return [*map(get_result, nodes)]


def plan_execution(replan: Replanner, is_optimized: bool, output: Node[Any]) -> Node[Any]:
    """Returns the node to execute for the unoptimized `output`. It blocks while a global shuffle lacks a length."""
    wait_for_required_lengths(output)
    (output,) = apply_lengths([output], find_lengths(output), replan)
    return optimize(output) if is_optimized else output
