"""The from_sparse and read_sparse sources."""

from abc import abstractmethod

import numpy as np
from google.protobuf.message import Message

from feedline.errors import InvalidArgumentError
from feedline.schema import INTEGER_DTYPES, ColumnType
from feedline.v1 import sources_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn, get_numeric_values
from feedline_server.columnar.tensors import make_canonical_tensor, read_tensor
from feedline_server.execution.properties import PlanProperties
from feedline_server.formats.sparse import SparseRows, read_npz
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import SourceNode


class _SparseSource[S: Message](SourceNode[S]):
    @abstractmethod
    def load_rows(self, context: PlanContext) -> SparseRows: ...

    def plan(self, context: PlanContext) -> PlanProperties:
        rows = self._rows = self.load_rows(context)
        row_bytes = 32 + rows.nbytes // max(rows.row_count, 1)
        return self.properties.replace(schema=rows.schema, cardinality=rows.row_count, row_bytes=row_bytes)

    def take(self, indices: Int64Array, epoch: int) -> Block:
        return self._rows.take(indices)


class FromSparse(_SparseSource[sources_pb2.FromSparse]):
    kind = "from_sparse"

    def load_rows(self, context: PlanContext) -> SparseRows:
        shape = list(self.spec.dense_shape)
        value_type, values = read_tensor(self.spec.values, "values")
        index_type, index_column = read_tensor(self.spec.indices, "indices")
        if not len(index_column):
            indices = np.empty((0, len(shape)), np.int64)
        elif index_type.dtype not in INTEGER_DTYPES:
            raise InvalidArgumentError(f"indices has dtype {index_type.dtype}; it must hold integers")
        elif (indices := get_numeric_values(index_column)).shape == (len(values) * len(shape),):
            indices = indices.reshape(len(values), len(shape))
        rows = SparseRows(indices, value_type.dtype, values, shape)
        self._canonical_spec = sources_pb2.FromSparse(
            indices=make_canonical_tensor("", ColumnType("int64"), NumericColumn(indices.astype(np.int64))),
            values=make_canonical_tensor("", value_type, values),
            dense_shape=shape,
        )
        return rows

    def get_canonical_spec(self) -> sources_pb2.FromSparse:
        return self._canonical_spec


class ReadSparse(_SparseSource[sources_pb2.ReadSparse]):
    kind = "read_sparse"

    def load_rows(self, context: PlanContext) -> SparseRows:
        files = context.resolve_files([self.spec.path], [".npz"])
        if len(files) != 1:
            raise InvalidArgumentError(f"path {self.spec.path!r} matches {len(files)} files; it must name one")
        self._file = files[0]
        self._reservation = context.environment.reserve_memory(f"holding {self._file.path}")
        return read_npz(self._file, self._reservation)

    @property
    def held_bytes(self) -> int:
        return self._reservation.nbytes

    def get_file_path(self, file_index: int) -> str:
        return self._file.path

    def take(self, indices: Int64Array, epoch: int) -> Block:
        self._file.check_version()
        return super().take(indices, epoch)
