"""The tokenize_chat operator."""

import datetime
from collections.abc import Set
from contextlib import suppress
from itertools import chain

from feedline.errors import FeedlineError, InvalidArgumentError
from feedline.schema import ColumnType, Schema
from feedline.v1.chat_pb2 import TokenizeChat as TokenizeChatSpec
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.extras import require_extra
from feedline_server.common.validation import get_choice, require_at_least
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.properties import PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.execution.skipping import is_skipping
from feedline_server.operators.chat.directory import read_directory
from feedline_server.operators.chat.fields import FieldReader, has_field
from feedline_server.operators.chat.inputs import get_conversation_columns, get_input_columns, get_output_columns
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.parallel_map import ParallelMapNode
from feedline_server.plan.skipping_scan import SkippingScan
from feedline_server.runtime.stage_executor import Stage

_DEFAULT_DATE = "2026-01-01"
#: The estimated size of tokens and labels, relative to their text.
_OUTPUT_SIZE_RATIO = 3


class TokenizeChat(ParallelMapNode[TokenizeChatSpec]):
    kind = "tokenize_chat"
    only_decodes = True

    def plan_stage(self, context: PlanContext) -> tuple[Stage, PlanProperties]:
        with require_extra("text"):
            from feedline_server.operators.chat.stage import ChatStage

        if any(node.kind == self.kind for node in walk_upstream(self.input)):
            raise InvalidArgumentError("its input comes from another tokenize_chat; give one of them all the columns")
        self._normalized_spec = spec = _normalize_spec(self.spec)
        self.skips_rows = spec.on_error == "skip"
        names = [
            name
            for name, is_optional in get_input_columns(spec).items()
            if not is_optional or has_field(name, self.schema)
        ]
        readers = [FieldReader(name, self.schema) for name in names]
        self._read_columns = {name for reader in readers for name in reader.column_names}
        properties = self.properties.replace(schema=self._build_schema(), row_bytes=_OUTPUT_SIZE_RATIO * self.row_bytes)
        stage = ChatStage(spec, read_directory(spec, context), readers)
        if context.is_new:
            stage.check_template()
        return stage, properties.as_sequential() if self.skips_rows and self.cardinality != 0 else properties

    def _build_schema(self) -> Schema:
        schema = {name: column_type for name, column_type in self.schema.items() if name not in self._read_columns}
        for name in sorted(self.written_columns & schema.keys()):
            raise InvalidArgumentError(f"there is a column {name!r} already; rename it, or leave it out with select")
        for tokens, labels in get_output_columns(self._normalized_spec):
            schema |= {tokens: ColumnType("int32", (None,)), labels: ColumnType("int64", (None,))}
        return schema

    def get_canonical_spec(self) -> TokenizeChatSpec:
        return copy_without_fields(self._normalized_spec, "max_error_rate")

    @property
    def written_columns(self) -> Set[str]:
        return set(chain.from_iterable(get_output_columns(self._normalized_spec)))

    @property
    def read_columns(self) -> Set[str]:
        return self._read_columns

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return SkippingScan(self, self.open_all_rows, context, epoch, position, state)


def preload_tokenizer(spec: TokenizeChatSpec, context: PlanContext) -> None:
    """Fills the cache of tokenizers while the node's inputs are planned. Planning the node reports any error."""
    with suppress(FeedlineError, ImportError):
        from feedline_server.operators.chat.stage import load_tokenizer

        load_tokenizer(read_directory(spec, context))


def _normalize_spec(original: TokenizeChatSpec) -> TokenizeChatSpec:
    """Validates the spec, and returns a copy with its defaults set."""
    spec = copy_without_fields(original)
    spec.columns[:] = get_conversation_columns(spec)
    names = [*spec.columns, *filter(None, [spec.prompt, spec.tools])]
    if len(set(names)) < len(names) or "" in names:
        raise InvalidArgumentError(f"it reads the columns {names}; each must have a name, and be named once")
    spec.train_on = get_choice(spec, "train_on", ["assistant", "last", "all"])
    spec.on_error = "skip" if is_skipping(spec) else "error"
    if spec.HasField("max_length"):
        require_at_least(1, "max_length", spec.max_length)
    try:
        spec.date = datetime.datetime.fromisoformat(spec.date or _DEFAULT_DATE).isoformat()
    except ValueError:
        raise InvalidArgumentError(
            f"date is {spec.date!r}; it must be an ISO 8601 date, as in {_DEFAULT_DATE}"
        ) from None
    return spec
