"""Keeps the control channels of ended streams briefly, so that the process's next stream can reuse their slots.

Creating and mapping a slot costs as much as filling it tens of times, which would dominate a short epoch.
"""

import contextlib
import os
import threading
from collections import deque

from feedline._transport.shared_memory import IS_SUPPORTED, ControlChannel

#: After a longer pause between two streams, the cost of new slots is negligible.
_IDLE_SECONDS = 2.0
_MAX_IDLE_CHANNELS = 2
#: How long a new stream waits for the thread of one that has just been closed.
_CLOSE_TIMEOUT_SECONDS = 0.02

#: Each operation on these is atomic. A lock could be held during a fork, or by the thread that runs a finalizer.
_idle_channels: dict[threading.Timer, ControlChannel] = {}
_closing_streams: deque[threading.Event] = deque(maxlen=_MAX_IDLE_CHANNELS)


def keep_channel(channel: ControlChannel) -> None:
    """Takes ownership of `channel`, whose call has ended."""
    timer = threading.Timer(_IDLE_SECONDS, lambda: _remove_channel(threading.current_thread()))
    timer.name, timer.daemon = "feedline-idle-slots", True
    _idle_channels[timer] = channel
    try:
        timer.start()
    except RuntimeError:  # The interpreter is exiting, or the process may start no more threads.
        _remove_channel(timer)
    for oldest_timer in [*_idle_channels][:-_MAX_IDLE_CHANNELS]:
        _remove_channel(oldest_timer)


def expect_channel(has_finished: threading.Event) -> None:
    """Makes `take_channel` wait for a stream that is closing. It is safe in a finalizer."""
    _closing_streams.append(has_finished)


def take_channel(address: str) -> ControlChannel | None:
    """Removes and returns the most recent idle channel to the control socket `address`, if there is one."""
    with contextlib.suppress(IndexError):
        while True:
            _closing_streams.pop().wait(_CLOSE_TIMEOUT_SECONDS)
    for timer, channel in reversed(_idle_channels.copy().items()):
        if channel.address == address and _remove_channel(timer):
            return channel
    return None


def _remove_channel(timer: threading.Thread) -> bool:
    """Returns False if another thread has removed it."""
    assert isinstance(timer, threading.Timer)
    timer.cancel()
    return _idle_channels.pop(timer, None) is not None


if IS_SUPPORTED:
    os.register_at_fork(after_in_child=_idle_channels.clear)
    os.register_at_fork(after_in_child=_closing_streams.clear)
