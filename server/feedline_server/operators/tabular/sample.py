"""The sample operator."""

from typing import TYPE_CHECKING

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import FLOAT_DTYPES, INTEGER_DTYPES
from feedline.v1 import tabular_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import get_numeric_values
from feedline_server.common.validation import require_at_least, select_columns
from feedline_server.execution.cursor import Cursor
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key, generate_random_words
from feedline_server.operators.checks import select_key_columns
from feedline_server.operators.tabular.indexing_node import IndexingNode
from feedline_server.plan.context import PlanContext

if TYPE_CHECKING:
    from feedline_server.operators.tabular.weight_index import WeightIndex


class Sample(IndexingNode[tabular_pb2.Sample, "WeightIndex"]):
    kind = "sample"
    forwards_columns = True

    def plan(self, context: PlanContext) -> PlanProperties:
        spec = self.spec
        if not spec.weights and not spec.balance_by:
            raise InvalidArgumentError("it needs weights or balance_by; for a random subset, use split or shuffle")
        require_at_least(0, "count", spec.count)
        select_key_columns(self.schema, spec.balance_by, "balance_by")
        weight_columns = select_columns(self.schema, [spec.weights] if spec.weights else [])
        for name, column_type in weight_columns.items():
            if column_type.shape != () or column_type.dtype not in ("bool", *INTEGER_DTYPES, *FLOAT_DTYPES):
                raise InvalidArgumentError(f"column {name!r} is {column_type}; a weight must be one real number")
        properties = self.plan_index(context, [*weight_columns, *spec.balance_by])
        return properties.replace(epoch_dependent=True, order_epoch_dependent=True)

    def count_rows(self, context: PlanContext) -> int:
        if not (length := self.input.length):
            return 0
        if context.is_new:
            self.get_index()  # Reports invalid weights.
        return self.spec.count if self.spec.HasField("count") else length

    def build_index(self, row_count: int, rows: Block) -> WeightIndex:
        from feedline_server.columnar.key_index import find_first_equal_rows
        from feedline_server.operators.tabular.weight_index import WeightIndex

        name = self.spec.weights
        weights = get_numeric_values(rows.columns[name]).astype(np.float64) if name else np.ones(row_count)
        for row in np.flatnonzero(~np.isfinite(weights) | (weights < 0))[:1]:
            raise InvalidArgumentError(
                f"row {row:,} has the weight {weights[row]} in column {name!r}; a weight must be finite and not "
                "negative, so replace it with map"
            )
        if not weights.any():
            raise InvalidArgumentError(f"every weight in column {name!r} is 0; at least one must be positive")
        if self.spec.balance_by:
            classes = find_first_equal_rows([rows.columns[name] for name in self.spec.balance_by])
            weights /= weights.max()
            np.divide(weights, np.bincount(classes, weights)[classes], out=weights, where=weights > 0)
        return WeightIndex(weights)

    def locate_rows(self, indices: Int64Array, epoch: int) -> Int64Array:
        """Returns the input row that is drawn at each of `indices`."""
        key = np.uint64(derive_key("sample", self.spec.seed, epoch))
        return self.get_index().draw_rows(generate_random_words(indices, key))

    def read_rows(self, source: Cursor, indices: Int64Array, epoch: int) -> Block:
        return source.take(self.locate_rows(indices, epoch))
