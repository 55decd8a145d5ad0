"""An input that a mix had in an earlier version. Windows may still hold its rows, and a replay reads them again."""

from collections.abc import Callable, Set
from typing import Any

from feedline._wire.info import INFINITE, UNKNOWN
from feedline.schema import Schema
from feedline.v1.migration_pb2 import RemovedMixInput
from feedline_server.columnar.block import Block
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, UnaryCursor
from feedline_server.execution.origins import SOURCE
from feedline_server.execution.properties import Access, PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.concatenate import conform_cursor
from feedline_server.plan.memo import Memo
from feedline_server.plan.node import Node
from feedline_server.plan.preparation import prepare_upstream
from feedline_server.planner.migration.reading import optimize_for_columns
from feedline_server.planner.rules.base import DerivedNode
from feedline_server.runtime.scheduler import TaskLock

_SOURCE_INDEX_BITS = 32


class RemovedInput(DerivedNode):
    """Has the rows of a node of an earlier version. In their origins, it renumbers that version's sources."""

    forwards_columns = True

    def __init__(self, source: Node[Any], generation: int) -> None:
        self._source_offset = generation << _SOURCE_INDEX_BITS
        super().__init__(source, [source], source.properties)

    def describe(self) -> str:
        return "removed input"

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        cursor = self.input.open(context, epoch, state)
        return _RenumberingCursor(cursor, self._source_offset) if context.tracks_origins else cursor


class _RenumberingCursor(UnaryCursor):
    def __init__(self, source: Cursor, source_offset: int) -> None:
        super().__init__("", source)
        self._source_offset = source_offset

    def fetch_rows(self, indices: Int64Array) -> Block:
        block = self.source.take(indices)
        if block.origins is None:
            return block
        origins = block.origins.copy()
        origins[origins[:, SOURCE] >> _SOURCE_INDEX_BITS == 0, SOURCE] += self._source_offset
        return block.with_origins(origins)


class UnloadedInput(Node[RemovedMixInput]):
    """Stands for a RemovedInput until one of its rows is read, so that most streams do not need its version."""

    arity = 0

    def __init__(self, removed: RemovedMixInput, mix: Node[Any], load: Callable[[], RemovedInput]) -> None:
        super().__init__(removed, [], f"the removed input {removed.name or removed.digest!r}", mix.index)
        access = Access.RANDOM_PREFERS_ORDER if removed.prefers_order else Access.RANDOM
        unknown_cardinality = INFINITE if removed.is_infinite else UNKNOWN
        self.properties = PlanProperties(
            schema=mix.schema,
            cardinality=removed.row_count if removed.HasField("row_count") else unknown_cardinality,
            row_bytes=mix.row_bytes,
            access=access if removed.is_indexed else Access.SEQUENTIAL,
            epoch_dependent=True,
            order_epoch_dependent=True,
        )
        self.digest = self.cache_key = removed.digest
        self._load, self._loaded = load, Memo[Node[Any]]()
        self.freeze()

    def with_projection(self, columns: Set[str]) -> Node[Any]:
        schema: Schema = {name: column_type for name, column_type in self.schema.items() if name in columns}
        return self.copy_with(properties=self.properties.replace(schema=schema), _loaded=Memo())

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        def open_loaded() -> Cursor:
            node = self._loaded.value or optimize_for_columns(self._load(), self.schema.keys(), context)
            self._loaded.value = node
            prepare_upstream(node)
            return conform_cursor(node.open(context, epoch, state), node.schema, self)

        return _LazyCursor(self.label, open_loaded, state)


class _LazyCursor(Cursor):
    def __init__(self, label: str, open_source: Callable[[], Cursor], state: bytes) -> None:
        super().__init__(label)
        self._open_source, self._state, self._lock = open_source, state, TaskLock()
        self._source: Cursor | None = None

    @property
    def length(self) -> int | None:
        return self._source.length if self._source else None

    def save_state(self) -> bytes:
        return self._source.save_state() if self._source else self._state

    def fetch_rows(self, indices: Int64Array) -> Block:
        with self._lock:
            source = self._source = self._source or self._open_source()
        return source.take(indices)
