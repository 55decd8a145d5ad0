"""Scans of a table at `as_of` for several ranks. Deletes can still change such a table.

Ranks divide the rows by index, so all of them must find the same row at each index, whenever and on whichever replica
they read it. The first reader of each span of indices stores its digest, and a later reader that finds other rows
fails. States are those of `VolatileScanCursor`, so a resume is checked on any store and any number of ranks.
"""

from collections.abc import Callable
from typing import NamedTuple

from feedline.errors import FailedPreconditionError
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.common.digest import compute_digest
from feedline_server.execution.block_sizer import MAX_BLOCK_ROWS
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, pack_state, unpack_state
from feedline_server.execution.operator import Operator
from feedline_server.execution.scan import Scan, ScanChunk, ScanFactory
from feedline_server.execution.shared_scan import open_shared_reader
from feedline_server.execution.volatile_cursor import VolatileScanCursor, add_rows_to_digest
from feedline_server.store.base import StorePrefix

_LENGTH_KEY = "length"


def open_as_of_cursor(
    node: Operator, create_scan: ScanFactory, context: ExecutionContext, epoch: int, state: bytes
) -> Cursor:
    def create_verified_scan(context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        scan = create_scan(context, epoch, position, state)
        if not node.reads_bigtable:  # Its rows are a function of rows that have been verified.
            return scan
        name = compute_digest(None, node.digest, str(epoch), *node.schema, *context.list_external_states())
        return _VerifiedScan(scan, context.get_store_prefix() / "spans" / name)

    def create_shared_scan(context: ExecutionContext, epoch: int, position: int, state: bytes) -> Scan:
        if context.rank_group is None:
            return create_verified_scan(context, epoch, position, state)
        reader = open_shared_reader(context.rank_group, node, create_verified_scan, context, epoch)
        return _SharedScan(reader.read_chunk, position, state)

    return VolatileScanCursor(node.label, create_shared_scan, context, epoch, state)


class _SharedScan(Scan):
    """One rank's view of a scan that it shares. A chunk may begin before `position`."""

    def __init__(self, read_chunk: Callable[[ScanChunk, int], ScanChunk], position: int, state: bytes) -> None:
        self.position, self._read_next_chunk, self._chunk = (
            position,
            read_chunk,
            ScanChunk(position, EMPTY_BLOCK, state),
        )

    def read_chunk(self, index: int) -> ScanChunk:
        self._chunk = self._read_next_chunk(self._chunk, index)
        self.position = max(self.position, self._chunk.stop)
        return self._chunk

    def read_block(self) -> Block | None:
        raise NotImplementedError("a shared scan advances only by read_chunk()")

    def save_state(self) -> bytes:
        raise NotImplementedError("the state of a shared scan is in its chunks")


class _Span(NamedTuple):
    """The rows from the index under which it is stored, up to `stop`."""

    stop: int
    digest: int


class _VerifiedScan(Scan):
    """Withholds the rows of `scan` until they match the spans under `prefix`, and stores the spans that are missing.

    A scan with `honors_row_limit` stops at the end of a stored span, so a resume from its states finds the spans. Any
    other resume begins new spans, and then only the final length is compared with that of other readers.
    """

    def __init__(self, scan: Scan, prefix: StorePrefix) -> None:
        self._scan, self._prefix = scan, prefix
        self.position = self._verified_stop = scan.position
        self._pending: list[ScanChunk] = []
        #: The stored span at `_verified_stop`, while its rows are being read.
        self._span: _Span | None = None

    def seek_forward(self, index: int) -> None:
        if not self._pending:
            self._scan.seek_forward(index)
            self.position = self._verified_stop = self._scan.position

    def save_state(self) -> bytes:
        return self._pending[0].state if self._pending else self._scan.save_state()

    def read_block(self) -> Block | None:
        scan = self._scan
        if scan.position < (self._span.stop if self._span else self._verified_stop + 1):
            scan.max_rows = self._span.stop - scan.position if self._span else MAX_BLOCK_ROWS
            state, block = scan.save_state(), scan.read_block()
            if not self._pending:
                self.position = self._verified_stop = scan.position
            if block is None:
                self._verify_end()
                return None
            if block.row_count:
                self._pending.append(ScanChunk(scan.position, block, state))
                scan.position += block.row_count
        if scan.position > self._verified_stop:
            self._verify_span()
        blocks = [chunk.block for chunk in self._pending if chunk.stop <= self._verified_stop]
        del self._pending[: len(blocks)]
        return concat_blocks(blocks)

    def _verify_span(self) -> None:
        start, stop = self._verified_stop, self._scan.position
        if self._span is None:
            read_span = _Span(stop, self._compute_digest(start, stop))
            self._span = self._store_span(str(start), read_span)
            if self._span == read_span:
                self._verified_stop, self._span = stop, None
                return
        if self._span.stop <= stop:
            if self._span.digest != self._compute_digest(start, self._span.stop):
                raise _create_change_error(f"rows {start:,} to {self._span.stop - 1:,}")
            self._verified_stop, self._span = self._span.stop, None

    def _verify_end(self) -> None:
        end = _Span(self._scan.position, 0)
        if self._pending or self._prefix.get(str(end.stop)) or self._store_span(_LENGTH_KEY, end) != end:
            raise _create_change_error("number of rows")

    def _compute_digest(self, start: int, stop: int) -> int:
        result = 0
        for chunk in self._pending:
            low, high = max(start, chunk.start), min(stop, chunk.stop)
            if low < high:
                result = add_rows_to_digest(result, chunk.block.slice(low - chunk.start, high - chunk.start), low)
        return result

    def _store_span(self, key: str, span: _Span) -> _Span:
        """Returns the span that is stored under `key`: that of an earlier reader, or else `span`."""
        while not (stored := self._prefix.get(key)):
            if self._prefix.put(key, pack_state(span), None, durable=False):
                return span
        return _Span(*unpack_state(stored.value, 2, 0)[0])


def _create_change_error(difference: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the table has changed in its {difference} since a rank first read this epoch, so ranks would lose or repeat "
        "rows; as_of= cannot hide deletes. Create the dataset with a later as_of=, and start afresh with start=0"
    )
