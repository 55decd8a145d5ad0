"""Exact hash sets whose keys are encoded rows."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np

from feedline.schema import BINARY_DTYPES, Array, ColumnType, PhysicalLayout
from feedline_server.columnar.columns import get_min_row_bytes
from feedline_server.columnar.row_encoding import EncodedRows, hash_encoded_rows
from feedline_server.kernels.jit import (
    ByteArray,
    Int64Array,
    OutByteArray,
    OutInt64Array,
    OutUInt64Array,
    UInt64,
    UInt64Array,
    inline,
    kernel,
)
from feedline_server.kernels.memory import append_bytes, prefetch
from feedline_server.kernels.simd import VECTOR_BYTES, are_bytes_equal

_OFFSET_MASK = np.uint64(2**44 - 1)
#: In keys.
_PREFETCH_DISTANCE = 8
#: An array quadruples until it would gain more than this, and from then on grows by at least half.
_MAX_FAST_GROWTH_BYTES = 256 << 20


def create_hash_set(column_types: Iterable[ColumnType], reserve: Callable[[int], None]) -> RowHashSet:
    """Returns an empty set for such rows. Before it grows it calls `reserve(total_bytes)`, which may raise."""
    column_types = [*column_types]
    has_fixed_size = all(
        column_type.physical_layout is PhysicalLayout.FIXED and column_type.dtype not in BINARY_DTYPES
        for column_type in column_types
    )
    fits_in_word = has_fixed_size and sum(map(get_min_row_bytes, column_types)) <= 8
    return _WordSet(reserve) if fits_in_word else _BytesSet(reserve)


class RowHashSet(ABC):
    """An open-addressing table, at most two thirds full, in which 0 marks an empty slot."""

    def __init__(self, reserve: Callable[[int], None]) -> None:
        self.key_count = 0
        self._reserve = reserve
        # The salt only decides slots, so no input can force collisions and no result depends on it.
        self._salt = np.uint64(int.from_bytes(os.urandom(8)))
        self._slots = np.zeros(16, np.uint64)

    def hash_keys(self, keys: EncodedRows) -> UInt64Array:
        """Returns the hashes for `add`. Unlike `add`, it is thread-safe."""
        return hash_encoded_rows(keys.offsets, keys.data, self._salt)

    def add(self, keys: EncodedRows, hashes: UInt64Array | None = None) -> Int64Array:
        """Adds `keys`, and returns the indices of those that were new."""
        slot_count = max(len(self._slots), 1 << ((self.key_count + len(keys.offsets)) * 3 // 2).bit_length())
        new_indices = self._insert(keys, self.hash_keys(keys) if hashes is None else hashes, slot_count)
        self.key_count += len(new_indices)
        return new_indices

    @abstractmethod
    def _insert(self, keys: EncodedRows, hashes: UInt64Array, slot_count: int) -> Int64Array:
        """Grows the table to `slot_count`, and then inserts."""


class _WordSet(RowHashSet):
    """For keys of one size, up to eight bytes. Their hash is a bijection, so it stores only the hashes."""

    _has_zero = False

    def _insert(self, keys: EncodedRows, hashes: UInt64Array, slot_count: int) -> Int64Array:
        if slot_count > len(self._slots):
            self._reserve(8 * slot_count)
            old_slots, self._slots = self._slots, np.zeros(slot_count, np.uint64)
            _rehash_words(old_slots, self._slots)
        new_indices = _insert_words(hashes, self._slots, self._has_zero)
        self._has_zero |= not hashes.all()
        return new_indices


class _BytesSet(RowHashSet):
    """Stores the keys consecutively. A slot has the high bits of a key's hash, and below them its offset plus one."""

    _offsets: Int64Array = np.zeros(1, np.int64)
    _data: ByteArray = np.empty(0, np.uint8)

    def _insert(self, keys: EncodedRows, hashes: UInt64Array, slot_count: int) -> Int64Array:
        count, used_bytes = self.key_count, int(self._offsets[self.key_count])
        max_count, max_bytes = count + len(hashes), used_bytes + len(keys.data)
        self._reserve(8 * slot_count + 8 * max_count + max_bytes)
        self._data = _grow_array(self._data, used_bytes, max_bytes)
        self._offsets = _grow_array(self._offsets, count + 1, max_count + 1)
        if slot_count > len(self._slots):
            self._slots = np.zeros(slot_count, np.uint64)
            stored_keys = EncodedRows(self._offsets[: count + 1], self._data)
            _rehash_bytes(self.hash_keys(stored_keys), self._offsets, self._slots)
        return _insert_bytes(keys.offsets, keys.data, hashes, self._slots, self._offsets, self._data, count)


