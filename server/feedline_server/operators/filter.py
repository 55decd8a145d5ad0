"""The filter operator."""

from collections.abc import Sequence, Set
from contextlib import suppress

import numpy as np

from feedline.errors import FeedlineError, InvalidArgumentError
from feedline.schema import Array, ColumnType
from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import get_numeric_values
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.filter_scan import FilterScan, StallDetector
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.properties import PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key
from feedline_server.operators.expression_compiler import (
    compile_expression,
    count_random_expression_nodes,
    split_conjuncts,
)
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import find_position_writers
from feedline_server.plan.scan_node import ScanNode


class Filter(ScanNode[transforms_pb2.Filter]):
    kind = "filter"

    def plan(self, context: PlanContext) -> PlanProperties:
        self._settings = context.settings
        self.predicate = compile_expression(self.spec.expression, self.schema, context.settings, context.is_new)
        if (result_type := self.predicate.result_type) != ColumnType("bool"):
            hint = "reduce it with any() or all()" if result_type.dtype == "bool" else "compare it, as in x != 0"
            raise InvalidArgumentError(f"the expression gives {result_type}; it must give one bool, so {hint}")
        self.is_random = self.predicate.is_random
        if self.is_random:
            self._salt = count_random_expression_nodes(self.input)
            return self.properties.replace(epoch_dependent=True, order_epoch_dependent=True)
        if any(writer.is_random for writer in find_position_writers(self.input, self.predicate.required_columns)):
            return self.properties.replace(order_epoch_dependent=True)
        return self.properties

    def get_canonical_spec(self) -> transforms_pb2.Filter:
        return transforms_pb2.Filter(expression=self.predicate.canonical_form)

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [columns | self.predicate.required_columns]

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        return self.is_random or self.input.depends_on_epoch(columns | self.predicate.required_columns)

    def get_period(self, columns: Set[str]) -> int | None:
        return None if self.is_random else self.input.get_period(columns | self.predicate.required_columns)

    def evaluate_conjuncts(self, block: Block) -> Array:
        """Returns, for each row, whether it passes the operands of `and` that read only the columns of `block`."""
        mask = np.ones(block.row_count, bool)
        for source in split_conjuncts(self.spec.expression, self._settings):
            # A conjunct that fails in isolation excludes nothing. If it also fails in a stream, the stream reports it.
            with suppress(FeedlineError):
                conjunct = compile_expression(source, self.input.schema, self._settings, is_new=False)
                is_computable = conjunct.required_columns <= block.columns.keys() and not conjunct.is_random
                if is_computable and conjunct.result_type == ColumnType("bool"):
                    mask &= get_numeric_values(conjunct.evaluate(block, np.arange(block.row_count)))
        return mask

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        columns = self.predicate.required_columns
        detector = StallDetector(self.input, columns, "none of them passes", "check the expression")
        reader = InputReader.restore(self.input, context, epoch, state)

        def get_mask(block: Block, start: int) -> Array:
            return self.compute_mask(block, np.arange(start, start + block.row_count), epoch)

        return FilterScan(reader, position, get_mask, context, None if self.is_random else detector)

    def compute_mask(self, block: Block, indices: Int64Array, epoch: int) -> Array:
        """Returns which rows of `block`, which are the input's at `indices`, pass."""
        random_key = derive_key("filter", self._salt, epoch) if self.is_random else 0
        return get_numeric_values(self.predicate.evaluate(block, indices, random_key))
