"""Groups a cursor's rows into batches, for the batch operator and for a stream's final batch."""

import numpy as np

from feedline_server.columnar.block import EMPTY_BLOCK, Block, concat_blocks
from feedline_server.execution.cursor import MAX_INDEX, Cursor, check_index
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.memory import is_contiguous_range


def count_batches(row_count: int, batch_size: int, drop_remainder: bool) -> int:
    return row_count // batch_size if drop_remainder else -(-row_count // batch_size)


def get_batch_row_indices(batch_indices: Int64Array, batch_size: int, length: int | None = None) -> Int64Array:
    """Returns the indices of these batches' rows, without those at or above `length`."""
    width = batch_size if length is None else min(batch_size, length)
    last_row = int(batch_indices.max()) * batch_size + width - 1
    check_index(last_row if length is None else min(last_row, length - 1))
    if width == batch_size and last_row < MAX_INDEX and is_contiguous_range(batch_indices):
        row_indices = np.arange(int(batch_indices[0]) * batch_size, last_row + 1)
    else:
        row_indices = (batch_indices[:, None] * batch_size + np.arange(width)).ravel()
    return (
        row_indices if length is None or last_row < length else row_indices[(row_indices < length) & (row_indices >= 0)]
    )


class Batcher:
    """Batch i starts at the source's row i * batch_size. Like a cursor, it may return only a prefix of the batches."""

    def __init__(self, source: Cursor, batch_size: int, drop_remainder: bool, is_indexed: bool) -> None:
        self.source, self._batch_size, self._drop_remainder, self._is_indexed = (
            source,
            batch_size,
            drop_remainder,
            is_indexed,
        )
        # If a sequential source's time slice expires within a batch, the rows so far are kept for the next call.
        self._partial_batch_index = -1
        self._partial_batch = EMPTY_BLOCK

    @property
    def length(self) -> int | None:
        row_count = self.source.length
        return None if row_count is None else count_batches(row_count, self._batch_size, self._drop_remainder)

    @property
    def has_partial_batch(self) -> bool:
        """Whether the source has returned rows of a batch that `take` has not returned yet."""
        return self._partial_batch.row_count > 0

    def take(self, batch_indices: Int64Array) -> tuple[Block, Int64Array]:
        """Returns the batches' rows, and each batch's row count. No batch may be known to be past the end."""
        row_indices = get_batch_row_indices(batch_indices, self._batch_size, self.source.length)
        if self._is_indexed:
            block, counts = self.source.take(row_indices), np.full(len(batch_indices), self._batch_size)
            if block.row_count < len(batch_indices) * self._batch_size:
                counts = np.minimum(counts, (self.source.length or 0) - batch_indices * self._batch_size)
            return block, counts
        partial_batch = self._partial_batch if batch_indices[0] == self._partial_batch_index else EMPTY_BLOCK
        block = concat_blocks([partial_batch, self.source.take(row_indices[partial_batch.row_count :])])
        full_batch_count, remainder = divmod(block.row_count, self._batch_size)
        counts = np.full(full_batch_count, self._batch_size)
        self._partial_batch = EMPTY_BLOCK
        if remainder and not self.source.is_past_end(int(row_indices[block.row_count - 1]) + 1):
            self._partial_batch_index, self._partial_batch = (
                int(batch_indices[full_batch_count]),
                block.slice(block.row_count - remainder, block.row_count),
            )
        elif remainder and not self._drop_remainder:
            return block, np.append(counts, remainder)
        return block.slice(0, block.row_count - remainder), counts