def _grow_array(array: Array, used_length: int, min_length: int) -> Array:
    """Overallocates generously, because unwritten pages take no memory."""
    if min_length <= len(array):
        return array
    spare_length = min(3 * min_length, max(min_length // 2, _MAX_FAST_GROWTH_BYTES // array.itemsize))
    grown = np.empty(min_length + spare_length, array.dtype)
    grown[:used_length] = array[:used_length]
    return grown


@inline
def _insert_word(slots: OutUInt64Array, word: UInt64) -> bool:
    mask = len(slots) - 1
    slot = np.int64(word) & mask
    while slots[slot] != 0 and slots[slot] != word:
        slot = (slot + 1) & mask
    is_new: bool = slots[slot] == 0
    slots[slot] = word
    return is_new


@kernel
def _rehash_words(old_slots: UInt64Array, slots: OutUInt64Array) -> None:
    for word in old_slots:
        if word:
            _insert_word(slots, word)


@kernel
def _insert_words(hashes: UInt64Array, slots: OutUInt64Array, has_zero: bool) -> Int64Array:
    new_indices, new_count = np.empty(len(hashes), np.int64), 0
    for i in range(len(hashes)):
        prefetch(slots, np.int64(hashes[min(i + 3 * _PREFETCH_DISTANCE, len(hashes) - 1)]) & (len(slots) - 1))
        new_indices[new_count] = i
        if hashes[i]:
            new_count += _insert_word(slots, hashes[i])
        else:
            new_count, has_zero = new_count + (not has_zero), True
    return new_indices[:new_count]


@inline
def _pack_entry(key_hash: UInt64, offset: int) -> UInt64:
    return key_hash & ~_OFFSET_MASK | np.uint64(offset + 1)


@inline
def _predict_key_offset(slots: UInt64Array, key_hash: UInt64) -> np.int64:
    """Returns, without branching, the offset of the key with this hash if it is in its first three slots, or -1."""
    mask, offset = np.uint64(len(slots) - 1), np.uint64(0)
    for step in range(3):
        entry = slots[key_hash + np.uint64(step) & mask]
        offset = max(offset, (entry & _OFFSET_MASK) * np.uint64((entry ^ key_hash) <= _OFFSET_MASK))
    return np.int64(offset) - 1


@kernel
def _rehash_bytes(hashes: UInt64Array, offsets: Int64Array, slots: OutUInt64Array) -> None:
    mask = len(slots) - 1
    for i in range(len(hashes)):
        prefetch(slots, np.int64(hashes[min(i + 2 * _PREFETCH_DISTANCE, len(hashes) - 1)]) & mask)
        slot = np.int64(hashes[i]) & mask
        while slots[slot]:
            slot = (slot + 1) & mask
        slots[slot] = _pack_entry(hashes[i], offsets[i])


@kernel
def _insert_bytes(
    offsets: Int64Array,
    data: ByteArray,
    hashes: UInt64Array,
    slots: OutUInt64Array,
    stored_offsets: OutInt64Array,
    stored_data: OutByteArray,
    stored_count: int,
) -> Int64Array:
    """No key is a prefix of another, so comparing only the new key's bytes decides equality."""
    new_indices, new_count = np.empty(len(hashes), np.int64), 0
    mask, stored_end = len(slots) - 1, stored_offsets[stored_count]
    for i, key_hash in enumerate(hashes):
        # A duplicate key misses the cache for its slot and then for its bytes, so both are prefetched, in stages.
        if i + 3 * _PREFETCH_DISTANCE < len(hashes):
            prefetch(slots, np.int64(hashes[i + 3 * _PREFETCH_DISTANCE]) & mask)
            prefetch(slots, np.int64(hashes[i + 3 * _PREFETCH_DISTANCE]) + 2 & mask)
            predicted_offset = _predict_key_offset(slots, hashes[i + _PREFETCH_DISTANCE])
            prefetch(stored_data, predicted_offset)
            prefetch(stored_data, predicted_offset + VECTOR_BYTES - 1)
        start, size = offsets[i], offsets[i + 1] - offsets[i]
        slot = np.int64(key_hash) & mask
        while slots[slot] and not (
            slots[slot] ^ key_hash <= _OFFSET_MASK
            and are_bytes_equal(stored_data, int(np.int64(slots[slot] & _OFFSET_MASK)) - 1, data, start, size)
        ):
            slot = (slot + 1) & mask
        if not slots[slot]:
            append_bytes(data, start, stored_data, stored_end, size)
            slots[slot], new_indices[new_count] = _pack_entry(key_hash, stored_end), i
            new_count, stored_end = new_count + 1, stored_end + size
            stored_offsets[stored_count + new_count] = stored_end
    return new_indices[:new_count]
