"""Counts each source's rows, tokens and passes at a position, by descending from the output through cursor states."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from feedline.schema import PhysicalLayout
from feedline_server.execution.complete_read import take_row
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import annotate_errors, unpack_state
from feedline_server.operators.mix.operator import Mix
from feedline_server.operators.pack.counts import PackCounts
from feedline_server.operators.pack.operator import Pack
from feedline_server.operators.pack.pass_totals import find_pack
from feedline_server.operators.repeat import Repeat, derive_pass_epoch
from feedline_server.operators.shuffle import Shuffle
from feedline_server.plan.node import Node, RowWiseNode
from feedline_server.plan.source_groups import LONE_SOURCE_KEY, find_only_source, label_source_groups
from feedline_server.plan.tracing import InputNames, SourceIdentity, SourceUse, list_named_inputs, list_sources
from feedline_server.planner.migration.row_range import RowRange
from feedline_server.streaming.provenance.combining import map_repeat
from feedline_server.streaming.provenance.inputs import get_reader_input_state, map_to_inputs
from feedline_server.streaming.provenance.packs import PackProgress, measure_pack
from feedline_server.streaming.provenance.selection import Consumed, Selection


class Tally(NamedTuple):
    source: SourceUse
    row_count: int
    token_count: int | None

    def multiply(self, factor: int) -> Tally:
        return Tally(self.source, self.row_count * factor, self.token_count and self.token_count * factor)


def sum_tallies(tallies: Iterable[Tally]) -> dict[SourceIdentity, Tally]:
    sums: dict[SourceIdentity, Tally] = {}
    for source, row_count, token_count in tallies:
        total = sums.get(source.identity, Tally(source, 0, 0))
        token_count = None if token_count is None or total.token_count is None else token_count + total.token_count
        sums[source.identity] = Tally(total.source, total.row_count + row_count, token_count)
    return sums


class ProgressCounter:
    def __init__(self, context: ExecutionContext) -> None:
        self._context = context
        self._packs: dict[tuple[Any, ...], PackProgress] = {}

    def count_rows(self, consumed: Consumed) -> list[Tally]:
        """Returns at least one tally for each reported source of the node."""
        node, names = consumed.node, consumed.names
        source = find_only_source(node, names)
        if node.stores_provenance or (source and not _regroups_rows(node)):
            return [Tally(source or SourceUse(names, node), 1, _get_tokens_per_row(node)).multiply(consumed.rows.size)]
        with annotate_errors(node.label):
            if isinstance(node, Pack):
                return self._count_documents(node, consumed)
            if isinstance(node, Repeat) and consumed.rows.size:
                pass_index, passes = map_repeat(node, consumed, self._context)
                return [*self._count_all(passes), *self._count_whole_passes(node, consumed, pass_index)]
            tallies = self._count_all(self._map_to_inputs(consumed))
            if isinstance(node, RowRange) and consumed.rows.size:
                tallies += [tally.multiply(-1) for tally in self.count_rows(consumed.for_input(Selection(node.start)))]
            return tallies

    def find_passes(self, consumed: Consumed) -> dict[SourceIdentity, tuple[int, int]]:
        """Returns, for each repeated source, its current pass and how many passes its finite repeats make together."""
        node, rows = consumed.node, Selection(consumed.rows.size)
        if not any(isinstance(upstream, Repeat) for upstream in _walk_uncached(node)):
            return {}
        consumed = consumed._replace(rows=rows)  # Only the number of rows matters, so a shuffle is ignored.
        with annotate_errors(node.label):
            if isinstance(node, Repeat):
                return self._find_repeat_passes(node, consumed)
            if isinstance(node, Shuffle):
                return self.find_passes(consumed.for_input(rows, get_reader_input_state(consumed.state)))
            passes: dict[SourceIdentity, tuple[int, int]] = {}
            for source in self._map_to_inputs(consumed):
                for identity, source_pass in self.find_passes(source).items():
                    passes[identity] = min(source_pass, passes.get(identity, source_pass))
            return passes

    def _count_all(self, inputs: Iterable[Consumed]) -> list[Tally]:
        return [tally for consumed in inputs for tally in self.count_rows(consumed)]

    def _map_to_inputs(self, consumed: Consumed) -> list[Consumed]:
        if not consumed.rows.size:
            inputs = list_named_inputs(consumed.node, consumed.names)
            return [Consumed(node, names, consumed.epoch, consumed.rows, b"") for node, names in inputs]
        if isinstance(consumed.node, Pack):
            return [self._measure_pack(consumed).documents]
        return [*map_to_inputs(consumed.node, consumed, self._context)]

    def _measure_pack(self, consumed: Consumed) -> PackProgress:
        """Counting rows and finding passes share the result, since it may take a window of documents to compute."""
        key = consumed.node, consumed.names, consumed.epoch, consumed.rows.prefix, consumed.rows.extras.tobytes()
        if key not in self._packs:
            self._packs[key] = measure_pack(consumed, self._context)
        return self._packs[key]

    def _count_documents(self, node: Pack, consumed: Consumed) -> list[Tally]:
        counts = self._measure_pack(consumed).counts if consumed.rows.size else PackCounts(b"", is_start=True)
        if tallies := _convert_pack_counts(node, consumed, counts):
            return tallies
        return [tally._replace(token_count=None) for tally in self._count_all(self._map_to_inputs(consumed))]

    def _count_whole_passes(self, node: Repeat, consumed: Consumed, pass_count: int) -> Iterator[Tally]:
        """Consecutive passes that have the same counts are counted once."""
        if pass_count and (tallies := self._get_saved_totals(node, consumed, pass_count)):
            yield from tallies
            return
        index = 0
        while index < pass_count:
            source, stop = node.get_pass_input(index), index + 1
            if not _counts_vary(source):
                stop = bisect_right(range(pass_count), False, index, key=lambda i: node.get_pass_input(i) is not source)
            whole_pass = consumed._replace(node=source, epoch=derive_pass_epoch(consumed.epoch, index))
            yield from (
                tally.multiply(stop - index) for tally in self.count_rows(whole_pass.read_to_end(self._context))
            )
            index = stop

    def _get_saved_totals(self, node: Repeat, consumed: Consumed, pass_count: int) -> list[Tally]:
        """Returns the counts of the finished passes of a pack, if the repeat's cursor state has them."""
        if not (found := find_pack(node.get_pass_input(pass_count))):
            return []
        cursor = node.open(self._context, consumed.epoch, consumed.state)
        if unpack_state(cursor.save_state(), 1, 0)[0] != [pass_count]:
            take_row(cursor, consumed.rows.prefix)
        _, (_, totals_state) = unpack_state(cursor.save_state(), 0, 2)
        return _convert_pack_counts(found[0], consumed, PackCounts(totals_state))

    def _find_repeat_passes(self, node: Repeat, consumed: Consumed) -> dict[SourceIdentity, tuple[int, int]]:
        index, (current_pass,) = map_repeat(node, consumed, self._context)
        inner_passes = self.find_passes(current_pass)
        is_complete = index + 1 == node.count and current_pass.find_length(self._context) == current_pass.rows.prefix
        passes = {}
        for source in list_sources(node, consumed.names):
            inner_index, inner_count = inner_passes.get(source.identity, (int(is_complete), 1))
            passes[source.identity] = index * inner_count + inner_index, inner_count * (node.count or 1)
        return passes


