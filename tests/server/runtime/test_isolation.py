"""A slow or hung stream harms no other stream of a real server, and --threads bounds the compute."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.servers import Server, list_streams, wait_until
from support.values import flatten_batches, get_column

PLUGIN_FLAG = f"--plugin={Path(__file__).with_name('isolation_plugin.py')}"
HEALTHY = fl.range(1000).shuffle().filter("value >= 0").batch(10)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory = tmp_path_factory.mktemp("isolation")
    server = Server(directory, PLUGIN_FLAG, "--threads=2", env={"GATE_DIRECTORY": str(directory)})
    yield server
    server.stop()


@pytest.fixture
def close_gate(served):
    """Closes gates until the end of the test, and returns the file whose removal opens one."""

    def close_gate(name):
        (path := served.directory / f"{name}.closed").touch()
        return path

    yield close_gate
    for pattern in ("*.closed", "*.entered", "*.exited"):
        for path in served.directory.glob(pattern):
            path.unlink()


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False)


def read_lines(server, name):
    path = server.directory / name
    return path.read_text().splitlines() if path.exists() else []


def list_tasks(server):
    with server.client() as client:
        return [(task.dataset, task.what) for task in client.activity().tasks]


def assert_healthy_stream_finishes(read):
    assert sorted(flatten_batches(read(HEALTHY, "healthy"))) == [*range(1000)]


def create_whole_shuffle(server, name):
    pq.write_table(pa.table({"value": range(160)}), server.directory / f"{name}.parquet", row_group_size=40)
    with server.client() as client:
        client.create(name, fl.read_parquet(f"{name}.parquet").shuffle())


def read_rank(server, name, **options):
    with server.client() as client:
        return get_column(client.stream(name, **options))


@pytest.mark.parametrize(
    ("function", "sleep_seconds"), [("hang", 0.1), ("hang", 0), ("hang_in_worker", 0.1)], ids=["idle", "busy", "worker"]
)
def test_stream_finishes_beside_three_hung_plugins_and_cache_fill(
    served, read, close_gate, threads, function, sleep_seconds
):
    create_whole_shuffle(served, name := f"shuffled_{function}_{sleep_seconds > 0}")
    fill_gate = close_gate("fill")
    shuffled_rows = threads.submit(read_rank, served, name)
    wait_until(lambda: read_lines(served, "fill.entered"))
    with ExitStack() as hung_streams:
        for gate in ("a", "b", "c"):
            close_gate(gate)
            ds = fl.range(10**6).apply(function, {"gate": gate, "sleep_seconds": sleep_seconds})
            hung_streams.enter_context(read(ds, gate))
        wait_until(lambda: all(read_lines(served, f"{gate}.entered") for gate in "abc"), 120)
        assert_healthy_stream_finishes(read)
    fill_gate.unlink()
    assert sorted(shuffled_rows.result(60)) == [*range(160)]
    wait_until(lambda: not list_tasks(served))


def test_stream_finishes_beside_large_blocks_of_slow_rows_which_stop_on_close(served, read, close_gate, threads):
    with read(fl.range(10**9).apply("slow_down", {"first_row": 3000}).batch(3000), "slow") as stream:
        next(stream)
        wait_until(lambda: read_lines(served, "slow.entered"))
        assert_healthy_stream_finishes(read)
        wait_until(lambda: ("slow", "waiting for function 'slow_down' in node 1 (apply)") in list_tasks(served))
    wait_until(lambda: not list_tasks(served))
    assert len(read_lines(served, "slow.entered")) < 3000


@pytest.mark.parametrize("function", ["hang", "hang_in_worker"])
def test_hung_plugin_is_reported_by_name_and_ended_on_close(served, read, close_gate, function):
    close_gate("hung")
    description = f"function '{function}' in node 1 (apply)"
    with read(fl.range(1).apply(function, {"gate": "hung"}), "hung"):
        wait_until(lambda: read_lines(served, "hung.entered"), 60)
        wait_until(lambda: ("hung", f"waiting for {description}") in list_tasks(served))
        wait_until(lambda: f"stage stalled dataset='hung' stage={description!r}" in served.log.read_text())
    wait_until(lambda: not list_tasks(served))
    (pid,) = map(int, read_lines(served, "hung.entered"))
    assert read_lines(served, "hung.exited") if function == "hang" else not psutil.pid_exists(pid)


def test_rank_continues_when_rank_that_drove_shared_scan_closes(served, close_gate, threads):
    gate = close_gate("shared")
    ds = fl.range(200).apply("hang", {"gate": "shared", "first_row": 100}).filter("value >= 0")
    with served.client() as client:
        client.create("shared", ds)
        with client.stream("shared", rank=0, world_size=2, tail="uneven"):
            wait_until(lambda: read_lines(served, "shared.entered"))
            rows = threads.submit(read_rank, served, "shared", rank=1, world_size=2, tail="uneven")
            wait_until(lambda: any(stream.rank == 1 and stream.rows_per_step for stream in list_streams(client)))
    wait_until(lambda: read_lines(served, "shared.exited"))
    gate.unlink()
    assert rows.result(60) == [*range(1, 200, 2)]


def test_stream_opens_while_many_ranks_wait_for_cache_fill(served, read, close_gate, threads):
    create_whole_shuffle(served, "ranks")
    gate = close_gate("fill")
    ranks = [threads.submit(read_rank, served, "ranks", rank=rank, world_size=20) for rank in range(20)]
    with served.client() as client:
        wait_until(lambda: sum(stream.name == "ranks" for stream in list_streams(client)) == 20)
    assert_healthy_stream_finishes(read)
    gate.unlink()
    assert sorted(row for rank in ranks for row in rank.result(60)) == [*range(160)]
    assert len(read_lines(served, "fill.entered")) == 1


@pytest.fixture
def start_strict_server(start_server, tmp_path):
    environment = {"GATE_DIRECTORY": str(tmp_path), "STRICT_SLOTS": "1"}
    return lambda thread_count: start_server(PLUGIN_FLAG, f"--threads={thread_count}", env=environment)


def test_threads_flag_bounds_concurrent_calls_across_streams(start_strict_server, threads):
    server = start_strict_server(3)

    def measure(ds):
        return ds.apply("measure_concurrency", {"min_peak": 3})

    datasets = {
        "indexed": measure(fl.range(100)),
        "prefetched": measure(fl.range(100)).filter("value >= 0"),
        "parallelized": measure(fl.range(100).unique()),
    }
    with server.client() as client:
        for name, ds in datasets.items():
            client.create(name, ds)
        peaks = threads.map(lambda name: max(get_column(client.stream(name), "peak")), [*datasets] * 3)
        assert set(peaks) == {3}


def test_new_stream_precedes_queued_tasks_of_busy_stream(start_strict_server):
    server = start_strict_server(1)
    with server.client() as client:
        client.create("busy", fl.range(10**6).apply("record_call", {"stream": "busy", "wait_row": 1999}).batch(1000))
        client.create("new", fl.range(1).apply("record_call", {"stream": "new"}))
        with client.stream("busy"):
            wait_until(lambda: "busy 1999" in read_lines(server, "calls"))
            assert get_column(client.stream("new")) == [0]
            wait_until(lambda: "busy 5000" in read_lines(server, "calls"))
    calls = read_lines(server, "calls")
    assert calls.index("new 0") < calls.index("busy 5000")
