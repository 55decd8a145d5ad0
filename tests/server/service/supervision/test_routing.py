"""Which worker gets a stream, and how the workers' metrics are merged."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge

import feedline as fl
from feedline_server.service.statuses import RetryableError
from feedline_server.service.supervision.merged_metrics import merge_families
from feedline_server.service.supervision.placement import Placement, choose_placement
from feedline_server.service.supervision.routing import Route, Router
from feedline_server.service.transport.offers import ServiceSigner
from support.in_process import InProcessServer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


@dataclass(eq=False)
class FakeWorker:
    index: int
    stream_count: int = 0


@pytest.fixture
def routing():
    workers = [*map(FakeWorker, range(3))]
    router = Router(SimpleNamespace(list_available_workers=lambda: workers), 3, ServiceSigner(b""))
    with ExitStack() as streams:
        yield SimpleNamespace(
            workers=workers,
            close_streams=streams.close,
            open_stream=lambda *arguments: streams.enter_context(router.assign_stream(*arguments)).index,
        )


def test_independent_streams_go_to_least_loaded_worker_beginning_at_home(routing):
    assert [routing.open_stream(Route(dataset_hash=4)) for _ in range(5)] == [1, 2, 0, 1, 2]


def test_ranks_stay_together_and_move_together(routing):
    first_job, second_job = Route(group_hash=1), Route(group_hash=2)
    assert [routing.open_stream(job) for job in (first_job, second_job) * 3] == [0, 1] * 3
    del routing.workers[1]
    assert [routing.open_stream(second_job) for _ in range(5)] == [2] * 5
    routing.close_streams()
    assert routing.open_stream(second_job) == 2  # The next epoch finds its caches.
    routing.close_streams()
    routing.open_stream(Route(dataset_hash=2))
    assert routing.open_stream(second_job) == 0
    routing.workers.clear()
    with pytest.raises(RetryableError, match="none of the server's workers"):
        routing.open_stream(first_job)


def test_dataset_with_large_copy_stays_on_home_worker(routing):
    routing.open_stream(Route(dataset_hash=1))
    assert routing.open_stream(Route(needs_home=True, dataset_hash=1, group_hash=7)) == 1


def test_stream_follows_slots_that_it_reuses(routing):
    assert routing.open_stream(Route(), b"first") == 0
    assert routing.open_stream(Route(), b"second", b"first") == 0
    assert routing.open_stream(Route(), b"third", b"unknown") == 1


def test_placement_follows_plan(tmp_path):
    server = InProcessServer(tmp_path, workers=2, disk_cache_bytes=1 << 20)
    pq.write_table(pa.table({"value": np.arange(100)}), tmp_path / "small.parquet")
    pq.write_table(pa.table({"value": np.arange(50_000)}), tmp_path / "large.parquet")
    for ds, expected_placement in [
        (fl.range(100).shuffle().batch(4), Placement.ANY),
        (fl.range(100).unique().batch(4), Placement.BY_JOB),
        (fl.read_parquet("large.parquet").batch(4), Placement.BY_JOB),
        (fl.read_parquet("large.parquet").apply("noise"), Placement.ANY),
        (fl.read_parquet("small.parquet").shuffle(), Placement.ANY),
        (fl.read_parquet("large.parquet").shuffle().batch(4), Placement.BY_DATASET),
    ]:
        assert choose_placement(server.dataset_manager, server.describe(ds).name, 0) is expected_placement


def test_merged_metrics_sum_usage_but_not_shared_limits():
    def collect_families(amount):
        registry = CollectorRegistry()
        Counter("feedline_calls", "", ["method"], registry=registry).labels("Read").inc(amount)
        limits = Gauge("feedline_limit", "", ["setting"], registry=registry)
        limits.labels("max_streams").set(10), limits.labels("array_cache_bytes").set(10)
        Gauge("process_start_time_seconds", "", registry=registry).set(amount)
        return registry.collect()

    families = merge_families([collect_families(2), collect_families(3)])
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert values["feedline_calls_total", "Read"] == 5
    assert values["feedline_limit", "max_streams"] == 10
    assert values["feedline_limit", "array_cache_bytes"] == 20
    assert values["process_start_time_seconds",] == 2
