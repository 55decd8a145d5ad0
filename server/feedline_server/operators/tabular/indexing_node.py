"""The base class of nodes that choose input rows with an index, which they build from some of the input's columns."""

from abc import abstractmethod
from collections.abc import Sequence, Set
from typing import ClassVar

from google.protobuf.message import Message

from feedline._wire.info import INFINITE, UNKNOWN
from feedline.errors import InvalidArgumentError
from feedline_server.columnar.block import Block
from feedline_server.common.digest import compute_digest
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, UnaryCursor
from feedline_server.execution.properties import Access, PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.full_read import load_columns
from feedline_server.plan.node import Node
from feedline_server.runtime.cache import Sized
from feedline_server.runtime.reservation import Reservation
from feedline_server.runtime.shared_values import SharedValues


class IndexingNode[S: Message, I: Sized](Node[S]):
    needs_random_access = True
    #: An upper bound of the memory that building the index takes for each input row, apart from the columns.
    index_row_bytes: ClassVar[int] = 112

    @abstractmethod
    def build_index(self, row_count: int, rows: Block) -> I:
        """`rows` has the columns that `plan_index` was given. It is empty if there are none."""

    @abstractmethod
    def count_rows(self, context: PlanContext) -> int:
        """Returns the cardinality. It is called once the input's length is known."""

    @abstractmethod
    def read_rows(self, source: Cursor, indices: Int64Array, epoch: int) -> Block:
        """Returns the node's rows at `indices`. `source` is the input's cursor."""

    def plan_index(self, context: PlanContext, columns: Sequence[str]) -> PlanProperties:
        """Checks the input, and returns the properties with the node's access and cardinality."""
        self._check_input({*columns})
        if self.properties.access is Access.DEFERRED:  # It is planned again with the input's length before it is read.
            return self.properties.replace(cardinality=UNKNOWN)
        self._environment, self._columns = context.environment, [*dict.fromkeys(columns)]
        self._index_rows, self._input_length = context.plan_projection(self.input, {*columns}), self.input.length or 0
        self._index_key = self.kind, self.input.cache_key, compute_digest(self.spec)
        return self.properties.replace(access=Access.RANDOM, cardinality=self.count_rows(context))

    def _check_input(self, columns: Set[str]) -> None:
        source = self.input
        if source.is_declared_infinite or source.cardinality is INFINITE:
            problem = f"has no end; put {self.kind} before repeat"
        elif source.properties.access is Access.SEQUENTIAL:
            problem = f"can only be read in order; add cache() before {self.kind}, or filter after it"
        elif source.properties.order_epoch_dependent or source.depends_on_epoch(columns):
            problem = f"differs in each epoch; put shuffle and other random nodes after {self.kind}"
        elif source.properties.reads_external_state and columns:
            problem = f"reads an external table, whose values may change; look them up after {self.kind}"
        else:
            return
        raise InvalidArgumentError(f"its input, {source.label}, {problem}")

    def get_index(self) -> I:
        def load(memory: Reservation) -> I:
            rows = Block(0, {})
            if self._columns:
                rows = load_columns(self._index_rows, self._columns, self._environment, memory, self.index_row_bytes)
            return self.build_index(self._input_length, rows)

        return self._environment.get_shared(SharedValues).get_or_load(self._index_key, "its index", load)

    def prepare(self) -> None:
        if self.length:
            self.get_index()

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return _IndexingCursor(self, self.input.open(context, epoch, b""), epoch)


class _IndexingCursor[S: Message, I: Sized](UnaryCursor):
    def __init__(self, node: IndexingNode[S, I], source: Cursor, epoch: int) -> None:
        super().__init__(node.label, source)
        self._node, self._epoch = node, epoch

    @property
    def length(self) -> int | None:
        return self._node.length

    def fetch_rows(self, indices: Int64Array) -> Block:
        return self._node.read_rows(self.source, indices, self._epoch)
