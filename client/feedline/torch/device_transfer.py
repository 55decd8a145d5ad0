"""Asynchronous copies from page-locked host memory to a GPU."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from feedline._wire.frames import align_size
from feedline.schema import Array
from feedline.torch.tensors import to_tensor


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks until the work that preceded the event on its stream has finished."""


class Transfer(Protocol):
    """The device operations that prefetching needs. Each applies to the calling thread's current stream."""

    def use_side_stream(self) -> contextlib.AbstractContextManager[None]:
        """Makes the side stream current on this thread. On exit, waits for its copies, whose sources may be freed."""

    def allocate_pinned(self, byte_count: int) -> Array:
        """Returns `byte_count` bytes of page-locked memory."""

    def start_copy(self, array: Array) -> Any:
        """Returns a device tensor. The page-locked `array` may be read at any time until a later event has fired."""

    def record_event(self) -> Event: ...

    def hand_over(self, tensors: Sequence[Any], copy_event: Event) -> None:
        """Makes `tensors` safe to use on the current stream, without blocking this thread."""


class CudaTransfer:
    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)

    @contextlib.contextmanager
    def use_side_stream(self) -> Iterator[None]:
        # Not a scoped change: returning to a new thread's default device would create a context on GPU 0.
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(stream := _get_side_stream(self._device))
        try:
            yield
        finally:
            stream.synchronize()

    def allocate_pinned(self, byte_count: int) -> Array:
        memory: Array = torch.empty(byte_count, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        return memory

    def start_copy(self, array: Array) -> Any:
        return to_tensor(array).to(self._device, non_blocking=True)

    def record_event(self) -> Event:
        event: Event = torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(blocking=True))
        return event

    def hand_over(self, tensors: Sequence[Any], copy_event: Event) -> None:
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copy_event)
        for tensor in tensors:
            tensor.record_stream(stream)  # Otherwise a later copy could reuse its memory while a step still reads it.


@functools.cache
def _get_side_stream(device: torch.device) -> Any:
    """All passes share one stream, because PyTorch's allocator reuses memory only on the stream that allocated it."""
    return torch.cuda.Stream(device)


class StagingBuffer:
    """Page-locked memory for the arrays of one element at a time. It grows to fit the largest element."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        #: The last one is in use. Earlier ones were too small for the current element, and may still be read.
        self._allocations = [np.empty(0, np.uint8)]
        self._used_bytes = 0
        #: The event after the copies of the current element.
        self.copy_event: Event | None = None

    def reclaim(self) -> None:
        """Waits until the current element has been copied, and frees its space."""
        if self.copy_event is not None:
            self.copy_event.synchronize()
        del self._allocations[:-1]
        self._used_bytes = 0

    def stage_array(self, array: Array) -> Array:
        """Returns a page-locked copy of `array`, which is valid until `reclaim`."""
        start, stop = self._used_bytes, self._used_bytes + array.nbytes
        if stop > len(self._allocations[-1]):
            # PyTorch rounds the size of a page-locked allocation up to a power of two.
            self._allocations.append(self._transfer.allocate_pinned(1 << (stop - 1).bit_length()))
        self._used_bytes = align_size(stop)
        staged = self._allocations[-1][start:stop].view(array.dtype).reshape(array.shape)
        np.copyto(staged, array)
        return staged
