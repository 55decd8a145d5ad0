"""The base class of the nodes that read one media file in each row, or one in each item of a batch."""

from abc import abstractmethod
from collections.abc import Sequence, Set
from typing import Any, ClassVar

import numpy as np
from google.protobuf.message import Message

from feedline.errors import InvalidArgumentError
from feedline.schema import ColumnType, Schema
from feedline.v1.operators_pb2 import Pad
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn, get_min_row_bytes
from feedline_server.columnar.layout import to_list_column
from feedline_server.columnar.pad import BatchPadder
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.extras import require_extra
from feedline_server.common.validation import get_choice, reject_fields, require_column
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.properties import PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.execution.skipping import ERROR_COLUMN, is_skipping
from feedline_server.kernels.jit import Int64Array
from feedline_server.media.stage import ITEM_COLUMN, MediaStage, StageContext, list_identifying_columns
from feedline_server.plan.context import PlanContext
from feedline_server.plan.parallel_map import ParallelMapNode
from feedline_server.plan.skipping_scan import SkippingScan
from feedline_server.runtime.stage_executor import Stage

#: The estimated ratio of decoded data of variable size to its file.
_COMPRESSION_RATIO = 10


class MediaNode[S: Message](ParallelMapNode[S]):
    """Its spec has the fields `column`, `output`, `on_error` and `max_error_rate`."""

    only_decodes = True
    #: The package's extra that has the decoder.
    extra: ClassVar[str]
    #: Whether it has the field `keep`, and its output replaces `column`. Otherwise it only adds columns.
    replaces_column: ClassVar[bool] = True

    @abstractmethod
    def create_stage(self, spec: S, context: StageContext) -> MediaStage:
        """Validates the remaining fields of `spec` and sets their defaults. It imports the decoder."""

    def list_replaced_columns(self) -> Sequence[str]:
        """Returns the input columns, other than `column`, that the stage reads and replaces."""
        return ()

    def list_parameter_columns(self) -> Sequence[str]:
        """Returns the input columns that the stage reads and keeps."""
        return ()

    def plan_stage(self, context: PlanContext) -> tuple[Stage, PlanProperties]:
        spec: Any = copy_without_fields(self.spec)
        self.normalized_spec, spec.output = spec, spec.output or spec.column
        spec.column = self.resolve_file_column(spec.column)
        #: The first dimension of a column that holds lists of files, or () for one file.
        self.list_shape = self.schema[spec.column].shape or ()
        self._normalize_error_options(spec)
        with require_extra(self.extra):
            stage = self.create_stage(spec, StageContext(self.kind, context.settings, context.environment.memory_pool))
        self.uses_position = self.is_random
        self._new_schema = stage.schema | (
            {f"{spec.output}_valid": ColumnType("bool")} if spec.on_error == "flag" else {}
        )
        file_bytes = sum(map(get_min_row_bytes, self._new_schema.values()))
        is_variable = any(None in (column_type.shape or ()) for column_type in self._new_schema.values())
        if self.list_shape:
            self._padder = BatchPadder({"*": Pad()}, self._new_schema, context.settings)
            self._new_schema = self._padder.get_batch_schema(self._new_schema, self.list_shape[0])
        is_replaced = self.replaces_column and not spec.keep
        self._removed_columns = {*[spec.column] * is_replaced, *self.list_replaced_columns()}
        properties = self.properties.replace(
            schema=self._build_schema(),
            row_bytes=self.row_bytes + (_COMPRESSION_RATIO * self.row_bytes if is_variable else file_bytes),
            epoch_dependent=self.properties.epoch_dependent or self.is_random,
        )
        return stage, properties.as_sequential() if self.skips_rows and self.cardinality != 0 else properties

    def resolve_file_column(self, name: str) -> str:
        """Returns the bytes column that `name` stands for. It may be the name of a Hugging Face struct."""
        if name not in self.schema and f"{name}.bytes" in self.schema:
            name += ".bytes"
        require_column(name, self.schema)
        if (column_type := self.schema[name]).dtype != "bytes" or column_type.shape is None or column_type.shape[1:]:
            hint = "; read the files that it names with load_files" * (column_type.dtype == "string")
            raise InvalidArgumentError(
                f"column {name!r} is {column_type}; it must hold the bytes of one file, or a list of them{hint}"
            )
        return name

    def _normalize_error_options(self, spec: Any) -> None:
        choices = ["error", "skip", "flag"] if self.replaces_column else ["error", "skip"]
        if spec.on_error != "fail" and get_choice(spec, "on_error", choices) == "flag":
            reject_fields(spec, ["max_error_rate"], "on_error='skip'")
            return
        self.skips_rows = is_skipping(spec)
        spec.on_error = "skip" if self.skips_rows else "error"
        if self.skips_rows and self.list_shape:
            raise InvalidArgumentError(
                f"column {spec.column!r} holds lists of files, so on_error='skip' would drop a whole list for one "
                "file; skip before batching, or decode with on_error='flag'"
            )

    def _build_schema(self) -> Schema:
        """The new columns follow `column`."""
        schema: Schema = {}
        for name, column_type in self.schema.items():
            if name not in self._removed_columns:
                if name in self._new_schema:
                    raise InvalidArgumentError(f"there is a column {name!r} already; give output= another name")
                schema[name] = column_type
            if name == self.normalized_spec.column:
                schema |= self._new_schema
        return schema

    def get_canonical_spec(self) -> S:
        spec: S = copy_without_fields(self.normalized_spec, "max_error_rate")
        return spec

    @property
    def written_columns(self) -> Set[str]:
        return self._new_schema.keys()

    @property
    def read_columns(self) -> Set[str]:
        return {self.normalized_spec.column, *self.list_replaced_columns(), *self.list_parameter_columns()}

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return SkippingScan(self, self.open_all_rows, context, epoch, position, state)

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        identifying_columns = (name for column in self.read_columns for name in list_identifying_columns(column))
        inputs = block.select({*self.read_columns, *(name for name in identifying_columns if name in block.columns)})
        results = (
            self._apply_to_items(inputs, indices, epoch) if self.list_shape else super().apply(inputs, indices, epoch)
        )
        columns = {**block.columns, **results.columns}
        return Block(block.row_count, {name: columns[name] for name in (*self.schema, ERROR_COLUMN) if name in columns})

    def _apply_to_items(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        """The executor divides the items among threads, so even a single batch is decoded in parallel."""
        schema, column = self.input.schema, self.normalized_spec.column
        lists = {
            name: to_list_column(values, schema[name])
            for name, values in block.columns.items()
            if name in self.read_columns or schema.get(name) == ColumnType("string", self.list_shape)
        }
        counts, offsets = lists[column].counts, lists[column].offsets
        if not counts.all():
            raise InvalidArgumentError(
                f"row {indices[counts.argmin()]:,} of column {column!r} is an empty list; remove such rows with filter"
            )
        items = {name: values.items for name, values in lists.items() if np.array_equal(values.counts, counts)}
        for name in self.read_columns - items.keys():
            raise InvalidArgumentError(f"the lists in the columns {column!r} and {name!r} have different lengths")
        items[ITEM_COLUMN] = NumericColumn(np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts))
        results = super().apply(Block(int(offsets[-1]), items), np.repeat(indices, counts), epoch)
        return self._padder.stack_rows(results, counts, self._new_schema)
