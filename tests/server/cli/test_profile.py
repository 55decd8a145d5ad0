"""feedline profile"""

import contextlib
import signal
import time

import pytest

import feedline as fl
from support.proxy import Proxy
from support.servers import wait_until


def test_profile_names_slow_node_stops_at_time_limit_and_commits_nothing(get_output, client):
    client.create("ds", fl.range(10**6).apply("record_call", {"seconds": 0.01}).batch(2).repeat())
    profile = get_output("profile", "ds", "--seconds", 1.5, "--json")
    assert (profile["bottleneck"]["where"], profile["bottleneck"]["node"], profile["complete"]) == ("node", 1, False)
    assert sum(entry["share"] for entry in [*profile["nodes"], profile["framing"]]) == pytest.approx(1)
    assert profile["seconds"] >= 1.5
    assert client.snapshots("ds") == []
    wait_until(lambda: not client.activity().streams)


def test_profile_counts_whole_epoch_or_stops_at_limit(get_output, client):
    client.create("ds", fl.range(1001).batch(10))
    expected = {"complete": True, "elements": 101, "rows": 1001, "bytes": 8 * (1001 + 101)}
    assert get_output("profile", "ds", "--json").items() >= expected.items()
    assert get_output("profile", "ds", "--limit", 7, "--json").items() >= {"complete": False, "rows": 70}.items()


def test_profile_reports_empty_dataset(get_output, client):
    client.create("ds", fl.range(0))
    assert "The dataset is empty." in get_output("profile", "ds")


def test_profile_ends_if_no_element_arrives(get_output, client):
    client.create("ds", fl.range(2**60).filter("value < 0"))
    assert "Read 0 elements" in get_output("profile", "ds", "--seconds", 0.2)


class ThrottledProxy(Proxy):
    def _forward(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
                time.sleep(len(data) / 5e6)


def test_profile_attributes_slow_link_to_transport(server, get_output, client):
    client.create("ds", fl.range(2**40, 2**60).batch(1024))
    with contextlib.closing(ThrottledProxy(server.address)) as proxy:
        profile = get_output("profile", "ds", "--seconds", 3, "--server", proxy.address, "--json")
    assert (profile["bottleneck"]["where"], profile["transport"]) == ("transport", "TCP")


def test_profile_reports_stream_error(run_command, client):
    client.create("ds", fl.range(100).apply("fail_row", {"at": 50}))
    result = run_command("profile", "ds")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "INVALID_ARGUMENT: node 1 (apply): row 50" in result.stderr


def test_profile_on_terminal_shows_progress_escapes_names_and_stops_at_sigint(start_on_terminal, client):
    nodes = [{"id": "\x1b]0;title\a[red]", "range": {"stop": 2**60}}, {"batch": {"size": 1024}}]
    client.create("[blink]ds", fl.Pipeline(nodes=nodes))
    with start_on_terminal("profile", "[blink]ds", "--seconds", 200) as (process, read_until):
        assert "━" in read_until("per second")
        process.send_signal(signal.SIGINT)
        output = read_until("What to try")
        assert process.wait() == 0
    assert "reading [blink]ds" in output
    assert r"range \x1b]0;title\x07[red]" in output
    assert "\x1b]" not in output
