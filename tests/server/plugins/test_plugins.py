"""Plugin functions: loading, seeds, versions, failures, and where and how often they run."""

import os
import subprocess
import threading
from itertools import islice

import psutil
import pytest

import feedline as fl
from feedline_server.plugins.calling import PluginStage
from support import functions
from support.in_process import InProcessServer
from support.servers import FEEDLINE_COMMAND, Server, wait_until
from support.values import flatten_batches, get_column, to_python

ADD_PLUGIN = """
import feedline as fl

print("loading")

@fl.function(version={version}, processes={processes})
def add(row):
    return {{"value": row["value"] + {version}}}
"""


def write_plugin(path, version=1, processes=False):
    path.write_text(ADD_PLUGIN.format(version=version, processes=processes))
    return path


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("plugins"), f"--plugin={functions.__file__}", "--threads=2")
    yield server
    server.stop()


@pytest.fixture
def start_engine(tmp_path):
    engines = []

    def start_engine(**settings):
        engines.append(InProcessServer(tmp_path, **settings))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.dataset_manager.environment.close()


@pytest.mark.parametrize(
    ("name", "sequential"), [("noise", False), ("noise", True), ("noise_in_process", False), ("noise_blocks", True)]
)
def test_seeded_results_are_independent_of_thread_count_and_resume(start_engine, name, sequential):
    ds = (fl.range(200).unique() if sequential else fl.range(200)).apply(name, seed=3).batch(8)
    serial, parallel = start_engine(threads=1), start_engine(threads=4, block_bytes=500)
    expected = serial.read(ds)
    parallel.create("ds", ds)
    stream = parallel.stream("ds")
    first = [to_python(batch) for batch in islice(stream, 11)]
    assert first + [to_python(batch) for batch in parallel.stream("ds", state=stream.state_dict())] == expected
    assert len({str(row) for row in flatten_batches(expected, "noise")}) > 100


def test_seed_differs_by_row_epoch_pass_and_node_seed(local):
    def read_seeds(seed=0, epoch=0):
        return get_column(
            local.read(fl.range(50).apply("draw_row", {"below": 2**52}, seed=seed).repeat(2), epoch=epoch), "drawn"
        )

    assert len({*read_seeds(), *read_seeds(seed=1), *read_seeds(epoch=1)}) == 300


@pytest.mark.parametrize(
    "source",
    [fl.range(120), fl.range(120).shuffle(), fl.range(120).unique(), fl.range(120).shuffle(window=50)],
    ids=["indexed", "shuffled", "sequential", "windowed"],
)
def test_function_runs_only_for_rows_that_rank_gets(local, tmp_path, source):
    log = tmp_path / "calls"
    local.create("ds", source.apply("record_call", {"log": str(log)}).batch(5))
    state = local.stream("ds", start=9).state_dict()
    assert not log.exists()
    rows = flatten_batches(local.stream("ds", state=state, rank=1, world_size=3, tail="uneven"))
    assert len(rows) == 25
    assert sorted(int(line.split()[0]) for line in log.read_text().splitlines()) == sorted(rows)


@pytest.mark.parametrize(
    "ds",
    [
        fl.range(10**6).apply("record_call"),
        fl.range(10**6).unique().apply("record_call"),
        fl.range(10**6).apply("record_call").unique("value"),
    ],
    ids=["indexed", "after a sequential node", "before a sequential node"],
)
def test_function_runs_on_several_threads_by_default(start_engine, monkeypatch, ds):
    thread_ids, is_concurrent, call_stage = set(), threading.Event(), PluginStage.__call__

    def call_after_rendezvous(stage, block, indices, epoch):
        if indices[0] >= 64:  # The first frame is computed before any other.
            thread_ids.add(threading.get_ident())
            if len(thread_ids) >= 3:
                is_concurrent.set()
            assert is_concurrent.wait(60)
        return call_stage(stage, block, indices, epoch)

    monkeypatch.setattr(PluginStage, "__call__", call_after_rendezvous)
    server = start_engine(threads=4)
    assert flatten_batches(islice(server.stream(server.describe(ds.batch(64)).name), 4)) == [*range(256)]
    assert is_concurrent.is_set()


def test_worker_processes_are_reused_and_bounded_by_threads(read, served):
    pids = {
        row["pid"]
        for _ in range(2)
        for row in read(fl.range(40).unique().apply("record_call_in_process", {"seconds": 0.01}))
    }
    assert pids == {child.pid for child in served.process_info.children()}
    assert len(pids) <= 2


@pytest.mark.parametrize("name", ["fail_row", "fail_block", "fail_in_process"])
@pytest.mark.parametrize(
    ("failure", "expected_text"), [("raise", "KeyError: 'no such thing'"), ("exit", "SystemExit: 3")]
)
def test_exception_reaches_consumer_with_node_and_row(read, served, name, failure, expected_text):
    message = rf"^node 1 \(apply\): row 777: function '{name}' raised {expected_text} \(functions.py, line \d+\)"
    message += r"\. Source: node 0 \(range\), row 777$"
    with pytest.raises(fl.InvalidArgumentError, match=message):
        list(read(fl.range(1000).apply(name, {"at": 777, "failure": failure}).batch(10)))
    assert "in _fail" in served.log.read_text()


