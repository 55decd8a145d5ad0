"""Detects plans that select rows by their index in a shuffle, and so leak held-out rows across epochs.

Only an *implicit reshuffle* counts: a shuffle whose order depends on the epoch because `reshuffle` is unset.
"""

from collections.abc import Sequence, Set
from typing import Any

from feedline.errors import InvalidArgumentError
from feedline_server.execution.cursor import annotate_errors
from feedline_server.operators.filter import Filter
from feedline_server.operators.repeat import Repeat
from feedline_server.operators.shard import Shard
from feedline_server.operators.skip import Skip
from feedline_server.operators.split.operator import Split
from feedline_server.operators.take import Take
from feedline_server.plan.lineage import find_position_writers, get_shuffle_options
from feedline_server.plan.node import Node


def check_leakage(nodes: Sequence[Node[Any]]) -> dict[Node[Any], str]:
    """Returns an error message for each of `nodes` that leaks if it is read for more than one epoch.

    `nodes` are in pipeline order. Raises InvalidArgumentError if a repeat reads such a node.
    """
    implicit_reshuffles: dict[Node[Any], Node[Any]] = {}
    errors: dict[Node[Any], str] = {}
    for node in nodes:
        if node.kind == "cache" or (isinstance(node, Split) and node.is_by_position):
            continue  # It reads epoch 0 of its input in every epoch.
        reshuffle = next((implicit_reshuffles[source] for source in node.inputs if source in implicit_reshuffles), None)
        error = next((errors[source] for source in node.inputs if source in errors), None)
        if isinstance(node, Repeat) and node.count not in (0, 1):
            if error:
                with annotate_errors(node.label):
                    raise InvalidArgumentError(error)
            continue  # A take or skip after a repeat counts steps; it does not select rows.
        if reshuffle and not error:
            error = _find_leak(node, reshuffle, implicit_reshuffles.keys())
        if (options := get_shuffle_options(node)) is not None and not options.HasField("reshuffle"):
            reshuffle = node
        if reshuffle:
            implicit_reshuffles[node] = reshuffle
        if error:
            errors[node] = error
    return errors


def _find_leak(node: Node[Any], reshuffle: Node[Any], reshuffled_nodes: Set[Node[Any]]) -> str | None:
    """Returns an error message if `node`, which is downstream of `reshuffle`, selects rows by index."""
    if isinstance(node, Take | Skip) or (isinstance(node, Shard) and node.spec.count > 1):
        return (
            f"{reshuffle.label} feeds {node.label} over several epochs, so each epoch would keep different "
            "rows, and held-out rows or those of another shard would leak in. Shuffle afterwards, use split for "
            "parts that never change, or give the shuffle reshuffle=False (one fixed order). Give it "
            "reshuffle=True only if each epoch should keep other rows"
        )
    if isinstance(node, Filter):
        for writer in find_position_writers(node.input, node.predicate.required_columns):
            if writer in reshuffled_nodes and not writer.is_random:
                return (
                    f"{node.label} selects rows by their index in a shuffle, as counted by {writer.label}, so each "
                    "epoch would keep different rows, and held-out rows would leak into training. Enumerate before "
                    "the shuffle, use split, or give the shuffle reshuffle=False or reshuffle=True"
                )
    return None
