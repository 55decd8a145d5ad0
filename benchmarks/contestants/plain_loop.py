"""Any iterable of batches: direct calls to a library, a ceiling, or a peer that needs no setup."""

from collections.abc import Callable, Iterable
from typing import Any

from harness import Workload, time_batches


def measure_throughput(workload: Workload, build: Callable[[], Iterable[Any]], variant: str) -> dict[str, float]:
    return time_batches(workload, build())
