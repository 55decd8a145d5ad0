"""The rows, bytes and time that each node of a stream is charged."""

import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import feedline as fl
from feedline_server.operators.unique import operator as unique_operator
from feedline_server.operators.unique.key_log import KeyLog
from feedline_server.plugins.calling import PluginStage
from feedline_server.runtime import metrics, scheduler
from feedline_server.runtime.metrics import FRAMING_LABEL, SHARING_LABEL, StreamMetrics
from feedline_server.runtime.scheduler import TaskLock, TaskPool
from support.in_process import InProcessServer
from support.media import encode_image, load_photo
from support.servers import wait_until


@pytest.fixture
def measure(monkeypatch):
    """Returns a function that reads a dataset, round-robin if on several ranks, and sums its metrics by node kind."""
    instances, initialize = [], StreamMetrics.__init__
    monkeypatch.setattr(StreamMetrics, "__init__", lambda self: instances.append(self) or initialize(self))

    def measure(server, ds, ranks=(0,), **options):
        name = server.describe(ds).name
        instances.clear()
        streams = [server.stream(name, rank=rank, **options) for rank in ranks]
        while streams:
            streams = [stream for stream in streams if next(stream, None) is not None]
        totals = {}
        for stream_metrics in instances:
            for label, node_metrics in stream_metrics.get_node_metrics().items():
                kind = label.split("(")[-1].rstrip(")")
                totals[kind] = totals.get(kind, metrics.NodeMetrics()) + node_metrics
        return totals

    return measure


