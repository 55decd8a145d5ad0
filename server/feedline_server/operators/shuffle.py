"""The shuffle operator."""

from collections.abc import Set

import numpy as np

from feedline._wire.info import INFINITE
from feedline.errors import InvalidArgumentError
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import Block, concat_and_take
from feedline_server.common.digest import copy_without_defaults
from feedline_server.common.validation import require_at_least
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor, UnaryCursor, pack_state, unpack_state
from feedline_server.execution.properties import Access, PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.execution.window_scan import WindowScan
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key, permute_indices
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node


class Shuffle(Node[operators_pb2.Shuffle]):
    kind = "shuffle"
    forwards_columns = True
    #: For a scan, the input row from which its windows are counted. A migration may begin new windows at any row.
    first_row = 0

    def plan(self, context: PlanContext) -> PlanProperties:
        spec, properties = self.spec, self.properties
        self.needs_random_access = not spec.HasField("window")
        self.window_size = spec.window if spec.HasField("window") else self._get_whole_window_size()
        require_at_least(1, "window", self.window_size)
        self._reshuffles = spec.reshuffle or not spec.HasField("reshuffle")
        if self._reshuffles:
            properties = properties.replace(epoch_dependent=True, order_epoch_dependent=True)
        if properties.access is Access.RANDOM_PREFERS_ORDER:
            # A scan gives the same order as a permutation of indices, but reads each window sequentially.
            properties = properties.replace(access=Access.SEQUENTIAL if spec.HasField("window") else Access.RANDOM)
        return properties

    def _get_whole_window_size(self) -> int:
        if self.properties.access is Access.DEFERRED and self.cardinality is not INFINITE:
            return MAX_INDEX  # It is planned again with the input's length before it is read.
        remedy = "give window=, or shuffle earlier in the pipeline"
        if self.properties.access is Access.SEQUENTIAL:
            reason, remedy = "can only be read in order", f"{remedy}, or add cache() before the shuffle"
        elif self.length is None or self.length > MAX_INDEX:
            reason = "has no end" if self.cardinality is INFINITE else "has 2^63 elements or more"
        else:
            return max(self.length, 1)
        raise InvalidArgumentError(
            f"its input, {self.input.label}, {reason}, so it cannot be shuffled globally; {remedy}"
        )

    def get_canonical_spec(self) -> operators_pb2.Shuffle:
        return copy_without_defaults(self.spec, seed=0, reshuffle=True)

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return self.input.depends_on_epoch(columns)

    def get_period(self, columns: Set[str]) -> int | None:
        return (period := self.input.get_period(columns)) and period + 2 * self.window_size

    def get_permutation_key(self, epoch: int) -> np.uint64:
        return np.uint64(derive_key("shuffle", self.spec.seed, epoch if self._reshuffles else 0))

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return _PermutingCursor(self, self.input.open(context, epoch, b""), epoch)

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return _ShuffleScan(self, context, epoch, position, state)


class _PermutingCursor(UnaryCursor):
    def __init__(self, node: Shuffle, source: Cursor, epoch: int) -> None:
        super().__init__(node.label, source)
        self._window_size, self._key = node.window_size, node.get_permutation_key(epoch)
        self._row_count = MAX_INDEX if node.length is None else min(node.length, MAX_INDEX)

    def fetch_rows(self, indices: Int64Array) -> Block:
        return self.source.take(permute_indices(indices, self._row_count, self._window_size, self._key))


class _ShuffleScan(WindowScan):
    """Produces the order of _PermutingCursor from an input that is read one window at a time."""

    def __init__(self, node: Shuffle, context: ExecutionContext, epoch: int, position: int, state: bytes) -> None:
        if node.properties.is_migrated:  # The state may be from a seek past the end that the input had before.
            state = pack_state([position], unpack_state(state, 0, 1)[1])
        super().__init__(node.input, node.window_size, context, epoch, state)
        self._key, self._first_row = node.get_permutation_key(epoch), node.first_row
        self.position = self.window_start

    def seek_forward(self, index: int) -> None:
        self.skip_to(index, self._first_row)
        self.position = self.window_start

    def arrange_windows(self, blocks: list[Block], start: int) -> Block:
        start -= self._first_row
        stop = start + sum(block.row_count for block in blocks)
        order = permute_indices(np.arange(start, stop), stop, self.window_size, self._key) - start
        return concat_and_take(blocks, order)

    def handle_input_end(self, length: int) -> None:
        self.position = length
