"""Tunes the allocator and the interpreter of the server and its workers. The client tunes nothing."""

import ctypes
import gc
import os
import platform
import resource
import signal
import sys
import threading
import time
from contextlib import suppress

from feedline_server.common.settings import MIB, Settings

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8
_TRIM_INTERVAL_SECONDS = 10.0


def tune_allocator(thread_count: int = 1) -> None:
    """Makes glibc reuse large buffers: mapping and faulting in fresh ones costs more than filling them."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * MIB)
        mallopt(_M_TOP_PAD, 64 * MIB)  # Otherwise a thread's heap is unmapped whenever it is empty.
        mallopt(_M_ARENA_MAX, max(2 * thread_count, 8))  # Two busy threads in one arena halve a tokenizer's speed.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # malloc_trim does not affect Arrow's own pool.
        with suppress(OSError):  # It stays open, so that trimming continues when the process runs out of descriptors.
            descriptor = os.open("/proc/self/statm", os.O_RDONLY)
            threading.Thread(target=_trim_periodically, args=(descriptor,), name="trimming", daemon=True).start()


def _trim_periodically(statm_descriptor: int) -> None:
    """Returns free pages to the system, at an interval and after growth. Otherwise each arena keeps its peak size."""
    trim, baseline_bytes, trim_time = (
        ctypes.CDLL(None).malloc_trim,
        _read_private_bytes(statm_descriptor),
        time.monotonic(),
    )
    while True:
        time.sleep(_TRIM_INTERVAL_SECONDS / 20)
        has_grown = _read_private_bytes(statm_descriptor) > 1.25 * baseline_bytes + 512 * MIB
        if has_grown or time.monotonic() > trim_time + _TRIM_INTERVAL_SECONDS:
            trim(0)
            baseline_bytes, trim_time = _read_private_bytes(statm_descriptor), time.monotonic()


def _read_private_bytes(statm_descriptor: int) -> int:
    _, resident_pages, shared_pages, *_ = map(int, os.pread(statm_descriptor, 256, 0).split())
    return (resident_pages - shared_pages) * resource.getpagesize()


def get_process_cpu_clock(pid: int) -> int | None:
    """Returns the id of a process's CPU-time clock, or None outside Linux. Python lacks clock_getcpuclockid()."""
    return ~pid << 3 | 2 if sys.platform == "linux" else None


def describe_exit_status(status: int) -> str:
    """Describes a child process's return code, as the predicate of a sentence."""
    return f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"


def tune_interpreter(settings: Settings) -> None:
    """Raises the recursion and descriptor limits, and freezes the heap. Call it after all imports."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + 8 * settings.max_nodes))  # Cursors call their inputs.
    sys.setswitchinterval(0.001)  # The event loop must not wait 5 ms for the GIL behind each worker.
    gc.freeze()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    required = 8 * settings.max_streams + 1024
    if 0 <= soft < required:
        resource.setrlimit(resource.RLIMIT_NOFILE, (required if hard < 0 else min(required, hard), hard))
