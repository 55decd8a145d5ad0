"""Streams over bulk connections: their contents, their faults, and the fallback to gRPC."""

import asyncio
import os
import signal
import socket
import threading
from contextlib import ExitStack, closing, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._transport import bulk
from feedline_server.common.settings import Settings
from feedline_server.service.listeners import bind_bulk_port
from feedline_server.service.transport import bulk_connection
from support.proxy import Proxy
from support.servers import Server, list_streams, wait_until
from support.transports import ServiceProxy, get_bulk_port, get_transports, requires_linux
from support.values import to_python

pytestmark = requires_linux

FIRST_VALUE, BATCH_SIZE = 2**40, 16_384
COUNTING = fl.range(FIRST_VALUE, 2**60).batch(BATCH_SIZE)
#: 64 MiB, which is more than the buffers of a connection hold.
UNBUFFERED_BATCHES = 512
FLAGS = "--shm-dir=", "--block-bytes=256KiB", "--threads=2"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("bulk"), *FLAGS)
    server.bulk_port = get_bulk_port(server)
    with server.client() as client:
        client.create("counting", COUNTING)
    yield server
    server.stop()
    assert server.log.read_text() == ""


@pytest.fixture
def client(served):
    with served.client() as client:
        yield client
        for stream in [*client._streams]:
            stream.close()
        wait_until(lambda: not list_streams(client))


def assert_next_batches(stream, batch_count):
    for _ in range(batch_count):
        first_value = FIRST_VALUE + stream.state_dict()["row"]
        assert np.array_equal(next(stream)["value"], np.arange(first_value, first_value + BATCH_SIZE))


def read_until_transport(client, stream, transport):
    wait_until(lambda: assert_next_batches(stream, 20) or get_transports(client) == [transport])
    assert_next_batches(stream, 20)


def test_every_buffer_layout_arrives_unchanged(served, client, local, tmp_path):
    generator = np.random.default_rng(0)
    texts = ["x" * size for size in generator.integers(0, 60_000, 100)]
    wide = pa.table({f"c{index}": [str(index), None, ""] for index in range(700)})
    images = generator.random((60, 5000), np.float32)
    for directory in (served.directory, tmp_path):
        np.save(directory / "images.npy", images)
        pq.write_table(pa.table({"text": texts, "id": range(100)}), directory / "texts.parquet")
        pq.write_table(wide, directory / "wide.parquet")
    for ds in (
        fl.read_npy("images.npy").shuffle().batch(7),
        fl.read_parquet("texts.parquet").shuffle().batch(9),
        fl.read_parquet("wide.parquet"),
        fl.range(50_000).batch(3000),
        fl.range(0),
    ):
        client.create("ds", ds, replace=True)
        assert [to_python(element) for element in client.stream("ds")] == local.read(ds)
    assert client.connection.has_used_bulk


def test_batch_of_more_rows_than_one_write_takes_arrives_unchanged(served, client):
    rows = np.random.default_rng(0).integers(0, 256, (1500, 16 << 10), np.uint8)
    np.save(served.directory / "rows.npy", rows)
    client.create("ds", fl.read_npy("rows.npy").batch(len(rows)), replace=True)
    assert np.array_equal(next(client.stream("ds"))["value"], rows)


async def test_async_stream_reads_and_commits(served, client):
    async with fl.AsyncClient(served.address) as reader, reader.stream("counting", consumer="job") as stream:
        retained = [(await anext(stream))["value"] for _ in range(100)]
        await stream.commit()
        (info,) = (await reader.activity()).streams
    assert (info.transport, info.shared_memory, info.last_commit.row) == ("bulk", False, 100 * BATCH_SIZE)
    assert info.peer.startswith("ipv4:127.0.0.1:")
    assert np.array_equal(np.concatenate(retained), FIRST_VALUE + np.arange(100 * BATCH_SIZE))


def test_errors_have_their_class_and_message(client):
    with pytest.raises(fl.NotFoundError, match="there is no dataset 'absent'"):
        client.stream("absent")
    client.create("ds", fl.range(1000).map({"value": "uint8(value)"}), replace=True)
    with pytest.raises(fl.InvalidArgumentError, match="256 does not fit uint8"):
        list(client.stream("ds"))
    client.create("ds", COUNTING, replace=True)
    stream = client.stream("ds")
    client.delete("ds", force=True)
    with pytest.raises(fl.NotFoundError, match="was deleted"):
        assert_next_batches(stream, UNBUFFERED_BATCHES)


