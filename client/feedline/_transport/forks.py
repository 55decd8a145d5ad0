"""Makes gRPC calls safe across a fork.

gRPC can abort the child process if a call is waiting for data during the fork. Since a broken call is simply resumed,
all calls are cancelled before the fork and restarted after it.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

#: gRPC has no way to wait for a cancelled call's last operation.
_CANCELLATION_DELAY_SECONDS = 0.05

_fork_lock = threading.Lock()
_active_calls: weakref.WeakSet[Any] = weakref.WeakSet()


def start_fork_safe_call(start_call: Callable[[], Any]) -> Any:
    """Returns the call that `start_call` starts, and registers it to be cancelled by any fork."""
    with _fork_lock:
        _active_calls.add(call := start_call())
    return call


def _cancel_calls_before_fork() -> None:
    _fork_lock.acquire()
    if sum(call.cancel() for call in [*_active_calls]):
        time.sleep(_CANCELLATION_DELAY_SECONDS)
    _active_calls.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_cancel_calls_before_fork, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release
    )
