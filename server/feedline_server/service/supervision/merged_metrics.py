"""The sum of the metrics of the supervisor and its workers."""

import asyncio
import threading
from collections.abc import Iterable
from contextlib import suppress

from prometheus_client import REGISTRY, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from feedline_server.service.supervision.channel import Call
from feedline_server.service.supervision.worker_process import WorkerProcess
from feedline_server.service.supervision.worker_set import WorkerSet, call_workers

_TIMEOUT_SECONDS = 3.0
#: The settings of which each worker has its own amount. Any other limit applies to their total.
_PER_WORKER_SETTINGS = ("memory_cache_bytes", "array_cache_bytes", "bucket_cache_bytes")


class MergedCollector(Collector):
    """Its counters never decrease: it retains the last values of a worker that has exited or does not respond."""

    def __init__(self, worker_set: WorkerSet) -> None:
        self._worker_set, self._loop, self._lock = worker_set, asyncio.get_running_loop(), threading.Lock()
        self._last_families: dict[WorkerProcess, list[Metric]] = {}
        self._counters_of_exited_workers: list[Metric] = []

    def describe(self) -> Iterable[Metric]:
        return REGISTRY.collect()

    def collect(self) -> list[Metric]:
        """Call it on another thread than the event loop's."""
        with self._lock:
            with suppress(TimeoutError):
                request = asyncio.run_coroutine_threadsafe(self._request_families(), self._loop)
                self._last_families |= request.result(2 * _TIMEOUT_SECONDS)
            for worker in [worker for worker in self._last_families if worker.has_exited]:
                counters = [family for family in self._last_families.pop(worker) if family.type != "gauge"]
                self._counters_of_exited_workers = merge_families([self._counters_of_exited_workers, counters])
            return merge_families([REGISTRY.collect(), self._counters_of_exited_workers, *self._last_families.values()])

    async def _request_families(self) -> dict[WorkerProcess, list[Metric]]:
        return await call_workers(self._worker_set.list_available_workers(), Call("collect_metrics"), _TIMEOUT_SECONDS)


def merge_families(families_by_process: Iterable[Iterable[Metric]]) -> list[Metric]:
    merged: dict[str, tuple[Metric, dict[object, Sample]]] = {}
    for families in families_by_process:
        for family in families:
            _, samples = merged.setdefault(family.name, (Metric(family.name, family.documentation, family.type), {}))
            for sample in family.samples:
                previous = samples.get(key := (sample.name, *sample.labels.items()))
                samples[key] = sample._replace(value=_combine_values(previous, sample)) if previous else sample
    for family, samples in merged.values():
        family.samples = [*samples.values()]
    return [family for family, _ in merged.values()]


def _combine_values(first: Sample, second: Sample) -> float:
    if first.name.endswith(("_created", "_start_time_seconds")):
        return min(first.value, second.value)
    is_shared_limit = first.name == "feedline_limit" and first.labels["setting"] not in _PER_WORKER_SETTINGS
    if is_shared_limit or first.name == "python_info":
        return max(first.value, second.value)
    return first.value + second.value
