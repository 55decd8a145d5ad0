"""Decides which input of a new version's mix continues which earlier input."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from feedline.errors import FailedPreconditionError, NotFoundError
from feedline_server.common.digest import compute_digest
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node
from feedline_server.planner.migration.node_pair import NodePair
from feedline_server.planner.migration.rebuild import NodeBuilder


class MixInput:
    """An input of a mix in some version."""

    def __init__(
        self, name: str, digest: str, find_node: Callable[[], tuple[NodeBuilder, Node[Any]]], is_removed: bool = False
    ) -> None:
        """`find_node` returns the builder of that version, and the input's node. It may have to plan the version."""
        self.name, self.digest, self.find_node, self.is_removed = name, digest, functools.cache(find_node), is_removed

    @classmethod
    def from_node(cls, builder: NodeBuilder, node: Node[Any], name: str) -> MixInput:
        return cls(name, node.digest, lambda: (builder, node))

    @functools.cached_property
    def data(self) -> set[str]:
        """The paths of the files that its sources read, and the digests of its other sources."""
        try:
            builder, node = self.find_node()
        except FailedPreconditionError, NotFoundError:  # It was removed, and so were its files.
            return set()
        sources = {source: builder.get_pins(source) for source in walk_upstream(node) if not source.inputs}
        paths = {os.path.join(pins.base, name) for pins in sources.values() for name in pins.names}
        return paths | {source.digest for source, pins in sources.items() if not pins.names}

    @functools.cached_property
    def spec_digest(self) -> str:
        return _compute_spec_digest(self.find_node()[1])


def match_inputs(pair: NodePair, old_inputs: Sequence[MixInput], new_inputs: Sequence[MixInput]) -> dict[int, int]:
    """Returns the index in `old_inputs` for each of `new_inputs` that continues one.

    An input that has changed and lacks a name in one version is matched by its data, so it never restarts silently.
    """
    matches: dict[int, int] = {}
    for is_match in (_has_same_name, _has_same_digest, _has_gained_files, _has_changed):
        for new_index, new in enumerate(new_inputs):
            unmatched = [index for index in range(len(old_inputs)) if index not in matches.values()]
            candidates = [index for index in unmatched if new_index not in matches and is_match(old_inputs[index], new)]
            if len(candidates) > 1 and is_match is not _has_same_digest:
                raise pair.create_refusal(
                    f"its input {new.find_node()[1].label} reads the data of several earlier inputs, and no name "
                    "says which it continues; first create the earlier pipeline with named inputs, which keeps "
                    "states valid"
                )
            if candidates:
                matches[new_index] = candidates[0]
    return matches


def _has_same_name(old: MixInput, new: MixInput) -> bool:
    return bool(new.name) and old.name == new.name


def _has_same_digest(old: MixInput, new: MixInput) -> bool:
    return old.digest == new.digest


def _has_gained_files(old: MixInput, new: MixInput) -> bool:
    """Inputs with different names match only if the new one has all of the old one's data, and more."""
    is_related = set() < old.data < new.data if old.name and new.name else not old.data.isdisjoint(new.data)
    return is_related and old.spec_digest == new.spec_digest


def _has_changed(old: MixInput, new: MixInput) -> bool:
    return not (old.name and new.name) and not old.is_removed and not old.data.isdisjoint(new.data)


def _compute_spec_digest(node: Node[Any]) -> str:
    return compute_digest(node.get_canonical_spec(), node.kind, *map(_compute_spec_digest, node.inputs))
