"""The split operator."""

import dataclasses
import math
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np

from feedline._wire.info import INFINITE
from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, Array
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import Block
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.settings import MIB
from feedline_server.common.validation import get_choice, reject_fields, select_columns
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS, get_target_block_bytes
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, UnaryCursor
from feedline_server.execution.filter_scan import FilterScan
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.properties import Access, PlanProperties, Volatility
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.split.assignment import SLOT_COUNT, OriginAssignment, get_key_slots
from feedline_server.operators.split.indexes import BitmapIndex, PartIndex, PositionIndex, SourceIndex
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import find_position_writers, walk_upstream
from feedline_server.plan.node import Node, RowWiseNode, SourceNode
from feedline_server.runtime.cache import Cache
from feedline_server.runtime.progress import ProgressTask

#: A part whose index would need a pass over more input rows than this is sequential.
_MAX_BITMAP_ROWS = 1 << 30
_BITMAP_CACHE_BYTES = 512 * MIB


class Split(Node[operators_pb2.Split]):
    kind = "split"
    forwards_columns = True

    def plan(self, context: PlanContext) -> PlanProperties:
        low, high = _get_fraction_range(self.spec)
        if self.cardinality is INFINITE:
            raise InvalidArgumentError("its input has no end, so a part could have no length; split before repeat")
        self.is_by_position = get_choice(self.spec, "by", ["origin", "position"]) == "position"
        if self.spec.key:
            reject_fields(self.spec, ["by"], "no key=")
        #: The index for all epochs, if it can be computed without reading the input.
        self._fixed_index: PartIndex | None = None
        properties = self.properties
        if self.is_by_position:
            self._fixed_index = PositionIndex(low, high, self.spec.seed, self.input.length)
            if isinstance(self.cardinality, int):
                properties = properties.replace(cardinality=self._fixed_index.count_rows(self.cardinality))
            if not properties.is_indexed:  # It must stay sequential after a cache, since a length would move rows.
                properties = properties.replace(access=Access.SEQUENTIAL)
            return properties.replace(epoch_dependent=False, order_epoch_dependent=False)

        self._slots = range(round(low * SLOT_COUNT), round(high * SLOT_COUNT))
        self._check_key()
        self._assignment = None if self.spec.key else self._plan_assignment(context)
        if self.spec.key and Volatility.VALUES in properties.volatility:
            properties = properties.replace(volatility=properties.volatility | Volatility.ROWS)
        row_count = self._plan_index(context)
        return properties.as_sequential() if row_count is None else properties.replace(cardinality=row_count)

    def _check_key(self) -> None:
        for name, column_type in select_columns(self.schema, self.spec.key).items():
            if column_type.dtype not in ("bool", *INTEGER_DTYPES, *BINARY_DTYPES) or column_type.shape != ():
                raise InvalidArgumentError(
                    f"key column {name!r} is {column_type}; it must hold one integer, bool, string or bytes value"
                )
        for writer in find_position_writers(self.input, set(self.spec.key)):
            if writer.is_random or writer.properties.order_epoch_dependent:
                raise InvalidArgumentError(
                    f"key derives from {writer.label}, which gives a row other values in each epoch, so held-out rows "
                    "would leak into training; use a column of the data as the key, or leave key out"
                )

    def _plan_assignment(self, context: PlanContext) -> OriginAssignment:
        if origin_error := self.properties.origin_error:
            raise InvalidArgumentError(f"its rows have no origin to be assigned by: {origin_error}")
        sources = [node for node in walk_upstream(self.input) if isinstance(node, SourceNode)]
        assignment = OriginAssignment(sources, self.spec.seed)
        if any(offsets.any() for offsets in assignment.offsets):
            context.get_or_pin("relative file names", assignment.get_digest)
        return assignment

    def _plan_index(self, context: PlanContext) -> int | None:
        """Returns the part's row count if it can be indexed. The fingerprint depends on which index is chosen."""
        length, key = self.input.length, set(self.spec.key)
        if length is None or self.input.depends_on_epoch(key):
            return None
        if self._assignment and length < 2**63 and (file_row_counts := _get_file_row_counts(self.input)):
            file_indices, row_counts = file_row_counts
            is_member = self._contains_slots(self._assignment.slots)
            self._fixed_index = SourceIndex(is_member, self._assignment.offsets[0][file_indices], row_counts)
            return self._fixed_index.count_rows(length)
        if length > _MAX_BITMAP_ROWS or _needs_external_state(self.input, key):
            return None
        self._key_rows: Node[Any] = context.plan_projection(self.input, key)
        self._key_context = context.create_execution_context(tracks_origins=not key)
        self._bitmap_cache = Cache(_BITMAP_CACHE_BYTES, context.environment.memory_pool)
        return int(context.get_or_pin("row count", lambda: b"%d" % self.get_index(0).count_rows(length)))

    def get_canonical_spec(self) -> operators_pb2.Split:
        """Format 1 has only by="position", and no field for it."""
        spec = copy_without_fields(self.spec, "by")
        spec.by = "" if self.is_by_position or spec.key else "origin"
        return spec

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        """An indexed part reads its key only to build its index, through a separate projection."""
        return [columns if self.is_indexed else {*columns, *self.spec.key}]

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return self.properties.epoch_dependent and self.input.depends_on_epoch({*columns, *self.spec.key})

    def prepare(self) -> None:
        if self.is_indexed and not self._fixed_index and not self.properties.order_epoch_dependent:
            self.get_index(0)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        if self.is_by_position:
            return _SplitCursor(self, self.input.open(context, 0, state), 0)
        return super().open(context, epoch, state)

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return _SplitCursor(self, self.input.open(context, epoch, b""), epoch)

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        input_context = dataclasses.replace(context, tracks_origins=True) if self._assignment else context
        reader = InputReader.restore(self.input, input_context, epoch, state)
        return FilterScan(reader, position, lambda block, start: self._get_mask(block), context)

    def get_index(self, epoch: int) -> PartIndex:
        if self._fixed_index:
            return self._fixed_index
        epoch = epoch if self.properties.order_epoch_dependent else 0
        return self._bitmap_cache.get_or_load(epoch, lambda: BitmapIndex(self._read_masks(epoch)))

    def _read_masks(self, epoch: int) -> Iterator[Array]:
        """Yields the membership masks of all input rows. Each but the last has a multiple of 8 rows."""
        rows, length = self._key_rows, self._key_rows.length or 0
        for node in walk_upstream(rows, stops_at_caches=True):
            node.prepare()
        cursor = rows.open(self._key_context, epoch, b"")
        block_bytes = get_target_block_bytes(self._key_context.environment.settings, {})
        step = 8 * max(min(block_bytes // rows.row_bytes, MAX_BLOCK_ROWS) // 8, 1)
        with ProgressTask(f"indexing {self.label}", "rows", length) as task:
            for start in range(0, length, step):
                yield self._get_mask(cursor.take(np.arange(start, min(start + step, length))))
                task.set_progress(start)

    def _get_mask(self, block: Block) -> Array:
        if self._assignment is None:
            return self._contains_slots(get_key_slots(block, self.spec.key, self.spec.seed))
        assert block.origins is not None
        return self._contains_slots(self._assignment.get_slots(block.origins))

    def _contains_slots(self, slots: Int64Array) -> Array:
        return (slots >= self._slots.start) & (slots < self._slots.stop)


def _get_fraction_range(spec: operators_pb2.Split) -> tuple[float, float]:
    """Returns the part's subinterval of [0, 1). The parts are ordered by name."""
    fractions, part = dict(spec.fractions), spec.part
    if part not in fractions:
        raise InvalidArgumentError(f"part is {part!r}; it must be one of the fractions' names, {sorted(fractions)}")
    if not all(value >= 1 / SLOT_COUNT for value in fractions.values()) or abs(sum(fractions.values()) - 1) > 1e-6:
        raise InvalidArgumentError(
            f"the fractions are {dict(sorted(fractions.items()))}; "
            f"each must be at least {1 / SLOT_COUNT:.5f}, and they must add up to 1"
        )
    total = math.fsum(fractions.values())
    low = math.fsum(value for name, value in fractions.items() if name < part)
    high = math.fsum(value for name, value in fractions.items() if name <= part)
    return low / total, high / total


def _get_file_row_counts(node: Node[Any]) -> tuple[Int64Array, Int64Array] | None:
    """Returns the file indices and row counts if the rows of `node` are those of one source in stored order."""
    while isinstance(node, RowWiseNode):
        node = node.input
    return node.get_file_row_counts() if isinstance(node, SourceNode) else None


def _needs_external_state(node: Node[Any], columns: Set[str]) -> bool:
    """Whether reading `columns` of `node` may query an external system.

    It does not ask the optimizer, because fingerprints depend on the result.
    """
    if isinstance(node, RowWiseNode):
        if not columns & node.written_columns:
            return _needs_external_state(node.input, columns)
        input_columns = node.get_input_columns(columns | node.written_columns)
        return node.kind == "bigtable_lookup" or _needs_external_state(node.input, input_columns)
    if node.forwards_columns and not isinstance(node, Split):
        return any(_needs_external_state(source, columns & source.schema.keys()) for source in node.inputs)
    return node.properties.reads_external_state


class _SplitCursor(UnaryCursor):
    def __init__(self, node: Split, source: Cursor, epoch: int) -> None:
        super().__init__(node.label, source)
        self._node, self._epoch = node, epoch

    @property
    def length(self) -> int | None:
        if self._node.is_indexed or self.source.length is None:
            return self._node.length
        return self._node.get_index(0).count_rows(self.source.length)

    def fetch_rows(self, indices: Int64Array) -> Block:
        return self.source.take(self._node.get_index(self._epoch).locate_rows(indices))
