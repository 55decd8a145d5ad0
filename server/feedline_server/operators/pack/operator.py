"""The pack operator."""

import functools
from collections.abc import Mapping, Sequence, Set
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from feedline._builder.labels import IGNORE_INDEX
from feedline._wire.info import INFINITE
from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, Array, ColumnType, PhysicalLayout, Schema, to_numpy_dtype
from feedline.v1 import language_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.validation import (
    get_choice,
    reject_fields,
    require_at_least,
    require_column,
    select_columns,
)
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.properties import PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.operators.label_padding import find_label_columns
from feedline_server.operators.pack.counts import PackInput
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node
from feedline_server.plan.scan_node import ScanNode

_DEFAULT_WINDOW = 10_000


class Pack(ScanNode[language_pb2.Pack]):
    kind = "pack"
    merges_rows = True

    def plan(self, context: PlanContext) -> PlanProperties:
        from feedline_server.operators.pack.packer import LABELS_COLUMN, Packer, get_segment_schema

        spec = _normalize_options(self.spec)
        output_columns = select_columns(self.schema, spec.columns)
        columns = output_columns | select_columns(self.schema, filter(None, [spec.labels]))
        spec.pad.update(_resolve_pads(self.spec.pad, columns))
        for name, column_type in columns.items():
            is_numeric = column_type.dtype not in BINARY_DTYPES and column_type.layout != "sparse"
            if not is_numeric or column_type.shape is None or len(column_type.shape) != 1:
                raise InvalidArgumentError(
                    f"column {name!r} is {column_type}; it must hold one list of numbers in each row. Name a column "
                    "with one value for each document in keep="
                )
        added_schema = get_segment_schema(spec)
        if spec.labels:
            if columns[spec.labels].dtype not in INTEGER_DTYPES:
                raise InvalidArgumentError(f"labels is {spec.labels!r}, a {columns[spec.labels]}; it must be integers")
            added_schema = {LABELS_COLUMN: ColumnType("int64", (spec.length,))} | added_schema
        kept_schema = _get_kept_schema(spec.keep, self.schema, output_columns)
        for name in (*output_columns, *kept_schema):
            if name in added_schema and not (name == spec.labels == LABELS_COLUMN and name in output_columns):
                raise InvalidArgumentError(f"pack adds a column {name!r} of its own; rename the input's")
        pads = {name: _cast_pad(name, column_type.dtype, spec.pad[name]) for name, column_type in columns.items()}
        self.packer = Packer(spec, columns, pads)
        self._pack_inputs: WeakKeyDictionary[Node[Any], PackInput] = WeakKeyDictionary()
        packed_schema = {name: column_type.with_shape((spec.length,)) for name, column_type in output_columns.items()}
        return self.properties.replace(
            schema=packed_schema | added_schema | kept_schema,
            cardinality=INFINITE if self.input.cardinality is INFINITE else self.cardinality,
            row_bytes=0,  # The planner derives it from the schema.
        )

    def get_canonical_spec(self) -> language_pb2.Pack:
        return self.packer.spec

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [{*self.packer.columns, *self.spec.keep}]

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        from feedline_server.operators.pack.scan import BestFitScan, SplitScan

        if (source := self._pack_inputs.get(self)) is None:  # Copies of the node share the dictionary.
            source = self._pack_inputs.setdefault(self, PackInput.from_node(self.input))
        scan: Scan
        if self.packer.spec.mode == "split":
            scan = SplitScan(self.packer, source, context, epoch, state)
        else:
            report_dropped = functools.partial(context.skip_counter.report, self, epoch)
            scan = BestFitScan(self.packer, source, context, epoch, state, report_dropped)
        scan.position = position
        return scan


def _get_kept_schema(names: Sequence[str], schema: Schema, packed_columns: Schema) -> Schema:
    """Returns the types of the lists that hold the columns `names`, with one item for each segment."""
    columns = select_columns(schema, names)
    for name, column_type in columns.items():
        if name in packed_columns:
            raise InvalidArgumentError(f"column {name!r} is both packed and in keep; copy it to another name with map")
        if column_type.physical_layout not in (PhysicalLayout.FIXED, PhysicalLayout.LIST):
            raise InvalidArgumentError(f"column {name!r} is {column_type}; keep needs a fixed shape or a list")
    return {name: column_type.with_leading_dim(None) for name, column_type in columns.items()}


def _normalize_options(spec: language_pb2.Pack) -> language_pb2.Pack:
    """Validates `spec`, and returns a copy with its defaults set and without `pad`."""
    require_at_least(1, "length", spec.length)
    require_at_least(1, "the number of columns", len(spec.columns))
    if spec.length >= 2**31:
        raise InvalidArgumentError(f"length is {spec.length:,}; positions are int32, so it must be below 2^31")
    normalized = copy_without_fields(spec, "pad")
    normalized.mode = get_choice(spec, "mode", ["split", "best_fit"])
    if normalized.mode == "split":
        reject_fields(spec, ["window", "on_overlong"], "mode='best_fit'")
    else:
        reject_fields(spec, ["drop_remainder"], "mode='split'")
        normalized.on_overlong = get_choice(spec, "on_overlong", ["error", "truncate", "split", "drop"])
        normalized.window = spec.window if spec.HasField("window") else _DEFAULT_WINDOW
        require_at_least(1, "window", normalized.window)
    normalized.segments = get_choice(spec, "segments", ["ids", "lengths", "cu_seqlens"])
    return normalized


def _resolve_pads(pads: Mapping[str, int], columns: Schema) -> dict[str, int]:
    """Returns the pad value of each of `columns`."""
    for name in pads.keys() - {"*"}:
        require_column(name, columns)
    unlisted = {name: column_type for name, column_type in columns.items() if name not in pads}
    label_pads = dict.fromkeys(find_label_columns(unlisted, pads.get("*")), IGNORE_INDEX)
    return {name: pads.get(name, pads.get("*", 0)) for name in columns} | label_pads


def _cast_pad(name: str, dtype: str, value: int) -> Array:
    pad = np.array(value).astype(to_numpy_dtype(dtype))
    if pad.item() != value:
        raise InvalidArgumentError(
            f"pad is {value}, which column {name!r} cannot hold as {dtype}; name that column in pad= with another value"
        )
    return pad
