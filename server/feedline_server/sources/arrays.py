"""The from_arrays source."""

from collections.abc import Set
from typing import Self

from feedline.errors import InvalidArgumentError
from feedline.schema import Schema
from feedline.v1 import sources_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, NumericColumn
from feedline_server.columnar.tensors import make_canonical_tensor, read_tensor
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import SourceNode


class FromArrays(SourceNode[sources_pb2.FromArrays]):
    kind = "from_arrays"

    def plan(self, context: PlanContext) -> PlanProperties:
        schema: Schema = {}
        self._columns: dict[str, NumericColumn | BinaryColumn] = {}
        for tensor in self.spec.columns:
            if not tensor.name or tensor.name in schema:
                raise InvalidArgumentError(f"a column is named {tensor.name!r}; names must be unique and not empty")
            schema[tensor.name], self._columns[tensor.name] = read_tensor(tensor, f"column {tensor.name!r}")
        if not self._columns:
            raise InvalidArgumentError("it has no columns; give at least one")
        (first_name, row_count), *others = ((name, len(column)) for name, column in self._columns.items())
        for name, other_count in others:
            if other_count != row_count:
                raise InvalidArgumentError(
                    f"column {first_name!r} has {row_count} rows but column {name!r} has {other_count}; "
                    "they must have the same length"
                )
        self._block = Block.from_table(row_count, {**self._columns})
        return self.properties.replace(schema=schema, cardinality=row_count, row_bytes=_get_row_bytes(self._block))

    def get_canonical_spec(self) -> sources_pb2.FromArrays:
        tensors = [make_canonical_tensor(name, self.schema[name], column) for name, column in self._columns.items()]
        return sources_pb2.FromArrays(columns=tensors)

    def with_projection(self, columns: Set[str]) -> Self:
        schema = {name: column_type for name, column_type in self.schema.items() if name in columns}
        selected = {name: self._columns[name] for name in schema}
        block = Block.from_table(self._block.row_count, {**selected})
        properties = self.properties.replace(schema=schema, row_bytes=max(_get_row_bytes(block), 1))
        return self.copy_with(_columns=selected, _block=block, properties=properties)

    def take(self, indices: Int64Array, epoch: int) -> Block:
        return self._block.take_lazy(indices)


def _get_row_bytes(block: Block) -> int:
    return block.nbytes // max(block.row_count, 1)