def test_heartbeats_keep_stream_without_frames_connected(served, client):
    client.create("ds", fl.range(10**15).filter("value < 0"), replace=True)
    with served.client(keepalive=0.6) as reader, reader.stream("ds"):
        wait_until(lambda: [info for info in client.activity().streams if info.total.seconds > 1.3])
        assert get_transports(client) == ["bulk"]


async def test_silent_client_is_disconnected(monkeypatch):
    monkeypatch.setattr(bulk_connection, "_SILENCE_TIMEOUT_SECONDS", 0.05)
    server_socket, client_socket = socket.socketpair()
    with client_socket, closing(bulk_connection.BulkConnection(server_socket, ("127.0.0.1", 1), None)) as connection:
        client_socket.send(bulk.encode_message(bulk.MessageKind.HEARTBEAT))
        await asyncio.wait_for(connection.wait_until_disconnected(), 30)
        with pytest.raises(BlockingIOError):
            server_socket.recv(1)


def test_stalled_reader_sends_heartbeats(client, monkeypatch):
    monkeypatch.setattr(bulk, "HEARTBEAT_SECONDS", 0.01)
    stream = client.stream("counting")
    wait_until(lambda: stream._fetcher._events.qsize() == 2)
    for _ in range(3):
        heartbeat_time = stream._fetcher._call._heartbeat_time
        wait_until(lambda previous=heartbeat_time: stream._fetcher._call._heartbeat_time > previous)
    assert_next_batches(stream, UNBUFFERED_BATCHES)
    assert list_streams(client)[0].elements_sent >= UNBUFFERED_BATCHES


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_neither_disturbs_nor_prolongs_stream(client):
    stream, (read_end, write_end) = client.stream("counting"), os.pipe()
    if (child := os.fork()) == 0:
        stream.close()
        os._exit(len(os.read(read_end, 1)) - 1)
    try:
        (stream_id,) = [status.id for status in list_streams(client)]
        assert_next_batches(stream, UNBUFFERED_BATCHES)
        assert [status.id for status in list_streams(client)] == [stream_id]
        stream.close()
        wait_until(lambda: not list_streams(client))
    finally:
        os.write(write_end, b"!")
        os.close(read_end), os.close(write_end)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("fault", ["drop", "freeze"])
def test_broken_connection_is_resumed(served, client, fault):
    with (
        closing(ServiceProxy(served.address, served.bulk_port)) as proxy,
        fl.Client(proxy.address, keepalive=1) as reader,
    ):
        stream = reader.stream("counting")
        assert_next_batches(stream, 10)
        (first_id,) = [info.id for info in client.activity().streams if info.transport == "bulk"]
        getattr(proxy.proxies[1], fault)()

        def read_and_check_reconnect():
            assert_next_batches(stream, 20)
            return any(status.id > first_id for status in list_streams(client))

        wait_until(read_and_check_reconnect)
        assert_next_batches(stream, 100)


def test_stream_continues_over_grpc_when_bulk_port_closes(served, client):
    with closing(ServiceProxy(served.address, served.bulk_port)) as proxy, fl.Client(proxy.address) as reader:
        stream = reader.stream("counting")
        read_until_transport(client, stream, "bulk")
        proxy.proxies.pop().close()
        read_until_transport(client, stream, "grpc")


def test_client_behind_proxy_on_another_port_uses_grpc(served, client):
    with closing(Proxy(served.address)) as proxy, fl.Client(proxy.address) as reader:
        read_until_transport(client, reader.stream("counting"), "grpc")


def test_client_option_disables_bulk(served, client):
    with served.client(bulk=False) as reader:
        read_until_transport(client, reader.stream("counting"), "grpc")


