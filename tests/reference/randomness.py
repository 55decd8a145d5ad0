"""A reference implementation of kernels/random.py in Python integers."""

import hashlib

MASK = 2**64 - 1


def derive_key(purpose, *numbers):
    data = purpose.encode() + b"\0" + b"".join(index.to_bytes(8, "little") for index in numbers)
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def mix64(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & MASK
    return word ^ word >> 31


def derive_subkey(key, index):
    return mix64(key + (index + 1) * 0x9E3779B97F4A7C15 & MASK)


def generate_random_word(position, key):
    return mix64(derive_subkey(key, position) ^ key)


def permute_index(index, size, key, window_number=0):
    bits = max((size - 1).bit_length(), 5)
    keys = [
        derive_subkey(derive_subkey(key, window_number), round_index) for round_index in range(6 if bits > 12 else 16)
    ]
    low_size, high_size = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(index, low_size)
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            high = (high + mix64(low ^ first)) % high_size
            low = (low + mix64(high ^ second)) % low_size
        index = high * low_size + low
        if index < size:
            return index
