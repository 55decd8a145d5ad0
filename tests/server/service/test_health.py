"""The HTTP port for health checks and metrics."""

import http.client
import json
import re
import signal
import socket
from contextlib import closing

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import feedline as fl
from feedline._transport.calls import READ_METHOD_PATH
from feedline.v1 import service_pb2 as pb
from feedline_server.service.health import HealthServer
from support.servers import ROOT, list_streams, wait_until


def fetch_path(server, path):
    connection = http.client.HTTPConnection(re.search(r"probes: (\S+);", server.ready_line)[1], timeout=20)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape_samples(server):
    return [
        sample
        for family in text_string_to_metric_families(fetch_path(server, "/metrics")[1])
        for sample in family.samples
    ]


def scrape_values(server):
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in scrape_samples(server)}


def test_metrics_count_traffic_and_reveal_no_names(start_server):
    server = start_server("--probe-listen=127.0.0.1:0")
    assert [fetch_path(server, path)[0] for path in ("/healthz", "/readyz", "/", "/metrics/x")] == [200, 200, 404, 404]
    with server.client() as client:
        client.create("payroll", fl.range(100).batch(10))
        stream = client.stream("payroll", consumer="nightly")
        assert len(list(stream)) == 10
        stream.commit()
        with pytest.raises(fl.NotFoundError):
            client.describe("absent")
        wait_until(lambda: not list_streams(client))
    text, values = fetch_path(server, "/metrics")[1], scrape_values(server)
    assert values["feedline_open_streams",] == 0
    assert values["feedline_sent_elements_total",] == 10
    assert values["feedline_sent_bytes_total", "socket"] == 880  # The values, and each batch's length.
    assert values["feedline_commit_seconds_count",] == 1
    assert values["feedline_calls_total", "GetDataset", "NOT_FOUND"] == 1
    assert [values["feedline_node_rows_total", kind] for kind in ("range", "batch")] == [100, 10]
    assert not any(name in text for name in ("payroll", "nightly", "absent"))


def test_metrics_follow_open_stream_and_count_it_once(start_server):
    server = start_server("--probe-listen=127.0.0.1:0", "--block-bytes=256KiB")
    row_count, filter_rows = 12_000_000, ("feedline_node_rows_total", "filter")  # The rows exceed any buffers.
    with server.client() as client:
        client.create("ds", fl.range(2**40, 2**40 + row_count).filter("value > 0").shuffle(window=1000).batch(1024))
        stream = client.stream("ds")
        wait_until(lambda: scrape_values(server)["feedline_held_seconds_total",] > 0)
        wait_until(
            lambda: scrape_values(server).get(filter_rows) == client.activity(nodes=True).streams[0].nodes[1].rows
        )
        values = scrape_values(server)
        assert 0 < values[filter_rows] < row_count
        assert values["feedline_node_seconds_total", "filter"] > 0
        assert values["feedline_reserved_bytes",] > 0
        assert sum(len(batch["value"]) for batch in stream) == row_count
        wait_until(lambda: not list_streams(client))
    assert scrape_values(server)[filter_rows] == row_count


def test_dashboard_and_manual_match_exported_metrics(start_server, tmp_path):
    server = start_server("--probe-listen=127.0.0.1:0")
    (tmp_path / "a.jsonl").write_text('{"x": 1}\nnot json\n')
    with server.client() as client:
        client.create("ds", fl.read_jsonl("a.jsonl", on_error="skip"))
        assert len([*client.stream("ds")]) == 1
        wait_until(lambda: not list_streams(client))
    assert scrape_values(server)["feedline_skipped_records_total", "read_jsonl"] == 1
    samples = scrape_samples(server)

    dashboard = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())
    queried_names = set()
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        query = target["expr"]
        selectors = re.findall(r"(\w+)\{(.*?)\}", query)
        functions = re.sub(r"\w+\{.*?\}|by \(.*?\)|\[\$__rate_interval\]", "", query)
        assert set(re.findall(r"[a-z_]+", functions)) <= {"sum", "max", "rate", "time", "histogram_quantile"}, query
        labels = {"instance"}  # Prometheus adds it.
        for name, matchers in selectors:
            required_labels = set(re.findall(r'(\w+)="(.*?)"', matchers))
            matching_samples = [
                sample for sample in samples if sample.name == name and sample.labels.items() >= required_labels
            ]
            assert matching_samples, query
            queried_names.add(name)
            labels.update(matching_samples[0].labels)
        grouping_labels = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert {
            *grouping_labels,
            *re.findall(r"\{\{(\w+)", target["legendFormat"]),
            *re.findall(r"(\w+)[=!]~", query),
        } <= labels

    exported_names = {
        re.sub("_(bucket|count|sum)$", "", sample.name) for sample in samples if not sample.name.endswith("_created")
    }
    exported_names = {name for name in exported_names if name.startswith("feedline_")}
    assert {name.removesuffix("_bucket") for name in queried_names} >= exported_names
    assert (
        set(re.findall(r"^\| `(feedline_\w+)", (ROOT / "docs/observing.md").read_text(), re.MULTILINE))
        == exported_names
    )


def test_stopping_server_is_alive_and_not_ready(start_server):
    server = start_server("--probe-listen=127.0.0.1:0", "--grace=300")
    with server.client() as client, grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        client.create("ds", fl.range(2**40, 2**60).batch(4_000_000))
        # The call is never read, so its first frame blocks the shutdown.
        call = channel.unary_stream(READ_METHOD_PATH)(pb.ReadRequest(name="ds").SerializeToString())
        wait_until(lambda: [status.state for status in list_streams(client)] == [pb.STREAM_STATE_HELD])
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: fetch_path(server, "/readyz")[0] == 503)
        assert fetch_path(server, "/healthz")[0] == 200
        call.cancel()
    assert server.process.wait(60) == 0


def test_bucket_cache_has_gauge(start_server, s3, bucket):
    s3.put(f"{bucket}/lines.txt", b"line\n" * 100_000)
    server = start_server("--probe-listen=127.0.0.1:0", f"--data-root={bucket}", "--bucket-cache-bytes=8MiB")
    assert scrape_values(server)["feedline_cache_bytes", "bucket"] == 0
    with server.client() as client:
        client.create("ds", fl.read_text(f"{bucket}/lines.txt").batch(50_000))
        assert len(list(client.stream("ds"))) == 2
    assert scrape_values(server)["feedline_cache_bytes", "bucket"] == 500_000
    assert scrape_values(server)["feedline_limit", "bucket_cache_bytes"] == 8 << 20


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
def test_wildcard_address_serves_ipv4_and_ipv6(wildcard):
    with closing(HealthServer(f"{wildcard}:0")) as health_server:
        host, _, port = health_server.address.rpartition(":")
        assert host == wildcard
        for loopback in ("127.0.0.1", "::1"):
            with closing(http.client.HTTPConnection(loopback, int(port), timeout=20)) as connection:
                connection.request("GET", "/healthz")
                assert connection.getresponse().status == 200
