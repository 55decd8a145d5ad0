"""get_progress counts what the elements before a state contain."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._wire.state import position_to_state, state_to_position
from feedline.v1.store_pb2 import CursorState
from support.in_process import InProcessServer

BEST_FIT = {"mode": "best_fit", "window": 6, "on_overlong": "split"}


def mix_sources(first, second, **options):
    return fl.mix({"a": first, "b": second}, {"a": 2, "b": 1}, **options)


def pack_tokens(documents, **options):
    return documents.pack("tokens", 8, **options)


def repeat_shuffled(documents):
    return documents.shuffle().repeat()


#: Each gives a document at most once in a pass, which `count_elements` relies on.
PIPELINES = {
    "indexed mix": lambda a, b: mix_sources(*map(repeat_shuffled, (a, b))).batch(3),
    "filtered inputs": lambda a, b: mix_sources(a.filter("number % 3 > 0").repeat(), b.unique("number").repeat()),
    "window after mix": lambda a, b: mix_sources(a.filter("number > 1"), b, on_exhausted="continue").shuffle(window=5),
    "global shuffle after mix": lambda a, b: mix_sources(a, b).split({"x": 0.7, "y": 0.3})["x"].shuffle().repeat(3),
    "schedule": lambda a, b: mix_sources(a, b, schedule={5: {"a": 1, "b": 0}, 9: {"a": 1, "b": 1}}).shuffle(window=4),
    "bucket": lambda a, b: mix_sources(a, b).bucket("tokens", 3, window=7).repeat(2),
    "inner batches": lambda a, b: mix_sources(a.batch(4), b.filter("number > 0").batch(4)).shuffle(window=2).repeat(2),
    "pack then mix": lambda a, b: mix_sources(pack_tokens(repeat_shuffled(a)), pack_tokens(b.repeat(), **BEST_FIT)),
    "mix then pack": lambda a, b: pack_tokens(mix_sources(a.repeat(), b.repeat()).filter("number % 4 > 0")).batch(2),
    "mix then best fit": lambda a, b: pack_tokens(mix_sources(a, b), segments="lengths", **BEST_FIT).shuffle(window=3),
    "repeated packs": lambda a, b: mix_sources(*(pack_tokens(x.shuffle(), **BEST_FIT).repeat() for x in (a, b))),
    "repeated split packs": lambda a, b: pack_tokens(mix_sources(a.shuffle(), b)).shuffle(window=4).repeat(3).take(28),
}


def read_states(server, max_count=30):
    stream = server.stream("ds")
    elements, states = [], [stream.state_dict()]
    for element in islice(stream, max_count):
        elements.append(element)
        states.append(stream.state_dict())
    return elements, states


def remove_cursor(state):
    position = state_to_position(state)
    position.ClearField("cursor")
    return position_to_state(position)


@pytest.mark.parametrize("name", PIPELINES)
def test_counts_match_the_delivered_elements(tmp_path, corpora, name):
    server = InProcessServer(tmp_path, block_bytes=200)
    server.create("ds", PIPELINES[name](*corpora))
    elements, states = read_states(server)
    lengths = {source: pq.read_table(tmp_path / f"{source}.parquet")["tokens"].to_pylist() for source in "ab"}
    is_packed, tokens, segment_tokens, rows = "pack" in name or "fit" in name, Counter(), Counter(), Counter()
    for index, state in enumerate(states):
        if is_packed:  # A document is counted from its first segment on.
            rows = Counter()
            for (source, row), count in segment_tokens.items():
                rows[source] += -(-count // len(lengths[source][row]))
        expected = {source: (rows[source], tokens[source] if is_packed else None) for source in "ab"}
        for variant in (state, remove_cursor(state))[: 1 + (index % 4 == 0)]:
            assert {source: item[:2] for source, item in server.get_progress("ds", variant).items()} == expected
        if index == len(elements):
            break
        origins = server.get_provenance("ds", 0, state=state)
        rows.update(origin.source for origin in origins)
        for origin, length in zip(origins, get_segment_lengths(elements[index]), strict=True) if is_packed else ():
            tokens[origin.source] += length
            segment_tokens[origin.source, origin.row_index] += length


def get_segment_lengths(element):
    if "segment_lengths" in element:
        return element["segment_lengths"].tolist()
    return [length for ids in np.atleast_2d(element["segment_ids"]) for length in np.bincount(ids)[1:].tolist()]


def get_progress_at(server, dataset, start, **options):
    server.create("ds", dataset, replace=True)
    return server.get_progress("ds", server.stream("ds", start=start, **options).state_dict())


def test_epoch_is_each_sources_pass(local, corpora):
    first, second = corpora
    progress = get_progress_at(local, mix_sources(first.repeat(), second.shuffle().repeat(2).repeat()), 3 * 10**12)
    assert progress == {"a": (2 * 10**12, None, 2 * 10**12 // 23), "b": (10**12, None, 10**12 // 11)}
    filtered = first.filter("number < 5").repeat(3).shuffle(window=100)
    assert [get_progress_at(local, filtered, start)["node 0 (read_parquet)"] for start in (4, 5, 15, 99)] == [
        (4, None, 0),
        (5, None, 1),
        (15, None, 3),
        (15, None, 3),
    ]
    assert get_progress_at(local, first.batch(10), 3, epoch=4) == {"node 0 (read_parquet)": (23, None, 4)}
    packs = first.repeat().pack("tokens", 8)
    ((row_count, token_count, epoch),) = get_progress_at(local, packs, 100).values()
    assert (token_count, epoch) == (800, row_count // 23)


def test_rows_of_a_fixed_length_have_token_counts(local):
    sources = [fl.from_arrays({"tokens": np.full((5, 16), value)}) for value in range(2)]
    progress = get_progress_at(local, sources[0].concatenate(sources[1]).repeat().batch(2), 9)
    assert [*progress.values()] == [(10, 160, 1), (8, 128, 1)]


def test_unnamed_sources_with_equal_content_are_counted_separately(local, corpora):
    copies = [fl.read_parquet("a.parquet").repeat() for _ in range(2)]
    first, second = get_progress_at(local, fl.mix(copies, [1, 9]).pack("tokens", 8), 50).values()
    assert first.token_count + second.token_count == 400
    assert 0 < 5 * first.token_count < second.token_count


def test_state_without_counts_has_no_token_count(tmp_path, corpora):
    """Earlier releases saved such states."""
    server = InProcessServer(tmp_path, block_bytes=200)
    server.create("ds", corpora[0].pack("tokens", 8, **BEST_FIT))
    state = read_states(server)[1][-2]
    position = state_to_position(state)
    cursor = CursorState.FromString(position.cursor)
    scan_state = CursorState.FromString(cursor.parts[0])
    del scan_state.parts[1:]
    position.cursor = CursorState(numbers=cursor.numbers, parts=[scan_state.SerializeToString()]).SerializeToString()
    other_server = InProcessServer(tmp_path)
    other_server.create("ds", corpora[0].pack("tokens", 8, **BEST_FIT))
    ((row_count, _, _),) = server.get_progress("ds", state).values()
    assert [*other_server.get_progress("ds", position_to_state(position)).values()] == [(row_count, None, 0)]


def test_counts_continue_across_migrations(tmp_path, corpora):
    server, (first, second) = InProcessServer(tmp_path, block_bytes=200), (source.repeat() for source in corpora)
    pq.write_table(pa.table({"tokens": [[3, 3, 3]], "number": [0]}), tmp_path / "c.parquet")
    third = fl.read_parquet("c.parquet").repeat()
    state, tokens = None, Counter()
    for inputs in ({"a": first, "b": second}, {"c": third, "a": first}, {"b": second, "c": third}):
        server.create(
            "ds", pack_tokens(fl.mix(inputs, dict(zip(inputs, [1, 2], strict=True))), **BEST_FIT), replace=True
        )
        stream = server.stream("ds", state=state and server.migrate_state("ds", state))
        tokens.update(" abc"[token] for pack in islice(stream, 9) for token in pack["tokens"] if token)
        state = stream.state_dict()
        assert {source: item.token_count for source, item in server.get_progress("ds", state).items()} == tokens


def test_large_global_shuffle_of_several_sources_is_refused(local):
    with pytest.raises(fl.ResourceExhaustedError, match=r"shuffle\): .*shuffle and split each source before"):
        get_progress_at(local, fl.range(10**9).concatenate(fl.range(10)).shuffle(), 10**8)
