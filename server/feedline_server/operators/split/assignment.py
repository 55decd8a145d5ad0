"""Assigns each row one of SLOT_COUNT slots, by its key or its origin. A part is a range of slots.

Held-out sets depend on every constant here, and golden tests pin them.
"""

import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import InvalidArgumentError
from feedline.schema import Array
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.columnar.hashing import hash_values
from feedline_server.columnar.layout import LeafColumn, as_leaf
from feedline_server.execution.origins import FILE, ROW, SOURCE
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.random import derive_key, generate_random_words
from feedline_server.plan.node import SourceNode

_DIGITS = 5
#: Fractions are exact to five decimal places.
SLOT_COUNT = 10**_DIGITS
#: Single-row files with the same name are all in one part. This many, or 1% of the files, may share a name.
_MAX_SAME_NAME_FILES = 100


def get_key_slots(block: Block, key: Sequence[str], seed: int) -> Int64Array:
    return _hash_to_slots([as_leaf(block.columns[name]) for name in key], derive_key("split key", seed))


def _hash_to_slots(values: Sequence[LeafColumn], seed: int) -> Int64Array:
    slots: Int64Array = hash_values(values, seed) % SLOT_COUNT
    return slots


class OriginAssignment:
    """Row i of a file has the slot `slots[(offset + i) % SLOT_COUNT]`, where `offset` is a hash of the file's name."""

    def __init__(self, sources: Sequence[SourceNode[Any]], seed: int) -> None:
        self.slots = _make_stratified_slots(seed)
        #: For each of `sources`, the offset of each of its files.
        self.offsets = [_get_file_offsets(source, seed) for source in sources]
        self._all_offsets = np.concatenate(self.offsets)
        self._first_file_indices = np.zeros(max(source.index for source in sources) + 1, np.int64)
        self._first_file_indices[[source.index for source in sources]] = lengths_to_offsets(
            np.array([*map(len, self.offsets)])
        )[:-1]

    def get_digest(self) -> bytes:
        return hashlib.blake2b(self._all_offsets.astype("<i8").tobytes(), digest_size=16).digest()

    def get_slots(self, origins: Array) -> Int64Array:
        offsets = self._all_offsets[self._first_file_indices[origins[:, SOURCE]] + origins[:, FILE]]
        slots: Int64Array = self.slots[(origins[:, ROW] % SLOT_COUNT + offsets) % SLOT_COUNT]
        return slots


def _get_file_offsets(source: SourceNode[Any], seed: int) -> Int64Array:
    names = source.get_file_names()
    if not names:
        return np.zeros(1, np.int64)
    if source.cardinality == len(names):
        ((name, count),) = Counter(names).most_common(1)
        if count > max(_MAX_SAME_NAME_FILES, len(names) // 100):
            raise InvalidArgumentError(
                f"{count:,} files of {source.label} have the relative name {name!r}, so all would go to one part; give "
                "that source base_directories=[the directory that holds the dataset], or give split key="
            )
    return _hash_to_slots([BinaryColumn.from_values([name.encode() for name in names])], derive_key("split file", seed))


@functools.lru_cache(16)
def _make_stratified_slots(seed: int) -> Int64Array:
    """Returns a random permutation in which each aligned run of 10^k rows has one slot in each of 10^k equal strata.

    Any run of rows is therefore split in almost exactly the given fractions. Slots are built one decimal digit at a
    time: the ten rows of a run that have the same prefix get the ten possible next digits in a random order.
    """
    rows, slots = np.arange(SLOT_COUNT), np.zeros(SLOT_COUNT, np.int64)
    for level in range(_DIGITS):
        groups = rows // 10 ** (level + 1) * 10**level + slots
        random_keys = (
            generate_random_words(rows, np.uint64(derive_key("split level", seed, level))) >> np.uint64(24)
        ).astype(np.int64)
        slots *= 10
        slots[np.argsort(groups << 40 | random_keys, kind="stable")] += rows % 10
    return slots
