"""The to_sparse operator."""

from collections.abc import Sequence, Set

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import INTEGER_DTYPES, ColumnType, PhysicalLayout
from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import (
    ListColumn,
    NumericColumn,
    TensorColumn,
    get_numeric_values,
    make_uniform_lists,
)
from feedline_server.columnar.layout import find_row_index, to_list_column
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.validation import require_at_least, require_column
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import resolve_output_column
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class ToSparse(RowWiseNode[transforms_pb2.ToSparse]):
    kind = "to_sparse"

    def plan(self, context: PlanContext) -> PlanProperties:
        spec, schema = self.spec, self.schema
        require_at_least(1, "size", spec.size)
        self._output = resolve_output_column(spec.column, spec.output, schema)
        for name in filter(None, (spec.column, spec.values)):
            require_column(name, schema)
            column_type = schema[name]
            is_dense = column_type.physical_layout in (PhysicalLayout.FIXED, PhysicalLayout.LIST)
            if not is_dense or len(column_type.shape or ()) > 1:
                raise InvalidArgumentError(f"column {name!r} is {column_type}; it must be a scalar or a flat list")
        if schema[spec.column].dtype not in INTEGER_DTYPES:
            raise InvalidArgumentError(
                f"column {spec.column!r} is {schema[spec.column]}; indices must be integers. "
                f"Compute them with vocabulary, or with map and hash(...) % {spec.size}"
            )
        value_type = schema[spec.values] if spec.values else ColumnType("float32")
        consumed = {spec.values} - {spec.column, ""}
        retained = {name: column_type for name, column_type in schema.items() if name not in consumed}
        return self.properties.replace(schema=retained | {self._output: value_type.with_shape((spec.size,), "sparse")})

    def get_canonical_spec(self) -> transforms_pb2.ToSparse:
        return copy_without_fields(self.spec, "output") if self._output == self.spec.column else self.spec

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [(columns - {self._output}) | {self.spec.column, self.spec.values or self.spec.column}]

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        spec, input_schema = self.spec, self.input.schema
        index_lists = to_list_column(block.columns[spec.column], input_schema[spec.column])
        flat_indices = get_numeric_values(index_lists.items)
        if len(out_of_range := np.flatnonzero((flat_indices < 0) | (flat_indices >= spec.size))):
            row = indices[find_row_index(index_lists.offsets, out_of_range[0])]
            raise InvalidArgumentError(
                f"row {row}: column {spec.column!r} has the index {flat_indices[out_of_range[0]]}; "
                f"with size {spec.size} it must be from 0 to {spec.size - 1}"
            )
        if spec.values:
            values = to_list_column(block.columns[spec.values], input_schema[spec.values])
            for row in np.flatnonzero(values.counts != index_lists.counts)[:1]:
                raise InvalidArgumentError(
                    f"row {indices[row]}: there are {index_lists.counts[row]} indices in {spec.column!r} but "
                    f"{values.counts[row]} values in {spec.values!r}; each index needs one value"
                )
        else:
            values = ListColumn(index_lists.offsets, NumericColumn(np.ones(len(flat_indices), np.float32)))
        dims = make_uniform_lists(np.full((block.row_count, 1), spec.size))
        coordinates = ListColumn(index_lists.offsets, NumericColumn(np.ascontiguousarray(flat_indices, np.int64)))
        return block.with_columns({self._output: TensorColumn(dims, values, coordinates)}).select(self.schema)
