"""The bucket operator."""

from collections.abc import Sequence, Set
from itertools import pairwise

from feedline._wire.info import INFINITE
from feedline.errors import InvalidArgumentError
from feedline.schema import FLOAT_DTYPES, INTEGER_DTYPES
from feedline.v1 import language_pb2
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.validation import reject_fields, require_at_least, select_columns
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.properties import PlanProperties
from feedline_server.execution.scan import Scan
from feedline_server.operators.batch import map_batch_columns
from feedline_server.operators.checks import select_key_columns
from feedline_server.operators.label_padding import resolve_label_pads
from feedline_server.operators.repeat import Repeat
from feedline_server.plan.context import PlanContext
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.scan_node import ScanNode


class Bucket(ScanNode[language_pb2.Bucket]):
    kind = "bucket"
    merges_rows = True

    def plan(self, context: PlanContext) -> PlanProperties:
        from feedline_server.operators.bucket.scan import create_padders

        self._normalized_spec = spec = self._normalize_spec(context)
        self._padders = create_padders(spec, self._list_boundary_columns(), self.schema, context.settings)
        self._input_names = map_batch_columns(self._padders[-1], self.schema)
        return self.properties.replace(
            schema=self._padders[-1].get_batch_schema(self.schema, None),
            cardinality=INFINITE if self.input.cardinality is INFINITE else self.cardinality,
            row_bytes=max(self.row_bytes * max(spec.size, spec.max_duration > 0), 8 * spec.max_tokens),
        )

    def _list_length_columns(self) -> list[str]:
        return [] if self.spec.by and not self.spec.column else [self.spec.column, *self.spec.more_columns]

    def _list_boundary_columns(self) -> list[str]:
        """Returns the columns that `pad_to_boundary` applies to. A chat's labels keep the shape of its tokens."""
        names = self._list_length_columns()
        if any(node.kind == "tokenize_chat" for node in walk_upstream(self.input)):
            names += [label for name in names if (label := name.removesuffix("tokens") + "labels") in self.schema]
        return names

    def _normalize_spec(self, context: PlanContext) -> language_pb2.Bucket:
        """Validates the spec, and returns a copy with its defaults set."""
        spec = copy_without_fields(self.spec, "allow_duplicates")
        self._check_columns(spec)
        if not (spec.HasField("size") or spec.HasField("max_tokens") or spec.HasField("max_duration")):
            raise InvalidArgumentError("nothing limits a batch; give size, max_tokens or both, or max_duration")
        for name in ("size", "max_tokens", "window"):
            if spec.HasField(name):
                require_at_least(1, name, getattr(spec, name))
        spec.window = spec.window or min(100 * spec.size, 2**62) or 10_000
        require_at_least(spec.size, "window", spec.window, ", the size of a batch")
        if any(low >= high for low, high in pairwise([0, *spec.boundaries])):
            raise InvalidArgumentError(f"boundaries is {list(spec.boundaries)}; they must ascend, from 1 or more")
        if not spec.boundaries:
            reject_fields(spec, ["pad_to_boundary"], "boundaries=")

        is_repeated = any(isinstance(node, Repeat) and node.count != 1 for node in walk_upstream(self.input))
        if is_repeated and not self.spec.allow_duplicates and not self.properties.origin_error:
            spec.allow_duplicates = False  # Set only where it has an effect, since format 1 lacks the field.
        is_explicit = "*" in spec.pad and spec.pad["*"].HasField("fill")  # The default is a "*" without a fill.
        for name, pad in resolve_label_pads(spec.pad, self.schema, context, is_explicit).items():
            spec.pad[name].CopyFrom(pad)
        return spec

    def _check_columns(self, spec: language_pb2.Bucket) -> None:
        select_key_columns(self.schema, spec.by, "by")
        columns = select_columns(self.schema, self._list_length_columns())
        durations = [name for name, column in columns.items() if column.shape == () and column.dtype in FLOAT_DTYPES]
        if not columns:
            reject_fields(spec, ["max_tokens", "max_duration", "boundaries", "more_columns"], "a column")
        if spec.HasField("max_duration") or (durations and not spec.HasField("max_tokens")):
            reject_fields(spec, ["max_tokens"], "lengths, and without max_duration")
            for name in columns.keys() - durations:
                raise InvalidArgumentError(
                    f"column {name!r} is {columns[name]}; a duration must be a float, in seconds"
                )
            if spec.HasField("max_duration") and not 0.001 <= spec.max_duration <= 1e12:
                raise InvalidArgumentError(
                    f"max_duration is {spec.max_duration}; it must be from 0.001 to 1e12 seconds"
                )
            return
        for name, column_type in columns.items():
            is_length = column_type.shape == () and column_type.dtype in INTEGER_DTYPES
            if column_type.layout == "sparse" or not (column_type.shape or is_length):
                raise InvalidArgumentError(
                    f"column {name!r} is {column_type}; it must hold lists, or integers that are the lengths. For "
                    "durations in seconds, give max_duration instead of max_tokens"
                )

    def get_canonical_spec(self) -> language_pb2.Bucket:
        return self._normalized_spec

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [{*self._list_length_columns(), *self.spec.by, *(self._input_names[name] for name in columns)}]

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        from feedline_server.operators.bucket.scan import BucketScan

        scan = BucketScan(self._normalized_spec, self._padders, self.input, context, epoch, state)
        scan.position = position
        return scan
