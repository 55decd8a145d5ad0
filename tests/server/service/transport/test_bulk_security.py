"""Bulk connections that are malformed or lack credentials, and clients whose bulk port is not the service's."""

import os
import random
import socket
import ssl
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import grpc
import pytest

import feedline as fl
from feedline._transport import calls
from feedline._transport.bulk import CHALLENGE_BYTES, MAGIC, PREFIX_STRUCT, PROOF_BYTES, MessageKind, encode_message
from feedline.v1 import service_pb2 as pb
from feedline.v1.transports_pb2 import BulkHeaders, BulkStatus
from feedline_server.service.transport.bulk_listener import ROUTE_BYTES
from support.certificates import CertificateAuthority
from support.servers import Server, list_streams, wait_until
from support.transports import ServiceProxy, get_bulk_port, get_transports, requires_linux

pytestmark = requires_linux

TOKEN, OTHER_TOKEN = "token-" + "t" * 20, "other-" + "o" * 20
ENDLESS = fl.range(2**40, 2**60).batch(1000)
HELLO = MAGIC + bytes(CHALLENGE_BYTES)
REQUEST = encode_message(MessageKind.REQUEST, pb.ReadRequest(name="ds", limit=1).SerializeToString())
FLAGS = "--shm-dir=", "--block-bytes=64KiB", "--max-streams=16"


def encode_headers(**fields):
    return encode_message(MessageKind.HEADERS, BulkHeaders(**fields).SerializeToString())


