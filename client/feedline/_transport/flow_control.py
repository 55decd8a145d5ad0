"""The flow control window: how many bytes a server may send ahead of a stream's reader.

To saturate a link, the window must cover its bandwidth-delay product. gRPC can estimate that, but then buffers up to a
gigabyte for a reader that pauses. So the window is fixed, and derived from one measurement of the round-trip time.
"""

import os
import threading
import time
from collections.abc import Callable

MIN_WINDOW_BYTES, _MAX_WINDOW_BYTES = 8 << 20, 64 << 20
_BYTES_PER_SECOND = 2e9
_MAX_ATTEMPTS = 4


class FlowControlWindow:
    def __init__(self) -> None:
        self._size = 0
        self._locks: dict[int, threading.Lock] = {}

    def get_size(self, make_round_trip: Callable[[], object]) -> int:
        """Returns the size in bytes. Only the first caller measures it; concurrent calls would delay each other."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            self._size = self._size or _measure_window_size(make_round_trip)
        return self._size


def _measure_window_size(make_round_trip: Callable[[], object]) -> int:
    """Returns the smallest window that covers the fastest of a few round trips."""
    size = _MAX_WINDOW_BYTES
    for _ in range(_MAX_ATTEMPTS):  # The first attempt may include connecting.
        start_time = time.monotonic()
        make_round_trip()
        required_bytes = (time.monotonic() - start_time) * _BYTES_PER_SECOND
        while size // 2 >= max(required_bytes, MIN_WINDOW_BYTES):
            size //= 2
        if size == MIN_WINDOW_BYTES:
            break
    return size
