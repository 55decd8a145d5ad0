"""The parse_example operator."""

import difflib
from collections.abc import Sequence, Set
from contextlib import suppress
from typing import Any

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import ColumnType
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.common.validation import require_column
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.properties import PlanProperties
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node
from feedline_server.plan.parallel_map import ParallelMapNode
from feedline_server.runtime.stage_executor import Stage, StageHandle

# Inferred features depend on these sample sizes, and fingerprints depend on inferred features.
_SAMPLE_RECORDS = 10_000
_SAMPLE_BYTES = 32 << 20
#: The smaller sample that is checked against declared features.
_PROBE_RECORDS = 1000
_PROBE_BYTES = 4 << 20
#: Pinned only if feature lists are read, so that it changes the fingerprint only then.
_FEATURE_LISTS_PIN = "feature lists"


class ParseExample(ParallelMapNode[formats_pb2.ParseExample]):
    kind = "parse_example"

    def plan_stage(self, context: PlanContext) -> tuple[Stage, PlanProperties]:
        from feedline_server.formats.tfrecord.example import ExampleParser

        column = self._column = self.spec.column or "record"
        require_column(column, self.schema)
        if self.schema[column] != ColumnType("bytes"):
            raise InvalidArgumentError(
                f"column {column!r} is {self.schema[column]}; it must hold one record's bytes, so parse before batch"
            )
        features = self.spec.features
        if not features:
            pinned = context.get_or_pin("features", lambda: self._infer_features(context))
            features = formats_pb2.ParseExample.FromString(pinned).features
        parser = ExampleParser(features, column, not self.spec.features, self._resolve_feature_lists(context))
        if context.is_new and self.spec.features:
            self._reject_misspelled_features(context)
        schema = {name: column_type for name, column_type in self.schema.items() if name != column}
        for feature in features:
            if not feature.name or feature.name in schema:
                raise InvalidArgumentError(f"a feature is named {feature.name!r}; each column needs a name of its own")
            schema[feature.name] = parser.schema[feature.name]
        self._parser = parser
        return parser, self.properties.replace(schema=schema)

    def get_canonical_spec(self) -> formats_pb2.ParseExample:
        return formats_pb2.ParseExample(features=self.spec.features, column=self._column)

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [(columns - self._parser.schema.keys()) | {self._column}]

    def with_projection(self, columns: Set[str]) -> Node[Any]:
        if not (unused_features := self._parser.schema.keys() - columns):
            return self
        parser = self._parser.with_projection(columns)
        schema = {name: column_type for name, column_type in self.schema.items() if name not in unused_features}
        properties = self.properties.replace(schema=schema)
        return self.copy_with(_parser=parser, _stage_handle=StageHandle(parser), properties=properties)

    def _resolve_feature_lists(self, context: PlanContext) -> bool | None:
        """Returns the `feature_lists` argument of ExampleParser."""
        from feedline_server.formats.tfrecord.example import find_list_names

        if self.spec.HasField("feature_lists"):
            if self.spec.feature_lists:
                _pin_feature_lists(context)
            return self.spec.feature_lists
        if context.is_new and self.spec.features:
            with suppress(DataLossError, InvalidArgumentError):  # The stream reports these.
                names = find_list_names(self._read_sample(context, _PROBE_RECORDS, _PROBE_BYTES))
                if any(feature.name in names for feature in self.spec.features):
                    _pin_feature_lists(context)
        return _FEATURE_LISTS_PIN in context.pins.inferred or None

    def _reject_misspelled_features(self, context: PlanContext) -> None:
        """A variable-length feature that no record has would otherwise be empty in every row, without an error."""
        from feedline_server.formats.tfrecord.example import infer_features

        list_names = [feature.name for feature in self.spec.features if -1 in feature.shape]
        if not list_names:
            return
        try:
            records = self._read_sample(context, _PROBE_RECORDS, _PROBE_BYTES)
            present = {feature.name for feature in infer_features(records, True)}
        except DataLossError, InvalidArgumentError:  # The stream reports these, if they affect it.
            return
        undeclared = sorted(present - {feature.name for feature in self.spec.features})
        for name in list_names:
            if name not in present and (similar := difflib.get_close_matches(name, undeclared, 1, 0.8)):
                raise InvalidArgumentError(
                    f"none of the first records has a feature {name!r}, but they have {similar[0]!r}; correct the "
                    f"name, or declare {similar[0]!r} too if both are intended"
                )

    def _infer_features(self, context: PlanContext) -> bytes:
        """Returns a serialized ParseExample message with the features of a sample of records."""
        from feedline_server.formats.tfrecord.example import find_list_names, infer_features

        records = self._read_sample(context, _SAMPLE_RECORDS, _SAMPLE_BYTES)
        allows_lists = self.spec.feature_lists or not self.spec.HasField("feature_lists")
        if has_lists := allows_lists and bool(find_list_names(records)):
            _pin_feature_lists(context)
        if not (features := infer_features(records, has_lists)):
            raise InvalidArgumentError("its first records have no features to infer; give them")
        return formats_pb2.ParseExample(features=features).SerializeToString()

    def _read_sample(self, context: PlanContext, max_records: int, max_bytes: int) -> BinaryColumn:
        """Returns the first records of the node that produces the column, before any shuffle or filter."""
        node = self.input
        while node.inputs and node.input.schema.get(self._column) == ColumnType("bytes"):
            node = node.input
        if node.properties.reads_external_state or (node.inputs and not node.is_indexed):
            raise InvalidArgumentError(f"features cannot be inferred from {node.label}; give them")
        if node.inputs:  # It may read a global shuffle, which needs random access.
            node = context.plan_projection(node, {self._column})
        reader = InputReader(node, context.create_execution_context(), 0, 0, b"")
        blocks, sample_bytes = [], 0
        while sample_bytes < max_bytes and reader.position < max_records:
            if (block := reader.read_block(max_records - reader.position)) is None:
                break
            if block.row_count:
                blocks.append(Block(block.row_count, {"record": block.columns[self._column]}))
                sample_bytes += blocks[-1].nbytes - 16 * block.row_count  # Without each value's start and length.
        records = concat_blocks(blocks).columns.get("record", BinaryColumn.from_values([]))
        assert isinstance(records, BinaryColumn)
        return records.slice(0, int(records.lengths.cumsum().searchsorted(max_bytes)) + 1)


def _pin_feature_lists(context: PlanContext) -> None:
    context.get_or_pin(_FEATURE_LISTS_PIN, lambda: b"read")
