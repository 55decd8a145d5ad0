"""What a pack has consumed: the totals in its cursor state, plus the packs between that state and the position."""

from typing import NamedTuple, cast

import numpy as np

from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.columnar.columns import ListColumn, get_numeric_values
from feedline_server.columnar.layout import to_list_column
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import unpack_state
from feedline_server.execution.origins import ROW
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.pack.counts import PackCounts
from feedline_server.operators.pack.operator import Pack
from feedline_server.operators.pack.padding_free import convert_segment_ids
from feedline_server.plan.source_groups import GROUP, label_source_groups
from feedline_server.plan.tracing import get_provenance_items
from feedline_server.streaming.provenance.scan_replay import InputProbe, replay_scan
from feedline_server.streaming.provenance.selection import Consumed


class PackProgress(NamedTuple):
    counts: PackCounts
    documents: Consumed


def measure_pack(consumed: Consumed, context: ExecutionContext) -> PackProgress:
    """A document counts from the first pack that has one of its segments."""
    node = cast(Pack, consumed.node)
    labeled_input, groups = label_source_groups(node.input)
    probe = InputProbe(labeled_input, group_keys=[*groups])
    replay = replay_scan(consumed, node.with_inputs([probe]), context)
    counts = PackCounts.from_scan_state(replay.chunk_state)
    (row, consumed_tokens), _ = unpack_state(replay.chunk_state, 2, 0)
    if (packs := concat_blocks([replay.prefix_rows, replay.extra_rows])).row_count:
        items = get_provenance_items(packs)
        rows, first_segments = np.unique(items[:, ROW], return_index=True)
        is_new = rows != (row if consumed_tokens else -1)
        counts.add_segments([*groups], items[:, GROUP], _get_segment_lengths(node, packs), first_segments[is_new])
    return PackProgress(counts, consumed.for_input(replay.select_input_rows(probe), probe.opening_state))


def _get_segment_lengths(node: Pack, packs: Block) -> Int64Array:
    if node.packer.spec.segments == "lengths":
        lengths = cast(ListColumn, packs.columns["segment_lengths"])
    else:
        lengths, _ = convert_segment_ids(to_list_column(packs.columns["segment_ids"], node.schema["segment_ids"]))
    return get_numeric_values(lengths.items).astype(np.int64)
