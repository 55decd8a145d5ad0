"""Defines a workload, and times one contestant on it.

Workload modules are imported both in Feedline's environment and in the peers' environment, so they import a
contestant's libraries only inside that contestant's functions.
"""

import importlib
import itertools
import math
import os
import pkgutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BENCHMARK_DIRECTORY = Path(__file__).parent
DATA_DIRECTORY = BENCHMARK_DIRECTORY / "data"
WARM_UP_SECONDS = float(os.environ.get("WARM_UP_SECONDS", 3))
TIMED_SECONDS = float(os.environ.get("TIMED_SECONDS", 2))

WORKLOADS: dict[str, Workload] = {}


@dataclass
class Workload:
    """Constructing a workload adds it to WORKLOADS."""

    name: str
    batch_size: int = 1
    #: If set, one whole pass is timed instead of TIMED_SECONDS, and counts as this many rows.
    rows_per_pass: int | None = None
    #: Writes the input files under DATA_DIRECTORY if they do not exist.
    prepare: Callable[[], object] = lambda: None
    #: The target for Feedline's rate divided by a peer's, by peer. These peers run by default.
    target_ratios: dict[str, float] = field(default_factory=dict)
    #: The functions that build the pipeline, by `Contestant.framework` and then by the name of a setting.
    builders: dict[str, dict[str, Callable[..., Any]]] = field(default_factory=dict)
    #: The fastest setting and variant that `--search` found, by peer. Only needed where trying all of them is slow.
    best_settings: dict[str, tuple[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        WORKLOADS[self.name] = self

    def register(self, framework: str, setting: str = "") -> Callable[[Callable[..., Any]], Any]:
        """Returns a decorator that adds a function to `builders`."""
        return lambda build: self.builders.setdefault(framework, {}).setdefault(setting, build)


def load_workloads() -> dict[str, Workload]:
    for module in pkgutil.iter_modules([str(BENCHMARK_DIRECTORY / "workloads")], "workloads."):
        importlib.import_module(module.name)
    return WORKLOADS


class ThroughputTimer:
    """Starts after the first batch, and restarts after WARM_UP_SECONDS unless the workload times a whole pass."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._batch_count, self._is_warm = -1, False
        self._start_time = self._start_cpu_time = self._deadline = 0.0

    def record_batch(self) -> bool:
        """Returns whether to read another batch."""
        self._batch_count += 1
        if time.perf_counter() < self._deadline:
            return True
        if self._is_warm:
            return False
        self._is_warm, self._batch_count = self._batch_count > 0, 0
        self._start_time, self._start_cpu_time = time.perf_counter(), time.process_time()
        seconds = TIMED_SECONDS if self._is_warm else WARM_UP_SECONDS
        self._deadline = math.inf if self._workload.rows_per_pass else self._start_time + seconds
        return True

    def get_result(self) -> dict[str, float]:
        seconds, cpu_seconds = time.perf_counter() - self._start_time, time.process_time() - self._start_cpu_time
        row_count = self._workload.rows_per_pass or self._batch_count * self._workload.batch_size
        return {"rate": row_count / seconds, "cpu_us_per_batch": 1e6 * cpu_seconds / self._batch_count}


def time_batches(workload: Workload, batches: Iterable[Any]) -> dict[str, float]:
    """Fetches batches without using them. Returns the rows per second and this process's CPU time per batch."""
    timer = ThroughputTimer(workload)
    for _ in batches:
        if not timer.record_batch():
            break
    return timer.get_result()


def time_call(function: Callable[[], object]) -> float:
    """Returns the wall-clock seconds that one call takes."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def map_on_all_cores(function: Callable[[int], Any]) -> Iterator[Any]:
    """Yields `function(0)`, `function(1)` and so on, with one thread and two pending tasks per core."""
    core_count, futures = os.process_cpu_count(), deque()
    with ThreadPoolExecutor(core_count) as pool:
        for index in itertools.count():
            futures.append(pool.submit(function, index))
            if len(futures) > 2 * core_count:
                yield futures.popleft().result()


def map_with_spdl(function: Callable[[int], Any]) -> Iterator[Any]:
    """As `map_on_all_cores`, in an SPDL pipeline and in any order. One task for each batch is its fastest setting."""
    from spdl.pipeline import PipelineBuilder

    core_count = os.process_cpu_count()
    builder = PipelineBuilder().add_source(itertools.count()).pipe(function, concurrency=core_count)
    with (pipeline := builder.add_sink(2 * core_count).build(num_threads=core_count)).auto_stop():
        yield from pipeline
