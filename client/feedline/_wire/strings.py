"""Decodes a frame's bytes and strings into Python objects."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from feedline.schema import Array

#: Above this average length, each string is copied directly out of the frame.
_LONG_STRING_BYTES = 2048
#: Short strings are decoded about this many at a time, so that their objects stay in the CPU cache.
_STRINGS_PER_CHUNK = 4096


class StringDecoder:
    """If `data` is longer than the sum of `lengths`, each string is NUL-terminated and contains no other NUL."""

    def __init__(self, lengths: Array, data: Array, as_str: bool) -> None:
        self._lengths, self._data, self._as_str = lengths, data, as_str
        self._has_missing = lengths.min(initial=0) < 0
        self._sizes = np.maximum(lengths, 0) if self._has_missing else lengths

    def decode_all(self) -> Array:
        """Returns all strings as a flat object array."""
        if len(self._data) > self._sizes.sum():
            return self._split_at_nul(self._lengths, self._data)
        bounds, data = pairwise([0, *self._sizes.cumsum().tolist()]), self._data
        strings: list[str] | list[bytes]
        if len(data) > _LONG_STRING_BYTES * len(self._lengths):
            views = (data.data[start:stop] for start, stop in bounds)
            strings = [str(view, "utf-8") for view in views] if self._as_str else [*map(bytes, views)]
        else:
            joined = data.tobytes()
            strings = (
                [joined[start:stop].decode() for start, stop in bounds]
                if self._as_str
                else [joined[start:stop] for start, stop in bounds]
            )
        return self._to_object_array(strings, self._lengths)

    def decode_slices(self, offsets: list[int]) -> Iterator[Array] | None:
        """Lazily decodes the flat arrays between `offsets`. Returns None if only `decode_all` is possible."""
        step = max(_STRINGS_PER_CHUNK * (len(offsets) - 1) // max(offsets[-1], 1), 1)
        bounds = [*offsets[:-1:step], offsets[-1]]
        if not (counts := np.diff(bounds)).all():
            return None
        byte_offsets = [0, *(np.add.reduceat(self._sizes, bounds[:-1], dtype=np.int64) + counts).cumsum().tolist()]
        return self._iterate_slices(offsets, step, byte_offsets) if byte_offsets[-1] == len(self._data) else None

    def _iterate_slices(self, offsets: list[int], step: int, byte_offsets: list[int]) -> Iterator[Array]:
        for chunk_index, span in enumerate(pairwise(byte_offsets)):
            chunk_offsets = offsets[chunk_index * step : (chunk_index + 1) * step + 1]
            array = self._split_at_nul(self._lengths[chunk_offsets[0] : chunk_offsets[-1]], self._data[slice(*span)])
            for start, stop in pairwise(chunk_offsets):
                yield array[start - chunk_offsets[0] : stop - chunk_offsets[0]]

    def _split_at_nul(self, lengths: Array, data: Array) -> Array:
        strings = str(data.data, "utf-8").split("\0") if self._as_str else data.tobytes().split(b"\0")
        return self._to_object_array(strings, lengths)

    def _to_object_array(self, strings: list[str] | list[bytes], lengths: Array) -> Array:
        array = np.fromiter(strings, object, len(lengths))
        if self._has_missing:
            array[lengths < 0] = None
        return array
