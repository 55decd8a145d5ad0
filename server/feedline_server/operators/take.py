"""The take operator."""

import numpy as np

from feedline._wire.info import INFINITE
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import Block
from feedline_server.common.validation import require_at_least
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, StridedCursor, pack_state, unpack_state
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.slice_node import SliceNode
from feedline_server.plan.context import PlanContext


class Take(SliceNode[operators_pb2.Take]):
    kind = "take"
    is_declared_infinite = False

    def plan(self, context: PlanContext) -> PlanProperties:
        count, cardinality = self.spec.count, self.cardinality
        require_at_least(0, "count", count)
        if cardinality is INFINITE or count == 0:
            cardinality = count
        elif isinstance(cardinality, int):
            cardinality = min(cardinality, count)
        return self.properties.replace(cardinality=cardinality)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        if self.is_indexed:
            return StridedCursor(self.label, self.input.open(context, epoch, b""), max_rows=self.spec.count)
        (is_complete,), (input_state,) = unpack_state(state, 1, 1)
        source = None if is_complete or not self.spec.count else self.input.open(context, epoch, input_state)
        return _SequentialCursor(self, source)


class _SequentialCursor(Cursor):
    """The length is known to be `count` only after row `count - 1` has been read. `source` is None from then on."""

    def __init__(self, node: Take, source: Cursor | None) -> None:
        super().__init__(node.label)
        self._count, self._source = node.spec.count, source

    @property
    def length(self) -> int | None:
        if self._source is None:
            return self._count
        return None if self._source.length is None else min(self._source.length, self._count)

    def save_state(self) -> bytes:
        return pack_state([1]) if self._source is None else pack_state([0], [self._source.save_state()])

    def fetch_rows(self, indices: Int64Array) -> Block:
        assert self._source is not None
        last_index = self._count - 1
        in_range_count = int(np.searchsorted(indices, self._count))
        requested = indices[:in_range_count]
        if in_range_count < len(indices) and last_index not in requested[-1:]:
            requested = np.append(requested, last_index)
        block = self._source.take(requested)
        if block.row_count and requested[block.row_count - 1] == last_index:
            self._source = None
        return block.slice(0, min(block.row_count, in_range_count))
