"""Finds rows by the values of their key columns."""

import os
from collections.abc import Sequence

import numpy as np

from feedline_server.columnar.columns import BinaryColumn, Column, NumericColumn
from feedline_server.columnar.hash_index import HashIndex
from feedline_server.columnar.layout import LeafColumn, map_leaf
from feedline_server.columnar.row_encoding import encode_rows
from feedline_server.kernels.jit import Int64Array, OutInt64Array, UInt64, kernel
from feedline_server.kernels.memory import prefetch
from feedline_server.kernels.random import mix64

_PREFETCH_DISTANCE = 16
#: An upper bound of an index's size for each row, in addition to a copy of keys that are not one integer.
INDEX_ROW_BYTES = 64


class KeyIndex:
    """The keys are integers, bools, strings or bytes. Integers are compared as int64. Lookups are thread-safe."""

    def __init__(self, keys: Sequence[Column]) -> None:
        entries = _encode_keys(keys)
        self.nbytes = INDEX_ROW_BYTES * len(entries) + entries.nbytes
        self._string_index = HashIndex(entries) if isinstance(entries, BinaryColumn) else None
        if isinstance(entries, NumericColumn):
            # A slot holds a key beside its row index, so a lookup usually reads one cache line.
            self._slots, self._salt = (
                np.full(4 << len(entries).bit_length(), -1),
                np.uint64(int.from_bytes(os.urandom(8))),
            )
            _probe_slots(entries.values, self._slots, self._salt, True)

    def find_rows(self, keys: Sequence[Column]) -> Int64Array:
        """Returns, for each row of `keys`, the index of the first equal row, or -1."""
        values = _encode_keys(keys)
        if self._string_index:
            return self._string_index.find_indices(values)
        assert isinstance(values, NumericColumn)
        return _probe_slots(values.values, self._slots, self._salt, False)


def find_first_equal_rows(keys: Sequence[Column]) -> Int64Array:
    """Returns, for each row, the index of the first row with the same key. It identifies the row's group."""
    return KeyIndex(keys).find_rows(keys)


def _encode_keys(keys: Sequence[Column]) -> LeafColumn:
    def widen_integers(leaf: LeafColumn) -> LeafColumn:
        return NumericColumn(np.ascontiguousarray(leaf.values, np.int64)) if isinstance(leaf, NumericColumn) else leaf

    keys = [map_leaf(column, widen_integers) for column in keys]
    if len(keys) == 1 and isinstance(leaf := keys[0], NumericColumn | BinaryColumn) and len(leaf.shape) == 1:
        return leaf
    offsets, data = encode_rows(keys)
    return BinaryColumn(offsets[:-1], np.diff(offsets), data)


@kernel
def _probe_slots(keys: Int64Array, slots: OutInt64Array, salt: UInt64, should_insert: bool) -> Int64Array:
    rows, mask = np.empty(len(keys), np.int64), len(slots) - 2
    for i in range(len(keys)):
        rows[i] = np.int64(mix64(np.uint64(keys[i]) ^ salt)) & mask
    for i in range(len(keys)):
        prefetch(slots, rows[min(i + _PREFETCH_DISTANCE, len(keys) - 1)])
        slot = rows[i]
        while slots[slot + 1] >= 0 and slots[slot] != keys[i]:
            slot = (slot + 2) & mask
        if should_insert and slots[slot + 1] < 0:
            slots[slot], slots[slot + 1] = keys[i], i
        rows[i] = slots[slot + 1]
    return rows
