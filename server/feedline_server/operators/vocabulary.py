"""The vocabulary operator."""

from collections.abc import Sequence, Set

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, ColumnType
from feedline.v1 import transforms_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, NumericColumn
from feedline_server.columnar.layout import LeafColumn, find_row_index, flatten_rows, map_leaf
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.validation import require_at_least
from feedline_server.execution.properties import PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.operators.checks import format_value, resolve_output_column
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode


class Vocabulary(RowWiseNode[transforms_pb2.Vocabulary]):
    kind = "vocabulary"

    def plan(self, context: PlanContext) -> PlanProperties:
        from feedline_server.columnar.hash_index import HashIndex

        spec = self.spec
        self._output = resolve_output_column(spec.column, spec.output, self.schema)
        column_type = self.schema[spec.column]
        if column_type.dtype not in (*INTEGER_DTYPES, *BINARY_DTYPES):
            raise InvalidArgumentError(
                f"column {spec.column!r} is {column_type}; it must hold strings, bytes or integers"
            )
        if spec.HasField("default_id") and spec.HasField("oov_buckets"):
            raise InvalidArgumentError("it has both default_id and oov_buckets; give only one")
        self._oov_buckets = spec.oov_buckets if spec.HasField("oov_buckets") else 1
        require_at_least(0, "oov_buckets", self._oov_buckets)
        entries = self._load_entries(context, column_type)
        self._entry_count, self._entry_index = len(entries), HashIndex(entries)
        if self._entry_count + self._oov_buckets > 2**63:
            raise InvalidArgumentError(f"oov_buckets is {self._oov_buckets}; the ids must fit int64")
        first_indices = self._entry_index.find_indices(entries)
        for duplicate in np.flatnonzero(first_indices != np.arange(self._entry_count))[:1]:
            raise InvalidArgumentError(
                f"entries {first_indices[duplicate]} and {duplicate} (from 0) are both "
                f"{format_value(entries, duplicate)}; a vocabulary's entries must differ"
            )
        id_type = ColumnType("int64", column_type.shape, column_type.layout)
        return self.properties.replace(schema=self.schema | {self._output: id_type})

    def _load_entries(self, context: PlanContext, column_type: ColumnType) -> LeafColumn:
        spec, is_binary = self.spec, column_type.dtype in BINARY_DTYPES
        if sum(map(bool, (spec.strings, spec.integers, spec.path))) != 1:
            raise InvalidArgumentError("it needs its entries in exactly one of strings, integers and path")
        if spec.path:
            from feedline_server.formats.text.vocabulary import read_vocabulary

            return read_vocabulary(spec.path, column_type.dtype, context)
        if bool(spec.strings) != is_binary:
            expected = "strings" if is_binary else "integers"
            raise InvalidArgumentError(f"column {spec.column!r} is {column_type}, so the entries must be {expected}")
        if is_binary:
            return BinaryColumn.from_values([entry.encode() for entry in spec.strings])
        return NumericColumn(np.array(spec.integers, np.int64))

    def get_canonical_spec(self) -> transforms_pb2.Vocabulary:
        defaults = {"output": self._output == self.spec.column, "oov_buckets": self._oov_buckets == 1}
        return copy_without_fields(self.spec, *(name for name, is_default in defaults.items() if is_default))

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [(columns - {self._output}) | {self.spec.column}]

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        from feedline_server.columnar.hashing import hash_values

        column = block.columns[self.spec.column]

        def look_up_ids(leaf: LeafColumn) -> LeafColumn:
            values = leaf.reshape(-1)
            ids = self._entry_index.find_indices(values)
            unknown = np.flatnonzero(ids < 0)
            if self.spec.HasField("default_id"):
                ids[unknown] = self.spec.default_id
            elif self._oov_buckets:
                ids[unknown] = self._entry_count + hash_values([values.take(unknown)]) % self._oov_buckets
            elif len(unknown):
                row = indices[find_row_index(flatten_rows(column).offsets, unknown[0])]
                raise InvalidArgumentError(
                    f"row {row}: {format_value(values, unknown[0])} in column {self.spec.column!r} is not in the "
                    "vocabulary; give oov_buckets above 0, or default_id"
                )
            return NumericColumn(ids.reshape(leaf.shape))

        return block.with_columns({self._output: map_leaf(column, look_up_ids)})
