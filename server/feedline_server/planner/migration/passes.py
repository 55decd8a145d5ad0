"""A repeat whose passes ran under different generations."""

from bisect import bisect_right
from collections.abc import Set
from itertools import groupby
from typing import Any

import numpy as np

from feedline._wire.info import INFINITE, UNKNOWN, Cardinality
from feedline.v1.migration_pb2 import NodeHistory
from feedline_server.columnar.block import Block, gather_from_chunks, gather_from_sources
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.concatenate import conform_cursor
from feedline_server.operators.repeat import Repeat
from feedline_server.plan.memo import Memo
from feedline_server.plan.node import Node
from feedline_server.planner.migration.history import Generations


def list_pass_generations(node: Repeat, history: NodeHistory, generations: Generations) -> dict[int, Generations]:
    """Returns the generations of the repeat's passes, by the first of each run of passes that have the same ones."""
    runs, first = {0: Generations(generations.first, generations.first)}, generations.first
    cuts = generations.select_cuts(history)
    for pass_index, pass_cuts in groupby(cuts, lambda cut: cut.pass_index):
        last = max(cut.generation for cut in pass_cuts)
        runs[pass_index] = Generations(first, generations.last if last == cuts[-1].generation else last)
        runs[pass_index + 1], first = Generations(last, last), last
    return {index: run for index, run in runs.items() if node.count is None or index < max(node.count, 1)}


class MigratedRepeat(Repeat):
    """It has one input for each run of passes. Its cursor state is that of a Repeat."""

    arity = None

    def __init__(self, node: Repeat, inputs_by_first_pass: dict[int, Node[Any]]) -> None:
        super().__init__(node.spec, [*inputs_by_first_pass.values()], node.label, node.index)
        self.count, self._first_passes = node.count, [*inputs_by_first_pass]
        self.pass_length = Memo(self.inputs[-1].length if self.is_indexed else None)
        #: If the node is indexed: the first row of each run that can be reached.
        self.run_starts = [0]
        sequential_cardinality = INFINITE if node.cardinality is INFINITE else UNKNOWN
        cardinality = self._locate_runs() if self.is_indexed else sequential_cardinality
        self.properties = self.properties.replace(schema=node.schema, cardinality=cardinality)

    def _locate_runs(self) -> Cardinality:
        """Sets `run_starts`, and returns the cardinality."""
        stop_passes = [*self._first_passes[1:], self.count]
        for node, first_pass, stop_pass in zip(self.inputs, self._first_passes, stop_passes, strict=True):
            if node.length == 0:
                return self.run_starts[-1]
            if node.length is None or stop_pass is None:
                return INFINITE
            self.run_starts.append(min(self.run_starts[-1] + (stop_pass - first_pass) * node.length, MAX_INDEX))
        return self.run_starts.pop()

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return any(node.depends_on_epoch(columns) for node in self.inputs)

    def get_period(self, columns: Set[str]) -> int | None:
        return (period := super().get_period(columns)) and period + self.run_starts[-1]

    def record_pass_length(self, pass_index: int, row_count: int) -> None:
        """Only the passes of the last run have all future rows."""
        if pass_index >= self._first_passes[-1]:
            super().record_pass_length(pass_index, row_count)

    def get_pass_input(self, pass_index: int) -> Node[Any]:
        return self.inputs[bisect_right(self._first_passes, pass_index) - 1]

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return _IndexedCursor(self, context, epoch) if self.is_indexed else super().open(context, epoch, state)

    def open_pass(self, context: ExecutionContext, epoch: int, pass_index: int, state: bytes = b"") -> Cursor:
        cursor = super().open_pass(context, epoch, pass_index, state)
        return conform_cursor(cursor, self.get_pass_input(pass_index).schema, self)

    def get_run(self, run_index: int) -> tuple[int, int]:
        """Returns the first pass of a run of an indexed node, and the length of each of its passes."""
        length = self.inputs[run_index].length
        return self._first_passes[run_index], MAX_INDEX if length is None else min(length, MAX_INDEX)

    def _find_indexed_pass(self, row: int) -> tuple[int, int]:
        run_index = bisect_right(self.run_starts, row) - 1
        (first_pass, pass_length), start = self.get_run(run_index), self.run_starts[run_index]
        pass_index = first_pass + ((row - start) // pass_length if pass_length else 0)
        pass_index = pass_index if self.count is None else min(pass_index, self.count - 1)
        return pass_index, start + (pass_index - first_pass) * pass_length


class _IndexedCursor(Cursor):
    def __init__(self, node: MigratedRepeat, context: ExecutionContext, epoch: int) -> None:
        super().__init__(node.label)
        self._node, self._context, self._epoch, self._length = node, context, epoch, node.length
        self._run_starts = np.array(node.run_starts)

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        return gather_from_chunks(self._run_starts, indices, self._take_from_run)

    def _take_from_run(self, run_index: int, indices: Int64Array) -> Block:
        node, (first_pass, pass_length) = self._node, self._node.get_run(run_index)

        def take_from_pass(pass_offset: int, rows: Int64Array) -> Block:
            return node.open_pass(self._context, self._epoch, first_pass + pass_offset).take(rows)

        if not node.inputs[run_index].properties.epoch_dependent:
            return take_from_pass(0, indices % pass_length)
        return gather_from_sources(*np.divmod(indices, pass_length), take_from_pass)
