"""Finds the CSV, JSON Lines and text sources that need an offset index for a global shuffle, a sample or a window.

Only a pipeline that would otherwise be rejected gets one, so no valid pipeline's order or fingerprint depends on this.
"""

from collections.abc import Sequence
from typing import Any

from feedline.v1 import pipeline_pb2
from feedline_server.operators.split.operator import Split
from feedline_server.plan.node import Node
from feedline_server.plan.scan_node import ScanNode
from feedline_server.sources.text_source import TextSource


def find_sources_to_index(message: pipeline_pb2.Node, inputs: Sequence[Node[Any]]) -> set[int]:
    """Returns the indices of the sources to plan again with an index, before `message` is planned over `inputs`."""
    is_reordering = message.WhichOneof("op") in ("shuffle", "sample", "window") and not message.shuffle.HasField(
        "window"
    )
    if not is_reordering or inputs[0].is_declared_infinite:
        return set()
    source_indices, stack = set(), [node for node in inputs if not node.is_indexed]
    while stack:
        node = stack.pop()
        if node.kind == "cache":  # It is indexed once it is full, whatever its input.
            continue
        sequential_inputs = [input_node for input_node in node.inputs if not input_node.is_indexed]
        if isinstance(node, TextSource) and not node.spec.HasField("index"):
            source_indices.add(node.index)
        elif not sequential_inputs or _prevents_index(node):
            return set()
        stack += sequential_inputs
    return source_indices


def _prevents_index(node: Node[Any]) -> bool:
    """Whether `node` is sequential for any input, or would have other rows if its input were indexed.

    A split by position would, so its part would overlap the other parts, whose pipelines have no index.
    """
    is_split_by_position = isinstance(node, Split) and node.is_by_position
    return isinstance(node, ScanNode) or node.skips_rows or node.kind == "shuffle" or is_split_by_position
