"""The enumerate operator."""

from collections.abc import Set

from feedline.errors import InvalidArgumentError
from feedline.schema import ColumnType
from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class Enumerate(RowWiseNode[transforms_pb2.Enumerate]):
    kind = "enumerate"
    uses_position = True

    def plan(self, context: PlanContext) -> PlanProperties:
        self._column = self.spec.column or "index"
        if self._column in self.schema:
            raise InvalidArgumentError(f"there is a column {self._column!r} already; give column= another name")
        return self.properties.replace(
            schema=self.schema | {self._column: ColumnType("int64")}, row_bytes=self.row_bytes + 8
        )

    def get_canonical_spec(self) -> transforms_pb2.Enumerate:
        return transforms_pb2.Enumerate(column=self._column, start=self.spec.start)

    @property
    def written_columns(self) -> Set[str]:
        return {self._column}

    @property
    def read_columns(self) -> Set[str]:
        return set()

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        start = self.spec.start
        if (last := start + int(indices.max())) >= 2**63:
            raise InvalidArgumentError(
                f"start is {start:,}, so the count reaches {last:,}, which does not fit int64; lower start"
            )
        return block.with_columns({self._column: NumericColumn(indices + start)})
