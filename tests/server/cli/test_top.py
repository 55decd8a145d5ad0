"""`feedline top`, and the `activity` call behind it."""

import json
import re
import signal
import subprocess
from itertools import islice

import pytest

import feedline as fl
from feedline._stream.receiver import build_read_request
from feedline._transport import calls
from support.servers import ROOT, require_program, wait_until
from support.transports import CLIENT_OPTIONS, on_every_transport

LARGE_DATASET = fl.range(2**40, 2**60).batch(1024)
#: It scans indefinitely and produces no element. The plugin sleeps, so the scan takes little CPU time.
STALLED_DATASET = fl.range(2**60).apply("record_call", {"seconds": 0.001}).filter("value < 0")
DISTANT_INDEX = 2**50


def wait_for_single_stream(client, condition=lambda info: True):
    """Returns the server's only stream, with its nodes, once it satisfies `condition`."""
    streams = []

    def has_matching_stream():
        streams[:] = client.activity(nodes=True).streams
        return len(streams) == 1 and condition(streams[0])

    wait_until(has_matching_stream)
    return streams[0]


@on_every_transport
def test_paused_reader_is_reported_as_bottleneck(server, client, get_output, transport):
    client.create("ds", LARGE_DATASET)
    with server.client(**CLIENT_OPTIONS[transport]) as reader, reader.stream("ds") as stream:
        while wait_for_single_stream(client).total.bytes < 32 << 20:
            list(islice(stream, 500))
        info = wait_for_single_stream(client, lambda info: info.state == "held" and info.state_seconds > 2)
        assert f" {transport} " in get_output("top").splitlines()[-1]
    assert (info.limit, info.transport, info.shared_memory) == ("trainer", transport, transport == "shared_memory")
    assert info.total.held_seconds > 2


def test_slow_node_is_reported_with_its_time_and_progress(client):
    client.create("ds", fl.range(10**6).apply("record_call", {"seconds": 0.01}).batch(2))
    with client.stream("ds") as stream:
        list(islice(stream, 25))
        info = wait_for_single_stream(client)
    assert (info.rows, info.progress) == (10**6, info.row / 10**6)
    assert [(node.kind, node.inputs) for node in info.nodes] == [("range", ()), ("apply", (0,)), ("batch", (1,))]
    assert info.nodes[1].seconds >= 25 * 2 * 0.01


async def test_stream_without_output_is_reported_as_making(server, client):
    client.create("ds", STALLED_DATASET)
    async with fl.AsyncClient(server.address) as reader, reader.stream("ds"):
        wait_for_single_stream(client, lambda info: info.state == "making" and info.limit == "server")
        (info,) = (await reader.activity()).streams
    assert (info.state, info.rows, info.progress, info.nodes) == ("making", fl.UNKNOWN, None, ())


def test_last_commit_is_reported_for_every_rank_and_later_streams(client):
    def list_last_commits():
        return [info.last_commit for info in client.activity().streams]

    client.create("ds", LARGE_DATASET)
    options = {"consumer": "job", "world_size": 2, "tail": "drop"}
    with client.stream("ds", **options) as first_rank, client.stream("ds", rank=1, **options), client.stream("ds"):
        wait_until(lambda: list_last_commits() == [None] * 3)
        next(first_rank)
        commit = first_rank.commit("one")
        assert list_last_commits() == [commit, commit, None]
    wait_until(lambda: not list_last_commits())
    with client.stream("ds", consumer="job", start=0):
        assert list_last_commits() == [commit]


def test_tagged_stream_is_listed_after_it_ends(client):
    client.create("ds", fl.range(10).batch(4))
    request = build_read_request("ds", {})
    request.tag = "tagged"
    assert len([*fl.Stream(client, request)]) == 3
    wait_until(lambda: not client.activity().streams)
    (info,) = client.call(calls.get_activity(True, "tagged")).streams
    assert (info.state, info.progress, [node.rows for node in info.nodes]) == ("ended", 1, [10, 3])
    assert client.call(calls.get_activity(False, "tagged")).streams[0].nodes == ()
    assert client.call(calls.get_activity(True, "other")).streams == []
    request.tag = "x" * 201
    with pytest.raises(fl.InvalidArgumentError, match="1 to 200 printable"):
        fl.Stream(client, request)


