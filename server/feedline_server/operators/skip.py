"""The skip operator."""

from collections.abc import Set

from feedline.v1 import operators_pb2
from feedline_server.common.validation import require_at_least
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, StridedCursor, count_strided_rows
from feedline_server.execution.properties import PlanProperties
from feedline_server.operators.slice_node import SliceNode
from feedline_server.plan.context import PlanContext


class Skip(SliceNode[operators_pb2.Skip]):
    kind = "skip"

    def plan(self, context: PlanContext) -> PlanProperties:
        require_at_least(0, "count", self.spec.count)
        if isinstance(self.cardinality, int):
            return self.properties.replace(cardinality=count_strided_rows(self.cardinality, self.spec.count, 1))
        return self.properties

    def get_period(self, columns: Set[str]) -> int | None:
        return self.input.get_period(columns)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return StridedCursor(self.label, self.input.open(context, epoch, state), self.spec.count)
