"""The order in which a mix reads its inputs. Stored positions depend on every constant here.

The weights are converted to integer quotas of a round. A table holds several random permutations of one round, and each
round selects one by a hash of its index, so any slot can be located in constant time.
"""

import math
from collections.abc import Sequence

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.schema import Array
from feedline_server.execution.cursor import MAX_INDEX
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key, generate_random_words, permute_indices

MAX_ROUND_SIZE = 1_000_000
_ROUND_SIZES = (10_000, 100_000, MAX_ROUND_SIZE)
_TABLE_SLOTS = 1 << 18
_MAX_PERMUTATIONS = 4096


def compute_quotas(weights: Sequence[float]) -> Int64Array:
    """Returns each input's row count in a round.

    The round is the shortest exact one of up to 10,000 rows. If there is none, the largest remainder method is used.
    """
    fractions = np.array(weights) / max(weights)
    fractions /= math.fsum(fractions)
    exact_sizes = np.arange(1, _ROUND_SIZES[0] + 1)
    for fraction in fractions:
        counts = exact_sizes * fraction
        exact_sizes = exact_sizes[np.abs(counts - np.rint(counts)) <= 1e-9 * exact_sizes * fraction]
    if len(exact_sizes):
        return np.asarray(np.rint(exact_sizes[0] * fractions), np.int64)
    min_fraction = fractions[np.array(weights) > 0].min()
    if min_fraction * MAX_ROUND_SIZE < 1:
        raise InvalidArgumentError(
            f"the smallest weight is {min_fraction:.3g} of their sum; "
            f"it must be 0, or at least {1 / MAX_ROUND_SIZE:g} of it"
        )
    size = next((size for size in _ROUND_SIZES if min_fraction * size >= 100), MAX_ROUND_SIZE)
    quotas: Int64Array = np.floor(size * fractions).astype(np.int64)
    quotas[np.argsort(quotas - size * fractions, kind="stable")[: size - quotas.sum()]] += 1
    return quotas


class MixSchedule:
    """Maps slots to input rows and back. A *slot* is a row index of the mix, assuming that no input is exhausted.

    Each permutation is computed when a round first selects it, since a short phase needs only a few.
    """

    def __init__(self, quotas: Sequence[int], seed: int) -> None:
        self.quotas, self.round_size = np.array(quotas, np.int64), sum(quotas)
        self._quota_offsets = lengths_to_offsets(self.quotas)
        self._round_key, self._permutation_key = (np.uint64(derive_key(name, seed)) for name in ("mix rounds", "mix"))
        shape = min(max(_TABLE_SLOTS // self.round_size, 1), _MAX_PERMUTATIONS), self.round_size
        self._is_missing, self._is_complete = np.ones(shape[0], bool), False
        # The following tables have one row for each permutation.
        #: The input at each offset in the round.
        self._input_indices: Array = np.empty(shape, np.uint16 if len(quotas) < 2**16 else np.int64)
        #: The offsets in the round, sorted by input.
        self._offsets_by_input = np.empty(shape, np.int64)
        #: For each offset, the number of earlier offsets that have the same input.
        self._ordinals = np.empty(shape, np.int64)

    def locate_slots(self, slots: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Returns the index of the input that fills each slot, and the index of the row in that input."""
        rounds, offsets = np.divmod(slots, self.round_size)
        cells = self._select_permutations(rounds) * self.round_size + offsets
        input_indices = self._input_indices.take(cells)
        return input_indices, rounds * self.quotas[input_indices] + self._ordinals.take(cells)

    def get_slots(self, input_index: int, rows: Int64Array) -> Int64Array:
        """The inverse of `locate_slots`."""
        rounds, ordinals = np.divmod(rows, self.quotas[input_index])
        offsets = self._offsets_by_input[self._select_permutations(rounds), self._quota_offsets[input_index] + ordinals]
        return np.asarray(rounds * self.round_size + offsets)

    def get_slot(self, input_index: int, row: int) -> int:
        """Like `get_slots`, for one row whose slot may exceed int64."""
        round_index, ordinal = divmod(row, int(self.quotas[input_index]))
        offset = self._offsets_by_input[
            self._select_permutation(round_index), self._quota_offsets[input_index] + ordinal
        ]
        return round_index * self.round_size + int(offset)

    def count_rows_before(self, slot: int) -> Int64Array:
        """Returns, for each input, how many of the slots before `slot` it fills."""
        round_index, offset = divmod(slot, self.round_size)
        earlier_inputs = self._input_indices[self._select_permutation(round_index), :offset]
        return round_index * self.quotas + np.bincount(earlier_inputs, minlength=len(self.quotas))

    def _select_permutation(self, round_index: int) -> int:
        return int(self._select_permutations(np.array([min(round_index, MAX_INDEX)]))[0])

    def _select_permutations(self, rounds: Int64Array) -> Int64Array:
        """Returns the table row of each round, which is then filled."""
        rows = (generate_random_words(rounds, self._round_key) % np.uint64(len(self._is_missing))).astype(np.int64)
        if not self._is_complete and len(missing_rows := rows[self._is_missing[rows]]):
            self._fill_rows(np.unique(missing_rows))
        return rows

    def _fill_rows(self, rows: Int64Array) -> None:
        """Concurrent calls write the same values."""
        size, offsets = self.round_size, np.arange(self.round_size)
        cells = permute_indices(
            (rows[:, None] * size + offsets).ravel(), self._ordinals.size, size, self._permutation_key
        )
        sorted_inputs = np.repeat(np.arange(len(self.quotas), dtype=self._input_indices.dtype), self.quotas)
        self._input_indices[rows] = input_indices = sorted_inputs[cells % size].reshape(-1, size)
        self._offsets_by_input[rows] = offsets_by_input = np.argsort(input_indices, axis=1, kind="stable")
        self._ordinals[rows[:, None], offsets_by_input] = offsets - self._quota_offsets[sorted_inputs]
        self._is_missing[rows] = False
        self._is_complete = not self._is_missing.any()
