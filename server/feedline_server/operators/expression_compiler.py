"""Compiles the expressions of map and filter. The expression modules, and their kernels, load on first use."""

import ast
from typing import TYPE_CHECKING, Any

from feedline.schema import Schema
from feedline_server.common.settings import Settings
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node

if TYPE_CHECKING:
    from feedline_server.expressions.expression import Expression


def compile_expression(source: str, schema: Schema, settings: Settings, is_new: bool) -> Expression:
    """With `is_new`, also rejects the misleading expressions that stored datasets may keep."""
    from feedline_server.expressions.expression import Expression

    return Expression(source, schema, settings, is_new)


def count_random_expression_nodes(node: Node[Any]) -> int:
    """Counts the random maps and filters up to `node`. It salts the next one, so that their numbers are independent."""
    return sum(upstream.kind in ("map", "filter") and upstream.is_random for upstream in walk_upstream(node))  # type: ignore[attr-defined]


def split_conjuncts(source: str, settings: Settings) -> list[str]:
    """Returns the operands of the top-level `and` operators in `source`, or only `source` if it has none."""
    from feedline_server.expressions.parsing import parse_expression

    def split(tree: ast.expr) -> list[str]:
        if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
            return [conjunct for operand in tree.values for conjunct in split(operand)]
        return [ast.unparse(tree)]

    return split(parse_expression(source, settings))
