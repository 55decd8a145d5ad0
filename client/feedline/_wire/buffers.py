"""A pool of frame buffers.

Page faults in newly allocated memory cost more than receiving into it. So a large buffer is reused once its size has
been requested before, and only after the last reference to it is gone.
"""

from collections import deque

import numpy as np

from feedline._wire.finalizers import finalize_atomically
from feedline._wire.frames import allocate_aligned
from feedline.schema import Array

_MIN_POOLED_BYTES = 64 << 10
_MAX_FREE_BUFFERS = 8


def create_base_view(memory: Array, size: int) -> Array:
    """Returns the first `size` bytes of `memory`, via a memoryview, so that the result is the base of its views."""
    return np.frombuffer(memory.data, np.uint8, size)


class BufferPool:
    """Only one thread may allocate. Buffers can be released on any thread."""

    def __init__(self) -> None:
        self._free_buffers: deque[Array] = deque(maxlen=_MAX_FREE_BUFFERS)
        self._max_seen_bytes = 0

    def allocate(self, size: int) -> Array:
        """Returns `size` writable, aligned bytes."""
        if size < _MIN_POOLED_BYTES:
            return allocate_aligned(size)
        # A new maximum is not pooled: frames grow while a stream starts, and one huge element must not retain memory.
        if size > self._max_seen_bytes:
            self._max_seen_bytes = size + size // 8
            return allocate_aligned(size)
        memory = self._take_free_buffer(size)
        view = create_base_view(memory, size)
        finalize_atomically(view, self._free_buffers.append, memory)
        return view

    def _take_free_buffer(self, size: int) -> Array:
        for _ in range(len(self._free_buffers)):
            memory = self._free_buffers.pop()
            if size <= len(memory) <= 2 * size:
                return memory
            self._free_buffers.appendleft(memory)
        return allocate_aligned(size + size // 8)
