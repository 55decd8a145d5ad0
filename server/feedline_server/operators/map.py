"""The map operator."""

from collections.abc import Set

from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import get_min_row_bytes
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key
from feedline_server.operators.checks import require_column_names
from feedline_server.operators.expression_compiler import compile_expression, count_random_expression_nodes
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class Map(RowWiseNode[transforms_pb2.Map]):
    kind = "map"

    def plan(self, context: PlanContext) -> PlanProperties:
        require_column_names(self.spec.columns)
        self._expressions = {
            name: compile_expression(source, self.schema, context.settings, context.is_new)
            for name, source in sorted(self.spec.columns.items())
        }
        self._read_columns = self.get_input_columns(self._expressions.keys())
        self.uses_position = self.is_random = any(expression.is_random for expression in self._expressions.values())
        self._salt = count_random_expression_nodes(self.input) if self.is_random else 0
        result_types = {name: expression.result_type for name, expression in self._expressions.items()}
        added_bytes = sum(get_min_row_bytes(result_types[name]) for name in result_types.keys() - self.schema.keys())
        return self.properties.replace(
            schema=self.schema | result_types,
            row_bytes=self.row_bytes + added_bytes,
            epoch_dependent=self.properties.epoch_dependent or self.is_random,
            classes=() if "label" in result_types else self.properties.classes,
        )

    def get_canonical_spec(self) -> transforms_pb2.Map:
        return transforms_pb2.Map(
            columns={name: expression.canonical_form for name, expression in self._expressions.items()}
        )

    @property
    def written_columns(self) -> Set[str]:
        return self._expressions.keys()

    @property
    def read_columns(self) -> Set[str]:
        return self._read_columns

    def get_input_columns(self, columns: Set[str]) -> Set[str]:
        return {
            input_name
            for name in columns
            for input_name in (self._expressions[name].required_columns if name in self._expressions else [name])
        }

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        results = {
            name: expression.evaluate(
                block, indices, derive_key(f"map {name}", self._salt, epoch) if self.is_random else 0
            )
            for name, expression in self._expressions.items()
        }
        return block.with_columns(results)
