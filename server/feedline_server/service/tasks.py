"""Sets of asyncio tasks. The event loop holds only weak references to its tasks."""

import asyncio
from collections.abc import Coroutine
from typing import Any


def start_task(coroutine: Coroutine[Any, Any, None], *task_sets: set[asyncio.Task[None]]) -> None:
    """Starts a task, which is a member of each of `task_sets` until it is done."""
    task = asyncio.create_task(coroutine)
    for task_set in task_sets:
        task_set.add(task)
        task.add_done_callback(task_set.discard)


async def wait_for_tasks(tasks: set[asyncio.Task[Any]], timeout_seconds: float | None = None) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=timeout_seconds)


async def wait_for_other_tasks() -> None:
    """Gives the loop's other tasks a second to finish. Call it before the loop closes."""
    await wait_for_tasks({task for task in asyncio.all_tasks() if task is not asyncio.current_task()}, 1)


async def cancel_tasks(tasks: set[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await wait_for_tasks(tasks)