@pytest.mark.parametrize("drops_packets", [False, True], ids=["accepts", "drops"])
def test_unresponsive_port_is_tried_once(served, client, drops_packets):
    with ExitStack() as cleanup:
        proxy = cleanup.enter_context(closing(ServiceProxy(served.address)))
        address = proxy.HOST, served.bulk_port
        listener = cleanup.enter_context(socket.create_server(address, backlog=0 if drops_packets else 8))
        if drops_packets:  # Linux drops a SYN while the backlog is full.
            cleanup.enter_context(socket.create_connection(address))
        reader = cleanup.enter_context(fl.Client(proxy.address))
        streams = [reader.stream("counting") for _ in range(3)]
        assert_next_batches(streams[0], 3)
        assert get_transports(client) == ["grpc"] * 3
        listener.setblocking(False)
        listener.accept()[0].close()
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_connection_that_always_breaks_is_replaced_by_grpc(served, client):
    def forward_only_proof():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as downstream, socket.create_connection(server_address) as upstream:
                    upstream.sendall(downstream.recv(len(bulk.MAGIC) + bulk.CHALLENGE_BYTES, socket.MSG_WAITALL))
                    downstream.sendall(upstream.recv(bulk.PROOF_BYTES, socket.MSG_WAITALL))

    server_address = "127.0.0.1", served.bulk_port
    with (
        closing(ServiceProxy(served.address)) as proxy,
        socket.create_server((proxy.HOST, served.bulk_port)) as listener,
    ):
        threading.Thread(target=forward_only_proof, daemon=True).start()
        with fl.Client(proxy.address) as reader:
            read_until_transport(client, reader.stream("counting"), "grpc")
        listener.shutdown(socket.SHUT_RDWR)


def test_only_replica_with_same_store_takes_connection(served, client, start_server, tmp_path_factory):
    replica = start_server(*FLAGS, f"--store={served.store}", "--max-streams=1", "--grace=0.5")
    unrelated = start_server(*FLAGS, directory=tmp_path_factory.mktemp("unrelated"))
    with closing(ServiceProxy(served.address)) as proxy, fl.Client(proxy.address) as reader:
        listen = proxy.HOST, served.bulk_port
        with (
            closing(Proxy(f"127.0.0.1:{get_bulk_port(unrelated)}", listen=listen)),
            reader.stream("counting") as stream,
        ):
            read_until_transport(client, stream, "grpc")
        wait_until(lambda: not list_streams(client))
        with closing(Proxy(f"127.0.0.1:{get_bulk_port(replica)}", listen=listen)), replica.client() as replica_client:
            stream = reader.stream("counting")
            read_until_transport(replica_client, stream, "bulk")
            with pytest.raises(fl.ResourceExhaustedError, match="--max-streams"):
                reader.stream("counting")
            assert replica.stop(signal.SIGTERM) == 0
            read_until_transport(client, stream, "grpc")
    assert replica.log.read_text() == ""


def test_bulk_port_is_bound_only_on_hosts_of_listen_addresses():
    with ExitStack() as cleanup:
        addresses = ["127.0.0.1:1", "unix:socket", "127.0.0.2:2", "127.0.0.1:3"]
        first, second = (listener.getsockname() for listener in bind_bulk_port(addresses, Settings(), cleanup))
        assert (first, second) == (("127.0.0.1", first[1]), ("127.0.0.2", first[1]))
        assert bind_bulk_port(["unix:socket"], Settings(), cleanup) == []
        assert bind_bulk_port(addresses, Settings(bulk=False), cleanup) == []
        with pytest.raises(fl.FailedPreconditionError, match=r"in use.*--bulk-port"):
            bind_bulk_port(addresses, Settings(bulk_port=first[1]), cleanup)
        with pytest.raises(fl.InvalidArgumentError, match="--bulk-port is 70000"):
            bind_bulk_port(addresses, Settings(bulk_port=70_000), cleanup)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("localhost:7311", ("localhost", 7311)),
        ("[::1]:80", ("::1", 80)),
        ("dns:///feedline.test:7311", ("feedline.test", 7311)),
        ("feedline.test", None),
        ("unix:7311", None),
        ("ipv4:127.0.0.1:1,127.0.0.2:2", None),
    ],
)
def test_only_plain_address_has_host_and_port(address, expected):
    """Constructing a client opens no connection."""
    assert fl.Client(address).connection.host_and_port == expected
