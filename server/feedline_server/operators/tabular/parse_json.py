"""The parse_json operator."""

from collections.abc import Set

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES
from feedline.v1 import tabular_pb2
from feedline_server.columnar.block import Block
from feedline_server.common.validation import require_column
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import require_column_names
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class ParseJson(RowWiseNode[tabular_pb2.ParseJson]):
    kind = "parse_json"
    only_decodes = True

    def plan(self, context: PlanContext) -> PlanProperties:
        from feedline_server.formats.json.column_parser import JsonColumnParser

        spec = self.spec
        require_column(spec.column, self.schema)
        if (column_type := self.schema[spec.column]).dtype not in BINARY_DTYPES or column_type.shape != ():
            raise InvalidArgumentError(f"column {spec.column!r} is {column_type}; it must hold one JSON text")
        require_column_names(spec.schema)
        self._parser = JsonColumnParser(spec, context)
        self._new_names = {name: spec.prefix + name for name in self._parser.schema}
        schema = {name: column for name, column in self.schema.items() if spec.keep or name != spec.column}
        for name in sorted(schema.keys() & self._new_names.values()):
            raise InvalidArgumentError(f"there is a column {name!r} already; give the fields a prefix=")
        schema |= {spec.prefix + name: column for name, column in self._parser.schema.items()}
        return self.properties.replace(schema=schema)

    @property
    def written_columns(self) -> Set[str]:
        return {*self._new_names.values()}

    @property
    def read_columns(self) -> Set[str]:
        return {self.spec.column}

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        fields = self._parser.parse_column(block.columns[self.spec.column], indices).rename(self._new_names)
        columns = {**block.columns, **fields.columns}
        return Block(block.row_count, {name: columns[name] for name in self.schema})
