"""One server with two workers, TLS, client certificates and tokens. The last test stops it."""

import http.client
import json
import re
import signal
import socket
import subprocess
from contextlib import ExitStack, closing, suppress
from itertools import islice
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from prometheus_client.parser import text_string_to_metric_families

import feedline as fl
from feedline._transport.bulk import MAGIC
from feedline_server.cli import top
from support.certificates import CertificateAuthority
from support.servers import FEEDLINE_COMMAND, Server, require_program, wait_until
from support.transports import CLIENT_OPTIONS, on_every_transport, requires_linux
from support.values import get_column

pytestmark = requires_linux

ADMIN_TOKEN, READER_TOKEN, OTHER_TOKEN = "admin-" + "a" * 20, "reader-" + "r" * 20, "other-" + "o" * 20
BATCH_SIZE, MAX_STREAMS = 10_000, 12
#: These values need all 8 bytes, and the streams are much longer than any buffer.
VALUES = fl.range(2**40, 2**60)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    directory, spec_directory = tmp_path_factory.mktemp("workers"), tmp_path_factory.mktemp("specs")
    ca = CertificateAuthority(directory, "ours")
    (server_cert, server_key), (client_cert, client_key) = ca.issue("server"), ca.issue("client")
    (directory / "admins").write_text(ADMIN_TOKEN)
    (directory / "readers").write_text(f"{READER_TOKEN}\n{OTHER_TOKEN}\n")
    np.save(spec_directory / "values.npy", np.arange(1000))
    nodes = [{"read_npy": {"paths": ["values.npy"]}}, {"repeat": {}}, {"batch": {"size": 1000}}]
    (spec_directory / "from_file.json").write_text(json.dumps({"nodes": nodes}))
    server = Server(
        directory,
        spec_directory,
        *["--workers=2", "--threads=2", "--block-bytes=128KiB", "--probe-listen=127.0.0.1:0", "--grace=60"],
        *[f"--max-streams={MAX_STREAMS}", "--max-memory=70MiB", "--disk-cache-bytes=1MiB"],
        *[f"--tls-cert={server_cert}", f"--tls-key={server_key}", f"--tls-client-ca={ca.file}"],
        *[f"--admin-token-file={directory}/admins", f"--token-file={directory}/readers"],
        f"--listen=unix:{directory}/socket",
    )
    tls = {"tls_ca": ca.file, "tls_cert": client_cert, "tls_key": client_key}
    with server.client(token=ADMIN_TOKEN, **tls) as admin:
        admin.create("indexed", VALUES.batch(BATCH_SIZE))
        admin.create("sequential", VALUES.filter("value > 0").batch(BATCH_SIZE))
        yield SimpleNamespace(server=server, tls=tls, admin=admin)
    server.stop()
    assert "Traceback" not in server.log.read_text()


@pytest.fixture
def connect(served):
    """Creates clients, whose streams have all ended when the next test begins."""

    def create_client(transport="shared_memory", address=served.server.address, token=READER_TOKEN):
        client = fl.Client(address, token=token, reconnect_timeout=60, **served.tls, **CLIENT_OPTIONS[transport])
        return clients.enter_context(client)

    with ExitStack() as clients:
        yield create_client
    wait_until(lambda: not served.admin.activity().streams)


def list_workers(served, **fields):
    """Returns the worker of each stream that has these fields."""
    streams = served.admin.activity().streams
    return [stream.worker for stream in streams if vars(stream).items() >= fields.items()]


