"""The text form of an optimized plan."""

from typing import Any

from feedline_server.execution.properties import Access
from feedline_server.plan.node import Node
from feedline_server.planner.builder import Plan

_MAX_LISTED_COLUMNS = 8
_ACCESS_NAMES = {
    Access.RANDOM: "indexed",
    Access.RANDOM_PREFERS_ORDER: "indexed (prefers order)",
    Access.DEFERRED: "indexed once cached",
    Access.SEQUENTIAL: "sequential",
}


def format_plan(plan: Plan) -> str:
    """Returns one line for each executed node, from the output to the sources. Inputs are indented."""
    lines, stack = [], [(plan.output, 0)]
    while stack:
        node, depth = stack.pop()
        details = [_ACCESS_NAMES[node.properties.access], _format_columns(node, plan.nodes[node.index])]
        if node is plan.final_batch:
            details.insert(0, f"final batch of {plan.batch_size}")
        lines.append(f"{'  ' * depth}{node.describe()}: {', '.join(details)}")
        stack += [(input_node, depth + 1) for input_node in reversed((*node.inputs, *node.side_inputs))]
    return "\n".join(lines)


def _format_columns(node: Node[Any], unoptimized: Node[Any]) -> str:
    names = [*map(repr, node.schema)]
    if len(names) > _MAX_LISTED_COLUMNS:
        names[_MAX_LISTED_COLUMNS:] = ["..."]
    count, total = len(node.schema), len(unoptimized.schema)
    counts = f"{count} of {total}" if count < total and not node.inputs else str(count)
    return f"{counts} column{'' if counts == '1' else 's'} [{', '.join(names)}]"
