"""In random graphs of every node kind, provenance and progress are the reference implementation's, at any state."""

import os

import pytest

import feedline as fl
from feedline._wire.state import position_to_state, state_to_position
from feedline_server.execution import cursor
from reference import OPERATORS, SOURCES, GraphGenerator
from reference.graphs import ORIGINS, strip_origins
from support.in_process import InProcessServer
from support.values import to_python

#: Graphs for each kind of node. Raise it for a longer search.
SEEDS = range(int(os.environ.get("PROVENANCE_SEEDS", "1")))
DROPPING_KINDS = {"filter", "unique", "skip", "shard", "split", "decode_image", "bigtable_lookup", "tokenize_chat"}
COMBINING_KINDS = {"mix", "concatenate", "zip", "batch", "bucket"}


def counts_each_origin(dataset):
    """Whether progress counts exactly the origins of the delivered elements."""
    kinds = {node.WhichOneof("op") for node in dataset.to_proto().nodes}
    drops_combined_rows = kinds & DROPPING_KINDS and kinds & COMBINING_KINDS
    return not drops_combined_rows and not kinds & {"pack", "unbatch", "cache"}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", sorted({*SOURCES, *OPERATORS}))
def test_provenance_and_progress_match_reference(kind, seed, local, tmp_path, request, monkeypatch):
    generator = GraphGenerator(f"provenance {kind} {seed}", local, tmp_path, request.getfixturevalue)
    generator.tracks_origins, random = True, generator.random
    monkeypatch.setattr(cursor, "TIME_SLICE_SECONDS", random.choice([0, 10]))
    graph, epoch = generator.generate_graph(kind), random.choice([0, 0, 3])
    server = InProcessServer(tmp_path, block_bytes=random.choice([1, 100, 1 << 20]), optimize=random.random() < 0.7)
    server.create("ds", graph.ds)
    expected, stream = list(graph.rows(epoch)), server.stream("ds", epoch=epoch)
    states = [stream.state_dict()]
    for row in expected:
        assert to_python(next(stream)) == strip_origins(row)
        states.append(stream.state_dict())

    for index in random.sample(range(len(expected)), min(len(expected), 6)):
        start = random.randint(0, index)
        origins = server.get_provenance("ds", index - start, state=states[start])
        assert [(origin.path, origin.row_index) for origin in origins] == expected[index][ORIGINS]
        assert random.random() < 0.7 or server.get_provenance("ds", index, epoch=epoch) == origins
    other_server = InProcessServer(tmp_path, optimize=random.random() < 0.5)
    other_server.create("ds", graph.ds)
    for index in {random.randrange(len(states)), len(expected)}:
        progress = server.get_progress("ds", states[index])
        position = state_to_position(states[index])
        position.ClearField("cursor")
        assert other_server.get_progress("ds", position_to_state(position)) == progress
        if counts_each_origin(graph.ds):
            assert sum(item.row_count for item in progress.values()) == sum(
                len(row[ORIGINS]) for row in expected[:index]
            )
    with pytest.raises(fl.InvalidArgumentError, match=f"there is no element {len(expected)}"):
        server.get_provenance("ds", len(expected), epoch=epoch)
