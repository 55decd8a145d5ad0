"""The unique operator, which keeps the first row for each key."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, Schema
from feedline.v1 import operators_pb2
from feedline_server.columnar.block import EMPTY_BLOCK, Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.columnar.hash_set import RowHashSet
from feedline_server.columnar.row_encoding import EncodedRows, encode_rows
from feedline_server.common.digest import compute_digest
from feedline_server.common.validation import select_columns
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import time_slice, unpack_state
from feedline_server.execution.filter_scan import StallDetector
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.properties import PlanProperties, Volatility
from feedline_server.execution.scan import Scan
from feedline_server.kernels.jit import UInt64Array
from feedline_server.operators.unique.key_log import DiscardingKeyLog, KeyLog, create_bounded_key_set
from feedline_server.operators.unique.key_writer import KeyWriter
from feedline_server.operators.unique.volatile import VolatileUniqueScan
from feedline_server.plan.context import PlanContext
from feedline_server.plan.scan_node import ScanNode
from feedline_server.runtime.prefetch import OrderedPrefetcher

#: After a block of at least this many rows, another task reads and hashes the next block.
_MIN_PREFETCH_ROWS = 4096


class Unique(ScanNode[operators_pb2.Unique]):
    kind = "unique"

    def plan(self, context: PlanContext) -> PlanProperties:
        self.columns = select_columns(self.schema, self.spec.columns or self.schema)
        for name, column in self.columns.items():
            if column.dtype not in ("bool", *INTEGER_DTYPES, *BINARY_DTYPES):
                raise InvalidArgumentError(
                    f"key column {name!r} is {column.dtype}; keys must be integers, bools, bytes or strings, "
                    "since floats have no exact equality. Name the key columns, and the other columns are kept"
                )
        if self.input.depends_on_epoch(self.columns.keys()):
            return self.properties.replace(order_epoch_dependent=True)
        return self.properties

    def get_required_columns(self, columns: Set[str]) -> Sequence[Set[str]]:
        return [columns | self.columns.keys()]

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        is_key = bool(columns) and columns <= self.columns.keys()  # Otherwise it matters which duplicate comes first.
        is_order_relevant = self.properties.order_epoch_dependent and not is_key
        return is_order_relevant or self.input.depends_on_epoch({*columns, *self.columns})

    def create_scan(self, context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        if Volatility.ROWS in self.properties.volatility:
            return VolatileUniqueScan(self.input, self.columns, context, epoch, position, state)
        return _UniqueScan(self, context, epoch)

    def open_key_log(self, context: ExecutionContext, epoch: int) -> KeyLog:
        """Returns the log of the keys of one pass. The node must not be volatile."""
        epoch = epoch if self.properties.epoch_dependent else 0
        name = compute_digest(None, self.cache_key, str(epoch), *context.list_external_states())
        if context.store_prefix is None:
            return DiscardingKeyLog()
        log = KeyLog(context.store_prefix, name, context.environment.settings.max_key_log_bytes)
        if self.properties.is_migrated:
            log.load_ancestors()
        return log

    def find_input_state(self, context: ExecutionContext, epoch: int, row: int) -> bytes:
        """Returns the latest logged cursor state of the input from which `row` can be reached."""
        log, key_count, reader_state = self.open_key_log(context, epoch), 0, b""
        while (entry := log.read_entry(key_count)) and (key_count := key_count + entry.key_count) <= row:
            reader_state = entry.input_state
        return unpack_state(reader_state, 0, 1)[1][0]


class _HashedBlock(NamedTuple):
    block: Block
    keys: EncodedRows
    hashes: UInt64Array
    #: The input's state after the block.
    state: bytes


class _UniqueScan(Scan):
    """Its position is the number of keys seen. It has no other state.

    To reach a row it loads the keys before it from the log, and reads the input again from where the log ends.
    """

    def __init__(self, node: Unique, context: ExecutionContext, epoch: int) -> None:
        self._node, self._context, self._epoch = node, context, epoch
        self._seen_keys = create_bounded_key_set(node.columns, context)
        self._log = node.open_key_log(context, epoch)
        self._writer = KeyWriter(self._log, context.environment)
        self._input_state = b""
        self._reader: InputReader | None = None
        self._prefetcher: OrderedPrefetcher[_HashedBlock | None] = context.environment.create_prefetcher(1)
        self._is_loading_log = False
        self._detector = StallDetector(
            node.input, node.columns.keys(), "every key has been seen", "put unique before repeat"
        )

    def save_state(self) -> bytes:
        return b""

    def seek_forward(self, index: int) -> None:
        entry = self._log.read_entry(self.position) if self._reader is None and index > self.position else None
        self._is_loading_log = entry is not None and self.position + entry.key_count <= index
        if entry is not None and self._is_loading_log:
            self._seen_keys.add(entry.keys)
            self._input_state = entry.input_state
            self.position = self._writer.logged_key_count = self._seen_keys.key_count

    def read_block(self) -> Block | None:
        if self._is_loading_log:
            return EMPTY_BLOCK
        if self._reader is None:
            self._reader = InputReader.restore(self._node.input, self._context, self._epoch, self._input_state)
        arguments = self._reader, self._node.columns, self._seen_keys
        hashed_block = self._prefetcher.pop_result() if self._prefetcher else _read_and_hash(*arguments)
        if hashed_block is None:
            self._writer.wait_for_writes()
            return None
        block, keys, hashes, input_state = hashed_block
        if block.row_count >= _MIN_PREFETCH_ROWS:
            self._prefetcher.submit(_read_and_hash, *arguments)
        if block.row_count:
            block = block.take(new_rows := self._seen_keys.add(keys, hashes))
            self._detector.record_block(len(hashes), len(new_rows))
            self._writer.add_keys(
                _select_key_columns(block, self._node.columns), self._seen_keys.key_count, input_state
            )
        return block


def _read_and_hash(reader: InputReader, key_schema: Schema, seen_keys: RowHashSet) -> _HashedBlock | None:
    """Does the work for the next block that is independent of the previous block's keys."""
    with time_slice():
        block = reader.read_block()
    if block is None:
        return None
    keys = encode_rows([*_select_key_columns(block, key_schema).columns.values()] or [BinaryColumn.from_values([])])
    return _HashedBlock(block, keys, seen_keys.hash_keys(keys), reader.save_state())


def _select_key_columns(block: Block, key_schema: Schema) -> Block:
    """A key depends on the order of its columns, which `Block.select` need not keep."""
    return (
        Block(block.row_count, {name: block.columns[name] for name in key_schema}) if block.row_count else EMPTY_BLOCK
    )