def test_grpcurl_lists_streams(client):
    client.create("ds", STALLED_DATASET)
    arguments = ["-plaintext", "-d", '{"nodes": true}', client.address, "feedline.v1.Feedline/ListStreams"]
    with client.stream("ds"):
        wait_for_single_stream(client, lambda info: info.state == "making")
        (info,) = json.loads(subprocess.check_output([require_program("grpcurl"), *arguments]))["streams"]
    assert info["state"] == "STREAM_STATE_MAKING"
    assert [node["kind"] for node in info["nodes"]] == ["range", "apply", "filter"]


def test_top_shows_bottleneck_commit_and_replay(server, client, get_output, start_on_terminal):
    def has_stable_states():
        states = [info.state for info in client.activity().streams if info.state_seconds > 2]
        return states == ["held", "making"]

    wait_until(lambda: not client.activity().streams)
    assert get_output("top") == f"{server.address}: 0 streams, 0 B/s\n"
    client.create("[bold]fast", LARGE_DATASET)
    client.create("replayed", STALLED_DATASET)
    with client.stream("[bold]fast", consumer="job") as stream, client.stream("replayed", start=DISTANT_INDEX):
        next(stream)
        stream.commit()
        wait_until(has_stable_states)
        text, document = get_output("top"), get_output("top", "--json")
        with start_on_terminal("top", "--interval", 0.1) as (process, read_until):
            assert "[bold]fast" in read_until("making")
            process.send_signal(signal.SIGINT)
            read_until("\x1b[?1049l")  # It leaves the alternate screen.
            assert process.wait() == 0
    *_, header, held_line, making_line = text.splitlines()
    assert header.split()[:4] == ["DATASET", "CONSUMER", "RANK", "BOTTLENECK"]
    assert held_line.split()[:4] == ["[bold]fast", "job", "0/1", "trainer"]
    assert "row 1,024, " in held_line
    assert making_line.split()[:4] == ["replayed", "-", "0/1", "server"]
    assert "replayed: replaying node 2 (filter): 0%, " in text
    assert [(info["bottleneck"], info["waiting"], info["state"]) for info in document["streams"]] == [
        ("trainer", "server", "held"),
        ("server", "trainer", "making"),
    ]
    assert document["streams"][0]["last_commit"]["row"] == 1024
    assert ("replayed", DISTANT_INDEX) in [(task["dataset"], task["total"]) for task in document["tasks"]]


def test_top_names_stalled_plugin(client, get_output, tmp_path):
    gate = tmp_path / "gate"
    client.create("ds", fl.range(1).apply("wait_at_row", {"at": 0, "log": str(tmp_path / "log"), "gate": str(gate)}))
    with client.stream("ds") as stream:
        try:
            wait_until(lambda: any("'wait_at_row'" in task.what for task in client.activity().tasks), 100)
            assert re.search(r"^ds: waiting for .*'wait_at_row' in node 1 \(apply\)", get_output("top"), re.MULTILINE)
        finally:
            gate.touch()
        assert len(list(stream)) == 1
    wait_until(lambda: not client.activity().tasks)


def test_abandoned_replay_is_no_longer_listed(client):
    client.create("ds", fl.range(2**60).filter("value % 2 == 0"))
    with client.stream("ds", start=DISTANT_INDEX):
        wait_until(lambda: client.activity().tasks)
    wait_until(lambda: not client.activity().tasks)


def test_example_in_manual_prints_node_metrics(client, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/observing.md").read_text(), re.DOTALL)
    exec(code, {"fl": fl, "client": client})
    assert "[('range', " in capsys.readouterr().out
