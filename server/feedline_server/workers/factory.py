"""Chooses the stage executors from the settings."""

from feedline_server.common.settings import Settings
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.stage_executor import StageExecutor, ThreadExecutor
from feedline_server.workers.cluster import RayExecutor
from feedline_server.workers.processes import ProcessExecutor


def create_executors(settings: Settings, pool: TaskPool) -> tuple[StageExecutor, StageExecutor]:
    """Returns the default executor, and the executor for stages that must run outside the server's process."""
    if settings.executor:
        executor = RayExecutor(settings.executor, pool)
        return executor, executor
    return ThreadExecutor(pool), ProcessExecutor(pool)
