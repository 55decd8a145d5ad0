"""The row order of interleave.py, computed for arbitrary indices."""

import heapq
from collections.abc import Sequence

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline_server.kernels.jit import Int64Array


class InterleaveOrder:
    """A row's slot-major index is its index when all rows are sorted by slot, and then by their order in the slot."""

    def __init__(self, split_offsets: Int64Array, split_order: Int64Array, cycle_length: int) -> None:
        """`split_offsets` has the stored index of each split's first row, and the total row count."""
        row_counts = np.diff(split_offsets)[split_order]
        slots = _assign_slots(row_counts, cycle_length)
        by_slot = np.argsort(slots, kind="stable")
        self._slot_major_offsets = lengths_to_offsets(row_counts[by_slot])
        self._shifts = split_offsets[split_order[by_slot]] - self._slot_major_offsets[:-1]
        slot_offsets = self._slot_major_offsets[np.searchsorted(slots[by_slot], np.arange(cycle_length + 1))]
        self._slot_starts, self._slot_lengths = slot_offsets[:-1], np.diff(slot_offsets)
        # A phase is a range of rounds in which no slot ends. These are each phase's first round and first row.
        self._phase_rounds = np.unique(np.append(self._slot_lengths, 0))
        self._phase_starts = np.array([np.minimum(self._slot_lengths, first).sum() for first in self._phase_rounds])

    @property
    def nbytes(self) -> int:
        return 2 * (self._slot_major_offsets.nbytes + self._slot_starts.nbytes) + 1024

    def get_stored_indices(self, indices: Int64Array) -> Int64Array:
        """Maps indices in the interleaved order to indices in the stored order."""
        phases = np.searchsorted(self._phase_starts, indices, "right") - 1
        slot_major = np.empty_like(indices)
        for phase in np.flatnonzero(np.bincount(phases)):
            in_phase = phases == phase
            active_starts = self._slot_starts[self._slot_lengths > self._phase_rounds[phase]]
            rounds, active_slots = np.divmod(indices[in_phase] - self._phase_starts[phase], len(active_starts))
            slot_major[in_phase] = active_starts[active_slots] + self._phase_rounds[phase] + rounds
        stored: Int64Array = (
            slot_major + self._shifts[np.searchsorted(self._slot_major_offsets, slot_major, "right") - 1]
        )
        return stored


class GroupedOrder:
    """The orders of several groups of splits, one after another."""

    def __init__(self, split_offsets: Int64Array, split_orders: Sequence[Int64Array], cycle_length: int) -> None:
        self._orders = [InterleaveOrder(split_offsets, order, cycle_length) for order in split_orders]
        row_counts = np.diff(split_offsets)
        self._offsets = lengths_to_offsets(np.array([row_counts[order].sum() for order in split_orders]))

    @property
    def nbytes(self) -> int:
        return sum(order.nbytes for order in self._orders)

    def get_stored_indices(self, indices: Int64Array) -> Int64Array:
        if len(self._orders) == 1:
            return self._orders[0].get_stored_indices(indices)
        groups, stored = np.searchsorted(self._offsets, indices, "right") - 1, np.empty_like(indices)
        for group in np.flatnonzero(np.bincount(groups)):
            in_group = groups == group
            stored[in_group] = self._orders[group].get_stored_indices(indices[in_group] - self._offsets[group])
        return stored


def _assign_slots(row_counts: Int64Array, cycle_length: int) -> Int64Array:
    """Returns the slot of each split: the one whose previous split ends first."""
    slots = np.zeros(len(row_counts), np.int64)
    heap = [(0, slot) for slot in range(cycle_length)]
    for split, row_count in enumerate(row_counts.tolist() if cycle_length > 1 else ()):
        end_round, slot = heap[0]
        slots[split] = slot
        heapq.heapreplace(heap, (end_round + row_count, slot))
    return slots
