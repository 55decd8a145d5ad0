"""Indexes that map the row indices of a split's part to those of its input."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.schema import Array
from feedline_server.execution.cursor import check_index
from feedline_server.kernels.jit import ByteArray, Int64Array, kernel
from feedline_server.kernels.random import derive_key, permute_indices
from feedline_server.operators.split.assignment import SLOT_COUNT

#: A bitmap stores a cumulative bit count for each run of this many bytes.
_RUN_BYTES = 32
_BIT_COUNTS = np.bitwise_count(np.arange(256)).astype(np.int64)


class PartIndex(Protocol):
    def count_rows(self, input_length: int) -> int:
        """Returns the part's row count."""

    def locate_rows(self, indices: Int64Array) -> Int64Array:
        """Returns the input indices of the part's rows at `indices`."""


class SourceIndex:
    """For a split by origin of a source's rows in stored order. Its size is proportional to the file count."""

    def __init__(self, is_member: Array, offsets: Int64Array, file_row_counts: Int64Array) -> None:
        """Row i of file f is in the part if `is_member[(offsets[f] + i) % SLOT_COUNT]`."""
        self._members = np.flatnonzero(is_member)
        rounds, remainders = np.divmod(file_row_counts, SLOT_COUNT)
        extra_rounds, stops = np.divmod(offsets + remainders, SLOT_COUNT)
        skipped = self._members.searchsorted(offsets)
        counts = (rounds + extra_rounds) * len(self._members) + self._members.searchsorted(stops) - skipped
        self._part_starts = lengths_to_offsets(counts)
        self._part_shifts = skipped - self._part_starts[:-1]
        self._input_shifts = lengths_to_offsets(file_row_counts)[:-1] - offsets

    def count_rows(self, input_length: int) -> int:
        return int(self._part_starts[-1])

    def locate_rows(self, indices: Int64Array) -> Int64Array:
        files = self._part_starts.searchsorted(indices, "right") - 1 if len(self._part_starts) > 2 else 0
        rounds, members = np.divmod(indices + self._part_shifts[files], len(self._members))
        rows: Int64Array = self._members[members] + rounds * SLOT_COUNT + self._input_shifts[files]
        return rows


class BitmapIndex:
    """One bit for each row of the input."""

    def __init__(self, masks: Iterable[Array]) -> None:
        """`masks` are true for the rows of the part. Each but the last has a multiple of 8 rows."""
        bits = np.concatenate([np.empty(0, np.uint8), *(np.packbits(mask, bitorder="little") for mask in masks)])
        self._bits = np.pad(bits, (0, -len(bits) % _RUN_BYTES))
        self._counts = lengths_to_offsets(
            np.bitwise_count(self._bits).reshape(-1, _RUN_BYTES).sum(axis=1, dtype=np.int64)
        )

    @property
    def nbytes(self) -> int:
        return self._bits.nbytes + self._counts.nbytes + 1024

    def count_rows(self, input_length: int) -> int:
        return int(self._counts[-1])

    def locate_rows(self, indices: Int64Array) -> Int64Array:
        runs = self._counts.searchsorted(indices, "right") - 1
        return _find_set_bits(self._bits, runs * _RUN_BYTES, indices - self._counts[runs])


@kernel
def _find_set_bits(bits: ByteArray, starts: Int64Array, ranks: Int64Array) -> Int64Array:
    """Returns, for each i, the position of set bit number `ranks[i]`, counted from byte `starts[i]`."""
    positions = np.empty(len(starts), np.int64)
    for i in range(len(starts)):
        offset, rank = starts[i], ranks[i]
        while rank >= _BIT_COUNTS[bits[offset]]:
            rank -= _BIT_COUNTS[bits[offset]]
            offset += 1
        byte = np.int64(bits[offset])
        for _ in range(rank):
            byte &= byte - 1
        positions[i] = 8 * offset + _BIT_COUNTS[(byte & -byte) - 1]
    return positions


class PositionIndex:
    """For by="position". Rows are assigned in rounds of SLOT_COUNT, and a known last round is divided exactly too."""

    def __init__(self, low: float, high: float, seed: int, input_length: int | None) -> None:
        """The part is the interval from `low` to `high` of [0, 1). `input_length` is None for a sequential input."""

        def get_members(round_size: int) -> Int64Array:
            slots = np.arange(round(low * round_size), round(high * round_size))
            return np.sort(permute_indices(slots, round_size, SLOT_COUNT, np.uint64(derive_key("split", seed))))

        self._full_rounds = None if input_length is None else input_length // SLOT_COUNT
        self._members = get_members(0 if self._full_rounds == 0 else SLOT_COUNT)
        self._last_members = self._members if input_length is None else get_members(input_length % SLOT_COUNT)

    def count_rows(self, input_length: int) -> int:
        last_count = int(np.searchsorted(self._last_members, input_length % SLOT_COUNT))
        return int(input_length // SLOT_COUNT * len(self._members) + last_count)

    def locate_rows(self, indices: Int64Array) -> Int64Array:
        if not len(self._members):
            return self._last_members[indices]
        rounds, slots = np.divmod(indices, len(self._members))
        check_index((int(rounds.max()) + 1) * SLOT_COUNT)
        rows = self._members[slots]
        if self._full_rounds is not None:
            is_last = rounds >= self._full_rounds
            rows[is_last] = self._last_members[slots[is_last]]
        rows += rounds * SLOT_COUNT
        return rows
