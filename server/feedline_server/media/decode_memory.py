"""Charges large decodes to the server's memory pool."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from feedline.errors import ResourceExhaustedError
from feedline_server.runtime.memory_pool import MemoryPool
from feedline_server.runtime.scheduler import blocking
from feedline_server.runtime.usage import Resource

#: How often a decode checks whether those of the server's other workers have released their memory.
_POLL_INTERVAL_SECONDS = 0.02

_lock = threading.Lock()
#: For each decode that holds a reservation, the event that it sets after releasing it.
_running_decodes: set[threading.Event] = set()


@contextmanager
def reserve_decode_memory(pool: MemoryPool, nbytes: int) -> Iterator[None]:
    """Reserves `nbytes` for the enclosed decode.

    If they do not fit, it waits for other decodes, so that concurrency alone never fails a stream. It raises
    ResourceExhaustedError if they do not fit while no other decode is running.
    """
    reservation, finished = pool.reserve(f"needs {nbytes:,} bytes to decode, which"), threading.Event()
    while True:
        with _lock:
            remote_count = pool.usage.sum_other_amounts(Resource.MEDIA_DECODES)
            _set_running(pool, finished, True)  # First, so that no other worker sees the reservation without it.
            try:
                reservation.resize(nbytes)
                break
            except ResourceExhaustedError:
                _set_running(pool, finished, False)
                if not (_running_decodes or remote_count or pool.usage.sum_other_amounts(Resource.MEDIA_DECODES)):
                    raise
                other_finished = next(iter(_running_decodes), None)
        with blocking():
            if other_finished:
                other_finished.wait()
            else:
                time.sleep(_POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        with _lock:
            del reservation
            _set_running(pool, finished, False)
        finished.set()


def _set_running(pool: MemoryPool, finished: threading.Event, is_running: bool) -> None:
    (_running_decodes.add if is_running else _running_decodes.remove)(finished)
    pool.usage.publish_amount(Resource.MEDIA_DECODES, _running_decodes.__len__)