def _convert_pack_counts(node: Node[Any], consumed: Consumed, counts: PackCounts) -> list[Tally]:
    """Returns no tallies if the counts are incomplete, or if a migration has changed the key of a group."""
    _, groups = label_source_groups(node.input)
    if LONE_SOURCE_KEY in counts.totals and (first_source := _find_first_source(node.input)):
        groups[LONE_SOURCE_KEY] = first_source
    if not counts.is_complete or not counts.totals.keys() <= groups.keys():
        return []
    return [
        Tally(SourceUse(consumed.names + group.input_names, group.node), *counts.totals.get(key, (0, 0)))
        for key, group in groups.items()
    ]


def _find_first_source(node: Node[Any], names: InputNames = ()) -> SourceUse | None:
    """Returns the source that was the only one before a migration added a mix, if there can have been one."""
    if source := find_only_source(node, names):
        return source
    inputs = list_named_inputs(node, names)
    if isinstance(node, Mix):
        inputs = [inputs[index] for index in node.timeline.phases[0].input_indices]
    return _find_first_source(*inputs[0]) if len(inputs) == 1 or isinstance(node, Repeat) else None


def _walk_uncached(node: Node[Any]) -> Iterator[Node[Any]]:
    """Yields `node` and the nodes that it reads, except for caches and their inputs."""
    if not node.stores_provenance:
        yield node
        for source in node.row_inputs:
            yield from _walk_uncached(source)


def _regroups_rows(node: Node[Any]) -> bool:
    """Whether a row of `node` may be anything but one source row."""
    return any(upstream.merges_rows or upstream.kind in ("unbatch", "zip") for upstream in _walk_uncached(node))


def _get_tokens_per_row(node: Node[Any]) -> int | None:
    column_type = node.schema.get("tokens") or node.schema.get("input_ids")
    if column_type and column_type.physical_layout is PhysicalLayout.FIXED and len(column_type.dims) == 1:
        return column_type.dims[0]
    return None


def _counts_vary(node: Node[Any]) -> bool:
    """Whether the counts of all rows of `node` may depend on the epoch."""
    if not node.properties.epoch_dependent or node.stores_provenance:
        return False
    if find_only_source(node) and not _regroups_rows(node):
        return not isinstance(node.cardinality, int) and node.depends_on_epoch(set())
    if isinstance(node, Pack):
        return node.spec.drop_remainder or node.input.depends_on_epoch(node.packer.columns.keys())
    if node.kind == "mix":  # It takes the same number of rows from each input, but not the same rows.
        return any(
            not find_only_source(source) or _regroups_rows(source) or _counts_vary(source) for source in node.inputs
        )
    keeps_all_rows = (
        node.kind in ("shuffle", "concatenate", "repeat", "bucket")
        or (node.kind == "batch" and not node.spec.drop_remainder)
        or (isinstance(node, RowWiseNode) and not node.skips_rows)
    )
    return not keeps_all_rows or any(map(_counts_vary, node.row_inputs))
