"""Rejects graphs whose random nodes would be correlated by accident, or whose paired rows would be misaligned."""

from collections.abc import Sequence, Set
from itertools import combinations, permutations, product
from typing import Any

from feedline.errors import InvalidArgumentError
from feedline_server.plan.lineage import find_shuffles, trace_columns, walk_upstream
from feedline_server.plan.node import Node, RowWiseNode


def check_alignment(node: Node[Any]) -> None:
    """Raises InvalidArgumentError if `node` is a zip or a random transform with such a fault."""
    if node.kind == "zip":
        _check_zipped_inputs(node.inputs)
    elif _is_seeded_transform(node):
        _check_transform_seed(node)


def _check_zipped_inputs(inputs: Sequence[Node[Any]]) -> None:
    """Raises if two inputs use the same random numbers by default, or if skipped rows could misalign them."""
    for first_input, second_input in permutations(inputs, 2):
        if find_shuffles(first_input) == find_shuffles(second_input):
            for node in _sort_by_index({*walk_upstream(first_input)} - {*walk_upstream(second_input)}):
                if _may_skip_rows(node):
                    raise InvalidArgumentError(
                        f"{node.label} may skip rows of one input only, which would pair every later row with the "
                        "wrong one; skip after the zip, or let that node fail on such rows"
                    )
    random_nodes = [{*find_shuffles(node), *_find_random_transforms(node)} for node in inputs]
    for first_nodes, second_nodes in combinations(random_nodes, 2):
        for pair in product(_sort_by_index(first_nodes - second_nodes), _sort_by_index(second_nodes - first_nodes)):
            _require_explicit_seeds(*pair)


def _check_transform_seed(node: Node[Any]) -> None:
    """Checks a random transform against the upstream random transforms of the same rows."""
    are_aligned, earlier = True, node.input
    while True:
        are_aligned &= isinstance(earlier, RowWiseNode) and not _may_skip_rows(earlier)
        if _is_seeded_transform(earlier) and _have_same_seed(earlier, node):
            if are_aligned:
                _require_explicit_seeds(earlier, node)
            elif node.kind == "decode_image" and not _have_same_image(earlier, node):
                raise InvalidArgumentError(
                    f"it has the seed of {earlier.label}, but rows are dropped or reordered between the two, so a pair "
                    "of images would be cropped and flipped differently. To keep pairs aligned, filter and shuffle "
                    "before both, and give on_error='skip' only to the last. For independent crops, change a seed"
                )
        if earlier.arity != 1:
            return
        earlier = earlier.input


def _sort_by_index(nodes: Set[Node[Any]]) -> list[Node[Any]]:
    return sorted(nodes, key=lambda node: node.index)


def _find_random_transforms(node: Node[Any]) -> list[Node[Any]]:
    return [upstream for upstream in walk_upstream(node) if _is_seeded_transform(upstream)]


def _is_seeded_transform(node: Node[Any]) -> bool:
    """A random expression has no seed field, and its numbers are independent of those of every other one."""
    return isinstance(node, RowWiseNode) and node.is_random and node.kind != "map"


def _require_explicit_seeds(first: Node[Any], second: Node[Any]) -> None:
    if not _have_same_seed(first, second) or all(_get_seed_message(node).HasField("seed") for node in (first, second)):
        return
    if first.kind == "decode_image" and not _have_same_image(first, second):
        return  # An image and its mask should be aligned.
    raise InvalidArgumentError(
        f"{first.label} and {second.label} both have the default seed, so they would use the same random numbers; "
        "give each a seed: different seeds for independent results, or the same seed to keep them aligned"
    )


def _have_same_seed(first: Node[Any], second: Node[Any]) -> bool:
    """Whether both nodes derive their random numbers from the same key."""
    first_key, second_key = (
        (node.kind if node.inputs else "parts", getattr(node.spec, "function", ""), _get_seed_message(node).seed)
        for node in (first, second)
    )
    return first_key == second_key


def _have_same_image(first: Any, second: Any) -> bool:
    """Whether two decode_image nodes read the same column, or a copy of it under another name."""
    first_columns, second_columns = (
        {
            (writer.digest, name)
            for writer, names in trace_columns(node.input, node.read_columns)
            for name in names
            if not writer.inputs
            or (
                isinstance(writer, RowWiseNode)
                and writer.kind not in ("map", "rename")
                and name in writer.written_columns
            )
        }
        for node in (first, second)
    )
    return first_columns <= second_columns or second_columns <= first_columns


def _get_seed_message(node: Node[Any]) -> Any:
    return node.spec if node.inputs else node.spec.options


def _may_skip_rows(node: Node[Any]) -> bool:
    options = getattr(node.spec, "options", node.spec)
    return "skip" in (getattr(options, "on_error", ""), getattr(options, "on_missing_row", ""))
