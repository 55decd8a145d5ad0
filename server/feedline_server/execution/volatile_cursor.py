"""The cursor over a scan whose rows can change. A replay could find other rows, so a state must be exact.

A scan with `honors_row_limit` reads only the requested rows, so its position is always its reader's. Any other scan's
state precedes its last block. A resume computes that block again, and compares its digest with the one in the state.
"""

import functools

import numpy as np

from feedline.errors import FailedPreconditionError
from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.columnar.columns import NumericColumn
from feedline_server.columnar.row_encoding import EncodedRows, encode_rows, hash_encoded_rows
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, is_time_slice_expired, pack_state, unpack_state
from feedline_server.execution.scan import Scan, ScanFactory
from feedline_server.kernels.jit import Int64Array


def add_keys_to_digest(digest: int, keys: EncodedRows) -> int:
    """Returns `digest` with `keys` added. It starts at 0, and neither order nor grouping matters."""
    return (digest + int(hash_encoded_rows(keys.offsets, keys.data, np.uint64(0)).sum())) % 2**64


def create_rows_changed_error(description: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"resuming means reading {description} again, and the table has changed there since the position was "
        "taken, so rows would be lost or repeated. Start afresh with start=0; as_of= hides later writes, but not "
        "deletes"
    )


class VolatileScanCursor(Cursor):
    """State: that of an ordinary scan's cursor, then the end and the digest of the rows that a resume verifies."""

    def __init__(
        self, label: str, create_scan: ScanFactory, context: ExecutionContext, epoch: int, state: bytes
    ) -> None:
        super().__init__(label)
        (start, is_finished, stop, digest), (scan_state,) = unpack_state(state, 4, 1)
        self._create_scan = functools.partial(create_scan, context, epoch, start, scan_state)
        self._scan: Scan | None = None
        self._length = start if is_finished else None
        self._start, self._block = start, EMPTY_BLOCK
        #: None while `save_state` should return the scan's current state.
        self._state: bytes | None = state
        #: The rows that a resume has yet to verify, their digest in the state, and the digest of those read so far.
        self._unverified_rows, self._expected_digest, self._actual_digest = range(start, stop), digest, 0
        self._initial_scan_state = scan_state
        self._reread_blocks: list[Block] = []

    @property
    def length(self) -> int | None:
        return self._length

    def save_state(self) -> bytes:
        if self._state is not None:
            return self._state
        assert self._scan is not None
        return pack_state([self._scan.position], [self._scan.save_state()])

    def fetch_rows(self, indices: Int64Array) -> Block:
        blocks = []
        has_advanced = False
        while len(indices) and self._length is None:
            stop = self._start + self._block.row_count
            if count := int(np.searchsorted(indices, stop)):
                blocks.append(self._block.take(indices[:count] - self._start))
                if indices[count - 1] == stop - 1 and self._scan is not None and self._scan.has_exact_end_state:
                    self._state = None
                indices = indices[count:]
            elif has_advanced and is_time_slice_expired():
                break
            else:
                self._advance_scan(int(indices[0]), int(indices[-1]) + 1)
                has_advanced = True
        return concat_blocks(blocks)

    def _advance_scan(self, index: int, stop: int) -> None:
        scan = self._scan = self._scan or self._create_scan()
        if self._unverified_rows:
            self._verify_next_chunk(scan)
            return
        if scan.honors_row_limit:
            scan.max_rows = stop - scan.position
            block, state = scan.read_block(), None
            self._start, self._block, is_finished = scan.position, block or EMPTY_BLOCK, block is None
            scan.position += self._block.row_count
        else:
            self._start, self._block, state, is_finished = scan.read_chunk(index)
        if is_finished:
            self._length, self._state, self._scan = self._start, pack_state([self._start, 1]), None
        elif state is None:
            self._state = None
        elif self._block.row_count:
            self._save_block_start(self._start, state)

    def _verify_next_chunk(self, scan: Scan) -> None:
        """Reads one chunk of the unverified rows. None of them is returned until all are verified."""
        rows = self._unverified_rows
        chunk = scan.read_chunk(next_index := max(scan.position, rows.start))
        low, high = max(chunk.start, next_index), min(chunk.stop, rows.stop)
        if low < high:
            self._actual_digest = add_rows_to_digest(
                self._actual_digest, chunk.block.slice(low - chunk.start, high - chunk.start), low
            )
            self._reread_blocks.append(chunk.block.slice(low - chunk.start, chunk.block.row_count))
        if chunk.stop < rows.stop and not chunk.is_last:
            return
        if chunk.stop < rows.stop or self._actual_digest != self._expected_digest:
            raise create_rows_changed_error(f"its rows {rows.start:,} to {rows.stop - 1:,}")
        self._block, self._reread_blocks, self._unverified_rows = concat_blocks(self._reread_blocks), [], range(0)
        self._save_block_start(rows.start, self._initial_scan_state)

    def _save_block_start(self, start: int, state: bytes) -> None:
        self._state = pack_state(
            [start, 0, start + self._block.row_count, add_rows_to_digest(0, self._block, start)], [state]
        )


def add_rows_to_digest(digest: int, block: Block, start: int) -> int:
    """As `add_keys_to_digest`, for the rows of `block` together with their indices, which begin at `start`."""
    indices = NumericColumn(np.arange(start, start + block.row_count))
    return add_keys_to_digest(digest, encode_rows([indices, *(block.columns[name] for name in sorted(block.columns))]))
