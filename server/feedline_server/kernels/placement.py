"""An allocator that lets rows be gathered directly into the memory that they will be sent from."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from feedline._wire.frames import allocate_aligned
from feedline.schema import Array

#: The rows of a buffer this large miss the CPU cache, so they should span as few cache lines as possible.
_MIN_ALIGNED_BYTES = 1 << 20
_offered_buffers: ContextVar[list[Array] | None] = ContextVar("offered_buffers", default=None)


def allocate_bytes(size: int) -> Array:
    """Like `np.empty`, for bytes that may go into a frame unchanged. The caller may keep the result."""
    buffers = _offered_buffers.get() or []
    for index, buffer in enumerate(buffers):
        if len(buffer) == size:
            return buffers.pop(index)
    return allocate_aligned(size) if size >= _MIN_ALIGNED_BYTES else np.empty(size, np.uint8)


@contextmanager
def offer_buffers(buffers: Iterable[Array]) -> Iterator[None]:
    """In this context, `allocate_bytes` returns each of `buffers` once, for a request of exactly its size."""
    token = _offered_buffers.set([*buffers])
    try:
        yield
    finally:
        _offered_buffers.reset(token)
