"""The bigtable_scan source."""

from feedline.schema import ColumnType
from feedline.v1 import bigtable_pb2 as pb
from feedline_server.bigtable.cells import CellDecoder, Row
from feedline_server.bigtable.spec import KeyRange, TableName
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.properties import PlanProperties, Volatility
from feedline_server.execution.scan import Scan
from feedline_server.plan.context import PlanContext
from feedline_server.plan.scan_node import ScanNode


class BigtableScan(ScanNode[pb.BigtableScan]):
    kind = "bigtable_scan"
    arity = 0

    def plan(self, context: PlanContext) -> PlanProperties:
        self.table, self.keys = TableName.from_spec(self.spec, context.settings), KeyRange.from_spec(self.spec)
        self.cells = CellDecoder(self.spec, ["key"], context.settings)
        volatility = Volatility.DELETES
        if self.cells.end_timestamp_micros is None:
            volatility |= Volatility.ROWS
        schema = {"key": ColumnType("bytes"), **self.cells.schema}
        return self.properties.replace(schema=schema, reads_external_state=True, volatility=volatility)

    def get_canonical_spec(self) -> pb.BigtableScan:
        return pb.BigtableScan(
            table=self.spec.table, **self.keys.get_normalized_fields(), **self.cells.get_normalized_fields()
        )

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        return _TableScan(self, context, position, state)


class _TableScan(Scan):
    """State: the last row key that it has returned."""

    honors_row_limit = True

    def __init__(self, node: BigtableScan, context: ExecutionContext, position: int, last_key: bytes) -> None:
        from feedline_server.bigtable.client import TableClient
        from feedline_server.bigtable.pages import MAX_CONCURRENT_RANGES, PageReader

        self.position, self._cells, self._last_key = position, node.cells, last_key
        page_bytes = context.environment.settings.block_bytes
        self._reservation = context.environment.reserve_memory("its read-ahead")
        self._reservation.resize((MAX_CONCURRENT_RANGES + 1) * page_bytes)
        keys = node.keys.get_range_after(last_key) if last_key and last_key >= node.keys.start else node.keys
        self._pages = PageReader(TableClient(node.table, node.cells), keys, page_bytes)
        self._rows: list[Row] = []
        self._consumed_count = 0

    def save_state(self) -> bytes:
        return self._last_key

    def read_block(self) -> Block | None:
        if self._consumed_count == len(self._rows):
            if not (page := self._pages.read_next_page()):
                return None if page is None else EMPTY_BLOCK
            self._rows, self._consumed_count = page, 0
        rows = self._rows[self._consumed_count : self._consumed_count + self.max_rows]
        block = Block(
            len(rows), {"key": BinaryColumn.from_values([row[0] for row in rows]), **self._cells.decode_columns(rows)}
        )
        self._consumed_count, self._last_key = self._consumed_count + len(rows), rows[-1][0]
        return block
