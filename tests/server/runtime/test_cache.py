"""The memory caches, the memory pool and single-flight loading."""

import threading

import numpy as np
import pytest

import feedline as fl
from feedline_server.common.settings import Settings
from feedline_server.runtime import cache as cache_module
from feedline_server.runtime.cache import Cache
from feedline_server.runtime.memory_pool import MemoryPool
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.task_context import TaskCancelledError, TaskGroup

VALUE = np.zeros(100, np.uint8)


def fill_cache(cache, keys):
    for key in keys:
        cache.put(key, VALUE)


def test_least_recently_used_entry_is_evicted():
    fill_cache(cache := Cache(200), "ab")
    cache.find("a")
    cache.put("c", VALUE)
    assert [key for key in "abc" if cache.find(key) is not None] == ["a", "c"]


@pytest.mark.parametrize("first_error", [None, KeyError, TaskCancelledError])
def test_concurrent_misses_share_one_load_unless_its_stream_closed(first_error):
    cache, pool, gate, calls = Cache(1000), TaskPool("test", 2), threading.Event(), []

    def load():
        calls.append(len(calls))
        gate.wait(60)
        if first_error and len(calls) == 1:
            raise first_error
        return VALUE

    tasks = [pool.submit(cache.get_or_load, "key", load) for _ in range(8)]
    assert pool.submit(int).wait(60)  # It gets a slot only once all other tasks are waiting for the load.
    gate.set()
    failure_count = sum(task.exception(60) is not None for task in tasks)
    assert (len(calls), failure_count) == {None: (1, 0), KeyError: (1, 8), TaskCancelledError: (2, 1)}[first_error]


def test_entry_is_released_with_last_dataset_that_used_it():
    cache = Cache(1000)
    with TaskGroup("first").activate():
        fill_cache(cache, ["private", "shared"])
    with TaskGroup("second").activate():
        cache.find("shared")
    cache.release_dataset("first")
    assert (cache.find("private"), cache.nbytes) == (None, 100)
    cache.release_dataset("second")
    assert cache.nbytes == 0


def test_reservation_reclaims_memory_that_cache_borrowed():
    pool = MemoryPool(Settings(max_memory=1000))
    fill_cache(cache := Cache(200, pool, can_borrow=True), range(20))
    assert pool.cached_bytes == 700
    (reservation := pool.reserve("its window")).resize(1000)
    assert (cache.nbytes, pool.reserved_bytes) == (200, 1000)
    with pytest.raises(fl.ResourceExhaustedError, match=r"its keys would bring .*--max-memory"):
        pool.reserve("its keys").resize(1)
    del reservation
    assert pool.reserved_bytes == 0


def test_cache_borrows_nothing_for_stale_entries(monkeypatch):
    monkeypatch.setattr(cache_module, "_BORROW_TIMEOUT_SECONDS", 0)
    fill_cache(cache := Cache(200, MemoryPool(Settings(max_memory=1000)), can_borrow=True), range(20))
    assert cache.nbytes == 200
