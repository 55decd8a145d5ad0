"""Finds, while a dataset is created, all paths that a column can have in any epoch."""

from collections.abc import Iterator, Set
from typing import Any

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline_server.columnar.block import Block
from feedline_server.plan.context import PlanContext
from feedline_server.plan.full_read import read_all_blocks
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node, RowWiseNode

#: Reading the input of such a node is cheaper than reading the node, and gives the same values or more.
_REORDERING_KINDS = ("shuffle", "repeat", "sample", "cache")
_STACKING_KINDS = ("batch", "bucket", "window")


def read_possible_values(node: Node[Any], column: str, context: PlanContext) -> Iterator[Block]:
    """Yields blocks whose `column` has each of its values in `node`. It may have others too, and another shape."""
    return _read_columns(node, {column}, context, needs_shape=False)


def _read_columns(node: Node[Any], columns: Set[str], context: PlanContext, needs_shape: bool) -> Iterator[Block]:
    is_stacking = node.kind in _STACKING_KINDS and not needs_shape and columns <= node.input.schema.keys()
    is_untouched = isinstance(node, RowWiseNode) and not columns & node.written_columns
    if is_stacking or is_untouched or node.kind in _REORDERING_KINDS:
        yield from _read_columns(node.input, columns, context, needs_shape)
    elif _has_fixed_rows(node, columns):
        yield from read_all_blocks(context.plan_projection(node, columns), context.environment, "listing the files of")
    elif isinstance(node, RowWiseNode) and not (node.uses_position or node.properties.reads_external_state):
        for block in _read_columns(node.input, node.get_required_columns(columns)[0], context, needs_shape=True):
            yield node.apply(block, np.arange(block.row_count), 0)
    elif sources := _list_forwarded_inputs(node, columns):
        for source in sources:
            yield from _read_columns(source, columns, context, needs_shape)
    else:
        raise InvalidArgumentError(
            f"the paths come from {node.label}, whose values cannot be listed in advance, so the files cannot be "
            "pinned; compute the paths from the columns of files, before any random node"
        )


def _has_fixed_rows(node: Node[Any], columns: Set[str]) -> bool:
    """Whether one finite pass has all values, and reading it fills no cache."""
    is_repeatable = not (node.depends_on_epoch(columns) or node.properties.reads_external_state)
    return is_repeatable and not any(
        upstream.is_declared_infinite or upstream.kind == "cache" for upstream in walk_upstream(node)
    )


def _list_forwarded_inputs(node: Node[Any], columns: Set[str]) -> list[Node[Any]]:
    is_forwarding = node.forwards_columns or node.kind in ("filter", "unique")
    return [source for source in node.inputs if is_forwarding and columns <= source.schema.keys()]
