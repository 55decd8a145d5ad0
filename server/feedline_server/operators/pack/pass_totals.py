"""The counts of a repeated pack's finished passes. The repeat keeps them in its cursor state, for get_progress."""

from typing import Any

from feedline_server.execution.cursor import unpack_state
from feedline_server.operators.pack.counts import PackCounts
from feedline_server.plan.node import Node, RowWiseNode


def find_pack(node: Node[Any], state: bytes = b"") -> tuple[Node[Any], bytes] | None:
    """Returns the pack whose rows are those of `node` in some order, and its cursor state within `state`."""
    while node.kind != "pack":
        if node.kind == "shuffle":
            _, (scan_state,) = unpack_state(state, 0, 1)
            _, (state,) = unpack_state(scan_state, 0, 1)
        elif not isinstance(node, RowWiseNode) or node.skips_rows:
            return None
        node = node.input
    return node, state


def add_pass_totals(totals_state: bytes, pass_index: int, node: Node[Any], final_state: bytes) -> bytes:
    """Adds the counts of a pass, given the cursor state of its `node` at its end. Unknown totals are empty."""
    if node.properties.volatility or (pass_index and not totals_state) or not (found := find_pack(node, final_state)):
        return b""
    (_, has_ended), (scan_state,) = unpack_state(found[1], 2, 1)
    counts, totals = PackCounts.from_scan_state(scan_state), PackCounts(totals_state, is_start=True)
    for key, (document_count, token_count) in counts.totals.items():
        totals.add_counts(key, document_count, token_count)
    return totals.save_state() if has_ended and counts.is_complete else b""
