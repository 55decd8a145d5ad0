"""The cache operator."""

import math
import time
from collections.abc import Iterator, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from feedline._wire.info import INFINITE
from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, ColumnType, Schema
from feedline.v1 import cache_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.buffers import block_from_buffers
from feedline_server.columnar.columns import (
    Column,
    ListColumn,
    NumericColumn,
    column_from_buffers,
    get_min_row_bytes,
    get_numeric_values,
)
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, annotate_errors
from feedline_server.execution.origins import SOURCE
from feedline_server.execution.properties import Access, PlanProperties
from feedline_server.kernels.jit import ByteArray
from feedline_server.operators.cache.partitions import plan_partitions
from feedline_server.operators.mix.operator import Mix
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.memo import Memo
from feedline_server.plan.node import Node
from feedline_server.plan.tracing import trace_sources
from feedline_server.store.base import StorePrefix

if TYPE_CHECKING:
    from feedline_server.operators.cache.filler import CacheFiller

_ORIGINS_TYPE, _PROVENANCE_TYPE = ColumnType("int64", (4,)), ColumnType("int64", (None, 3))
#: A row's table entry and provenance take at least this much.
_MIN_ROW_OVERHEAD_BYTES = 28


class Cache(Node[cache_pb2.Cache]):
    """Its cursors read the cache store. Only a fill reads the input, as it was when the node was planned."""

    kind = "cache"
    stores_provenance = True
    is_declared_infinite = False

    def plan(self, context: PlanContext) -> PlanProperties:
        from feedline_server.operators.cache.index import CacheLayout
        from feedline_server.operators.cache.store import CacheStore

        _check_input(self.input, self.spec.freeze)
        if context.is_new and isinstance(row_count := self.cardinality, int):
            min_bytes = row_count * _get_min_stored_bytes(self.schema)
            context.settings.enforce_limit("cache_store_bytes", min_bytes, f"its {row_count:,} rows take at least")
        self._environment, self._plan_execution = context.environment, context.plan_execution
        self._store, self._partitioning = context.environment.get_shared(CacheStore), plan_partitions(self.input)
        #: Where a `unique` in the input keeps its keys. It is set when a stored dataset is opened.
        self.store_prefix = Memo[StorePrefix]()
        # A stored origin has its source's index in this list, since the index in the plan differs between datasets.
        sources = [node for node in walk_upstream(self.input) if not node.inputs]
        self._source_indices = np.array([source.index for source in sources])
        self._stores_origins = self.properties.origin_error is None
        length, bounds = self.input.length, self._partitioning.bounds
        key = _compute_key(self.input, sources, bounds)
        self.layout = CacheLayout(key, self._partitioning.partition_count, length, bounds[1] if length else 0)
        return self.properties.replace(
            access=Access.DEFERRED if length is None else Access.RANDOM,
            epoch_dependent=False,
            order_epoch_dependent=False,
            compute_intensive=False,
        )

    def get_canonical_spec(self) -> cache_pb2.Cache:
        return cache_pb2.Cache(freeze=self.input.properties.epoch_dependent)

    def with_inputs(self, inputs: Sequence[Node[Any]]) -> Self:
        return self if tuple(inputs) == self.inputs else self.copy_with(inputs=tuple(inputs))

    def with_length(self, length: int) -> Self:
        """Returns the indexed form of a node whose access is DEFERRED."""
        return self.copy_with(properties=self.properties.replace(access=Access.RANDOM, cardinality=length))

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return False

    # Reading.

    def get_filler(self) -> CacheFiller:
        return self._store.get_filler(self.layout)

    def find_length(self) -> int | None:
        """Returns the length, if this server knows it. It never blocks."""
        return self.get_filler().entry.index.length

    def wait_for_length(self) -> None:
        start_time = time.monotonic()
        with annotate_errors(self.label):
            while (filler := self.get_filler()).entry.index.length is None:
                filler.wait_for_partitions(filler.list_unfinished_partitions, self, start_time, math.inf)

    def prepare(self) -> None:
        (filler := self.get_filler()).entry.load_manifest()
        filler.add_reader(self)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return self._open_cursor(context, has_provenance=False)

    def open_with_provenance(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return self._open_cursor(context, has_provenance=True)

    def _open_cursor(self, context: ExecutionContext, has_provenance: bool) -> Cursor:
        from feedline_server.operators.cache.cursor import CacheCursor, CursorOptions

        build_block = partial(self._build_block, context.tracks_origins, has_provenance)
        report_skipped_rows = partial(context.skip_counter.report, self, 0)
        return CacheCursor(CursorOptions(self, self.get_filler, build_block, report_skipped_rows, self.length))

    def _build_block(
        self, has_origins: bool, has_provenance: bool, row_count: int, buffers: Iterator[ByteArray]
    ) -> Block:
        """The inverse of `get_stored_columns`. It decodes no more buffers than it needs."""
        block = block_from_buffers(self.schema, row_count, buffers)
        if self._stores_origins and (has_origins or has_provenance):
            origins = get_numeric_values(column_from_buffers(_ORIGINS_TYPE, row_count, buffers))
            origins[:, SOURCE] = self._source_indices[origins[:, SOURCE]]
            block = block.with_origins(origins if has_origins else None)
        if has_provenance:
            block = block.with_provenance(cast(ListColumn, column_from_buffers(_PROVENANCE_TYPE, row_count, buffers)))
        return block

    # Filling.

    def create_fill_context(self) -> ExecutionContext:
        return ExecutionContext(self._environment, self.store_prefix.value, tracks_origins=self._stores_origins)

    def plan_partition(self, partition_index: int) -> Node[Any]:
        return trace_sources(self._plan_execution(self._partitioning.build_partition(partition_index)))

    def get_stored_columns(self, block: Block) -> list[Column]:
        columns = [block.columns[name] for name in self.schema]
        if self._stores_origins:
            assert block.origins is not None
            origins, order = block.origins.copy(), np.argsort(self._source_indices)
            origins[:, SOURCE] = order[self._source_indices[order].searchsorted(origins[:, SOURCE])]
            columns.append(NumericColumn(origins))
        assert block.provenance is not None
        return [*columns, block.provenance]


def _check_input(node: Node[Any], is_frozen: bool) -> None:
    if node.properties.reads_external_state or node.properties.volatility:
        raise InvalidArgumentError(
            "its input reads Bigtable, whose rows may change, so cached rows could differ from the table's; "
            "cache before the lookup, or write a copy with `feedline export` and read that"
        )
    if _is_infinite(node):
        raise InvalidArgumentError(f"its input, {node.label}, has no end; cache before repeat, or add a take")
    if node.properties.epoch_dependent and not is_frozen:
        raise InvalidArgumentError(
            f"its input differs in each epoch because of {_find_epoch_dependency(node).label}, and a cache holds only "
            "one epoch. Move that step after the cache, or give freeze=True to get epoch 0 in every epoch"
        )


def _get_min_stored_bytes(schema: Schema) -> int:
    """A lower bound for one row. Wide integers and the lengths of strings can take almost nothing."""
    compressible_dtypes = ("int32", "uint32", "int64", "uint64", *BINARY_DTYPES)
    raw_types = [column_type for column_type in schema.values() if column_type.dtype not in compressible_dtypes]
    return _MIN_ROW_OVERHEAD_BYTES + sum(map(get_min_row_bytes, raw_types))


def _is_infinite(node: Node[Any]) -> bool:
    """Unlike `is_declared_infinite`, it also examines nodes with several inputs."""
    if isinstance(node.cardinality, int) or node.kind in ("take", "cache"):
        return False
    if node.cardinality is INFINITE:
        return True
    inputs = node.get_active_inputs().values() if isinstance(node, Mix) else node.inputs
    ends_with_shortest_input = node.kind == "zip" or (isinstance(node, Mix) and node.stops_when_exhausted)
    return (all if ends_with_shortest_input else any)(map(_is_infinite, inputs))


def _find_epoch_dependency(node: Node[Any]) -> Node[Any]:
    """Returns the first node that makes the epoch-dependent `node` so."""
    while upstream := next((source for source in node.inputs if source.properties.epoch_dependent), None):
        node = upstream
    return node


def _compute_key(node: Node[Any], sources: Sequence[Node[Any]], partition_bounds: Sequence[int]) -> str:
    from feedline_server.operators.cache import chunks
    from feedline_server.operators.cache.space import compute_key

    # No digest covers max_error_rate, but rows that were cached under a high limit must not evade a lower one.
    specs = [getattr(upstream.spec, "options", upstream.spec) for upstream in walk_upstream(node)]
    error_rates = [
        spec.HasField("max_error_rate") and spec.max_error_rate for spec in specs if hasattr(spec, "max_error_rate")
    ]
    layout = chunks.FORMAT, chunks.CHUNK_BYTES, partition_bounds, [*map(str, node.schema.values())], error_rates
    return compute_key(node.cache_key, repr(layout), *(source.digest for source in sources))
