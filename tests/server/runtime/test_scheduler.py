"""Slots, fairness and inline execution in a task pool."""

import gc
import math
import threading
import time
import weakref
from types import SimpleNamespace

import pytest

from feedline_server.runtime import scheduler
from feedline_server.runtime.concurrent_io import map_concurrently
from feedline_server.runtime.scheduler import Scheduler, TaskLock, TaskPool, blocking
from feedline_server.runtime.task_context import TaskGroup, get_context
from support.servers import wait_until

TIMEOUT = 60


@pytest.fixture(autouse=True)
def disable_monitor(monkeypatch):
    """A task keeps its slot until it ends or blocks. Each test enables the rule that it covers."""
    monkeypatch.setattr(scheduler, "STARVATION_SECONDS", math.inf)
    monkeypatch.setattr(scheduler, "MAX_SLOT_SECONDS", math.inf)
    monkeypatch.setattr(scheduler, "MIN_CPU_FRACTION", 0)


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


def submit_in_group(pool, group, function, *arguments):
    with group.activate():
        return pool.submit(function, *arguments)


def count_running(tasks):
    return sum(task.running() for task in tasks)


def test_slots_bound_running_tasks_across_groups(gate):
    pool = TaskPool("test", 2)
    tasks = [submit_in_group(pool, TaskGroup(), gate.wait) for _ in range(6)]
    assert count_running(tasks) == 2
    gate.set()
    assert all(task.result(TIMEOUT) for task in tasks)


def test_groups_get_equal_slot_time_whatever_their_task_length(monkeypatch, gate):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=time.sleep)
    monkeypatch.setattr(scheduler, "time", clock)
    pool, durations = TaskPool("test", 1), []

    def advance_clock(seconds):
        durations.append(seconds)
        clock.now += seconds

    pool.submit(gate.wait)
    groups = {0.1: TaskGroup(), 0.01: TaskGroup()}
    tasks = [submit_in_group(pool, groups[seconds], advance_clock, seconds) for seconds in [0.1] * 50 + [0.01] * 500]
    gate.set()
    assert all(task.wait(TIMEOUT) for task in tasks)
    assert durations[:220].count(0.1) == pytest.approx(20, abs=2)


def test_waiter_runs_unstarted_task_inline(gate):
    pool = TaskPool("test", 1)
    pool.submit(gate.wait)
    assert pool.submit(threading.get_ident).result() == threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        pool.submit(divmod, 1, 0).result()


def test_cancelled_task_never_runs(gate):
    pool, calls = TaskPool("test", 1), []
    pool.submit(gate.wait)
    assert pool.submit(calls.append, "cancelled").cancel()
    last_task = pool.submit(calls.append, "last")
    gate.set()
    assert last_task.wait(TIMEOUT)
    assert calls == ["last"]


def test_blocked_task_releases_its_slot_and_waits_to_regain_it(gate):
    pool, is_unblocked = TaskPool("test", 1), threading.Event()

    def wait_without_slot():
        with blocking():
            is_unblocked.wait()

    blocked_task, busy_task = pool.submit(wait_without_slot), pool.submit(gate.wait)
    wait_until(busy_task.running)
    is_unblocked.set()
    assert not blocked_task.wait(0.1)
    gate.set()
    assert blocked_task.wait(TIMEOUT)


def test_task_waiting_for_task_lock_holds_no_slot():
    pool, lock = TaskPool("test", 1), TaskLock()

    def acquire_lock():
        with lock:
            return "acquired"

    with lock:
        waiting_task = pool.submit(acquire_lock)
        assert pool.submit(int).wait(TIMEOUT)
        assert not waiting_task.done()
    assert waiting_task.result(TIMEOUT) == "acquired"


@pytest.mark.parametrize(("rule", "value"), [("MIN_CPU_FRACTION", 0.01), ("MAX_SLOT_SECONDS", 0)])
def test_hung_group_loses_its_slots_and_starts_no_more_tasks(monkeypatch, gate, rule, value):
    monkeypatch.setattr(scheduler, rule, value)
    pool, hung_group, barrier = TaskPool("test", 2), TaskGroup(), threading.Barrier(2)
    hung_tasks = [submit_in_group(pool, hung_group, gate.wait) for _ in range(5)]
    other_tasks = [pool.submit(barrier.wait, TIMEOUT) for _ in range(2)]
    assert {task.result(TIMEOUT) for task in other_tasks} == {0, 1}
    assert count_running(hung_tasks) == 2


def test_starved_group_gets_one_extra_slot(monkeypatch, gate):
    monkeypatch.setattr(scheduler, "STARVATION_SECONDS", 0.01)
    pool, busy_group, starved_group = TaskPool("test", 2), TaskGroup(), TaskGroup()
    busy_tasks = [submit_in_group(pool, busy_group, gate.wait) for _ in range(4)]
    starved_tasks = [submit_in_group(pool, starved_group, gate.wait) for _ in range(4)]
    wait_until(starved_tasks[0].running)
    assert not starved_tasks[1].wait(0.2)
    assert (count_running(busy_tasks), count_running(starved_tasks)) == (2, 1)


def test_tasks_of_every_pool_run_in_submitting_group():
    pools = Scheduler(1)
    with TaskGroup("ds").activate():
        for pool in (pools.compute, pools.planning, pools.store, scheduler.io_pool):
            assert pool.submit(lambda: get_context().group.dataset).result(TIMEOUT) == "ds"
    pools.close()


def test_store_pool_is_independent_of_busy_pools(gate):
    pools = Scheduler(1)
    for pool in (pools.compute, pools.planning):
        tasks = [pool.submit(gate.wait) for _ in range(pool.slot_count + 1)]
        assert not tasks[-1].running()
    assert pools.store.submit(int, "7").result(TIMEOUT) == 7
    pools.close()


def test_nested_concurrent_maps_exceeding_pool_size_finish():
    def sum_range(stop):
        return sum(map_concurrently(int, range(stop)))

    assert map_concurrently(sum_range, [3] * 300) == [3] * 300


@pytest.mark.parametrize("is_inline", [False, True])
def test_failed_task_frees_its_arguments_without_garbage_collection(gate, is_inline):
    def fail(_argument):
        raise KeyError

    pool, argument = TaskPool("test", 1), threading.Event()
    reference = weakref.ref(argument)
    if is_inline:
        pool.submit(gate.wait)
    gc.disable()
    try:
        try:  # noqa: SIM105
            pool.submit(fail, argument).result()
        except KeyError:
            pass
        del argument
        wait_until(lambda: reference() is None)
    finally:
        gc.enable()


def test_idle_pool_ends_its_threads_and_restarts_them(monkeypatch):
    monkeypatch.setattr(scheduler, "_IDLE_THREAD_TIMEOUT_SECONDS", 0.01)
    pool = TaskPool("idle", 2)
    for _ in range(2):
        assert pool.submit(int, "7").result(TIMEOUT) == 7
        wait_until(lambda: not any(thread.name.startswith("idle") for thread in threading.enumerate()))
