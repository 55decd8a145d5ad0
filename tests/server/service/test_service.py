"""The server's public behavior: with grpcurl, with invalid specs, and with its default settings."""

import json
import os
import signal
import socket
import subprocess
from itertools import islice

import numpy as np
import psutil
import pytest

import feedline as fl
import feedline_server
from support.servers import FEEDLINE_COMMAND, IS_LONG_RUN, list_streams, require_program, wait_until
from support.values import get_column


@pytest.fixture
def grpcurl(server):
    def run(*arguments, data=None, check=True):
        body = ["-d", json.dumps(data)] if data is not None else []
        result = subprocess.run(
            [require_program("grpcurl"), "-plaintext", *body, server.address, *arguments],
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == check, result.stderr
        return result.stdout + result.stderr

    return run


def test_grpcurl_needs_no_proto_files(grpcurl, client):
    def call_method(method, **data):
        output = grpcurl(f"feedline.v1.Feedline/{method}", data=data)
        return json.loads("[" + output.replace("}\n{", "},{") + "]")

    assert {"feedline.v1.Feedline", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert "rpc Peek" in grpcurl("describe", "feedline.v1.Feedline")
    assert "optional int64 window" in grpcurl("describe", "feedline.v1.Shuffle")
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check", data={"service": "feedline.v1.Feedline"})

    (created,) = call_method(
        "CreateDataset", name="ds", pipeline={"nodes": [{"range": {"stop": 10}}, {"batch": {"size": 4}}]}
    )
    assert created["cardinality"] == {"count": "3"}
    assert call_method("GetDataset", name="ds") == [created]
    assert [dataset["name"] for dataset in call_method("ListDatasets")[0]["datasets"]] == ["ds"]
    assert call_method("Peek", name="ds", start=1)[0]["elements"] == [{"value": [4, 5, 6, 7]}, {"value": [8, 9]}]
    assert call_method("Peek", name="ds", node="0", limit=1)[0]["elements"] == [{"value": 0}]

    opened, frame, end = call_method("Read", name="ds", limit=1, consumer="me")
    assert (frame["frame"]["buffers"], end) == (["8", "32"], {"end": {"row": "4"}})
    call_method(
        "CommitSnapshot", name="ds", consumer="me", label="one", position=opened["opened"]["position"] | end["end"]
    )
    (snapshot,) = call_method("ListSnapshots", name="ds")[0]["snapshots"]
    assert (snapshot["label"], snapshot["position"]["row"]) == ("one", "4")
    assert get_column(client.stream("ds", consumer="me")) == [[4, 5, 6, 7], [8, 9]]

    invalid_request = {"name": "bad", "pipeline": {"nodes": [{"id": "steps", "range": {"stop": 3, "step": 0}}]}}
    output = grpcurl("feedline.v1.Feedline/CreateDataset", data=invalid_request, check=False)
    assert "InvalidArgument" in output
    assert "node 'steps' (range): step is 0" in output


def test_peek_returns_readable_and_truncated_values(client):
    columns = {
        "big": [2**53 + 1],
        "real": np.array([[0.1, np.nan, -np.inf]], np.float32),
        "text": ["é" * 300],
        "blob": [b"\xff\0a"],
        "flag": [True],
        "tokens": np.arange(1000)[None],
        "image": np.zeros((1, 224, 224, 3), np.uint8),
    }
    client.create("ds", fl.from_arrays(columns))
    (element,) = client.peek("ds")
    assert (element["big"], element["real"], element["flag"]) == ("9007199254740993", [0.1, "nan", "-inf"], True)
    assert (element["text"], element["blob"]) == ("é" * 256 + "... (44 more)", r"b'\xff\x00a'")
    assert json.dumps(element["tokens"]) == json.dumps([*range(128), "... (872 more)"])
    assert element["image"][0][0] == [0, 0, 0]
    assert len(json.dumps(element["image"])) < 1000
    assert client.peek("ds", columns=["flag"]) == [{"flag": True}]
    client.create("sparse", fl.from_sparse([[0, 7]], [0.5], [1, 10**9]))
    assert client.peek("sparse") == [{"value": {"indices": [[7]], "values": [0.5], "dense_shape": [10**9]}}]


RANGE = {"range": {"stop": 3}}
MALFORMED = {
    "empty": ([], "no nodes"),
    "no operator": ([RANGE, {}], r"node 1 \(no operator\)"),
    "no input": ([{"batch": {"size": 1}}], r"node 0 \(batch\).*one input but has 0"),
    "one input": ([RANGE, {"concatenate": {}}], "two or more"),
    "unknown input": ([RANGE, {"unique": {}, "inputs": ["x"]}], "'x' is not the id of an earlier node"),
    "cycle": ([{"id": "a", "unique": {}, "inputs": ["a"]}], r"node 'a' \(unique\)"),
    "same id": ([{"id": "a", **RANGE}, {"id": "a", "unique": {}}], "same id"),
    "unread": ([RANGE, RANGE], r"node 0 \(range\): no node reads it"),
    "shape": ([{"from_arrays": {"columns": [{"name": "x", "shape": [2**40], "ints": [1]}]}}], "but 1 values"),
    "overflow": ([{"from_arrays": {"columns": [{"name": "x", "dtype": "uint8", "ints": [256]}]}}], "256"),
    "bytes": ([{"from_arrays": {"columns": [{"name": "x", "dtype": "int32", "data": b"abc"}]}}], "3 bytes"),
    "long name": ([RANGE, {"select": {"columns": ["é" * 50_000]}}], r"node 1 \(select\).*the columns are 'value'"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_spec_is_rejected_and_affects_no_stream(client, case):
    client.create("good", fl.range(10**9).batch(1000))
    stream = client.stream("good")
    nodes, message = MALFORMED[case]
    with pytest.raises(fl.InvalidArgumentError, match=message) as caught:
        client.create("bad", fl.Pipeline(nodes=nodes))
    assert caught.value.code.name == "INVALID_ARGUMENT"
    assert next(islice(stream, 3000, None))["value"][0] == 3_000_000
    assert [info.name for info in client.list()] == ["good"]


def test_each_limit_names_its_flag(start_server):
    server = start_server("--max-spec-bytes=1MB", "--max-nodes=50", "--max-element-bytes=1MiB", "--max-streams=2")
    doubled = fl.range(1)
    for _ in range(40):
        doubled = doubled.concatenate(doubled)
    oversized = [
        (fl.from_arrays({"x": np.zeros(200_000)}), "--max-spec-bytes"),
        (fl.from_arrays({"x": np.zeros(2_000_000)}), "--max-spec-bytes"),
        (doubled, "--max-nodes"),
        (fl.range(10**12).batch(10**9), r"\(batch\).*over the limit of 1 MiB.*--max-element-bytes"),
    ]
    with server.client() as client:
        for ds, message in oversized:
            with pytest.raises(fl.ResourceExhaustedError, match=message):
                client.create("ds", ds)
        client.create("ds", fl.range(10**12))
        streams = [client.stream("ds") for _ in range(2)]
        with pytest.raises(fl.ResourceExhaustedError, match="--max-streams"):
            client.stream("ds")
        assert get_column(map(next, streams)) == [0, 0]


def test_dataset_survives_restart_and_deletion_ends_its_streams(start_server):
    server = start_server()
    with server.client() as client:
        created = client.create("données 1.0", fl.range(10**12).shuffle().batch(1000))
        server.restart()
        assert client.describe(created.name) == created
        stream = client.stream(created.name, consumer="job/a", rank=1, world_size=2)
        wait_until(lambda: list_streams(client)[0].elements_sent)
        assert [(status.consumer, status.rank, status.world_size) for status in list_streams(client)] == [
            ("job/a", 1, 2)
        ]
        client.delete(created.name, force=True)
        with pytest.raises(fl.NotFoundError, match="was deleted"):
            list(islice(stream, 10**6))
        server.restart()
        assert client.list() == []


@pytest.mark.parametrize("name", ["", "a/b", "bell\a", "x" * 201])
def test_invalid_dataset_name_is_rejected(client, name):
    with pytest.raises(fl.InvalidArgumentError, match="name"):
        client.create(name, fl.range(1))


def test_spec_reads_nothing_outside_data_roots(start_server, tmp_path):
    for directory in ("root/inner", "root-too", "outside"):
        (tmp_path / directory).mkdir(parents=True)
        np.save(tmp_path / directory / "a.npy", [1])
    root = tmp_path / "root"
    (root / "linked").symlink_to(tmp_path / "outside")
    (root / "link.npy").symlink_to(tmp_path / "outside/a.npy")
    (root / "fine.npy").symlink_to(root / "inner/a.npy")
    outside_paths = [
        "../outside/a.npy",
        "../outside/none.npy",
        tmp_path / "root-too",
        "linked",
        "link.npy",
        ".",
        "l*/*.npy",
    ]
    with start_server(directory=root).client() as client:
        for path in [*outside_paths, "../*/a.npy", "inner/../../outside"]:
            with pytest.raises(fl.PermissionDeniedError, match="--data-root"):
                client.create("ds", fl.read_npy(path))
        with pytest.raises(fl.NotFoundError, match="no file matches"):
            client.create("ds", fl.read_npy("none*.npy"))
        client.create("ds", fl.read_npy("fine.npy"))
        assert get_column(client.stream("ds")) == [1]
        (root / "fine.npy").unlink()
        (root / "fine.npy").symlink_to(tmp_path / "outside/a.npy")
        with pytest.raises(fl.PermissionDeniedError):
            client.stream("ds")


def test_only_spec_file_given_to_serve_reads_its_own_directory(start_server, tmp_path):
    (specs := tmp_path / "specs").mkdir()
    (root := tmp_path / "root").mkdir()
    np.save(specs / "a.npy", [5])
    (specs / "served.yaml").write_text("nodes:\n- read_npy: {paths: [a.npy]}\n")
    server = start_server(specs, directory=root)
    with server.client() as client:
        assert get_column(client.stream("served")) == [5]
        for name in ("other", "served"):
            with pytest.raises(fl.PermissionDeniedError):
                client.create(name, fl.read_npy(specs / "a.npy"), replace=True)
        server.restart()
        assert client.describe("served").version == 1
        server.flags = ()
        server.restart()
        with pytest.raises(fl.PermissionDeniedError):
            client.stream("served")


def test_files_and_tables_are_denied_by_default(tmp_path):
    np.save(tmp_path / "a.npy", [1])
    with feedline_server.embedded(data_root=None) as client:
        with pytest.raises(fl.PermissionDeniedError, match="--data-root"):
            client.create("ds", fl.read_npy(tmp_path / "a.npy"))
        with pytest.raises(fl.PermissionDeniedError, match="--allow-bigtable"):
            client.create("ds", fl.bigtable_sample_keys("projects/p/instances/i/tables/t"))


def get_startup_error(tmp_path, *flags):
    command = [*FEEDLINE_COMMAND, "serve", f"--store={tmp_path / 'second'}", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert "Traceback" not in result.stderr
    return result.stderr


def test_public_or_malformed_address_is_rejected(tmp_path):
    assert "--insecure" in get_startup_error(tmp_path, "--listen=0.0.0.0:0")
    assert "HOST:PORT" in get_startup_error(tmp_path, "--listen=7311")


def test_used_address_is_rejected_and_stale_socket_is_reused(start_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("s")  # A socket's path must be short.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        assert "in use" in get_startup_error(directory, f"--listen=localhost:{listener.getsockname()[1]}")
    server = start_server(listen=f"unix:{directory}/socket")
    assert "in use" in get_startup_error(directory, f"--listen={server.address}")
    server.restart()
    with server.client() as client:
        assert client.list() == []


def test_embedded_server_is_private_and_stops_with_its_client(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", [1, 2])
    monkeypatch.chdir(tmp_path)
    other_children = set(psutil.Process().children())
    with feedline_server.embedded() as client:
        client.create("ds", fl.read_npy("a.npy"))
        assert get_column(client.stream("ds")) == [1, 2]
        directory = os.path.dirname(client.address.removeprefix("unix:"))
        assert os.stat(directory).st_mode & 0o077 == 0
        (server_process,) = set(psutil.Process().children()) - other_children
    assert not server_process.is_running()
    assert not os.path.exists(directory)
    with pytest.raises(fl.FailedPreconditionError, match="missing"):
        feedline_server.embedded(data_root="missing")


def test_shutdown_with_stalled_streams_logs_no_error(start_server):
    for _ in range(10 if IS_LONG_RUN else 1):
        server = start_server("--grace=0")
        with server.client() as client:
            client.create("ds", fl.range(2**40, 2**60).batch(100_000))
            streams = [client.stream("ds") for _ in range(4)]
            assert [next(stream)["value"][0] for stream in streams] == [2**40] * 4
            server.stop(signal.SIGTERM)
        assert server.log.read_text() == ""


def test_retained_batches_are_never_overwritten(client):
    client.create("ds", fl.range(2**40, 2**40 + 6_000_000).batch(100_000))
    retained = [batch["value"][5:9] if step % 3 == 0 else None for step, batch in enumerate(client.stream("ds"))]
    assert [view[0] - 2**40 for view in retained[::3]] == list(range(5, 6_000_000, 300_000))


@pytest.mark.parametrize("address", ["http://localhost:7311", "/run/feedline/socket", "7311", ":7311", "", 7311, None])
def test_client_rejects_malformed_address(address):
    with pytest.raises(fl.InvalidArgumentError, match="write HOST:PORT or unix:PATH"):
        fl.Client(address)


def test_iterating_over_dataset_suggests_client_stream():
    with pytest.raises(TypeError, match=r"client\.stream"):
        list(fl.range(3))


def test_closed_clients_leave_no_connection_open(server, client):
    client.create("ds", fl.range(10**9))
    next(iter(client.stream("ds")))
    initial_count = psutil.Process().num_fds()
    for _ in range(20):
        with server.client() as other_client:
            next(other_client.stream("ds"))
    wait_until(lambda: psutil.Process().num_fds() < initial_count + 5)


def test_embedded_server_forwards_its_log(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text('{"x": 1}\nnot json\n')
    log_chunks = []
    with feedline_server.embedded(data_root=tmp_path) as client:
        client.create("ds", fl.read_jsonl("rows.jsonl", on_error="skip"))
        assert len(list(client.stream("ds"))) == 1
        wait_until(lambda: log_chunks.append(capsys.readouterr().err) or "rows.jsonl" in "".join(log_chunks))