@pytest.mark.parametrize(
    ("failure", "expected_text"), [("crash", "was ended by signal 11"), ("hard_exit", "exited with 7")]
)
def test_worker_that_dies_fails_only_its_stream(read, failure, expected_text):
    other = read(fl.range(300).apply("record_call_in_process", {"seconds": 0.005}), "other")
    first = [next(other)]
    with pytest.raises(
        fl.FailedPreconditionError, match=rf"node 1 \(apply\): .*row \d+.*worker process {expected_text}"
    ):
        list(read(fl.range(100).apply("fail_in_process", {"at": 3, "failure": failure})))
    assert get_column([*first, *other]) == list(range(300))


def test_worker_that_dies_while_idle_fails_nothing(read, served):
    ds = fl.range(5).apply("record_call_in_process")
    list(read(ds))
    for worker in served.process_info.children():
        worker.kill()
        wait_until(lambda worker=worker: has_exited(worker))
    assert get_column(read(ds)) == list(range(5))


def test_busy_workers_end_with_killed_server(start_server, tmp_path):
    server, log = start_server(f"--plugin={functions.__file__}"), tmp_path / "calls"
    with server.client() as client:
        client.create("ds", fl.range(5).apply("record_call_in_process", {"seconds": 200, "log": str(log)}))
        with client.stream("ds"):
            wait_until(log.exists)
            (worker,) = server.process_info.children()
            server.stop()
    wait_until(lambda: has_exited(worker))


def test_another_version_of_function_is_refused(start_server, tmp_path):
    plugin, ds = write_plugin(tmp_path / "random.py"), fl.range(5).apply("add")
    server = start_server(f"--plugin={plugin}")
    with server.client() as client:
        before = client.create("ds", ds)
        stream = client.stream("ds")
        assert next(stream)["value"] == 1
        state = stream.state_dict()
        stream.close()
        write_plugin(plugin, version=20)
        server.restart()
        with pytest.raises(
            fl.FailedPreconditionError, match="version 1 of function 'add', but the server has version 20"
        ):
            list(client.stream("ds"))
        with pytest.raises(fl.AlreadyExistsError, match="the version of function 'add' differs"):
            client.create("ds", ds)
        assert client.create("ds", ds, replace=True).fingerprint != before.fingerprint
        with pytest.raises(fl.FailedPreconditionError, match="does not fit"):
            list(client.stream("ds", state=state))
        assert get_column(client.stream("ds")) == [20, 21, 22, 23, 24]


def test_worker_runs_server_version_of_code_changed_after_start(start_engine, tmp_path):
    local = start_engine(plugin=[str(write_plugin(tmp_path / "user_plugin.py", processes=True))])
    write_plugin(tmp_path / "user_plugin.py", version=20, processes=True)
    assert get_column(local.read(fl.range(5).apply("add"))) == [1, 2, 3, 4, 5]


def test_entry_point_needs_no_flag(start_server, tmp_path):
    write_plugin(tmp_path / "acme.py", processes=True)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[feedline.plugins]\nanything = acme:add\n")
    (tmp_path / "plus.yaml").write_text("nodes:\n- range: {stop: 3}\n- apply: {function: add}\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with start_server(tmp_path / "plus.yaml", env={"PYTHONPATH": path}).client() as client:
        assert get_column(client.stream("plus")) == [1, 2, 3]


@pytest.mark.parametrize("name", ["noise", "os.system", "support.functions:noise"])
def test_spec_cannot_call_code_that_server_did_not_load(client, name):
    with pytest.raises(fl.NotFoundError, match=r"it has none\).*--plugin"):
        client.create("ds", fl.range(3).apply(name))


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (None, "FileNotFoundError"),
        ("def f(:", "SyntaxError"),
        ("x = 1\nimport absent", r"No module named 'absent' \(bad.py, line 2\)"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def f(row): return row", "has no marked function"),
        ("import feedline as fl\n@fl.function(version=1)\ndef noise(row): ...", "two functions are called 'noise'"),
    ],
)
def test_bad_plugin_is_refused(start_engine, tmp_path, text, expected_error):
    if text:
        (tmp_path / "bad.py").write_text(text)
    with pytest.raises(fl.FeedlineError, match=expected_error):
        start_engine(plugin=[functions.__name__, str(tmp_path / "bad.py")])


def test_plugins_may_import_each_other(start_engine, tmp_path):
    write_plugin(tmp_path / "first_plugin.py")
    (tmp_path / "second.py").write_text("from first_plugin import add")
    local = start_engine(plugin=[str(tmp_path / "first_plugin.py"), str(tmp_path / "second.py")])
    assert get_column(local.read(fl.range(2).apply("add"))) == [1, 2]


def test_bad_plugin_stops_server_at_start_up(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    command = [*FEEDLINE_COMMAND, "serve", "--listen=127.0.0.1:0", "--plugin=broken"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot load the plugin broken: ZeroDivisionError: division by zero (broken.py, line 1)" in result.stderr


def has_exited(process):
    try:
        # A process shows as a zombie while its other threads are still ending, and cannot be waited for until then.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True
