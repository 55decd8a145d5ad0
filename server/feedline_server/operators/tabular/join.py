"""The join operator."""

from collections.abc import Set
from typing import TYPE_CHECKING, Self

from feedline._wire.info import INFINITE
from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, ColumnType, PhysicalLayout, Schema
from feedline.v1 import tabular_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column, NumericColumn
from feedline_server.columnar.layout import find_row_index, to_list_column
from feedline_server.columnar.stack import stack_column
from feedline_server.columnar.temporal_units import require_same_units
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.validation import get_choice
from feedline_server.execution.cursor import annotate_errors
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import require_column_names, select_key_columns
from feedline_server.plan.context import PlanContext
from feedline_server.plan.full_read import load_columns
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import RowWiseNode
from feedline_server.runtime.reservation import Reservation
from feedline_server.runtime.shared_values import SharedValues

if TYPE_CHECKING:
    from feedline_server.operators.tabular.join_table import JoinTable


class Join(RowWiseNode[tabular_pb2.Join]):
    kind = "join"
    side_input_count = 1

    def plan(self, context: PlanContext) -> PlanProperties:
        spec = self._normalized_spec = copy_without_fields(self.spec)
        require_column_names(spec.on)
        spec.other_on[:] = [*(spec.other_on or spec.on)]
        spec.on_missing = get_choice(spec, "on_missing", ["error", "flag"])
        self._environment, self._plan_execution = context.environment, context.plan_execution
        (table,), self._is_flagging = self.side_inputs, spec.on_missing == "flag"
        self._check_table()
        #: The first dimension of a column of lists of keys, or () for one key.
        self._list_shape = self._check_keys()
        self._value_names = {name: spec.prefix + name for name in table.schema if name not in spec.other_on}
        self._new_schema = self._build_new_schema()
        for name in sorted(self._new_schema.keys() & self.schema.keys()):
            raise InvalidArgumentError(f"both inputs have a column {name!r}; give prefix=, or select or rename it")
        return self.properties.replace(
            schema=self.schema | self._new_schema, row_bytes=self.row_bytes + table.row_bytes
        )

    def _check_table(self) -> None:
        (table,) = self.side_inputs
        if table.is_declared_infinite or table.cardinality is INFINITE:
            problem = "has no end; join before repeat"
        elif table.properties.reads_external_state:
            problem = "reads an external table; use bigtable_lookup"
        elif table.depends_on_epoch(table.schema.keys()):
            problem = "differs in each epoch; move its random nodes after the join"
        else:
            return
        raise InvalidArgumentError(f"its table, {table.label}, {problem}")

    def _check_keys(self) -> tuple[int | None, ...]:
        spec, (table,) = self._normalized_spec, self.side_inputs
        if len(spec.on) != len(spec.other_on):
            raise InvalidArgumentError(f"on has {len(spec.on)} columns, but other_on has {len(spec.other_on)}")
        keys = select_key_columns(self.schema, spec.on, "on")
        with annotate_errors(f"{self.label}, in its table"):
            table_keys = select_key_columns(table.schema, spec.other_on, "other_on")
        for (name, key), table_key in zip(keys.items(), table_keys.values(), strict=True):
            is_list = len(keys) == 1 and key.layout == "dense" and len(key.shape or ()) == 1
            dtypes = key.dtype, table_key.dtype
            is_comparable = len({dtype in BINARY_DTYPES for dtype in dtypes}) == 1
            may_overflow = "uint64" in dtypes and any(dtype.startswith("int") for dtype in dtypes)
            if not is_comparable or may_overflow or table_key.shape != () or not (is_list or key.shape == ()):
                raise InvalidArgumentError(
                    f"the key {name!r} is {key}, but the table's is {table_key}; convert them to one type with map. "
                    "Only a single key of the first input may be a list"
                )
            require_same_units([(self.input.label, {name: key}), (table.label, {name: table_key})])
        return keys[spec.on[0]].shape or ()

    def _build_new_schema(self) -> Schema:
        schema = {new_name: self.side_inputs[0].schema[name] for name, new_name in self._value_names.items()}
        for name, column_type in schema.items() if self._list_shape or self._is_flagging else ():
            if column_type.physical_layout not in (PhysicalLayout.FIXED, PhysicalLayout.LIST):
                raise InvalidArgumentError(
                    f"column {name!r} is {column_type}, which on_missing='flag' and lists of keys do not support"
                )
        if self._is_flagging:
            if (name := self.spec.prefix + "found") in schema:
                raise InvalidArgumentError(f"on_missing='flag' adds a column {name!r}; rename that of the table")
            schema[name] = ColumnType("bool")
        if self._list_shape:
            return {name: column_type.with_leading_dim(self._list_shape[0]) for name, column_type in schema.items()}
        return schema

    def get_canonical_spec(self) -> tabular_pb2.Join:
        return self._normalized_spec

    @property
    def written_columns(self) -> Set[str]:
        return self._new_schema.keys()

    @property
    def read_columns(self) -> Set[str]:
        return {*self.spec.on}

    @property
    def held_bytes(self) -> int:
        return (self.side_inputs[0].length or 0) * self.side_inputs[0].row_bytes

    def check_resume(self) -> None:
        for node in walk_upstream(self.side_inputs[0], stops_at_caches=True):
            node.check_resume()

    def prepare(self) -> None:
        self._load_table()

    def has_rows_of(self, other: Self) -> bool:
        """Whether it gives the same result as `other`, which has the same spec, for every row that `other` accepts."""
        if self.side_inputs[0].cache_key == other.side_inputs[0].cache_key:
            return True
        is_comparable = not self._is_flagging and self.side_inputs[0].schema == other.side_inputs[0].schema
        return is_comparable and self._load_table().contains_table(other._load_table())

    def _load_table(self) -> JoinTable:
        (table,), key_names = self.side_inputs, tuple(self._normalized_spec.other_on)

        def load(memory: Reservation) -> JoinTable:
            from feedline_server.columnar.key_index import INDEX_ROW_BYTES
            from feedline_server.operators.tabular.join_table import JoinTable

            rows = load_columns(
                self._plan_execution(table), [*table.schema], self._environment, memory, INDEX_ROW_BYTES
            )
            return JoinTable(rows, key_names, self._is_flagging, table.label)

        key = self.kind, table.cache_key, key_names, self._is_flagging
        return self._environment.get_shared(SharedValues).get_or_load(key, "its table", load)

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        table, keys, offsets = self._load_table(), [block.columns[name] for name in self.spec.on], None
        if self._list_shape:
            lists = to_list_column(keys[0], self.input.schema[self.spec.on[0]])
            keys, offsets = [lists.items], lists.offsets
        rows = table.find_rows(keys)
        flags: dict[str, Column] = {}
        if self._is_flagging:
            flags[self.spec.prefix + "found"] = NumericColumn(is_found := rows >= 0)
            rows[~is_found] = table.row_count
        elif rows.min(initial=0) < 0:
            from feedline_server.operators.tabular.join_table import format_key

            item = int(rows.argmin())
            raise InvalidArgumentError(
                f"row {indices[item if offsets is None else find_row_index(offsets, item)]:,} has the key "
                f"{format_key(keys, item)}, which {self.side_inputs[0].label} lacks; give on_missing='flag'"
            )
        if offsets is None:
            return block.with_columns({**table.values.take(rows).rename(self._value_names).columns, **flags})
        items = {self._value_names[name]: column.take(rows) for name, column in table.values.columns.items()} | flags
        return block.with_columns(
            {name: stack_column(name, column, offsets, self._new_schema[name]) for name, column in items.items()}
        )
