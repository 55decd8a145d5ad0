"""The running totals in a pack's cursor state, from which get_progress reports documents and tokens."""

from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from feedline.v1.store_pb2 import CursorState
from feedline_server.execution.cursor import unpack_state
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node
from feedline_server.plan.source_groups import label_source_groups
from feedline_server.plan.tracing import LabelingNode


class PackInput(NamedTuple):
    node: Node[Any]
    #: The keys under which documents are counted. See `PackCounts.add_segments`.
    keys: Sequence[int]
    #: Whether the packs have provenance. Otherwise the input's provenance is only for counting.
    is_traced: bool

    @classmethod
    def from_node(cls, node: Node[Any]) -> PackInput:
        for upstream in walk_upstream(node):
            if isinstance(upstream, LabelingNode) and upstream.group_keys is not None:
                return cls(node, upstream.group_keys, is_traced=True)
        labeled_node, groups = label_source_groups(node)
        return cls(labeled_node, [*groups], is_traced=False)


class PackCounts:
    """What a pack has taken from each group of sources since the start of its pass."""

    def __init__(self, state: bytes, is_start: bool = False) -> None:
        """`state` is a result of `save_state`. It is empty at the start of a pass, and in an earlier release."""
        is_complete, self.dropped_count, *numbers = CursorState.FromString(state).numbers or (is_start, 0)
        #: False if the pass was resumed from a state without counts.
        self.is_complete = bool(is_complete)
        #: The numbers of documents and of tokens, by the key of a SourceGroup.
        self.totals = {key: (documents, tokens) for key, documents, tokens in batched(numbers, 3, strict=True)}

    @classmethod
    def from_scan_state(cls, state: bytes) -> PackCounts:
        """In both modes, a scan's state has its position in its numbers, and the counts as its second nested state."""
        numbers, (_, counts_state) = unpack_state(state, 2, 2)
        return cls(counts_state, is_start=not any(numbers))

    def save_state(self) -> bytes:
        numbers = [int(self.is_complete), self.dropped_count]
        for key, counts in sorted(self.totals.items()):
            numbers += key, *counts
        return CursorState(numbers=numbers).SerializeToString()

    def add_counts(self, key: int, document_count: int, token_count: int) -> None:
        documents, tokens = self.totals.get(key, (0, 0))
        self.totals[key] = documents + document_count, tokens + token_count

    def add_segments(
        self, keys: Sequence[int], groups: Int64Array | None, lengths: Int64Array, first_segments: Int64Array | slice
    ) -> None:
        """Counts segments. `first_segments` selects one segment of each document that has not been counted yet.

        With several `keys`, `groups` has the index in `keys` for each segment.
        """
        if not keys:
            self.is_complete = False
        elif len(keys) == 1:
            self.add_counts(keys[0], len(lengths[first_segments]), int(lengths.sum()))
        else:
            assert groups is not None
            document_counts = np.bincount(groups[first_segments], minlength=len(keys)).tolist()
            token_counts = np.bincount(groups, lengths, len(keys)).tolist()
            for key, document_count, token_count in zip(keys, document_counts, token_counts, strict=True):
                if token_count:
                    self.add_counts(key, document_count, int(token_count))
