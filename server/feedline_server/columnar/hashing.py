"""The stable hash of integers and strings. Users' embedding tables depend on it, and golden tests pin it."""

from collections.abc import Sequence

import numpy as np

from feedline_server.columnar.columns import NumericColumn
from feedline_server.columnar.layout import LeafColumn, rearrange_leaf
from feedline_server.kernels.jit import ByteArray, Int64Array, OutUInt64Array, kernel
from feedline_server.kernels.memory import load_word
from feedline_server.kernels.random import derive_key, mix64

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def hash_values(leaves: Sequence[LeafColumn], seed: int = 0) -> Int64Array:
    """Broadcasts `leaves`, and returns a 63-bit hash of each tuple of values. An integer's dtype has no effect."""
    shape = np.broadcast_shapes(*(leaf.shape for leaf in leaves))
    hashes = np.full(shape, derive_key("hash", seed), np.uint64)
    for leaf in leaves:
        flat = rearrange_leaf(leaf, lambda array: np.broadcast_to(array, shape).astype(np.int64, copy=False).ravel())
        if isinstance(flat, NumericColumn):
            _update_with_integers(flat.values, hashes.reshape(-1))
        else:
            _update_with_strings(flat.starts, flat.lengths, flat.data, hashes.reshape(-1))
    return (hashes >> np.uint64(1)).view(np.int64)


@kernel
def _update_with_integers(values: Int64Array, hashes: OutUInt64Array) -> None:
    for i in range(len(hashes)):
        hashes[i] = mix64((hashes[i] ^ np.uint64(values[i])) + _GOLDEN_GAMMA)


@kernel
def _update_with_strings(starts: Int64Array, lengths: Int64Array, data: ByteArray, hashes: OutUInt64Array) -> None:
    for i in range(len(hashes)):
        state, stop = mix64((hashes[i] ^ np.uint64(lengths[i])) - _GOLDEN_GAMMA), starts[i] + lengths[i]
        for offset in range(starts[i], stop, 8):
            state = mix64((state ^ load_word(data, offset, stop)) + _GOLDEN_GAMMA)
        hashes[i] = state
