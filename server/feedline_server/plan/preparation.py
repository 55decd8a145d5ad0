"""The work that precedes reading a node."""

from typing import Any

from feedline_server.execution.cursor import annotate_errors
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node


def prepare_upstream(output: Node[Any], is_resuming: bool = False) -> None:
    """Prepares every node that a reader of `output` executes. With `is_resuming`, it first checks their files."""
    for node in walk_upstream(output, stops_at_caches=True):
        with annotate_errors(node.label):
            if is_resuming:
                node.check_resume()
            node.prepare()
