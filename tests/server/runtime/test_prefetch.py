"""The order and the limits of an OrderedPrefetcher."""

import threading

import pytest

from feedline_server.runtime.prefetch import OrderedPrefetcher
from feedline_server.runtime.scheduler import TaskPool


def test_results_keep_submission_order_when_tasks_finish_in_reverse():
    prefetcher, second_has_run = OrderedPrefetcher(TaskPool("test", 2), 3), threading.Event()
    prefetcher.submit(lambda: second_has_run.wait(60) and "first")
    prefetcher.submit(lambda: second_has_run.set() or "second")
    prefetcher.submit_first(str, "inserted")
    assert [prefetcher.pop_result() for _ in range(3)] == ["inserted", "first", "second"]


@pytest.mark.parametrize(
    ("max_tasks", "task_bytes", "expected_count"), [(0, 0, 1), (4, 0, 4), (4, 50, 2), (4, 1000, 1)]
)
def test_map_reads_ahead_within_task_and_byte_limits(max_tasks, task_bytes, expected_count):
    prefetcher, items = OrderedPrefetcher(TaskPool("test", 2), max_tasks, max_bytes=100), iter(range(10))
    prefetcher.task_bytes = task_bytes
    assert next(prefetcher.map_items(str, items)) == "0"
    assert next(items) == expected_count


def test_map_yields_earlier_results_before_error_of_items():
    def generate_items():
        yield from range(2)
        raise KeyError

    results = OrderedPrefetcher(TaskPool("test", 2), 8).map_items(str, generate_items())
    assert [next(results), next(results)] == ["0", "1"]
    with pytest.raises(KeyError):
        next(results)


def test_dropping_prefetcher_cancels_unstarted_tasks():
    pool, gate = TaskPool("test", 1), threading.Event()
    pool.submit(gate.wait, 60)
    prefetcher = OrderedPrefetcher(pool, 2)
    prefetcher.submit(int)
    task = prefetcher.peek_task()
    del prefetcher
    gate.set()
    assert task.cancelled()
