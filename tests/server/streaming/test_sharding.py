"""Ranks and tails through a real server. test_resume.py checks them for random graphs."""

from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline_server.operators.unique import operator
from support.in_process import InProcessServer
from support.values import flatten_batches, get_column

GRAPHS = {
    "indexed": fl.range(5000).shuffle(),
    "sequential": fl.range(3000).repeat(2).concatenate(fl.range(5000)).unique().shuffle(window=700),
}


def open_ranks(client, world_size, **options):
    return [client.stream("ds", rank=rank, world_size=world_size, **options) for rank in range(world_size)]


@pytest.mark.parametrize("graph", GRAPHS)
def test_resume_on_other_world_sizes_keeps_global_order(client, graph):
    client.create("unsharded", GRAPHS[graph])
    values = []
    for world_size, batch_size, step_count in ((4, 16, 20), (3, 25, 20), (1, 7, None)):
        client.create("ds", GRAPHS[graph].batch(batch_size), replace=True)
        ranks = open_ranks(client, world_size, consumer="job", tail="uneven")
        for step in islice(zip(*ranks, strict=True), step_count):
            values += flatten_batches(step)
        assert len({rank.state_dict()["row"] for rank in ranks}) == 1
        ranks[0].commit()
        for rank in ranks:
            rank.close()
    assert values == get_column(client.stream("unsharded"))


@pytest.mark.parametrize("rows", [fl.range(10), fl.range(10).unique()])
def test_padding_completes_last_step_with_first_rows(client, rows):
    client.create("ds", rows.batch(2))
    ranks = [list(rank) for rank in open_ranks(client, 4, tail="pad")]
    assert [flatten_batches(rank) for rank in ranks] == [[0, 1, 8, 9], [2, 3, 0, 1], [4, 5, 2, 3], [6, 7, 4, 5]]
    assert [flatten_batches(rank, "_valid") for rank in ranks] == [[True] * 4] + [[True, True, False, False]] * 3


@pytest.mark.parametrize("rows", [fl.range(1), fl.range(1).unique()])
@pytest.mark.parametrize(
    ("tail", "expected_counts"), [("pad", [1, 1, 1, 1]), ("drop", [0, 0, 0, 0]), ("uneven", [1, 0, 0, 0])]
)
def test_stream_with_fewer_batches_than_ranks_ends(client, rows, tail, expected_counts):
    client.create("ds", rows.batch(2))
    assert [len(list(rank)) for rank in open_ranks(client, 4, tail=tail)] == expected_counts


def test_padding_without_batch_marks_each_element(client):
    client.create("ds", fl.range(3))
    elements = list(client.stream("ds", rank=1, world_size=2, tail="pad"))
    assert (get_column(elements), get_column(elements, "_valid")) == ([1, 0], [True, False])


def test_tail_is_required_only_if_last_step_can_be_incomplete(client):
    for dataset in (fl.range(8), fl.range(3).repeat(), fl.range(3).unique().repeat(), fl.range(15).batch(2)):
        client.create("ds", dataset, replace=True)
        assert next(client.stream("ds", rank=3, world_size=4))
    for dataset in (fl.range(9), fl.range(8).unique()):
        client.create("ds", dataset, replace=True)
        with pytest.raises(fl.InvalidArgumentError, match=r"tail='pad'.*tail='drop' or tail='uneven'"):
            client.stream("ds", world_size=4)


@pytest.mark.parametrize("options", [{"rank": 4, "world_size": 4}, {"rank": -1}, {"world_size": 0}, {"tail": "fill"}])
def test_invalid_shard_option_is_named(client, options):
    client.create("ds", fl.range(8))
    with pytest.raises(fl.InvalidArgumentError, match=next(iter(options))):
        client.stream("ds", **options)


def test_readers_of_one_rank_get_identical_bytes(client):
    client.create("ds", GRAPHS["sequential"].batch(10))
    readers = [client.stream("ds", rank=1, world_size=2, tail="drop") for _ in range(3)]
    steps = list(zip(*readers, strict=True))
    assert len(steps) == 250
    assert all(len({batch["value"].tobytes() for batch in step}) == 1 for step in steps)


def test_stalled_or_absent_rank_blocks_no_other_and_uses_bounded_memory(start_server):
    server = start_server("--block-bytes=128KiB", "--threads=2")
    rows = fl.from_arrays({"value": np.arange(1000), "payload": np.random.default_rng(0).random((1000, 128))})
    dataset = rows.repeat(400).take(10**9).concatenate(rows.unique("value")).shuffle(window=100).batch(100)
    with server.client() as client:
        client.create("ds", dataset)
        stalled, fast = (client.stream("ds", rank=rank, world_size=3, tail="drop") for rank in (0, 1))
        initial_rss = server.process_info.memory_info().rss
        assert [min(batch) for batch in get_column(fast)] == [(100 + 300 * step) % 1000 for step in range(1336)]
        assert server.process_info.memory_info().rss < initial_rss + (100 << 20)  # The scan has returned 400 MB.
        assert [min(batch) for batch in get_column(stalled)] == [300 * step % 1000 for step in range(1336)]


def test_ranks_on_one_server_share_one_scan(tmp_path, monkeypatch):
    row_counts, encode_rows = [], operator.encode_rows

    def count_and_encode_rows(columns):
        row_counts.append(len(columns[0]))
        return encode_rows(columns)

    monkeypatch.setattr(operator, "encode_rows", count_and_encode_rows)
    local = InProcessServer(tmp_path, threads=1)
    local.create("ds", fl.range(1000).repeat(100).unique().batch(25))
    steps = zip(*open_ranks(local, 8, tail="drop"), strict=True)
    assert flatten_batches(batch for step in steps for batch in step) == list(range(1000))
    assert 100_000 <= sum(row_counts) < 200_000
