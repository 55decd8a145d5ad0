"""The tokenize operator."""

from collections.abc import Set

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, ColumnType
from feedline.v1 import language_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.extras import require_extra
from feedline_server.common.validation import ColumnReplacement, require_column
from feedline_server.execution.properties import PlanProperties
from feedline_server.operators.tokenize.files import read_pinned_file
from feedline_server.plan.context import PlanContext
from feedline_server.plan.parallel_map import ParallelMapNode
from feedline_server.runtime.stage_executor import Stage


class Tokenize(ParallelMapNode[language_pb2.Tokenize]):
    kind = "tokenize"
    only_decodes = True

    def plan_stage(self, context: PlanContext) -> tuple[Stage, PlanProperties]:
        with require_extra("text"):
            from feedline_server.operators.tokenize.stage import TokenizeStage

        self._normalized_spec = spec = copy_without_fields(self.spec)
        spec.column, spec.output = spec.column or "text", spec.output or "tokens"
        spec.add_special_tokens = spec.add_special_tokens or not spec.HasField("add_special_tokens")
        require_column(spec.column, self.schema)
        if (column_type := self.schema[spec.column]) not in map(ColumnType, BINARY_DTYPES):
            raise InvalidArgumentError(f"column {spec.column!r} is {column_type}; it must hold one string in each row")
        replacement = ColumnReplacement(spec.column, spec.output, spec.keep)
        schema = replacement.apply(self.schema, ColumnType("int32", (None,)))
        stage = TokenizeStage(
            self._read_tokenizer(context),
            replacement,
            end_token=spec.end_token,
            add_special_tokens=spec.add_special_tokens,
            split_special_tokens=spec.split_special_tokens,
            max_length=spec.max_length if spec.HasField("max_length") else None,
        )
        return stage, self.properties.replace(schema=schema)

    def _read_tokenizer(self, context: PlanContext) -> bytes:
        if not self.spec.path:
            raise InvalidArgumentError("it has no path; give a tokenizer.json under the server's data roots")
        files = context.resolve_files([self.spec.path], ["tokenizer.json"])
        if len(files) > 1:
            raise InvalidArgumentError(f"{self.spec.path!r} matches {len(files)} files; name one tokenizer.json")
        return read_pinned_file(files[0], "tokenizer", context)

    def get_canonical_spec(self) -> language_pb2.Tokenize:
        return self._normalized_spec

    @property
    def written_columns(self) -> Set[str]:
        return {self._normalized_spec.output}

    @property
    def read_columns(self) -> Set[str]:
        return {self._normalized_spec.column}
