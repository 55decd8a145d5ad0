"""Limits the CPU time and the memory of templates. It affects the whole process, so it is only for a worker."""

import resource
import signal
from pathlib import Path
from typing import Self

from feedline_server.operators.chat.errors import FatalTemplateError

#: What templates may allocate for one block, in addition to a multiple of its size.
_MAX_BYTES, _MAX_EXPANSION = 256 << 20, 64
_TICKS_PER_TIMEOUT = 10


class TemplateLimits:
    """A context manager for the main thread. Within it, allocations beyond the limit raise MemoryError."""

    def __init__(self, timeout_seconds: float, input_bytes: int) -> None:
        self._timeout_seconds, self._max_bytes = timeout_seconds, _MAX_BYTES + _MAX_EXPANSION * input_bytes
        self._tick_count = 0

    def restart_timeout(self) -> None:
        self._tick_count = 0

    def __enter__(self) -> Self:
        self._previous_limits = soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        limit = int(Path("/proc/self/statm").read_bytes().split()[5]) * resource.getpagesize() + self._max_bytes
        if soft_limit == resource.RLIM_INFINITY or limit < soft_limit:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
        signal.signal(signal.SIGVTALRM, self._handle_tick)
        tick_seconds = self._timeout_seconds / _TICKS_PER_TIMEOUT
        signal.setitimer(signal.ITIMER_VIRTUAL, tick_seconds, tick_seconds)
        self._postpone_termination()
        return self

    def __exit__(self, *_: object) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, self._previous_limits)

    def _handle_tick(self, *_: object) -> None:
        self._tick_count += 1
        if self._tick_count > _TICKS_PER_TIMEOUT:
            raise FatalTemplateError(f"the chat template has run for more than {self._timeout_seconds:g} s")
        self._postpone_termination()

    def _postpone_termination(self) -> None:
        """Some operations never run signal handlers, such as comparing nested lists. SIGPROF then ends the process."""
        signal.setitimer(signal.ITIMER_PROF, self._timeout_seconds + 2)
