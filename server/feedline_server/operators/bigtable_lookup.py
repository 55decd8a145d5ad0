"""The bigtable_lookup operator."""

from collections.abc import Sequence, Set
from itertools import pairwise

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError, NotFoundError
from feedline.schema import BINARY_DTYPES, ColumnType
from feedline.v1 import bigtable_pb2
from feedline_server.bigtable.cells import CellDecoder, Row
from feedline_server.bigtable.spec import MAX_KEY_BYTES, TableName, get_choice_field
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.common.validation import require_column
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.properties import PlanProperties, Volatility
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import RowWiseNode
from feedline_server.runtime.concurrent_io import map_concurrently

_MAX_KEYS_PER_REQUEST = 512
#: Bigtable rejects a request larger than 512 KiB.
_MAX_KEY_BYTES_PER_REQUEST = 256 << 10


class BigtableLookup(RowWiseNode[bigtable_pb2.BigtableLookup]):
    kind = "bigtable_lookup"
    is_expensive = True

    def plan(self, context: PlanContext) -> PlanProperties:
        from feedline_server.bigtable.client import TableClient

        table_name, self._key_column = TableName.from_spec(self.spec, context.settings), self.spec.key or "key"
        require_column(self._key_column, self.schema)
        if (key_type := self.schema[self._key_column]) not in map(ColumnType, BINARY_DTYPES):
            raise InvalidArgumentError(
                f"key column {self._key_column!r} is {key_type}; it must hold one bytes or string value, "
                "so compute the row key first, and look up before batching"
            )
        if not self.spec.columns:
            raise InvalidArgumentError("it has no columns; name at least one, as in {'label': 'family:qualifier'}")
        self._on_missing_row = get_choice_field(self.spec, "on_missing_row", ("error", "skip", "null"))
        self.skips_rows = self._on_missing_row == "skip"
        self._decoder = CellDecoder(self.spec, self.schema, context.settings)
        self._client = TableClient(table_name, self._decoder)

        volatility = self.properties.volatility
        if self._decoder.end_timestamp_micros is None:
            volatility |= (Volatility.VALUES | Volatility.ROWS) if self.skips_rows else Volatility.VALUES
        if self.skips_rows:
            volatility |= Volatility.DELETES
        schema = self.schema | self._decoder.schema
        properties = self.properties.replace(schema=schema, volatility=volatility, reads_external_state=True)
        return properties.as_sequential() if self.skips_rows else properties

    def get_canonical_spec(self) -> bigtable_pb2.BigtableLookup:
        fields = self._decoder.get_normalized_fields()
        return bigtable_pb2.BigtableLookup(
            table=self.spec.table, key=self._key_column, on_missing_row=self._on_missing_row, **fields
        )

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [(columns - self._decoder.schema.keys()) | {self._key_column}]

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return _SkippingScan(self, InputReader.restore(self.input, context, epoch, state), position)

    def apply(self, block: Block, indices: Int64Array, epoch: int) -> Block:
        return self.join_rows(block)

    def join_rows(self, block: Block) -> Block:
        """Returns `block` with the looked-up columns. With on_missing_row="skip", it may have fewer rows."""
        column = block.columns[self._key_column]
        assert isinstance(column, BinaryColumn)
        data, offsets = column.concat_values().tobytes(), lengths_to_offsets(np.maximum(column.lengths, 0))
        keys = [data[start:stop] for start, stop in pairwise(offsets.tolist())]
        responses = map_concurrently(self._client.read_keys, _split_into_requests(keys))
        rows_by_key = {row[0]: row for rows in responses for row in rows}
        if self.skips_rows:
            block = block.take(np.flatnonzero([key in rows_by_key for key in keys]))
            keys = [key for key in keys if key in rows_by_key]
        elif self._on_missing_row == "error" and (missing := [key for key in keys if key not in rows_by_key]):
            raise NotFoundError(
                f"{self.spec.table} has no row {missing[0]!r:.200}; on_missing_row='skip' or 'null' allows that"
            )
        null_cells = [None] * len(self._decoder.slots)
        rows: list[Row] = [rows_by_key.get(key) or [key, *null_cells] for key in keys]
        columns = self._decoder.decode_columns(rows, is_placeholder=lambda row: row[0] not in rows_by_key)
        return block.with_columns(columns) if rows else EMPTY_BLOCK


class _SkippingScan(Scan):
    honors_row_limit = True

    def __init__(self, node: BigtableLookup, reader: InputReader, position: int) -> None:
        self._node, self._reader, self.position = node, reader, position

    def save_state(self) -> bytes:
        return self._reader.save_state()

    def read_block(self) -> Block | None:
        block = self._reader.read_block(min(self.max_rows, 4 * _MAX_KEYS_PER_REQUEST))
        return self._node.join_rows(block) if block and block.row_count else block


def _split_into_requests(keys: list[bytes]) -> list[list[bytes]]:
    """Returns the distinct valid row keys in ascending order, in groups that each fit one request."""
    valid_keys = sorted({key for key in keys if 0 < len(key) <= MAX_KEY_BYTES})
    count = min(_MAX_KEYS_PER_REQUEST, _MAX_KEY_BYTES_PER_REQUEST // max(map(len, valid_keys), default=1))
    return [valid_keys[start : start + count] for start in range(0, len(valid_keys), count)]
