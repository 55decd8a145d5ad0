"""All random numbers, as hashes of seed, operator, epoch and position.

Stored positions depend on every constant here, and golden tests pin them.
"""

import hashlib
import struct

import numpy as np

from feedline_server.kernels.jit import Int64Array, OutInt64Array, OutUInt64Array, UInt64, UInt64Array, inline, kernel

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
#: The number of indices that go through the Feistel network together.
_BATCH_SIZE = 512


def derive_key(purpose: str, *numbers: int) -> int:
    """Returns a 64-bit key. `numbers` are hashed at a fixed width, so different lists have different encodings."""
    data = purpose.encode() + b"\0" + struct.pack(f"<{len(numbers)}Q", *numbers)
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


@inline
def mix64(word: UInt64) -> UInt64:
    """SplitMix64's finalizer: a bijection in which every input bit affects every output bit."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inline
def _derive_subkey(key: UInt64, index: int) -> UInt64:
    return mix64(key + (np.uint64(index) + np.uint64(1)) * _GOLDEN_GAMMA)


@kernel
def generate_random_words(positions: Int64Array, key: UInt64) -> UInt64Array:
    """Returns one random word for each position."""
    words = np.empty(len(positions), np.uint64)
    for i in range(len(positions)):
        words[i] = mix64(_derive_subkey(key, positions[i]) ^ key)
    return words


@kernel
def generate_random_sequences(keys: UInt64Array, count: int) -> UInt64Array:
    """Returns the random words of the first `count` positions for each key, as a flat [key, position] array."""
    words, positions = np.empty((len(keys), count), np.uint64), np.arange(count)
    for i, key in enumerate(keys):
        words[i] = generate_random_words(positions, key)
    return words.ravel()


@inline
def _apply_feistel(words: OutUInt64Array, round_keys: UInt64Array, bits: int) -> None:
    """Applies two rounds at a time to all words, because the rounds of one word form a serial dependency chain."""
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    for round_index in range(0, len(round_keys), 2):
        first_key, second_key = round_keys[round_index], round_keys[round_index + 1]
        for i in range(len(words)):
            high = ((words[i] >> low_bits) + mix64(words[i] & low_mask ^ first_key)) & high_mask
            words[i] = high << low_bits | (words[i] + mix64(high ^ second_key)) & low_mask


@inline
def _count_leading_in_window(indices: Int64Array, window_start: int, window_size: int) -> int:
    for i, index in enumerate(indices):
        if np.uint64(index - window_start) >= np.uint64(window_size):
            return i
    return len(indices)


@inline
def _walk_cycles(
    indices: Int64Array,
    window_start: int,
    window_size: int,
    round_keys: UInt64Array,
    bits: int,
    out: OutInt64Array,
    words: OutUInt64Array,
    out_indices: OutInt64Array,
) -> None:
    """Applies the network to each index until it is inside the window. `words` and `out_indices` are scratch space."""
    batch, count = words[: len(indices)], 0
    for i in range(min(len(batch), len(indices))):
        batch[i] = indices[i] - window_start
    _apply_feistel(batch, round_keys, bits)
    for i in range(min(len(batch), len(out))):
        out[i] = window_start + np.int64(batch[i])
    for i, word in enumerate(batch):
        if word >= np.uint64(window_size):
            words[count], out_indices[count] = word, i
            count += 1
    while count:
        pending = words[:count]
        _apply_feistel(pending, round_keys, bits)
        count = 0
        for i, word in enumerate(pending):
            out[out_indices[i]] = window_start + np.int64(word)
            words[count], out_indices[count] = word, out_indices[i]
            count += word >= np.uint64(window_size)


@kernel
def permute_indices(indices: Int64Array, length: int, window: int, key: UInt64) -> Int64Array:
    """Maps `indices` through a random permutation of range(length) that keeps each index inside its window.

    Each window has a Feistel network over the next power of two, with cycle walking. Small domains get more bits and
    rounds, which they need to be uniform. Raises IndexError for an index outside range(length).
    """
    out, round_keys = np.empty_like(indices), np.empty(16, np.uint64)
    words, out_indices = np.empty(_BATCH_SIZE, np.uint64), np.empty(_BATCH_SIZE, np.int64)
    window_start = window_size = round_count = bits = start = 0
    while start < len(indices):
        if not 0 <= indices[start] - window_start < window_size:
            if not 0 <= indices[start] < length:
                raise IndexError("an index is outside the permutation")
            window_start = indices[start] - indices[start] % window
            window_size = min(window, length - window_start)
            bits = 5
            while (window_size - 1) >> bits:
                bits += 1
            round_count = 6 if bits > 12 else 16
            for round_index in range(round_count):
                round_keys[round_index] = _derive_subkey(_derive_subkey(key, window_start // window), round_index)
        stop = start + _count_leading_in_window(indices[start : start + _BATCH_SIZE], window_start, window_size)
        keys = round_keys[:round_count]
        _walk_cycles(indices[start:stop], window_start, window_size, keys, bits, out[start:stop], words, out_indices)
        start = stop
    return out
