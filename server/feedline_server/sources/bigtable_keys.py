"""The bigtable_sample_keys and bigtable_key_ranges sources."""

from abc import abstractmethod

import numpy as np
from google.protobuf.message import Message

from feedline.schema import ColumnType
from feedline.v1 import bigtable_pb2 as pb
from feedline.v1.store_pb2 import CursorState
from feedline_server.bigtable.spec import KeyRange, TableName
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, NumericColumn
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, pack_state
from feedline_server.execution.properties import Access, PlanProperties
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node


class _KeySampleSource[S: Message](Node[S]):
    """Its rows derive from one sample of row keys, which is part of the stream's state."""

    arity = 0

    def plan(self, context: PlanContext) -> PlanProperties:
        self._table = TableName.from_spec(self.spec, context.settings)
        return self.properties.replace(access=Access.SEQUENTIAL, reads_external_state=True)

    def sample_keys(self) -> list[tuple[bytes, int]]:
        from feedline_server.bigtable.client import TableClient

        return TableClient(self._table).sample_keys()

    @abstractmethod
    def create_block(self, sample: CursorState) -> Block: ...

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        return _BlockCursor(self.label, self.create_block(CursorState.FromString(context.external_states[self.digest])))


class BigtableSampleKeys(_KeySampleSource[pb.BigtableSampleKeys]):
    kind = "bigtable_sample_keys"

    def plan(self, context: PlanContext) -> PlanProperties:
        return super().plan(context).replace(schema={"key": ColumnType("bytes"), "offset_bytes": ColumnType("int64")})

    def get_canonical_spec(self) -> pb.BigtableSampleKeys:
        return pb.BigtableSampleKeys(table=self.spec.table)

    def fetch_external_state(self) -> bytes:
        samples = self.sample_keys()
        return pack_state([offset % 2**64 for _, offset in samples], [key for key, _ in samples])

    def create_block(self, sample: CursorState) -> Block:
        offsets = np.array(sample.numbers, np.uint64).view(np.int64)
        return Block(
            len(offsets), {"key": BinaryColumn.from_values(sample.parts), "offset_bytes": NumericColumn(offsets)}
        )


class BigtableKeyRanges(_KeySampleSource[pb.BigtableKeyRanges]):
    kind = "bigtable_key_ranges"

    def plan(self, context: PlanContext) -> PlanProperties:
        properties = super().plan(context)
        self._key_range = KeyRange.from_spec(self.spec)
        return properties.replace(schema={"start": ColumnType("bytes"), "end": ColumnType("bytes")})

    def get_canonical_spec(self) -> pb.BigtableKeyRanges:
        return pb.BigtableKeyRanges(table=self.spec.table, **self._key_range.get_normalized_fields())

    def fetch_external_state(self) -> bytes:
        return pack_state(parts=[key for key, _ in self.sample_keys() if self._key_range.is_interior_key(key)])

    def create_block(self, sample: CursorState) -> Block:
        ranges = self._key_range.split_at(sample.parts)
        starts, ends = [key_range.start for key_range in ranges], [key_range.end for key_range in ranges]
        return Block(len(ranges), {"start": BinaryColumn.from_values(starts), "end": BinaryColumn.from_values(ends)})


class _BlockCursor(Cursor):
    def __init__(self, label: str, block: Block) -> None:
        super().__init__(label)
        self._block = block

    @property
    def length(self) -> int:
        return self._block.row_count

    def fetch_rows(self, indices: Int64Array) -> Block:
        return self._block.take(indices)