def fetch_path(served, path):
    address = re.search(r"probes: (\S+);", served.server.ready_line)[1]
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def scrape_metric(served, name, *labels):
    families = text_string_to_metric_families(fetch_path(served, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if (sample.name, *sample.labels.values()) == (name, *labels))


def read_first_values(stream, batch_count):
    """Returns the index of each batch in the global order."""
    return [(batch["value"][0] - 2**40) // BATCH_SIZE for batch in islice(stream, batch_count)]


@on_every_transport
def test_indexed_ranks_are_spread_and_sequential_ranks_are_kept_together(served, connect, transport):
    client, streams = connect(transport), []
    for name, consumer in [("indexed", None), ("sequential", "first"), ("sequential", "second")]:
        for rank in range(2):
            streams.append(client.stream(name, rank=rank, world_size=2, consumer=consumer, tail="uneven"))
            assert read_first_values(streams[-1], 30) == [*range(rank, 60, 2)]
    assert sorted(list_workers(served, name="indexed")) == [1, 2]
    assert sorted(list_workers(served, consumer=consumer) for consumer in ("first", "second")) == [[1, 1], [2, 2]]
    infos = served.admin.activity().streams
    assert {info.transport for info in infos} == {transport}
    assert len({info.id for info in infos}) == 6
    assert all(info.peer.startswith("ipv4:127.0.0.1:") for info in infos)


def test_unix_socket_reaches_every_worker_through_shared_memory(served, connect):
    client = connect(address=f"unix:{served.server.directory}/socket")
    streams = [client.stream("indexed") for _ in range(2)]
    assert [read_first_values(stream, 30) for stream in streams] == [[*range(30)]] * 2
    assert sorted(list_workers(served, transport="shared_memory")) == [1, 2]
    assert "WORKER" in "\n".join(top._format_lines(client))


def test_grpcurl_reads_through_supervisor(served):
    tls = ["-cacert", served.tls["tls_ca"], "-cert", served.tls["tls_cert"], "-key", served.tls["tls_key"]]
    command = [require_program("grpcurl"), *tls, "-H", f"authorization: Bearer {READER_TOKEN}"]
    command += ["-d", '{"name": "from_file", "limit": 2}', served.server.address, "feedline.v1.Feedline/Read"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    assert re.findall(r'^  "(opened|end)"', output, re.MULTILINE) == ["opened", "end"]


@on_every_transport
def test_credentials_own_consumers_and_later_stream_fences_earlier(served, connect, transport):
    client, consumer = connect(transport), f"job-{transport}"
    earlier, later = (client.stream("indexed", consumer=consumer) for _ in range(2))
    next(earlier), next(later), next(later)
    later.commit()
    assert sorted(list_workers(served)) == [1, 2]
    assert [info.last_commit.row for info in client.activity().streams] == [2 * BATCH_SIZE] * 2
    with pytest.raises(fl.FencedError):
        earlier.commit()
    with pytest.raises(fl.PermissionDeniedError, match=consumer):
        connect(transport, token=OTHER_TOKEN).stream("indexed", consumer=consumer, world_size=2)
    with pytest.raises(fl.UnauthenticatedError):
        connect(transport, token="unknown-" + "u" * 20).stream("indexed")
    with pytest.raises(fl.PermissionDeniedError, match="--admin-token-file"):
        client.delete("indexed")


def test_malformed_bulk_connections_are_closed(served, connect):
    ports = {entry.laddr.port for entry in served.server.process_info.net_connections() if entry.status == "LISTEN"}
    (bulk_port,) = ports - {*map(int, re.findall(r"127.0.0.1:(\d+)", served.server.ready_line))}
    for data in (b"", b"R", b"R" + b"\xff" * 15, b"R" * 100, MAGIC + bytes(100), b"GET / HTTP/1.1\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", bulk_port), 60) as connection, suppress(ConnectionResetError):
            connection.sendall(data)
            with suppress(OSError):  # The server has reset it already.
                connection.shutdown(socket.SHUT_WR)
            assert len(connection.makefile("rb").read()) < 16  # At most a TLS alert.
    assert not any(worker.net_connections() for worker in served.server.get_workers().values())
    assert read_first_values(connect("bulk").stream("indexed"), 2) == [0, 1]


def test_errors_keep_their_class_and_node(served, connect):
    with pytest.raises(fl.InvalidArgumentError, match=r"^node 1 \(select\): (?!node)"):
        served.admin.create("invalid", VALUES.select("absent"))
    for transport in CLIENT_OPTIONS:
        with pytest.raises(fl.NotFoundError, match="absent"):
            connect(transport).stream("absent")


def test_stream_and_memory_limits_are_totals(served, connect):
    client = connect("grpc")
    served.admin.create("window", VALUES.filter("value > 0").shuffle(window=3_000_000).batch(BATCH_SIZE))
    with client.stream("window") as stream:
        next(stream)
        with pytest.raises(fl.ResourceExhaustedError, match="--max-memory"):  # It is on the other worker.
            next(client.stream("window"))
    wait_until(lambda: not list_workers(served))
    streams = [client.stream("indexed") for _ in range(MAX_STREAMS)]
    assert sorted(list_workers(served)) == [1] * 6 + [2] * 6
    assert scrape_metric(served, "feedline_open_streams") == len(streams)
    assert scrape_metric(served, "feedline_limit", "max_streams") == MAX_STREAMS
    with pytest.raises(fl.ResourceExhaustedError, match="--max-streams"):
        client.stream("indexed")


def test_large_global_shuffle_is_decoded_by_one_worker(served, connect):
    pq.write_table(pa.table({"value": np.arange(100_000)}), served.server.directory / "table.parquet")
    served.admin.create("shuffled", fl.read_parquet("table.parquet").shuffle().repeat().batch(BATCH_SIZE))
    streams = [connect(transport).stream("shuffled") for transport in CLIENT_OPTIONS]
    assert len({next(stream)["value"].tobytes() for stream in streams}) == 1
    assert len({*list_workers(served)}) == 1
    assert 800_000 <= scrape_metric(served, "feedline_cache_bytes", "disk") < 1_600_000
    served.admin.delete("shuffled", force=True)
    for stream in streams:
        stream.close()
    wait_until(lambda: not scrape_metric(served, "feedline_cache_bytes", "disk"))


def test_deletion_finds_and_ends_streams_of_all_workers(served, connect):
    served.admin.create("deleted", VALUES.batch(BATCH_SIZE))
    streams = [connect(transport).stream("deleted") for transport in CLIENT_OPTIONS]
    assert {*list_workers(served)} == {1, 2}
    with pytest.raises(fl.FailedPreconditionError, match=r"open streams \(stream \d+ from ipv4"):
        served.admin.delete("deleted")
    served.admin.delete("deleted", force=True)
    for stream in streams:
        with pytest.raises(fl.NotFoundError, match="was deleted"):
            read_first_values(stream, 10_000)


def test_cache_is_read_by_all_workers_and_deleted_with_its_dataset(served, connect):
    served.admin.create("cached", fl.range(5000).filter("value % 2 == 0").cache().shuffle().repeat().batch(500))
    streams = [connect().stream("cached") for _ in range(2)]
    for stream in streams:
        assert sorted(np.concatenate([batch["value"] for batch in islice(stream, 5)])) == [*range(0, 5000, 2)]
    assert sorted(list_workers(served)) == [1, 2]
    served.admin.delete("cached", force=True)
    wait_until(lambda: not any(served.server.store.glob("cache/*/datasets/*")))


def test_killed_worker_costs_only_its_streams_one_resume(served, connect):
    clients = [*map(connect, CLIENT_OPTIONS)]
    streams = [client.stream("indexed") for client in clients for _ in range(2)]
    streams += [
        client.stream("sequential", rank=rank, world_size=3, tail="uneven") for rank, client in enumerate(clients)
    ]
    expected_indices = [range(1500)] * 6 + [range(rank, 4500, 3) for rank in range(3)]
    indices = [read_first_values(stream, 5) for stream in streams]
    served.admin.create("from_file", fl.range(3), replace=True)
    before, sent_count = served.admin.activity().streams, scrape_metric(served, "feedline_sent_elements_total")
    killed_number = before[-1].worker
    served.server.get_workers()[killed_number].kill()
    wait_until(lambda: scrape_metric(served, "feedline_worker_restarts_total") == 1, 120)
    assert scrape_metric(served, "feedline_sent_elements_total") >= sent_count
    assert fetch_path(served, "/readyz")[0] == 200

    for stream, stream_indices in zip(streams, indices, strict=True):
        stream_indices += read_first_values(stream, 1495)
    assert indices == [[*expected] for expected in expected_indices]
    surviving_ids = [info.id for info in before if info.worker != killed_number]
    resumed_ids = [before[-1].id + count for count in range(1, len(before) - len(surviving_ids) + 1)]
    assert [info.id for info in served.admin.activity().streams] == surviving_ids + resumed_ids
    assert len({*list_workers(served, name="sequential")}) == 1
    assert "was ended by signal 9" in served.server.log.read_text()
    assert get_column(clients[0].stream("from_file")) == [0, 1, 2]  # The spec file was not applied again.


def test_every_worker_may_read_directory_of_spec_file(served, connect):
    streams = [connect("grpc").stream("from_file", version=1) for _ in range(2)]
    assert [next(stream)["value"][-1] for stream in streams] == [999, 999]
    assert sorted(list_workers(served)) == [1, 2]


def test_sigterm_ends_streams_at_frame_boundary_and_stops_workers(served):
    server, workers = served.server, [*served.server.get_workers().values()]
    with server.client(token=READER_TOKEN, **served.tls, **CLIENT_OPTIONS["bulk"]) as client:
        stream = client.stream("indexed")
        wait_until(lambda: list_workers(served, state="held") and client.activity().streams[0].state_seconds > 0.5)
        client.connection.reconnect_timeout = 0.1
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: fetch_path(served, "/readyz")[0] == 503)
        assert fetch_path(served, "/healthz")[0] == 200  # The stalled stream delays the exit.
        with pytest.raises(fl.UnavailableError):
            read_first_values(stream, 10_000)
    assert server.process.wait(60) == 0
    assert not any(map(psutil.Process.is_running, workers))


def test_error_in_spec_file_is_reported_once(tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps({"nodes": [{"read_npy": {"paths": ["absent.npy"]}}]}))
    command = [*FEEDLINE_COMMAND, "serve", "bad.json", "--workers=2", "--listen=127.0.0.1:0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"feedline: NOT_FOUND: bad.json: node 0 \(read_npy\): .*absent.npy.*\n", result.stderr)
