"""Lays out a pipeline's nodes and edges. Data flows downwards, to the output node at the bottom left."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

BOX_WIDTH, BOX_HEIGHT = 220, 50
_COLUMN_PITCH, _LAYER_PITCH, _MARGIN = BOX_WIDTH + 28, BOX_HEIGHT + 26, 4
#: The distance between an edge and the boxes of the nodes that it passes.
_EDGE_CLEARANCE = 14


class GraphLayout(NamedTuple):
    width: int
    height: int
    #: The top left corner of each node's box.
    corners: list[tuple[int, int]]
    #: SVG paths.
    edges: list[str]


def compute_layout(inputs: Sequence[Sequence[int]]) -> GraphLayout:
    """`inputs` contains the indices of each node's inputs, which precede the node."""
    depths = [0] * len(inputs)
    for index in reversed(range(len(inputs))):
        for input_index in inputs[index]:
            depths[input_index] = max(depths[input_index], depths[index] + 1)

    # Depth-first from the output: a node goes above its first consumer if that column is free, or to its right.
    columns: dict[int, int] = {}
    next_free_column: defaultdict[int, int] = defaultdict(int)
    stack = [(len(inputs) - 1, 0)]
    while stack:
        index, column = stack.pop()
        if index not in columns:
            columns[index] = max(column, next_free_column[depths[index]])
            next_free_column[depths[index]] = columns[index] + 1
            stack += [(input_index, columns[index]) for input_index in reversed(inputs[index])]

    max_depth = max(depths)
    corners = [
        (_MARGIN + columns[index] * _COLUMN_PITCH, _MARGIN + (max_depth - depth) * _LAYER_PITCH)
        for index, depth in enumerate(depths)
    ]
    edges = [
        _build_edge_path(corners[input_index], corners[index])
        for index, node_inputs in enumerate(inputs)
        for input_index in dict.fromkeys(node_inputs)
    ]
    return GraphLayout(
        max(next_free_column.values()) * _COLUMN_PITCH,
        max_depth * _LAYER_PITCH + BOX_HEIGHT + 2 * _MARGIN,
        corners,
        edges,
    )


def _build_edge_path(source: tuple[int, int], target: tuple[int, int]) -> str:
    """Returns an SVG path that runs only in the gaps between layers and between columns, so it crosses no box."""
    half_gap = (_LAYER_PITCH - BOX_HEIGHT) // 2
    start = f"M{source[0] + BOX_WIDTH // 2} {source[1] + BOX_HEIGHT}v{half_gap - 3}"
    detour = (
        f"H{source[0] + BOX_WIDTH + _EDGE_CLEARANCE}V{target[1] - half_gap - 3}"
        if target[1] - source[1] > _LAYER_PITCH
        else ""
    )
    return f"{start}{detour}H{target[0] + BOX_WIDTH // 2}V{target[1] - 1}"