@pytest.fixture
def clock(monkeypatch):
    """Replaces the metrics' clock with one that only the test advances. With one slot, one task runs at a time."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(metrics, "perf_counter", lambda: clock.seconds)
    monkeypatch.setattr(scheduler, "STARVATION_SECONDS", math.inf)
    monkeypatch.setattr(scheduler, "MAX_SLOT_SECONDS", math.inf)
    monkeypatch.setattr(scheduler, "MIN_CPU_FRACTION", 0)
    return clock


@pytest.fixture
def make_slow(clock, monkeypatch):
    """Returns a function that makes each call of `owner.name` take one second on `clock`."""

    def make_slow(owner, name):
        function = getattr(owner, name)

        def call_slowly(*arguments):
            clock.seconds += 1
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_slowly)

    return make_slow


def get_charged_seconds(metrics_by_label):
    return {label: node_metrics.seconds for label, node_metrics in metrics_by_label.items() if node_metrics.seconds}


REUSED_RANGE = fl.range(1000)
ROW_COUNT_CASES = {
    "a source": (fl.range(100_000), {"range": 100_000}),
    "a short last batch": (fl.range(1001).shuffle().batch(10), {"range": 1001, "shuffle": 1001, "batch": 101}),
    "an inner batch": (fl.range(1001).batch(10).take(7), {"range": 70, "batch": 7, "take": 7}),
    "skipped rows": (fl.range(1000).skip(100).shard(3, 0), {"range": 300, "skip": 300, "shard": 300}),
    "passes": (fl.range(100).repeat(3), {"range": 300, "repeat": 300}),
    "a node used twice": (REUSED_RANGE.concatenate(REUSED_RANGE), {"range": 2000, "concatenate": 2000}),
    "a filter": (fl.range(9000).filter("value % 3 == 0").batch(7), {"range": 9000, "filter": 3000, "batch": 429}),
    "sequential passes": (fl.range(500).unique().repeat(2), {"range": 1000, "unique": 1000, "repeat": 1000}),
    "both uses sequential": (
        REUSED_RANGE.unique().concatenate(REUSED_RANGE),
        {"range": 2000, "unique": 1000, "concatenate": 2000},
    ),
}


@pytest.mark.parametrize("block_bytes", [512, 4 << 20])
@pytest.mark.parametrize("case", ROW_COUNT_CASES)
def test_row_counts_are_exact(tmp_path, measure, case, block_bytes):
    ds, expected = ROW_COUNT_CASES[case]
    totals = measure(InProcessServer(tmp_path, block_bytes=block_bytes), ds)
    assert {kind: total.rows for kind, total in totals.items()} == expected | {FRAMING_LABEL: 0}


def test_rank_of_indexed_graph_counts_only_its_rows(local, measure):
    totals = measure(local, fl.range(1200).batch(10), ranks=[1], world_size=4)
    assert (totals["range"].rows, totals["batch"].rows) == (300, 30)


def test_input_of_shared_scan_is_counted_once(local, measure):
    ds = fl.range(60).apply("record_call").filter("value >= 0").batch(2)
    totals = measure(local, ds, ranks=range(3), world_size=3, tail="uneven")
    assert [totals[kind].rows for kind in ("range", "apply", "filter")] == [60] * 3


def test_bytes_are_exact_for_fixed_size_rows_and_estimated_for_others(tmp_path, measure):
    texts = ["x" * length for length in np.random.default_rng(0).integers(200, size=50_000)]
    server = InProcessServer(tmp_path, block_bytes=1 << 16)
    assert measure(server, fl.range(10**6).batch(1000))["range"].nbytes == 8 * 10**6
    nbytes = measure(server, fl.from_arrays({"text": texts}))["from_arrays"].nbytes
    assert nbytes == pytest.approx(sum(map(len, texts)) + 16 * len(texts), rel=0.05)


@pytest.mark.parametrize("transform", [lambda ds: ds.shuffle(), lambda ds: ds.filter("value >= 0").unique("value")])
def test_time_is_charged_only_to_slow_node(tmp_path, measure, clock, make_slow, transform):
    make_slow(PluginStage, "__call__")
    totals = measure(InProcessServer(tmp_path, threads=1), transform(fl.range(50).apply("record_call")).batch(5))
    assert get_charged_seconds(totals) == {"apply": clock.seconds}


def test_background_work_of_unique_is_not_charged_to_framing(tmp_path, measure, clock, make_slow):
    make_slow(unique_operator, "encode_rows")
    make_slow(KeyLog, "append_entry")
    server = InProcessServer(tmp_path, threads=1, block_bytes=1 << 16)
    totals = measure(server, fl.range(200_000).unique().batch(4096))
    assert get_charged_seconds(totals) == {"unique": clock.seconds}


def test_task_is_charged_to_submitting_node_while_running_and_after_failing(clock):
    stream_metrics, has_started, gate = StreamMetrics(), threading.Event(), threading.Event()

    def fail_after_gate():
        has_started.set()
        gate.wait(60)
        raise KeyError

    with stream_metrics.measure_task("node"):
        task = TaskPool("test", 1).submit(fail_after_gate)
    assert has_started.wait(60)
    clock.seconds = 3
    assert get_charged_seconds(stream_metrics.get_node_metrics()) == {"node": 3}
    gate.set()
    assert isinstance(task.exception(60), KeyError)
    clock.seconds = 10
    assert get_charged_seconds(stream_metrics.get_node_metrics()) == {"node": 3}


def test_waiting_for_lock_is_charged_to_its_label(clock):
    stream_metrics, lock, pool = StreamMetrics(), TaskLock(SHARING_LABEL), TaskPool("test", 1)

    def acquire_lock():
        with stream_metrics.measure_task("node"), lock:
            pass

    with lock:
        task = pool.submit(acquire_lock)
        wait_until(lambda: SHARING_LABEL in stream_metrics.get_node_metrics())
        clock.seconds = 3
    task.result(60)
    assert get_charged_seconds(stream_metrics.get_node_metrics()) == {SHARING_LABEL: 3}


def test_skipped_records_are_counted_by_node_that_drops_them(local, tmp_path, measure):
    (tmp_path / "a.jsonl").write_text('{"x": 1}\nnot json\n{"x": 2}\n{]\n')
    assert measure(local, fl.read_jsonl("a.jsonl", on_error="skip").batch(2))["read_jsonl"].skipped == 2
    images = fl.from_arrays({"data": [b"junk", encode_image(load_photo("camera.png").resize((8, 8))), b""]})
    totals = measure(local, images.decode_image("data", on_error="skip", max_error_rate=1))
    assert (totals["decode_image"].rows, totals["decode_image"].skipped, totals["from_arrays"].skipped) == (1, 2, 0)
