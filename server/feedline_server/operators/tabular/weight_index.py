"""Maps random numbers to rows in proportion to their weights. Stored positions depend on this arithmetic."""

import numpy as np

from feedline.schema import Array
from feedline_server.kernels.jit import Int64Array, UInt64Array, kernel
from feedline_server.kernels.memory import prefetch

_PREFETCH_DISTANCE = 16


class WeightIndex:
    """Row i owns the integers from `ends[i - 1]` to `ends[i]`. A guide table finds one in constant expected time."""

    def __init__(self, weights: Array) -> None:
        """`weights` are finite and not negative, and one is positive."""
        self._ends = (weights / weights.max() * float(2**62 // len(weights))).astype(np.int64).cumsum()
        self._step = -(-int(self._ends[-1]) // len(weights))
        self._guide = self._ends.searchsorted(np.arange(len(weights)) * self._step, "right")
        self.nbytes = self._ends.nbytes + self._guide.nbytes

    def draw_rows(self, random_words: UInt64Array) -> Int64Array:
        return _draw_rows(random_words, self._ends, self._guide, self._step)


@kernel
def _draw_rows(words: UInt64Array, ends: Int64Array, guide: Int64Array, step: int) -> Int64Array:
    targets, rows, total = np.empty(len(words), np.int64), np.empty(len(words), np.int64), ends[-1]
    for i in range(len(words)):
        targets[i] = min(np.int64((words[i] >> np.uint64(11)) / 2.0**53 * total), total - 1)
        rows[i] = np.uint64(targets[i]) // np.uint64(step)
    for i in range(len(words)):
        prefetch(guide, rows[min(i + _PREFETCH_DISTANCE, len(words) - 1)])
        rows[i] = guide[rows[i]]
    for i in range(len(words)):
        prefetch(ends, rows[min(i + _PREFETCH_DISTANCE, len(words) - 1)])
        while ends[rows[i]] <= targets[i]:
            rows[i] += 1
    return rows
