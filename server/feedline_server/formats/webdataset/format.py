"""WebDataset tar files, with one row for each sample. Member contents are never executed or unpickled."""

import copy
import functools
import json
from collections.abc import Set
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import ColumnType
from feedline.v1 import formats_pb2
from feedline_server.columnar.arrow_arrays import to_arrow
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.base import FormatContext
from feedline_server.formats.decoded_stream import DecodedStream
from feedline_server.formats.records.binary import BinaryRecordFormat
from feedline_server.formats.records.boundaries import FileLayout
from feedline_server.formats.records.sampling import SAMPLE_BYTES, iter_samples
from feedline_server.formats.text.converter import RowMajorFields, TextConverter
from feedline_server.formats.text.values import validate_schema_types
from feedline_server.formats.webdataset import tar
from feedline_server.kernels.jit import ByteArray, Int64Array

KEY_COLUMN = "__key__"


class WebDatasetFormat(BinaryRecordFormat):
    format_name = "tar"

    def __init__(self, spec: formats_pb2.ReadWebdataset, context: FormatContext) -> None:
        super().__init__(context, functools.partial(tar.split_samples, raw_sparse=spec.raw_sparse_members))
        self._spec = spec
        available = [KEY_COLUMN, *json.loads(context.plan_context.get_or_pin("fields", self._infer_fields))]
        if spec.allow_missing:  # The spec may name a rare field that the first samples lack.
            named = [*spec.schema, *spec.columns]
            available += [name for name in named if name not in context.partition_columns and name not in available]
        names = context.select_columns(available)
        #: The fields that each sample is checked for, whether or not a projection omits them.
        self._fields = [name for name in names if name != KEY_COLUMN]
        self._field_array = pa.array([name.encode() for name in self._fields], pa.large_binary())
        dtypes = {KEY_COLUMN: "string"} | validate_schema_types(spec.schema, available)
        self._converter = TextConverter({name: dtypes[name] for name in names if name in dtypes}, spec.fill_null)
        self.schema = {name: self._converter.schema.get(name, ColumnType("bytes")) for name in names}

    def with_projection(self, columns: Set[str]) -> Self:
        projected = copy.copy(self)
        projected._converter = self._converter.with_projection(columns)
        projected.schema = {name: column_type for name, column_type in self.schema.items() if name in columns}
        return projected

    def get_layout(self, stream: DecodedStream) -> FileLayout[Block]:
        return FileLayout(0, self.splitter, self._decode_samples)

    def _infer_fields(self) -> bytes:
        """Returns the sorted field names of the first samples, as JSON."""

        def list_fields(data: ByteArray, starts: Int64Array, stops: Int64Array) -> list[bytes]:
            members = tar.list_members(data, starts, stops, self._spec.raw_sparse_members)
            fields: list[bytes] = to_arrow(members.fields).unique().to_pylist()
            return fields

        max_bytes = self.settings.max_inference_bytes if self._spec.allow_missing else SAMPLE_BYTES
        samples = iter_samples(self, lambda _: FileLayout(0, self.splitter, list_fields), max_bytes)
        names = {name for fields in samples for name in fields} - {KEY_COLUMN.encode()}
        return json.dumps(sorted(name.decode(errors="replace") for name in names)).encode()

    def _decode_samples(self, data: ByteArray, starts: Int64Array, stops: Int64Array) -> Block:
        members, row_count = tar.list_members(data, starts, stops, self._spec.raw_sparse_members), len(starts)
        field_indices = pc.index_in(to_arrow(members.fields), self._field_array).fill_null(-1)
        field_indices = field_indices.to_numpy().astype(np.int64)
        selected = np.flatnonzero(field_indices >= 0)
        # Each selected member's index in a column-major matrix of fields and samples.
        slots = field_indices[selected] * row_count + members.sample_indices[selected]
        member_counts = np.bincount(slots, minlength=len(self._fields) * row_count)
        self._check_members(members, field_indices, member_counts.reshape(-1, row_count))
        offsets, lengths = np.zeros(len(member_counts), np.int64), np.full(len(member_counts), -1)
        offsets[slots], lengths[slots] = members.contents.starts[selected], members.contents.lengths[selected]
        matrix = BinaryColumn(offsets, lengths, data)
        columns = {
            name: matrix.slice(index * row_count, (index + 1) * row_count)
            for index, name in enumerate(self._fields)
            if name in self.schema
        }
        if KEY_COLUMN in self.schema:
            columns[KEY_COLUMN] = members.keys.take(np.searchsorted(members.sample_indices, np.arange(row_count)))
        groups = (RowMajorFields([name], to_arrow(columns[name])) for name in self._converter.schema)
        converted = self._converter.convert(groups).columns
        return Block(row_count, {name: (converted if name in converted else columns)[name] for name in self.schema})

    def _check_members(self, members: tar.Members, field_indices: Int64Array, member_counts: Int64Array) -> None:
        """`field_indices` is -1 for a member that is not selected. `member_counts` is indexed by field and sample."""
        sample = f"sample {_get_string(members.keys, 0)!r}"
        lengths = members.contents.lengths
        if (is_link := (lengths < 0) & ((field_indices >= 0) | (lengths == tar.SPARSE_LENGTH))).any():
            raise InvalidArgumentError(
                f"the field {_get_string(members.fields, int(is_link.argmax()))!r} of {sample} is a link or a sparse "
                "file, which is unsupported; create the archive with tar --dereference --hard-dereference and without "
                "--sparse, or with bsdtar --no-read-sparse"
            )
        if (field_indices < 0).any() and not self._spec.columns:
            raise InvalidArgumentError(
                f"{sample} has a field {_get_string(members.fields, int(field_indices.argmin()))!r}, which the first "
                "samples lack; list the fields to read in columns=, with allow_missing=True if some samples lack one"
            )
        if (member_counts > 1).any():
            raise DataLossError(f"{sample} has the field {self._fields[member_counts.max(axis=1).argmax()]!r} twice")
        if not (member_counts.all() or self._spec.allow_missing):
            raise InvalidArgumentError(
                f"{sample} lacks the field {self._fields[member_counts.min(axis=1).argmin()]!r}; a sample's members "
                "must be adjacent in the archive. Omit the field from columns=, or pass allow_missing=True"
            )


def _get_string(column: BinaryColumn, row: int) -> str:
    return column.slice(row, row + 1).concat_values().tobytes().decode(errors="replace")
