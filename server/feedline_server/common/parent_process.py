"""Detects the exit of the parent process."""

import os
import threading
import time
from collections.abc import Callable


def call_on_parent_exit(parent_pid: int, callback: Callable[[], object]) -> None:
    """Calls `callback` on a new thread once `parent_pid` is no longer the parent of this process."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        callback()

    threading.Thread(target=poll_parent, name="parent", daemon=True).start()
