"""Runs stages in worker processes on this machine."""

from weakref import WeakKeyDictionary

from feedline_server.columnar.block import Block
from feedline_server.common import logs
from feedline_server.runtime.process import tune_allocator
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.stage_executor import StageHandle, StageInput, ThreadExecutor
from feedline_server.runtime.watchdog import WatchedCall
from feedline_server.workers import tasks
from feedline_server.workers.pool import WorkerPool
from feedline_server.workers.task_loop import serve_tasks


class ProcessExecutor(ThreadExecutor):
    def __init__(self, pool: TaskPool) -> None:
        super().__init__(pool)
        self._serialized_stages: WeakKeyDictionary[StageHandle, tuple[str, bytes]] = WeakKeyDictionary()
        self._workers = WorkerPool(__name__, pool.slot_count)

    def process_input(self, handle: StageHandle, stage_input: StageInput) -> Block:
        if handle not in self._serialized_stages:
            self._serialized_stages[handle] = tasks.serialize_stage(handle.stage)
        with WatchedCall(handle.description, stage_input.indices) as call:
            result = self._workers.run_task(
                *self._serialized_stages[handle], tasks.serialize(stage_input), stage_input.indices, call.poll
            )
        return tasks.deserialize_result(result).block

    def close(self) -> None:
        self._workers.close()


if __name__ == "__main__":
    tune_allocator()
    logs.configure_from_environment()
    serve_tasks(tasks.run_task)
