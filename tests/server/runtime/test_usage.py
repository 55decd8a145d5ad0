"""Budgets and threads that the workers of a server share. Two tables in this process stand for two workers."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import feedline as fl
from feedline.schema import ColumnType
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn
from feedline_server.common.settings import GIB, Settings, compute_default_worker_count
from feedline_server.media import decode_memory
from feedline_server.runtime.balancing import compute_slot_limit
from feedline_server.runtime.disk_cache import DiskCache
from feedline_server.runtime.memory_pool import MemoryPool
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.usage import Resource, UsageTable, create_table_file
from feedline_server.service.transport.slots import SlotAllocator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


@pytest.fixture
def tables():
    descriptor = create_table_file(2)
    yield [UsageTable(descriptor, index) for index in range(2)]
    os.close(descriptor)


def test_one_worker_may_reserve_all_memory_until_it_releases_it_or_dies(tables):
    first, second = (MemoryPool(Settings(max_memory=1000), table) for table in tables)
    reservation, other_reservation = first.reserve("its window"), second.reserve("its window")
    reservation.resize(1000)
    with pytest.raises(fl.ResourceExhaustedError, match="1001 B, over the limit of 1000 B"):
        other_reservation.resize(1)
    del reservation
    other_reservation.resize(900)
    with pytest.raises(fl.ResourceExhaustedError):
        first.reserve("its window").resize(101)
    tables[0].clear_row(1)
    first.reserve("its window").resize(1000)


def test_decode_waits_for_decode_of_another_worker(tables, monkeypatch):
    first, second = (MemoryPool(Settings(max_memory=100), table) for table in tables)
    is_waiting = threading.Event()

    @contextmanager
    def report_wait():
        is_waiting.set()
        yield

    def get_bytes_reserved_during_decode():
        with decode_memory.reserve_decode_memory(second, 70):
            return second.reserved_bytes

    monkeypatch.setattr(decode_memory, "blocking", report_wait)
    (reservation := first.reserve("a decode")).resize(60)
    with pytest.raises(fl.ResourceExhaustedError):
        get_bytes_reserved_during_decode()
    tables[0].publish_amount(Resource.MEDIA_DECODES, lambda: 1)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(get_bytes_reserved_during_decode)
        assert is_waiting.wait(60)
        reservation.resize(0)
    assert future.result() == 70


def test_disk_cache_limits_apply_to_all_workers(tables, tmp_path):
    settings = Settings(disk_cache_bytes=8000, cache_dir=str(tmp_path))
    first, second = (DiskCache(settings, TaskPool("test", 1), table) for table in tables)

    def fill_entry(cache, key):
        block = Block(750, {"value": NumericColumn(np.arange(750))})
        return cache.get_or_fill(key, lambda: [block], {"value": ColumnType("int64")})

    pins = [first.pin("a"), first.pin("b"), second.pin("c")]
    fill_entry(first, "a"), fill_entry(first, "b")
    with pytest.raises(fl.ResourceExhaustedError, match="global shuffles of other streams"):
        fill_entry(second, "c")
    del pins[:2]
    assert first.nbytes == 6000
    fill_entry(second, "c")
    first.evict_to_capacity()
    assert (first.nbytes, second.nbytes) == (0, 6000)
    with pytest.raises(fl.ResourceExhaustedError, match="--disk-cache-bytes"):
        first.reserve("a file").resize(12_000)


def test_shared_memory_limit_applies_to_all_workers(tables):
    first, second = (SlotAllocator(Settings(shm_bytes=3 << 16), table) for table in tables)
    slot = first.allocate_slot(1, 2 << 16)
    assert slot is not None
    assert second.allocate_slot(1, 2 << 16) is None
    del slot
    assert second.allocate_slot(1, 2 << 16) is not None


@pytest.mark.parametrize(
    ("demands", "expected_counts"),
    [
        ([200, 0, 0, 0], [64, 0, 0, 0]),
        ([200, 200, 0, 0], [32, 32, 0, 0]),
        ([200, 4, 0, 0], [60, 4, 0, 0]),
        ([200, 200, 200, 200], [16, 16, 16, 16]),
    ],
)
@pytest.mark.parametrize("initial_counts", [[0, 0, 0, 0], [64, 0, 0, 0], [0, 0, 0, 64]])
def test_threads_go_to_workers_that_have_tasks(demands, expected_counts, initial_counts):
    busy_counts = [*initial_counts]
    for _ in range(5):
        for index, demand in enumerate(demands):
            other_counts = busy_counts[:index] + busy_counts[index + 1 :]
            busy_counts[index] = min(demand, compute_slot_limit(64, 4, busy_counts[index], other_counts))
    assert busy_counts == expected_counts


def test_raising_slot_limit_starts_queued_task():
    pool, release = TaskPool("test", 2, is_io=True), threading.Event()
    pool.set_slot_limit(1)
    tasks = [pool.submit(release.wait, 60) for _ in range(2)]
    assert pool.count_busy_slots() == 1
    pool.set_slot_limit(2)
    assert pool.count_busy_slots() == 2
    release.set()
    assert [task.result(60) for task in tasks] == [True, True]


@pytest.mark.parametrize(
    ("cpu_count", "memory_gib", "expected_count"), [(2, 4, 1), (31, 512, 1), (32, 64, 2), (192, 2048, 12), (64, 20, 2)]
)
def test_default_worker_count_follows_quota(cpu_count, memory_gib, expected_count):
    assert compute_default_worker_count(cpu_count, memory_gib * GIB) == expected_count


@pytest.mark.parametrize("workers", [0, -1, 100_000])
def test_invalid_worker_count_is_rejected(workers):
    with pytest.raises(fl.InvalidArgumentError, match="must be from 1 to 256"):
        _ = Settings(workers=workers).worker_count
