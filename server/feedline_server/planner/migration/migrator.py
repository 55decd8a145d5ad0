"""Compares two versions from the output to the sources, and records where each change takes effect."""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from feedline.v1.migration_pb2 import Cut, NodeHistory
from feedline_server.execution.cursor import MAX_INDEX
from feedline_server.execution.origins import get_relative_names
from feedline_server.execution.probing import locate_part
from feedline_server.operators.concatenate import Concatenate
from feedline_server.operators.mix.operator import Mix
from feedline_server.operators.repeat import Repeat
from feedline_server.operators.unique.operator import Unique
from feedline_server.planner.migration.checks import (
    check_columns,
    check_decoding,
    check_files,
    check_operator,
    check_volatility,
)
from feedline_server.planner.migration.files import format_list
from feedline_server.planner.migration.history import (
    Generations,
    encode_file_generations,
    extend_history,
    get_file_generations,
    get_input_history,
)
from feedline_server.planner.migration.input_rows import find_input_row, find_input_state, may_need_segment
from feedline_server.planner.migration.mix_migrator import migrate_mix
from feedline_server.planner.migration.node_pair import NodePair
from feedline_server.planner.migration.row_range import list_part_ranges
from feedline_server.sources.file_source import FileSource


def migrate_node(pair: NodePair) -> NodeHistory:
    """Returns the history of `pair.new`. It equals `pair.history` if the migration leaves nothing to record.

    Raises InexactMigrationError if a change cannot be migrated exactly.
    """
    old, new = pair.old, pair.new
    if old.cache_key == new.cache_key:
        return pair.history
    check_volatility(pair)
    if pair.history.HasField("mix") or isinstance(old, Mix) or isinstance(new, Mix):
        history = migrate_mix(pair, migrate_node)
    else:
        check_operator(pair)
        history = _select_migrator(old)(pair)
    check_columns(pair)
    return history


def _select_migrator(node: Any) -> Callable[[NodePair], NodeHistory]:
    if isinstance(node, FileSource):
        return _migrate_file_source
    migrators = {"repeat": _migrate_repeat, "concatenate": _migrate_concatenate, "cache": _migrate_cache}
    return migrators.get(node.kind, _migrate_operator)


def _migrate_file_source(pair: NodePair) -> NodeHistory:
    old_pins, new_pins = pair.old_builder.get_pins(pair.old), pair.migration.new_builder.get_pins(pair.new)
    changes = check_files(pair)
    if pair.old.is_indexed != pair.new.is_indexed:
        raise pair.create_refusal("it is indexed in only one of the versions")
    check_decoding(pair)
    if split := next((node for node in pair.consumers if node.kind == "split" and not node.spec.key), None):
        new_names = get_relative_names(new_pins)
        if get_relative_names(old_pins) != [new_names[index] for index in changes.new_indices]:
            raise pair.create_refusal(f"its files have other relative names, by which {split.label} assigns rows")
    if not changes.added:
        return pair.history
    pair.record_change(
        f"added {len(changes.added):,} of its {len(new_pins.names):,} files: {format_list(changes.added)}"
    )
    generations = np.full(len(new_pins.names), pair.migration.generation)
    generations[changes.new_indices] = get_file_generations(pair.history, len(old_pins.names))
    return NodeHistory(last_generation=pair.migration.generation, file_runs=encode_file_generations(generations))


def _migrate_operator(pair: NodePair) -> NodeHistory:
    """For a node whose cursor state has those of its inputs."""
    locate_input = functools.cache(lambda index: find_input_row(pair, sources[index]))
    required_columns = pair.old.get_required_columns(pair.columns)
    sources: list[NodePair] = [
        pair.create_input_pair(
            old,
            new,
            get_input_history(pair.history, index),
            lambda _, index=index: locate_input(index).row,  # type: ignore[misc]
            functools.partial(find_input_state, pair, index),
            columns=required_columns[index],
        )
        for index, (old, new) in enumerate(zip(pair.old.inputs, pair.new.inputs, strict=True))
    ]
    histories = [*map(migrate_node, sources)]
    if histories == [source.history for source in sources]:
        return pair.history
    if pair.old.kind in ("sample", "window"):
        raise pair.create_refusal("its input has changed, which changes the rows that it chooses from")
    if pair.old.kind == "split" and pair.old.spec.by == "position":
        raise pair.create_refusal("it splits by position, so a change of its input moves rows between the splits")
    cuts = []
    if may_need_segment(pair.old) and (input_row := locate_input(0)).segment_stop is not None:
        cuts.append(Cut(row=input_row.segment_stop, input_row=input_row.row))
    history = extend_history(pair.history, pair.migration.generation, histories, cuts)
    if isinstance(pair.old, Unique):
        _link_key_logs(pair, history)
    return history


