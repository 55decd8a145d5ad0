"""The base classes of plan nodes.

An operator or source subclasses one of these, or ParallelMapNode, and sets `kind`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import FrozenInstanceError
from typing import Any, ClassVar, Self

import numpy as np
from google.protobuf.message import Message

from feedline._wire.info import INFINITE, Cardinality
from feedline.schema import Array, Schema
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import get_min_row_bytes
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import MAX_INDEX, Cursor, UnaryCursor
from feedline_server.execution.origins import make_origins
from feedline_server.execution.properties import PlanProperties, Volatility, merge_properties
from feedline_server.execution.scan import Scan
from feedline_server.execution.scan_cursor import open_scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext


class Node[S: Message]:
    """One step of a plan. It is immutable once it has been planned; `copy_with` and `with_inputs` derive new nodes."""

    #: The name of the node's field in the Node message. Empty for base classes and nodes that the optimizer creates.
    kind: ClassVar[str] = ""
    #: The number of inputs. None means two or more.
    arity: ClassVar[int | None] = 1
    #: The number of further inputs, whose rows it only looks up. They are in `side_inputs`, and not in `inputs`.
    side_input_count: ClassVar[int] = 0
    #: Whether it reads a finite, indexed input in any order.
    needs_random_access = False
    #: Whether it only selects and orders its inputs' rows, without changing their columns.
    forwards_columns: ClassVar[bool] = False
    #: Whether each output row is made of several input rows.
    merges_rows: ClassVar[bool] = False
    #: Whether its own work is slow, regardless of its inputs.
    is_expensive: ClassVar[bool] = False
    #: Whether it keeps the provenance of its input's rows, and implements `open_with_provenance`.
    stores_provenance: ClassVar[bool] = False
    #: The name of each input, or "" for one without a name. Empty if none has one.
    input_names: Sequence[str] = ()
    #: Whether it is configured to drop the rows on which it fails. A row-wise node then implements `create_scan`.
    skips_rows = False
    _is_frozen = False

    def __init__(self, spec: S, inputs: Sequence[Node[Any]], label: str, index: int) -> None:
        """`index` is the node's position in the pipeline. `label` names the node in errors and metrics."""
        self.spec, self.label, self.index = spec, label, index
        input_count = len(inputs) - self.side_input_count
        self.inputs, self.side_inputs = tuple(inputs[:input_count]), tuple(inputs[input_count:])
        #: `digest` covers the spec and pins of this node and all upstream nodes. `cache_key` also changes when the
        #: version of one of their files does. The planner sets both after `plan`.
        self.digest = self.cache_key = ""
        self.properties = self.inherit_properties()

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_frozen:
            raise FrozenInstanceError(f"cannot set {name!r}: {self.label} is frozen; use copy_with() or a Memo")
        super().__setattr__(name, value)

    @property
    def input(self) -> Node[Any]:
        return self.inputs[0]

    @property
    def held_bytes(self) -> int:
        """The size of the rows that a process holds, against --max-memory or on disk, for all streams of the node."""
        return 0

    @property
    def row_inputs(self) -> Sequence[Node[Any]]:
        """The last of `inputs`, of whose rows the node's rows are made. The others only select rows."""
        return self.inputs

    @property
    def schema(self) -> Schema:
        return self.properties.schema

    @property
    def cardinality(self) -> Cardinality:
        return self.properties.cardinality

    @property
    def row_bytes(self) -> int:
        return self.properties.row_bytes

    @property
    def is_indexed(self) -> bool:
        return self.properties.is_indexed

    @property
    def length(self) -> int | None:
        """The cardinality of a finite indexed node. Cursors cannot rely on that of any other node."""
        cardinality = self.properties.cardinality
        return cardinality if isinstance(cardinality, int) and self.is_indexed else None

    # Planning.

    def inherit_properties(self) -> PlanProperties:
        """Returns the value that `properties` has while `plan` runs."""
        properties = merge_properties([node.properties for node in self.inputs])
        return properties.replace(compute_intensive=True) if self.is_expensive else properties

    def plan(self, context: PlanContext) -> PlanProperties:
        """Validates the spec and returns the node's properties. This is the only method that may set attributes.

        Raises every error that can be detected before a stream is read.
        """
        return self.properties

    def get_canonical_spec(self) -> Message:
        """Returns the spec for the fingerprint. Equivalent specs must give equal messages."""
        return self.spec

    def freeze(self) -> Self:
        self._is_frozen = True
        return self

    # Optimization.

    def copy_with(self, **attributes: Any) -> Self:
        """Returns a frozen shallow copy in which `attributes` are replaced."""
        node = object.__new__(type(self))
        vars(node).update(vars(self), **attributes)
        return node

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        """Returns, for each input, the columns that the node must read to produce its rows with at least `columns`."""
        return [columns & node.schema.keys() if self.forwards_columns else node.schema.keys() for node in self.inputs]

    def with_inputs(self, inputs: Sequence[Node[Any]]) -> Self:
        """Returns this node over `inputs`, which have the rows of its current inputs and may have fewer columns.

        The result lacks the columns for which `get_required_columns` names a missing input column.
        """
        if tuple(inputs) == self.inputs:
            return self

        def is_computable(name: str) -> bool:
            required = zip(self.get_required_columns({name}), inputs, strict=True)
            return all(columns <= node.schema.keys() for columns, node in required)

        schema = self.schema
        if any(len(new.schema) != len(old.schema) for new, old in zip(inputs, self.inputs, strict=True)):
            schema = {name: column_type for name, column_type in schema.items() if is_computable(name)}
        properties = self.properties.replace(
            schema=schema,
            row_bytes=max(self._estimate_row_bytes(inputs), sum(map(get_min_row_bytes, schema.values())), 1),
            compute_intensive=self.is_expensive or any(node.properties.compute_intensive for node in inputs),
        )
        return self.copy_with(inputs=tuple(inputs), properties=properties)

    def with_projection(self, columns: Set[str]) -> Node[Any]:
        """Returns a node with the same rows, inputs and cursor states that may omit the columns outside `columns`.

        A node that decodes several columns overrides it, to decode fewer.
        """
        return self

    def _estimate_row_bytes(self, inputs: Sequence[Node[Any]]) -> int:
        return self.row_bytes * sum(node.row_bytes for node in inputs) // sum(node.row_bytes for node in self.inputs)

    def describe(self) -> str:
        """Returns the node's name in the text form of a plan."""
        return self.label

    # Analysis.

    def get_input_columns(self, columns: Set[str]) -> Set[str]:
        """Returns the input columns from which the values of `columns` may derive.

        Validation and fingerprints depend on the result, so making it more precise is an incompatible change.
        """
        return columns

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        """Whether the set of rows, or their values in `columns`, may depend on the epoch. Row order is ignored."""
        return self.properties.epoch_dependent

    def get_period(self, columns: Set[str]) -> int | None:
        """For an infinite node, returns a count of consecutive rows that always holds all future values of `columns`.

        Returns None if there is no such count, or if it is not known yet.
        """
        return None

    @property
    def is_declared_infinite(self) -> bool:
        """Whether it is infinite, provided that the inputs of its repeats are not empty."""
        return self.cardinality is INFINITE or (self.arity == 1 and self.input.is_declared_infinite)

    @property
    def reads_bigtable(self) -> bool:
        """Whether Bigtable cells reach this node without passing through another ScanNode."""
        return self.kind in ("bigtable_scan", "bigtable_lookup") or any(
            node.forwards_bigtable_cells for node in self.inputs
        )

    @property
    def forwards_bigtable_cells(self) -> bool:
        return self.properties.reads_external_state and self.reads_bigtable

    # Execution.

    def check_resume(self) -> None:
        """Raises if an input has changed since it was pinned. Called before a stream resumes from a position."""

    def prepare(self) -> None:
        """Does slow work that every stream needs, such as filling a cache, before the stream produces blocks."""

    def fetch_external_state(self) -> bytes | None:
        """Queries an external system for a value that a whole stream must share. Cursors read it from their context."""
        return None

    def is_volatile_in(self, context: ExecutionContext) -> bool:
        """Whether cursor states in `context` must remain valid although the rows change."""
        volatility = self.properties.volatility
        return Volatility.ROWS in volatility or (Volatility.DELETES in volatility and context.world_size == 1)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        """Returns a cursor that resumes from `state`, or starts at row 0 if `state` is empty.

        It must be cheap: work belongs in the first `take`. Override it only if the sequential cursor is not a scan.
        """
        if self.is_indexed:
            return self.open_indexed(context, epoch)
        return open_scan(self, self.create_scan, context, epoch, state)

    def open_with_provenance(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        """As `open`, with the provenance that `tracing.trace_sources` gives the node's input."""
        raise NotImplementedError(f"{type(self).__name__} stores no provenance")

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        """Returns the stateless cursor of an indexed node."""
        raise NotImplementedError(f"{type(self).__name__} is indexed, but does not implement open_indexed")

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        """Returns the scan of a sequential node. `state` was saved at row `position`; a new scan gets 0 and b""."""
        raise NotImplementedError(f"{type(self).__name__} is sequential, but does not implement create_scan")


class SourceNode[S: Message](Node[S], ABC):
    """A node without inputs whose rows have origins. Unless `plan` makes it sequential, it is read through `take`."""

    arity = 0
    reads_files = False

    @abstractmethod
    def take(self, indices: Int64Array, epoch: int) -> Block:
        """Returns the rows at `indices`, which may be in any order. Must be thread-safe."""

    def get_origins(self, indices: Int64Array, epoch: int) -> Array:
        """Returns the origins of the rows that `take` returns."""
        return make_origins(self.index, 0, indices)

    def get_file_names(self) -> Sequence[str]:
        """Returns the relative name of each file that the origins refer to, or () if the source reads no files."""
        return ()

    def get_file_path(self, file_index: int) -> str | None:
        """Returns the full path of a file that the origins refer to, or None if the source reads no files."""
        return None

    def get_file_row_counts(self) -> tuple[Int64Array, Int64Array] | None:
        """Returns the indices and row counts of the files, or None if the rows are not in stored order."""
        return np.zeros(1, np.int64), np.array([min(self.length or 0, MAX_INDEX)])

    def get_partition_values(self) -> Block | None:
        """Returns the Hive partition columns, with one row for each file that the origins refer to."""
        return None

    def get_split_sizes(self) -> Int64Array | None:
        """For a sequential source that reads one split after another, returns their approximate sizes in epoch 0."""
        return None

    def with_split_range(self, start: int, stop: int) -> Node[Any]:
        """Returns a source of only these splits, with the same origins. Called only if they have sizes."""
        raise NotImplementedError(f"{type(self).__name__} has no splits")

    def with_random_access(self) -> Node[Any]:
        """Returns a source that is efficient for indices in random order. Called only for RANDOM_PREFERS_ORDER."""
        return self

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return False

    def open_indexed(self, context: ExecutionContext, epoch: int) -> Cursor:
        return _SourceCursor(self, epoch, context.tracks_origins)


class _SourceCursor(Cursor):
    def __init__(self, node: SourceNode[Any], epoch: int, tracks_origins: bool) -> None:
        super().__init__(node.label)
        self._node, self._length, self._epoch, self._tracks_origins = node, node.length, epoch, tracks_origins

    @property
    def length(self) -> int | None:
        return self._length

    def fetch_rows(self, indices: Int64Array) -> Block:
        block = self._node.take(indices, self._epoch)
        return block.with_origins(self._node.get_origins(indices, self._epoch)) if self._tracks_origins else block


class RowWiseNode[S: Message](Node[S], ABC):
    """A node whose row i is computed from input row i alone. It runs only for the rows that are requested."""

    #: Whether `written_columns` depend on the row index.
    uses_position = False
    #: Whether they also depend on the epoch.
    is_random = False
    #: Whether it fails only on a value that cannot be decoded, so it need not run on rows that a filter drops.
    only_decodes: ClassVar[bool] = False

    @abstractmethod
    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        """Returns the output rows for `block`, which is not empty and holds the input rows at `indices`."""

    @property
    def written_columns(self) -> Set[str]:
        """The columns that it adds or may change."""
        return self.schema.keys()

    @property
    def read_columns(self) -> Set[str]:
        """The input columns from which `written_columns` are computed."""
        return self.input.schema.keys()

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [(columns - self.written_columns) | self.read_columns]

    def _estimate_row_bytes(self, inputs: Sequence[Node[Any]]) -> int:
        return self.row_bytes - self.input.row_bytes + inputs[0].row_bytes

    def get_input_columns(self, columns: Set[str]) -> Set[str]:
        unchanged = columns - self.written_columns
        return unchanged | self.read_columns if len(unchanged) < len(columns) else columns

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        is_epoch_seeded = self.uses_position and (self.is_random or self.properties.order_epoch_dependent)
        if is_epoch_seeded and columns & self.written_columns:
            return True
        return self.input.depends_on_epoch(self.get_input_columns(columns))

    def get_period(self, columns: Set[str]) -> int | None:
        if (self.uses_position or self.properties.reads_external_state) and columns & self.written_columns:
            return None
        return self.input.get_period(self.get_input_columns(columns))

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        if self.skips_rows and not self.is_indexed:
            return super().open(context, epoch, state)
        return self.open_all_rows(context, epoch, state)

    def open_all_rows(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        """Returns a cursor with one row for each input row. Its state is the input's."""
        return _RowWiseCursor(self, self.input.open(context, epoch, state), epoch)


class _RowWiseCursor(UnaryCursor):
    def __init__(self, node: RowWiseNode[Any], source: Cursor, epoch: int) -> None:
        super().__init__(node.label, source)
        self._node, self._epoch = node, epoch

    def fetch_rows(self, indices: Int64Array) -> Block:
        block = self.source.take(indices)
        if not block.row_count:
            return block
        indices = indices[: block.row_count]
        if block.origins is None and block.provenance is None:
            return self._node.apply(block, indices, self._epoch)
        columns = self._node.apply(Block(block.row_count, block.columns), indices, self._epoch).columns
        return block._replace(columns=columns)
