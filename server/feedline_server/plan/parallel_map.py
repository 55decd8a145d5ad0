"""The base class of row-wise nodes whose work is distributed over threads, processes or machines."""

from abc import abstractmethod

from google.protobuf.message import Message

from feedline_server.columnar.block import Block
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, is_in_time_slice
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode
from feedline_server.plan.row_location import RowLocatingCursor
from feedline_server.runtime.stage_executor import Stage, StageHandle


class ParallelMapNode[S: Message](RowWiseNode[S]):
    is_expensive = True
    #: Whether the stage must run outside the server process, for example because it holds the GIL.
    needs_processes = False

    @abstractmethod
    def plan_stage(self, context: PlanContext) -> tuple[Stage, PlanProperties]:
        """Like `plan`, but also returns the picklable stage that computes a block."""

    def plan(self, context: PlanContext) -> PlanProperties:
        stage, properties = self.plan_stage(context)
        environment = context.environment
        self._stage_handle = StageHandle(stage)
        self._executor = environment.isolated_executor if self.needs_processes else environment.executor
        return properties

    def open_all_rows(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return RowLocatingCursor(self, super().open_all_rows(context, epoch, state), context, epoch)

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        parallelize = is_in_time_slice() or not self.is_indexed
        return self._executor.run_stage(self._stage_handle, block, indices, epoch, parallelize=parallelize)
