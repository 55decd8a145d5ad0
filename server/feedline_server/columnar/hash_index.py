"""An exact hash index over a fixed list of integers or strings."""

import os

import numpy as np

from feedline_server.columnar.columns import BinaryColumn, NumericColumn
from feedline_server.columnar.hashing import hash_values
from feedline_server.columnar.layout import LeafColumn
from feedline_server.kernels.jit import ByteArray, Int64Array, OutInt64Array, kernel
from feedline_server.kernels.memory import as_bytes, load_word, prefetch

_PREFETCH_DISTANCE = 16


class HashIndex:
    """An open-addressing table of indices into `entries`, at most half full. Lookups are thread-safe."""

    def __init__(self, entries: LeafColumn) -> None:
        # The salt only decides slots, so no input can force collisions and no result depends on it.
        self._salt = int.from_bytes(os.urandom(8))
        self._entries = _as_binary_column(entries)
        self._slots = np.full(2 << len(entries).bit_length(), -1)
        self._probe(self._entries, should_insert=True)

    def find_indices(self, values: LeafColumn) -> Int64Array:
        """Returns, for each of the flat `values`, the index of the first equal entry, or -1."""
        indices = self._probe(_as_binary_column(values), should_insert=False)
        if isinstance(values, NumericColumn) and values.values.dtype == np.uint64:
            indices[values.values >= 2**63] = -1
        return indices

    def _probe(self, values: BinaryColumn, should_insert: bool) -> Int64Array:
        hashes, entries = hash_values([values], self._salt), self._entries
        value_arrays = np.ascontiguousarray(values.starts), np.ascontiguousarray(values.lengths), values.data
        entry_arrays = entries.starts, entries.lengths, entries.data
        return _probe_slots(hashes, *value_arrays, *entry_arrays, self._slots, should_insert)


def _as_binary_column(values: LeafColumn) -> BinaryColumn:
    if isinstance(values, BinaryColumn):
        return values
    return BinaryColumn.from_lengths(np.full(len(values), 8), as_bytes(values.values.astype(np.int64, copy=False)))


@kernel
def _probe_slots(
    hashes: Int64Array,
    starts: Int64Array,
    lengths: Int64Array,
    data: ByteArray,
    entry_starts: Int64Array,
    entry_lengths: Int64Array,
    entry_data: ByteArray,
    slots: OutInt64Array,
    should_insert: bool,
) -> Int64Array:
    indices, mask = np.empty(len(hashes), np.int64), len(slots) - 1
    for i in range(len(hashes)):
        prefetch(slots, hashes[min(i + _PREFETCH_DISTANCE, len(hashes) - 1)] & mask)
        slot, start, size = hashes[i] & mask, starts[i], lengths[i]
        while slots[slot] >= 0:
            entry_start, is_equal = entry_starts[slots[slot]], entry_lengths[slots[slot]] == size
            for offset in range(0, size if is_equal else 0, 8):
                entry_word = load_word(entry_data, entry_start + offset, entry_start + size)
                is_equal &= entry_word == load_word(data, start + offset, start + size)
            if is_equal:
                break
            slot = (slot + 1) & mask
        if should_insert and slots[slot] < 0:
            slots[slot] = i
        indices[i] = slots[slot]
    return indices
