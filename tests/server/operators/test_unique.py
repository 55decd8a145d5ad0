"""The log of seen keys, and the limits on memory."""

import time
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline_server.operators.unique import key_writer
from feedline_server.sources.arrays import FromArrays
from support.in_process import InProcessServer
from support.values import flatten_batches

IDS = np.random.default_rng(0).integers(0, 2**62, 150_000)[np.random.default_rng(1).integers(0, 150_000, 300_000)]
EXPECTED = list(dict.fromkeys(IDS.tolist()))
KEYS = {"integers": IDS, "strings": IDS.astype(str)}


@pytest.fixture(autouse=True)
def disable_backlog(monkeypatch):
    """A stream drops its backlog of entries when it ends, so with a backlog the log's size depends on timing."""
    monkeypatch.setattr(key_writer, "_MAX_BACKLOG_SIZE", 0)


@pytest.fixture
def rows_read(monkeypatch):
    counts, take = [], FromArrays.take
    monkeypatch.setattr(
        FromArrays, "take", lambda self, rows, epoch: counts.append(len(rows)) or take(self, rows, epoch)
    )
    return counts


def create_server(directory, keys="integers", **settings):
    local = InProcessServer(directory, block_bytes=200_000, **settings)
    local.create("ds", fl.from_arrays({"key": KEYS[keys], "value": IDS}).unique("key").batch(1000))
    return local


def get_log_sizes(local):
    return {key: size for key, size in local.store.list_sizes("data/").items() if "/keys/" in key}


def read_state_near_end(local):
    stream = local.stream("ds")
    list(islice(stream, 120))
    state = stream.state_dict()
    list(stream)
    return state


@pytest.mark.parametrize("keys", KEYS)
def test_resume_loads_keys_and_without_them_reads_input_again(tmp_path, rows_read, keys):
    state = read_state_near_end(local := create_server(tmp_path, keys))
    for server, min_rows, max_rows in ((local, 50_000, 110_000), (create_server(tmp_path, keys), 300_000, 300_000)):
        rows_read.clear()
        assert flatten_batches(server.stream("ds", state=state)) == EXPECTED[120_000:]
        assert min_rows <= sum(rows_read) <= max_rows


def test_slow_store_gets_small_entries_that_resume_can_use(tmp_path, rows_read, monkeypatch):
    local = create_server(tmp_path)
    monkeypatch.setattr(key_writer, "_MAX_BACKLOG_SIZE", 4)
    put = local.store.put
    monkeypatch.setattr(local.store, "put", lambda *arguments: time.sleep(0.02) or put(*arguments))
    state = read_state_near_end(local)
    assert max(get_log_sizes(local).values()) < 200_000
    rows_read.clear()
    assert flatten_batches(local.stream("ds", state=state)) == EXPECTED[120_000:]
    assert sum(rows_read) < len(IDS)


def test_key_is_stored_once_and_deleted_with_its_dataset(tmp_path):
    local = create_server(tmp_path)
    for start in (0, 0, 50):
        list(local.stream("ds", start=start))
    assert 7 < sum(get_log_sizes(local).values()) / len(EXPECTED) < 8.1
    local.dataset_manager.delete("ds")
    assert local.store.list_sizes("data/") == {}


@pytest.mark.parametrize("replacement", [b"", b"junk", None])
def test_resume_from_corrupt_log_returns_same_rows(tmp_path, replacement):
    state = read_state_near_end(local := create_server(tmp_path))
    key = sorted(get_log_sizes(local))[3]
    value, tag = local.store.get(key)
    local.store.put(
        key, value[:999] + bytes([value[999] ^ 1]) + value[1000:] if replacement is None else replacement, tag
    )
    assert flatten_batches(local.stream("ds", state=state)) == EXPECTED[120_000:]


def test_logs_of_all_epochs_stay_within_max_key_log_bytes(tmp_path):
    local = InProcessServer(tmp_path, block_bytes=50_000, max_key_log_bytes=1_000_000)
    local.create("ds", fl.range(200_000).shuffle().unique().batch(1000))
    for epoch in range(3):
        assert len(flatten_batches(local.stream("ds", epoch=epoch))) == 200_000
        assert 800_000 < sum(get_log_sizes(local).values()) <= 1_000_000


def test_too_many_keys_name_node_and_flag(start_server):
    with start_server("--max-unique-bytes=4MiB", "--max-memory=6MiB").client() as client:
        client.create("ds", fl.range(10**9).unique().batch(1000))
        with pytest.raises(fl.ResourceExhaustedError, match=r"node 1 \(unique\).*--max-unique-bytes"):
            list(client.stream("ds"))
        client.create("fits", fl.range(50_000).unique().batch(1000))
        for _ in range(5):  # An ended stream's memory is released.
            assert len(list(client.stream("fits"))) == 50
        client.create("wide", fl.range(9).unique().concatenate(fl.range(10**9)).shuffle(window=10**9))
        with pytest.raises(fl.ResourceExhaustedError, match=r"node 4 \(shuffle\).*--max-memory"):
            list(client.stream("wide"))


def test_stream_of_deleted_dataset_stores_no_keys(tmp_path):
    local = InProcessServer(tmp_path, block_bytes=4096)
    local.create("ds", fl.range(20_000).unique().batch(100))
    stream = local.stream("ds")
    next(stream)
    local.dataset_manager.delete("ds")
    assert len([*stream]) == 199
    assert local.store.list_sizes("data/") == {}
