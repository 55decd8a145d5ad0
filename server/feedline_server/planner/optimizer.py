"""Rewrites a fingerprinted plan so that it reads and computes less.

A rule takes the output node and returns a new one. It must preserve the rows, the row indices of every node (they seed
shuffles and augmentation), and the tree of stateful nodes (cursor states nest by position), so that a state saved
with the optimizer resumes without it and vice versa. Expressions and plugins still run on every row that is read.
"""

from collections.abc import Set
from typing import Any

from feedline_server.plan.node import Node
from feedline_server.planner.rules.base import transform_up
from feedline_server.planner.rules.late_materialization import materialize_late
from feedline_server.planner.rules.partition_pruning import prune_partitions
from feedline_server.planner.rules.projection_pushdown import project, push_down_projections
from feedline_server.planner.rules.random_access import enable_random_access

#: Late materialization compares the sizes of projected rows. Random access must cache only the projected columns.
RULES = (prune_partitions, push_down_projections, materialize_late, enable_random_access)


def optimize(output: Node[Any]) -> Node[Any]:
    for rule in RULES:
        output = rule(output)
    return output


def plan_projection(node: Node[Any], columns: Set[str]) -> Node[Any]:
    """Returns a node with the rows and origins of the indexed `node` that computes as little as `columns` need."""
    if not columns:
        node = transform_up(node, _bypass_cache)
    return enable_random_access(project(node, columns, can_omit=lambda node: True))


def _bypass_cache(node: Node[Any]) -> Node[Any]:
    """An indexed input gives its origins without waiting for a fill."""
    is_redundant = node.kind == "cache" and node.input.is_indexed and not node.input.properties.epoch_dependent
    return node.input if is_redundant else node
