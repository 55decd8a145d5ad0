"""The iterator over one pass of a Feed."""

import threading
import weakref
from collections.abc import Callable, Generator
from typing import Protocol, Self

from feedline._passes import PassStep
from feedline._stream.state_history import StateHistory
from feedline._wire.state import State
from feedline._wire.values import Element
from feedline.errors import FailedPreconditionError
from feedline.torch.tensors import to_torch


class PassProgress:
    """The progress of a pass. It outlives its iterator, whose stream closes when the loop exits."""

    def __init__(self, state: State, iterator: PassIterator, first_batch_index: int, prefetch_count: int) -> None:
        #: The position after the last element returned, and whether that element was the last of the pass.
        self.state, self.is_finished = state, False
        #: The number of batches in the Feed's history before this pass.
        self.first_batch_index = first_batch_index
        #: The number of batches that the consumer holds back until the pass ends, and discards if it exits early.
        self.prefetch_count = prefetch_count
        self.thread = threading.current_thread()
        self._iterator = weakref.ref(iterator)

    @property
    def is_abandoned_at_end(self) -> bool:
        """Whether the loop got the last element and exited without a StopIteration."""
        return self.is_finished and not self.prefetch_count and self._iterator() is None


class PassOwner(Protocol):
    """The part of a Feed's position that its iterators use."""

    current_pass: PassProgress | None
    history: StateHistory

    def begin_pass(self, iterator: PassIterator) -> PassProgress: ...
    def record_step(self, step: PassStep) -> None: ...
    def end_pass(self, current: PassProgress) -> None: ...


class PassIterator:
    """Not a generator, because an exception ends a generator, and the next read would then look like the epoch's end.

    After any exception, Ctrl-C included, the position is unchanged and the next read opens a new stream there.
    """

    def __init__(self, owner: PassOwner, read_steps: Callable[[State], Generator[PassStep]], pin_memory: bool) -> None:
        self._owner, self._read_steps, self._pin_memory = owner, read_steps, pin_memory
        self._pass: PassProgress | None = None
        self._steps: Generator[PassStep] | None = None
        #: The reason why the pass cannot begin. It is permanent, because a worker keeps prefetching after an error.
        self.start_error: FailedPreconditionError | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Element:
        if (current := self._pass) is None:
            current = self._pass = self._begin_pass()
        history = self._owner.history
        state, batch_count = current.state, history.batch_count
        if not current.is_finished:
            if self._owner.current_pass is not current:
                raise FailedPreconditionError("the Feed was moved, or iterated again, in the middle of this pass")
            try:
                self._steps = self._steps or self._read_steps(state)
                self._owner.record_step(step := next(self._steps))
                if step.element is not None:
                    element = to_torch(step.element, self._pin_memory)
                    history.append_state(step.state)
                    current.state, current.is_finished = step.state, step.is_last
                    return element
                current.is_finished = True
            except BaseException:  # No call may precede the rollback, or a second signal could prevent it.
                current.state, current.is_finished, history.batch_count = state, False, batch_count
                steps, self._steps = self._steps, None
                if steps is not None:
                    steps.close()
                raise
        if self._steps is not None:
            self._steps.close()
        if self._owner.current_pass is current:
            self._owner.end_pass(current)
        raise StopIteration

    def _begin_pass(self) -> PassProgress:
        if self.start_error is None:
            try:
                return self._owner.begin_pass(self)
            except FailedPreconditionError as error:
                self.start_error = error
        raise self.start_error
