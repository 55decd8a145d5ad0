"""The select operator."""

from collections.abc import Set

from feedline.errors import InvalidArgumentError
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import Block
from feedline_server.common.validation import select_columns
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class Select(RowWiseNode[operators_pb2.Select]):
    kind = "select"

    def plan(self, context: PlanContext) -> PlanProperties:
        if not self.spec.columns:
            raise InvalidArgumentError("it names no column; name at least one")
        return self.properties.replace(schema=select_columns(self.schema, self.spec.columns))

    @property
    def written_columns(self) -> Set[str]:
        return set()

    @property
    def read_columns(self) -> Set[str]:
        return set()

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        return block.select(self.schema)
