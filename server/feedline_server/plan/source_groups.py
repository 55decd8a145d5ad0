"""The groups of sources by which a pack counts its documents. Stored states depend on how their keys are computed."""

from typing import Any
from zlib import crc32

import numpy as np

from feedline_server.columnar.block import Block
from feedline_server.columnar.group_labels import GroupLabels
from feedline_server.execution.context import ExecutionContext
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.node import Node
from feedline_server.plan.tracing import (
    InputNames,
    LabelingNode,
    SourceUse,
    get_provenance_items,
    list_named_inputs,
    list_sources,
    with_row_inputs,
)

#: The column of a provenance item in which a probe repeats the index of the row's group.
GROUP = 1
#: The key of a group that is the only one.
LONE_SOURCE_KEY = 0


def find_only_source(node: Node[Any], names: InputNames = ()) -> SourceUse | None:
    """Returns a source of `node` if all of them are reported as one: they are the same, or are in one named input."""
    sources = list_sources(node, names)
    return sources[0] if len({use.identity for use in sources}) == 1 else None


def label_source_groups(output: Node[Any]) -> tuple[Node[Any], dict[int, SourceUse]]:
    """Returns a node with the rows and cursor states of `output`, and its groups by key.

    A group is a named input, an unnamed source, or a node whose rows cannot be attributed to one of its sources. If
    there are several, each row is labeled with the index of its group. A key depends only on the
    group's name or content, so it is the same in every version of a dataset.
    """
    if source := find_only_source(output):
        return output, {LONE_SOURCE_KEY: source}
    groups: dict[int, SourceUse] = {}

    def label_node(node: Node[Any], names: InputNames) -> Node[Any]:
        group = find_only_source(node, names)
        is_indivisible = node.merges_rows or node.stores_provenance or node.kind == "zip"
        # Nested concatenations share one cursor state, so no node may come between them.
        if node.kind == "concatenate" or not (group or is_indivisible):
            return with_row_inputs(node, [label_node(*arguments) for arguments in list_named_inputs(node, names)])
        key = _add_group(groups, group or SourceUse(names, node))
        return _GroupLabeler(node, _group_index=[*groups].index(key))

    labeled = label_node(output, ())
    return (labeled if len(groups) > 1 else output), groups


def get_group_indices(block: Block) -> Int64Array:
    """Returns the group of each row of a labeled node, or of a probe that reads one."""
    labels = block.provenance
    return labels.values if isinstance(labels, GroupLabels) else get_provenance_items(block)[:, GROUP]


def _add_group(groups: dict[int, SourceUse], group: SourceUse) -> int:
    """Returns the key of `group`. Unnamed sources with equal content get consecutive keys."""
    key = crc32(repr(group.input_names).encode() if group.input_names else group.node.digest.encode())
    while groups.setdefault(key, group).identity != group.identity:
        key += 1
    return key


class _GroupLabeler(LabelingNode):
    _group_index: int

    def label_rows(self, block: Block, indices: Int64Array, context: ExecutionContext) -> Block:
        return block.with_provenance(GroupLabels(np.full(block.row_count, self._group_index)))
