"""The interface for running compute-intensive per-row work, and its implementation on the server's threads.

The implementations for worker processes and for Ray are in `workers/`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.prefetch import OrderedPrefetcher
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.watchdog import WatchedCall

#: Computes a block from its input rows, their indices and the epoch, each row independently. It references no node
#: and can be pickled, so that it can run in another process. It may set the attributes of a StageHandle.
type Stage = Callable[[Block, Int64Array, int], Block]


class StageHandle:
    """One node's stage. Executors use it as a weak key for what they cache about the stage."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.description: str = getattr(stage, "description", "a built-in stage")
        #: With one task each, threads are idle until the slowest has finished. More tasks cost more Python per row.
        self.tasks_per_thread: int = getattr(stage, "tasks_per_thread", 1)


class StageInput(NamedTuple):
    """The arguments of one call of a stage."""

    block: Block
    indices: Int64Array
    epoch: int


class StageExecutor(ABC):
    def __init__(self, pool: TaskPool) -> None:
        """`pool` is the scheduler's compute pool."""
        self._pool = pool

    def run_stage(self, handle: StageHandle, block: Block, indices: Int64Array, epoch: int, parallelize: bool) -> Block:
        """Applies the stage to `block`. Pass `parallelize` if the stream computes only one block at a time."""
        row_count = block.row_count
        task_count = max(min(self.count_tasks(handle, row_count, parallelize), row_count), 1)
        bounds = pairwise(row_count * index // task_count for index in range(task_count + 1))
        inputs = [StageInput(block.slice(start, stop), indices[start:stop], epoch) for start, stop in bounds]
        return concat_blocks(self.map_inputs(handle, inputs))

    def count_tasks(self, handle: StageHandle, row_count: int, parallelize: bool) -> int:
        return self._pool.slot_count if parallelize else 1

    @abstractmethod
    def map_inputs(self, handle: StageHandle, inputs: list[StageInput]) -> list[Block]:
        """Returns the outputs in order, or raises the error of the first input that fails. It must be thread-safe."""

    def close(self) -> None:  # noqa: B027
        """Releases the executor's processes or connections."""


class ThreadExecutor(StageExecutor):
    def count_tasks(self, handle: StageHandle, row_count: int, parallelize: bool) -> int:
        task_count = super().count_tasks(handle, row_count, parallelize)
        return task_count * handle.tasks_per_thread if task_count > 1 else 1

    def map_inputs(self, handle: StageHandle, inputs: list[StageInput]) -> list[Block]:
        if len(inputs) == 1:
            return [self.process_input(handle, inputs[0])]
        tasks = OrderedPrefetcher[Block](self._pool, len(inputs))
        try:
            for stage_input in inputs[1:]:
                tasks.submit(self.process_input, handle, stage_input)
            return [self.process_input(handle, inputs[0]), *(tasks.pop_result() for _ in inputs[1:])]
        finally:
            tasks.cancel_tasks()

    def process_input(self, handle: StageHandle, stage_input: StageInput) -> Block:
        with WatchedCall(handle.description, stage_input.indices) as call:
            call.watch_current_thread()
            return handle.stage(*stage_input)


def format_row_range(indices: Int64Array) -> str:
    return f"row {indices[0]}" if len(indices) == 1 else f"{len(indices)} rows from row {indices[0]} on"
