"""A server plugin for caching.py. It measures the CPU time of the tasks that fill caches, on whichever thread."""

import time
from typing import Any

import feedline as fl
from feedline_server.operators.cache import filler
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.task_context import TaskGroup

_task_seconds: list[float] = []
_run_assignment = TaskPool._run_assignment


class FillGroup(TaskGroup):
    """Its tasks read, tokenize and pack the input, and encode and write the chunks."""


def run_timed_assignment(pool: TaskPool, worker: Any) -> None:
    is_fill, start_time = isinstance(worker.assignment[0].group, FillGroup), time.thread_time()
    _run_assignment(pool, worker)
    if is_fill:
        _task_seconds.append(time.thread_time() - start_time)


@fl.function(version=1, outputs={"seconds": "float64"})
def get_fill_seconds(row: dict[str, Any]) -> dict[str, float]:
    return {"seconds": sum(_task_seconds)}


filler.TaskGroup, TaskPool._run_assignment = FillGroup, run_timed_assignment
