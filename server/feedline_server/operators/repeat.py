"""The repeat operator."""

from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np

from feedline._wire.info import INFINITE
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import Block, concat_blocks, gather_from_sources
from feedline_server.common.validation import require_at_least, require_valid_cardinality
from feedline_server.execution.chain_cursor import ChainCursor
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor
from feedline_server.execution.probing import locate_part
from feedline_server.execution.properties import PlanProperties, Volatility
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.memory import compute_min_max, is_contiguous_range
from feedline_server.kernels.random import derive_key
from feedline_server.operators.pack.pass_totals import add_pass_totals
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import get_random_access
from feedline_server.plan.memo import Memo
from feedline_server.plan.node import Node


class PassPosition(NamedTuple):
    """One pass of a repeat."""

    pass_index: int
    #: The repeat's row at which it begins.
    start: int
    #: The node that produces it, and that node's epoch and cursor state.
    input: Node[Any]
    epoch: int
    state: bytes


class Repeat(Node[operators_pb2.Repeat]):
    kind = "repeat"
    forwards_columns = True

    def plan(self, context: PlanContext) -> PlanProperties:
        self.count = self.spec.count if self.spec.HasField("count") else None
        require_at_least(0, "count", self.count or 0, ", or be left out to repeat without end")
        #: The row count of a pass, once it is known. It is used only if the input's rows are the same in every pass.
        self.pass_length = Memo(self.input.length)
        if self.count == 0 or self.cardinality == 0:
            return self.properties.replace(cardinality=0, access=get_random_access(self))
        if self.count is None:
            return self.properties.replace(cardinality=INFINITE)
        if isinstance(self.cardinality, int):
            return self.properties.replace(cardinality=require_valid_cardinality(self.cardinality * self.count))
        return self.properties

    @property
    def is_declared_infinite(self) -> bool:
        return self.count is None or (self.count > 0 and self.input.is_declared_infinite)

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return self.input.depends_on_epoch(columns)

    def get_period(self, columns: Set[str]) -> int | None:
        if self.count is not None or (pass_length := self.pass_length.value) is None:
            return self.input.get_period(columns)
        is_volatile = self.properties.volatility & (Volatility.ROWS | Volatility.VALUES)
        return None if is_volatile or self.depends_on_epoch(columns) else 2 * pass_length

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        if self.is_indexed:
            return _IndexedCursor(self, context, epoch)
        return _SequentialCursor(self, context, epoch, state)

    def open_pass(self, context: ExecutionContext, epoch: int, pass_index: int, state: bytes = b"") -> Cursor:
        return self.get_pass_input(pass_index).open(context, derive_pass_epoch(epoch, pass_index), state)

    def record_pass_length(self, pass_index: int, row_count: int) -> None:
        self.pass_length.value = row_count

    def get_pass_input(self, pass_index: int) -> Node[Any]:
        return self.input

    def locate_pass(self, context: ExecutionContext, epoch: int, state: bytes, row: int) -> PassPosition:
        """Returns the pass that contains `row`, or the last one, given a cursor state that is valid at `row`."""
        if self.is_indexed:
            (pass_index, start), input_state = self._find_indexed_pass(row), b""
        else:
            pass_index, start, input_state = locate_part(self.open(context, epoch, state), row)
        pass_epoch = derive_pass_epoch(epoch, pass_index)
        return PassPosition(pass_index, start, self.get_pass_input(pass_index), pass_epoch, input_state)

    def _find_indexed_pass(self, row: int) -> tuple[int, int]:
        """Returns the index and the first row of the pass for `locate_pass`."""
        if not (pass_length := self.input.length):
            return 0, 0
        pass_index = row // pass_length if self.count is None else min(row // pass_length, max(self.count - 1, 0))
        return pass_index, pass_index * pass_length


def derive_pass_epoch(epoch: int, pass_index: int) -> int:
    return derive_key("repeat", epoch, pass_index)


class _IndexedCursor(Cursor):
    def __init__(self, node: Repeat, context: ExecutionContext, epoch: int) -> None:
        super().__init__(node.label)
        self._node, self._context, self._epoch, self._length = node, context, epoch, node.length
        self._pass_length = MAX_INDEX if node.input.length is None else min(node.input.length, MAX_INDEX)
        self._passes_differ = node.properties.epoch_dependent

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        pass_length = self._pass_length
        first_pass, last_pass = (index // pass_length for index in compute_min_max(indices))
        if first_pass == last_pass:  # Avoids dividing every index, which is slow.
            indices = indices - first_pass * pass_length if first_pass else indices
            return self._take_from_pass(first_pass if self._passes_differ else 0, indices)
        if last_pass == first_pass + 1 and is_contiguous_range(indices):
            return concat_blocks([*map(self.fetch_rows, np.split(indices, [last_pass * pass_length - indices[0]]))])
        passes, indices = np.divmod(indices, pass_length)
        if self._passes_differ:
            return gather_from_sources(passes, indices, self._take_from_pass)
        return self._take_from_pass(0, indices)

    def _take_from_pass(self, pass_index: int, indices: Int64Array) -> Block:
        return self._node.open_pass(self._context, self._epoch, pass_index).take(indices)


class _SequentialCursor(ChainCursor):
    def __init__(self, node: Repeat, context: ExecutionContext, epoch: int, state: bytes) -> None:
        self._node, self._context, self._epoch = node, context, epoch
        super().__init__(node.label, state)

    def open_part(self, part: int, state: bytes) -> Cursor:
        return self._node.open_pass(self._context, self._epoch, part, state)

    def summarize_part(self, summary: bytes, part_index: int, final_state: bytes) -> bytes:
        return add_pass_totals(summary, part_index, self._node.get_pass_input(part_index), final_state)

    def is_last_part(self, part: int, row_count: int) -> bool:
        self._node.record_pass_length(part, row_count)
        return row_count == 0 or part + 1 == self._node.count