def _link_key_logs(pair: NodePair, history: NodeHistory) -> None:
    """Lets the new node load the keys that the old one has logged. Otherwise it would replay its input."""
    context, old = pair.migration.context, pair.current
    new = pair.migration.new_builder.build_node(pair.new, history, pair.generations)
    assert isinstance(old, Unique)
    assert isinstance(new, Unique)
    new.open_key_log(context, pair.epoch).add_ancestor(old.open_key_log(context, pair.epoch), pair.row)


def _migrate_repeat(pair: NodePair) -> NodeHistory:
    node = pair.current if pair.current.is_indexed else pair.prepare_node(pair.current)
    assert isinstance(node, Repeat)
    current = node.locate_pass(pair.migration.context, pair.epoch, pair.state, pair.row)
    earlier_cuts = [cut for cut in pair.generations.select_cuts(pair.history) if cut.pass_index < current.pass_index]
    source = pair.create_input_pair(
        pair.old.input,
        pair.new.input,
        get_input_history(pair.history, 0),
        lambda _: pair.row - current.start,
        lambda: current.state,
        epoch=current.epoch,
        generations=Generations(earlier_cuts[-1].generation) if earlier_cuts else pair.generations,
        has_earlier_passes=pair.has_earlier_passes or current.pass_index > 0,
    )
    if (history := migrate_node(source)) == source.history:
        return pair.history
    return extend_history(pair.history, pair.migration.generation, [history], [Cut(pass_index=current.pass_index)])


def _migrate_cache(pair: NodePair) -> NodeHistory:
    """Only the new version's cache is read, so it must begin with the old rows."""

    def refuse_change(*_: object) -> Any:
        raise pair.create_refusal(
            "its old rows would not be the first of its new ones: added files must sort last, and only nodes that "
            "keep the order of rows, or a pack with drop_remainder=True, may come between them and the cache"
        )

    input_history = get_input_history(pair.history, 0)
    columns = pair.old.input.schema.keys()
    source = pair.create_input_pair(
        pair.old.input, pair.new.input, input_history, refuse_change, bytes, columns=columns
    )
    if (history := migrate_node(source)) == input_history:
        return pair.history
    if pair.migration.new_builder.build_node(source.new, history, Generations()).cache_key != source.new.cache_key:
        refuse_change()
    cuts = [Cut(row=pair.count_rows(MAX_INDEX))] if pair.has_earlier_passes else []
    return extend_history(pair.history, pair.migration.generation, [history], cuts)


def _migrate_concatenate(pair: NodePair) -> NodeHistory:
    old, new = pair.old, pair.new
    assert isinstance(old, Concatenate)
    assert isinstance(new, Concatenate)
    if len(old.parts) != len(new.parts):
        raise pair.create_refusal(f"it concatenates {len(new.parts)} inputs, not {len(old.parts)}")
    ranges = list_part_ranges(len(old.parts), pair.generations.select_cuts(pair.history))
    last_range_indices = {part: index for index, (part, _, _) in enumerate(ranges)}
    locate_range = functools.cache(lambda: _locate_range(pair))

    def find_row(part: int, source: NodePair) -> int:
        (current_index, start, _), index = locate_range(), last_range_indices[part]
        if index >= current_index:
            return ranges[index].start + (pair.row - start if index == current_index else 0)
        return start if current_index == 1 else source.count_rows(MAX_INDEX)

    def find_state(part: int) -> bytes:
        current_index, _, state = locate_range()
        return state if ranges[current_index].part == part else b""

    sources = [
        pair.create_input_pair(
            *nodes,
            get_input_history(pair.history, part),
            functools.partial(find_row, part),
            functools.partial(find_state, part),
        )
        for part, nodes in enumerate(zip(old.parts, new.parts, strict=True))
    ]
    histories = [*map(migrate_node, sources)]
    if not (changed_parts := [part for part, source in enumerate(sources) if histories[part] != source.history]):
        return pair.history
    row_counts = {part: sources[part].row for part in changed_parts if last_range_indices[part] < locate_range()[0]}
    cuts = [Cut(input_row_counts=row_counts)] if row_counts else []
    return extend_history(pair.history, pair.migration.generation, histories, cuts)


def _locate_range(pair: NodePair) -> tuple[int, int, bytes]:
    """As `locate_part`, for a concatenate."""
    node = pair.current
    if not node.is_indexed:
        return locate_part(pair.prepare_node(node).open(pair.migration.context, pair.epoch, pair.state), pair.row)
    assert isinstance(node, Concatenate)
    lengths = (MAX_INDEX if part.length is None else part.length for part in node.parts[:-1])
    starts = [start for start in accumulate(lengths, initial=0) if start <= pair.row]
    return len(starts) - 1, starts[-1], b""
