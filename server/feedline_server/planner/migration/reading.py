"""Optimizes a node that is not part of a stream's optimized plan."""

from collections.abc import Set
from typing import Any

from feedline_server.execution.context import ExecutionContext
from feedline_server.plan.node import Node
from feedline_server.planner.optimizer import RULES
from feedline_server.planner.rules.projection_pushdown import project, push_down_projections


def optimize_for_columns(node: Node[Any], columns: Set[str], context: ExecutionContext) -> Node[Any]:
    """Returns `node` as it is optimized under consumers that need `columns`, so that it uses a stream's caches."""
    for rule in RULES if context.environment.settings.optimize else ():
        node = project(node, columns, can_omit=lambda node: False) if rule is push_down_projections else rule(node)
    return node
