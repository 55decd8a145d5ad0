"""Global shuffles of files that are decoded into the disk cache."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.runtime import disk_cache
from support.in_process import InProcessServer
from support.values import flatten_batches

ROW_COUNT = 20_000
TIMEOUT_SECONDS = 30


@pytest.fixture
def small_server(tmp_path):
    """A server whose disk cache fits one of the files a, b and c."""
    for name in "abc":
        pq.write_table(pa.table({"value": np.arange(ROW_COUNT)}), tmp_path / name, use_dictionary=False)
    return InProcessServer(tmp_path, disk_cache_bytes=10 * ROW_COUNT, block_bytes=8000)


@pytest.fixture
def spilled_sizes(monkeypatch):
    """The size of each file that is written to the disk cache."""
    sizes, write_spill_file = [], disk_cache.write_spill_file

    def record_size(*arguments):
        sizes.append((block := write_spill_file(*arguments)).nbytes)
        return block

    monkeypatch.setattr(disk_cache, "write_spill_file", record_size)
    return sizes


def open_shuffle(local, name):
    local.create(name, fl.read_parquet(name).shuffle().repeat().batch(1000))
    return local.stream(name)


def test_whole_shuffle_larger_than_the_cache_is_rejected(small_server):
    dataset = fl.read_parquet(["a", "b"])
    with pytest.raises(fl.InvalidArgumentError, match=r"node 1 \(shuffle\).*--disk-cache-bytes.*window="):
        small_server.describe(dataset.shuffle())
    assert small_server.describe(dataset.shuffle(window=1000)).cardinality == 2 * ROW_COUNT


def test_two_shuffles_that_fit_only_separately_are_each_written_once(small_server, spilled_sizes):
    first, second = open_shuffle(small_server, "a"), open_shuffle(small_server, "b")
    for _ in range(3):
        pairs = [*islice(zip(first, second, strict=True), ROW_COUNT // 1000)]
        assert all(sorted(flatten_batches(batches)) == [*range(ROW_COUNT)] for batches in zip(*pairs, strict=True))
    assert spilled_sizes == [8 * ROW_COUNT] * 2


def test_third_shuffle_is_rejected_without_harming_the_open_ones(small_server, spilled_sizes):
    streams = [open_shuffle(small_server, name) for name in "ab"]
    with pytest.raises(fl.ResourceExhaustedError, match="--disk-cache-bytes"):
        open_shuffle(small_server, "c")
    assert [len(flatten_batches(islice(stream, 30))) for stream in streams] == [30_000] * 2
    assert len(spilled_sizes) == 2


def test_deleted_dataset_leaves_the_disk_cache(small_server):
    cache = small_server.dataset_manager.environment.disk_cache
    small_server.create("a", fl.read_parquet("a").shuffle().batch(1000))
    assert len([*small_server.stream("a")]) == 20
    assert cache.nbytes == 8 * ROW_COUNT
    small_server.dataset_manager.delete("a")
    gc.collect()
    assert cache.nbytes == 0


def test_cache_fill_delays_only_the_streams_that_need_it(small_server, monkeypatch, spilled_sizes):
    has_started, may_finish, write_spill_file = threading.Event(), threading.Event(), disk_cache.write_spill_file

    def block_first_fill(*arguments):
        if not has_started.is_set():
            has_started.set()
            assert may_finish.wait(TIMEOUT_SECONDS)
        return write_spill_file(*arguments)

    monkeypatch.setattr(disk_cache, "write_spill_file", block_first_fill)
    small_server.create("a", fl.read_parquet("a").shuffle().batch(100))
    with ThreadPoolExecutor(16) as pool:
        ranks = [pool.submit(small_server.stream, "a", rank=rank, world_size=16, tail="uneven") for rank in range(16)]
        try:
            assert has_started.wait(TIMEOUT_SECONDS)
            for dataset in (fl.read_parquet("a"), fl.read_parquet("b").shuffle()):
                assert len(flatten_batches(small_server.read_elements(dataset.batch(1000)))) == ROW_COUNT
            assert not any(rank.done() for rank in ranks)
        finally:
            may_finish.set()
        assert all(len(next(rank.result())["value"]) == 100 for rank in ranks)
    assert len(spilled_sizes) == 2