AUTHORIZED = HELLO + encode_headers(authorization=f"Bearer {TOKEN}")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A server that requires a token, without TLS."""
    directory = tmp_path_factory.mktemp("plain")
    (directory / "tokens").write_text(TOKEN)
    server = Server(directory, *FLAGS, f"--admin-token-file={directory}/tokens")
    with server.client(token=TOKEN, insecure=True) as client:
        client.create("ds", ENDLESS)
        yield SimpleNamespace(server=server, client=client, address=("127.0.0.1", get_bulk_port(server)))
    server.stop()
    assert server.log.read_text() == ""


@pytest.fixture(scope="module")
def mutual(tmp_path_factory):
    """A server that requires a client certificate, which then owns consumers."""
    directory = tmp_path_factory.mktemp("mutual")
    ca = CertificateAuthority(directory, "ours")
    cert, key = ca.issue("server")
    server = Server(directory, *FLAGS, f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-client-ca={ca.file}")
    yield SimpleNamespace(server=server, ca=ca, directory=directory, address=("127.0.0.1", get_bulk_port(server)))
    server.stop()
    assert server.log.read_text() == ""


def connect_with_certificate(mutual, name, **options):
    cert, key = mutual.ca.issue(name)
    return mutual.server.client(tls_ca=mutual.ca.file, tls_cert=cert, tls_key=key, **options)


def read_until_closed(connection):
    data = b""
    with suppress(ConnectionError, ssl.SSLError):
        while chunk := connection.recv(1 << 16):
            data += chunk
    return data


def read_first_message(connection):
    """Skips the proof, and returns the kind and the bytes of the first message."""
    with connection.makefile("rb") as reader:
        kind, size = PREFIX_STRUCT.unpack(reader.read(PROOF_BYTES + PREFIX_STRUCT.size)[PROOF_BYTES:])
        return kind, reader.read(size)


MALFORMED = {
    "HTTP": b"GET / HTTP/1.1\r\n\r\n",
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "request without headers": HELLO + REQUEST,
    "unknown kind": HELLO + PREFIX_STRUCT.pack(200, 0),
    "oversized headers": HELLO + PREFIX_STRUCT.pack(MessageKind.HEADERS, 1 << 20),
    "corrupt headers": HELLO + encode_message(MessageKind.HEADERS, b"\xff\xff"),
    "headers that are not UTF-8": HELLO + encode_message(MessageKind.HEADERS, b"\x0a\x01\xff"),
    "oversized request": AUTHORIZED + PREFIX_STRUCT.pack(MessageKind.REQUEST, 2**32 - 1),
    "corrupt request": AUTHORIZED + encode_message(MessageKind.REQUEST, b"\xff\xff"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_connection_is_closed_without_data(plain, name):
    with socket.create_connection(plain.address, 8) as connection:  # That is less than the handshake timeout.
        connection.sendall(MALFORMED[name])
        assert len(read_until_closed(connection)) <= PROOF_BYTES


def test_truncated_and_mutated_calls_leak_nothing(plain):
    generator, call = random.Random(0), AUTHORIZED + REQUEST
    descriptor_count = plain.server.process_info.num_fds()
    mutations = [bytearray(call) for _ in range(100)]
    for mutation in mutations:
        mutation[generator.randrange(len(call))] = generator.randrange(256)
    for data in [call[:size] for size in range(len(call) + 1)] + mutations:
        with socket.create_connection(plain.address, 30) as connection:
            with suppress(OSError):
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
            read_until_closed(connection)
    wait_until(lambda: plain.server.process_info.num_fds() <= descriptor_count and not list_streams(plain.client))


@pytest.mark.parametrize("heartbeat_seconds", [float("nan"), float("inf"), -1])
def test_invalid_heartbeat_interval_is_replaced(plain, heartbeat_seconds):
    headers = encode_headers(authorization=f"Bearer {TOKEN}", heartbeat_seconds=heartbeat_seconds)
    with socket.create_connection(plain.address, 30) as connection:
        connection.sendall(HELLO + headers + REQUEST)
        kind, message = read_first_message(connection)
    assert kind == MessageKind.RESPONSE
    assert pb.ReadResponse.FromString(message).opened.batch_size == 1000


@pytest.mark.parametrize("authorization", ["", "Bearer", TOKEN, f"Bearer {OTHER_TOKEN}", f"Bearer {TOKEN[:-1]}"])
def test_wrong_token_is_rejected_before_request_is_read(plain, authorization):
    with socket.create_connection(plain.address, 30) as connection:
        connection.sendall(HELLO + encode_headers(authorization=authorization))
        kind, message = read_first_message(connection)
        connection.sendall(REQUEST)
        connection.shutdown(socket.SHUT_WR)
        assert read_until_closed(connection) == b""
    status = BulkStatus.FromString(message)
    assert (kind, status.code, status.permanent) == (MessageKind.STATUS, grpc.StatusCode.UNAUTHENTICATED.value[0], True)
    assert TOKEN[:-1] not in status.message


def test_idle_connections_are_limited_and_streams_still_open(plain):
    with ExitStack() as cleanup:
        connections = [cleanup.enter_context(socket.create_connection(plain.address, 8)) for _ in range(20)]
        assert read_until_closed(connections[-1]) == b""
        with plain.client.stream("ds") as stream:
            assert next(stream)["value"][0] == 2**40

    def opens_bulk_stream():
        with plain.client.stream("ds"):
            return get_transports(plain.client)[-1] == "bulk"

    wait_until(opens_bulk_stream)


@pytest.mark.parametrize("insecure", [False, True])
def test_token_is_not_sent_to_port_without_proof(plain, insecure):
    """Without TLS or `insecure`, a client that has a token does not even connect."""
    with (
        closing(ServiceProxy(plain.server.address)) as proxy,
        socket.create_server((proxy.HOST, plain.address[1])) as listener,
        fl.Client(proxy.address, token=TOKEN, insecure=insecure) as client,
    ):
        assert next(client.stream("ds"))["value"][0] == 2**40
        listener.setblocking(False)
        received = b""
        with suppress(BlockingIOError), listener.accept()[0] as connection:
            received = read_until_closed(connection)
    assert len(received) == insecure * (len(HELLO) + ROUTE_BYTES * bool(plain.server.worker_count))


def test_challenge_of_wrong_size_is_rejected(plain):
    with pytest.raises(fl.InvalidArgumentError, match="challenge has 3 bytes"):
        plain.client.call(calls.build_call("GetTransports", lambda offer: offer, challenge=b"abc"))


@pytest.mark.parametrize("certificate", ["no TLS", "none", "other CA", "expired"])
def test_connection_without_valid_certificate_receives_nothing(mutual, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(mutual.ca.file)
    if certificate == "other CA":
        context.load_cert_chain(*CertificateAuthority(mutual.directory, "other").issue("untrusted"))
    elif certificate == "expired":
        context.load_cert_chain(*mutual.ca.issue("old", days=-1))
    connection = socket.create_connection(mutual.address, 30)
    with (
        connection if certificate == "no TLS" else context.wrap_socket(connection, server_hostname="127.0.0.1") as peer
    ):
        with suppress(OSError):
            peer.sendall(HELLO + encode_headers() + REQUEST)
        assert len(read_until_closed(peer)) < PROOF_BYTES  # It may be a TLS alert.


def test_identity_of_another_certificate_is_rejected(mutual):
    fields = {"port": int(mutual.server.address.split(":")[1]), "challenge": os.urandom(CHALLENGE_BYTES)}
    with connect_with_certificate(mutual, "owner") as owner:
        identity = owner.call(calls.build_call("GetTransports", lambda offer: offer.certificate_identity, **fields))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(mutual.ca.file)
    context.load_cert_chain(*mutual.ca.issue("stranger"))
    for presented_identity in (identity, b""):
        with context.wrap_socket(socket.create_connection(mutual.address, 30), server_hostname="127.0.0.1") as peer:
            peer.sendall(HELLO + encode_headers(certificate_identity=presented_identity) + REQUEST)
            kind, message = read_first_message(peer)
        assert kind == MessageKind.STATUS
        assert "certificate_identity" in BulkStatus.FromString(message).message


def test_certificate_owns_same_consumers_as_over_grpc(mutual):
    options = {"consumer": "job", "world_size": 2, "tail": "drop"}
    with connect_with_certificate(mutual, "Zoë") as owner, connect_with_certificate(mutual, "stranger") as stranger:
        owner.create("ds", ENDLESS)
        with owner.stream("ds", consumer="job") as stream:
            next(stream)
            stream.commit()
        with pytest.raises(fl.PermissionDeniedError):
            stranger.stream("ds", **options)
        with owner.stream("ds", **options) as stream:
            assert next(stream)["value"][0] == 2**40 + 1000
            assert get_transports(owner)[-1] == "bulk"
            assert stream.commit().row == 3000
