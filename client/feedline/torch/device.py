"""Feed(device=): delivers the elements of a pass on a device.

For a GPU, a background thread reads the next elements and copies them while the trainer works on the current one. Each
element travels with its state, so what has been prefetched never counts as read.
"""

import contextlib
import queue
import sys
import threading
from collections import deque
from collections.abc import Generator
from typing import Any, NamedTuple

import torch

from feedline._passes import PassStep
from feedline.errors import InvalidArgumentError
from feedline.torch.device_transfer import CudaTransfer, Event, StagingBuffer, Transfer
from feedline.torch.tensors import convert_element, to_tensor

#: The number of elements that are copied ahead of the trainer, and the number of staging buffers.
PREFETCH_DEPTH = 2
#: The number of elements whose steps the trainer may have queued on the GPU. The memory of each stays allocated.
MAX_QUEUED_STEPS = 3
#: How long closing a pass waits for its thread, which may be blocked on an unreachable server.
_CLOSE_TIMEOUT_SECONDS = 1.0


def resolve_device(device: torch.device | str | int | None) -> torch.device | None:
    """Validates `device`. "cuda" without an index means the device that is current when a pass starts."""
    if device is None:
        return None
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"device={device!r} is not allowed: {error}") from None
    if resolved.type == "cuda" and (resolved.index or 0) >= (device_count := torch.cuda.device_count()):
        raise InvalidArgumentError(
            f"device={device!r} does not exist: PyTorch sees {device_count} CUDA devices. Choose one of those, or 'cpu'"
        )
    return resolved


def prefetch_to_device(steps: Generator[PassStep], device: torch.device) -> Generator[PassStep]:
    """Returns `steps` with their elements as tensors on `device`. Closing the result closes `steps`."""
    if device.type == "cuda":
        return prefetch_steps(steps, CudaTransfer(device))
    return _copy_synchronously(steps, device)


def _copy_synchronously(steps: Generator[PassStep], device: torch.device) -> Generator[PassStep]:
    with contextlib.closing(steps):
        for step in steps:
            element = step.element and convert_element(step.element, lambda array: to_tensor(array).to(device))
            yield step._replace(element=element)


class _CopiedStep(NamedTuple):
    step: PassStep
    #: The device tensors that the element is made of, and the event after their copies.
    tensors: list[Any]
    copy_event: Event


def prefetch_steps(steps: Generator[PassStep], transfer: Transfer) -> Generator[PassStep]:
    """Yields `steps`, copied by `transfer`. An error of `steps` is raised after the steps that precede it."""
    copier = _Copier(steps, transfer)
    step_events: deque[Event] = deque()
    try:
        threading.Thread(target=copier.run, name="feedline-device", daemon=True).start()
        while isinstance(result := copier.take_result(), _CopiedStep):
            transfer.hand_over(result.tensors, result.copy_event)
            yield result.step
            del result
            step_events.append(transfer.record_event())
            if len(step_events) >= MAX_QUEUED_STEPS:
                step_events.popleft().synchronize()
        if result is not None:
            raise result
    finally:
        copier.stop()


class _Copier:
    """The background thread. It communicates through SimpleQueues, which a KeyboardInterrupt cannot leave locked."""

    def __init__(self, steps: Generator[PassStep], transfer: Transfer) -> None:
        self._steps, self._transfer = steps, transfer
        self._buffers = deque(StagingBuffer(transfer) for _ in range(PREFETCH_DEPTH))
        #: The copied steps, followed by None or an error.
        self._results: queue.SimpleQueue[_CopiedStep | BaseException | None] = queue.SimpleQueue()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._exits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stopped = False

    def take_result(self) -> _CopiedStep | BaseException | None:
        result = self._results.get()
        self._wakeups.put(None)
        return result

    def stop(self) -> None:
        self._is_stopped = True
        self._wakeups.put(None)
        with contextlib.suppress(queue.Empty):
            self._exits.get(block=not sys.is_finalizing(), timeout=_CLOSE_TIMEOUT_SECONDS)
        with contextlib.suppress(queue.Empty):
            while True:  # A traceback may keep this object alive, but must not keep device memory allocated.
                self._results.get_nowait()

    def run(self) -> None:
        try:
            with contextlib.closing(self._steps), self._transfer.use_side_stream():
                self._copy_steps()
            self._results.put(None)
        except BaseException as error:
            self._results.put(error)
        finally:
            self._buffers.clear()
            self._exits.put(None)

    def _copy_steps(self) -> None:
        for index, step in enumerate(self._steps, 1):
            if self._is_stopped:
                return
            self._results.put(self._copy_step(step))
            if index >= PREFETCH_DEPTH:
                self._wakeups.get()
            if self._is_stopped:
                return

    def _copy_step(self, step: PassStep) -> _CopiedStep:
        self._buffers.rotate()
        buffer, tensors = self._buffers[0], []

        def upload_array(array: Any) -> Any:
            tensors.append(self._transfer.start_copy(buffer.stage_array(array)))
            return tensors[-1]

        buffer.reclaim()
        element = step.element and convert_element(step.element, upload_array)
        buffer.copy_event = self._transfer.record_event()
        return _CopiedStep(step._replace(element=element), tensors, buffer.copy_event)
