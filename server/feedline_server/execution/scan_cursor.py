"""Adapts a scan to the cursor interface."""

from collections.abc import Callable

import numpy as np

from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.execution.as_of_cursor import open_as_of_cursor
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, is_time_slice_expired, pack_state, unpack_state
from feedline_server.execution.operator import Operator
from feedline_server.execution.properties import Volatility
from feedline_server.execution.scan import Scan, ScanChunk, ScanFactory
from feedline_server.execution.shared_scan import open_shared_reader
from feedline_server.execution.volatile_cursor import VolatileScanCursor
from feedline_server.kernels.jit import Int64Array
from feedline_server.runtime.progress import ReplayProgress


def open_scan(node: Operator, create_scan: ScanFactory, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
    """Returns a cursor over the scan of `node`. Its class depends on how the node's rows can change."""
    if node.is_volatile_in(context):
        return VolatileScanCursor(node.label, create_scan, context, epoch, state)
    if Volatility.DELETES in node.properties.volatility:
        return open_as_of_cursor(node, create_scan, context, epoch, state)
    return _ScanCursor(node, create_scan, context, epoch, state)


class _ScanCursor(Cursor):
    """Takes the requested rows from the chunks of a private scan, or of one that is shared with other ranks."""

    def __init__(
        self, node: Operator, create_scan: ScanFactory, context: ExecutionContext, epoch: int, state: bytes
    ) -> None:
        super().__init__(node.label)
        (start, is_last), (scan_state,) = unpack_state(state, 2, 1)
        self._chunk = ScanChunk(start, EMPTY_BLOCK, scan_state, bool(is_last) and not node.properties.is_migrated)
        self._replay = ReplayProgress(node.label)
        self._read_chunk: Callable[[ScanChunk, int], ScanChunk] | None
        if context.rank_group is None:
            self._read_chunk = _PrivateScanReader(create_scan, context, epoch).read_chunk
        else:
            self._read_chunk = open_shared_reader(context.rank_group, node, create_scan, context, epoch).read_chunk

    @property
    def length(self) -> int | None:
        return self._chunk.start if self._chunk.is_last else None

    def save_state(self) -> bytes:
        return pack_state([self._chunk.start, self._chunk.is_last], [self._chunk.state])

    def fetch_rows(self, indices: Int64Array) -> Block:
        blocks = []
        has_advanced = False
        while len(indices) and self._read_chunk is not None:
            chunk = self._chunk
            if count := int(np.searchsorted(indices, chunk.stop)):
                if indices[0] < chunk.start:
                    raise IndexError(f"row {indices[0]} is before the state, which begins at row {chunk.start}")
                blocks.append(chunk.block.take(indices[:count] - chunk.start))
                indices = indices[count:]
                continue
            if has_advanced and is_time_slice_expired():
                break
            self._chunk, has_advanced = self._read_chunk(chunk, int(indices[0])), True
            self._replay.set_progress(self._chunk.stop, 0 if self._chunk.is_last else int(indices[0]))
            if self._chunk.is_last:
                self._read_chunk = None  # Frees the scan's memory.
        return concat_blocks(blocks)


class _PrivateScanReader:
    """Creates its scan at the first read, so that opening a cursor is cheap."""

    def __init__(self, create_scan: ScanFactory, context: ExecutionContext, epoch: int) -> None:
        self._create_scan, self._context, self._epoch = create_scan, context, epoch
        self._scan: Scan | None = None

    def read_chunk(self, previous_chunk: ScanChunk, index: int) -> ScanChunk:
        if self._scan is None:
            self._scan = self._create_scan(self._context, self._epoch, previous_chunk.start, previous_chunk.state)
        return self._scan.read_chunk(index)
