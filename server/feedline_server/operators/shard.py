"""The shard operator."""

from feedline.errors import InvalidArgumentError
from feedline.v1 import operators_pb2
from feedline_server.common.validation import require_at_least
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, StridedCursor, count_strided_rows
from feedline_server.execution.properties import PlanProperties, Volatility
from feedline_server.operators.slice_node import SliceNode
from feedline_server.plan.context import PlanContext


class Shard(SliceNode[operators_pb2.Shard]):
    kind = "shard"

    def plan(self, context: PlanContext) -> PlanProperties:
        count, index = self.spec.count, self.spec.index
        require_at_least(1, "count", count)
        if count > 1 and Volatility.DELETES in self.properties.volatility and context.is_new:
            raise InvalidArgumentError(
                "it divides a table's rows by index, so a delete between the reads of two shards would lose or repeat "
                "rows; use ranks with as_of=, split(key=), or a range of keys for each shard"
            )
        if not 0 <= index < count:
            raise InvalidArgumentError(f"index is {index}; with count {count} it must be from 0 to {count - 1}")
        if isinstance(self.cardinality, int):
            return self.properties.replace(cardinality=count_strided_rows(self.cardinality, index, count))
        return self.properties

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return StridedCursor(self.label, self.input.open(context, epoch, state), self.spec.index, self.spec.count)
