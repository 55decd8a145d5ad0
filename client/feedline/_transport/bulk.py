"""The bulk transport: the protocol's constants and the client side. One TCP connection carries one whole Read call.

The client sends MAGIC and a challenge, and the server replies with a proof that it belongs to the service that gRPC
reached. Only then does the client send its token and its request. See docs/protocol.md.
"""

import contextlib
import enum
import hmac
import os
import socket
import struct
import threading
import time
from typing import Any, NamedTuple

import grpc

from feedline._transport.connection import Connection
from feedline._wire.buffers import BufferPool
from feedline._wire.frames import align_size
from feedline.errors import SERVICE_ERROR_TRAILER
from feedline.schema import Array
from feedline.v1.service_pb2 import ReadResponse
from feedline.v1.transports_pb2 import BulkHeaders, BulkStatus, TransportOffer

IS_SUPPORTED = os.name == "posix"
MAGIC = b"FLBULK1\n"
CHALLENGE_BYTES, PROOF_BYTES = 16, 32
#: A MessageKind, and the size of the message that follows.
PREFIX_STRUCT = struct.Struct("<BI")
#: The longest interval between the heartbeats of either side.
HEARTBEAT_SECONDS = 20.0

#: The timeouts of the TCP handshake and of the proof, in addition to a few round trips. A firewall may drop the
#: packets, and a service mesh may accept a connection that it cannot forward.
_CONNECT_TIMEOUT_SECONDS, _PROOF_TIMEOUT_SECONDS = 0.1, 0.5
#: Replaces both once a connection has succeeded. It covers the retransmission of a SYN.
_REACHABLE_TIMEOUT_SECONDS = 3.0
#: After a timeout, the streams of a client use gRPC for this long.
_RETRY_INTERVAL_SECONDS = 60.0
_MAX_RECEIVE_TIMEOUT_SECONDS = 30.0
_STATUS_CODES = {code.value[0]: code for code in grpc.StatusCode}


class MessageKind(enum.IntEnum):
    HEARTBEAT = 0
    HEADERS = 1
    REQUEST = 2
    #: A ReadResponse without `data`. If it has a frame, the frame's bytes follow it.
    RESPONSE = 3
    STATUS = 4


def encode_message(kind: MessageKind, message: bytes = b"") -> bytes:
    return PREFIX_STRUCT.pack(kind, len(message)) + message


class BulkError(grpc.RpcError):
    """A failed call, with the part of the interface of gRPC's errors that RetryPolicy uses."""

    def __init__(self, status: BulkStatus) -> None:
        self._status = status

    def code(self) -> grpc.StatusCode:
        return _STATUS_CODES.get(self._status.code, grpc.StatusCode.UNKNOWN)

    def details(self) -> str:
        return self._status.message

    def trailing_metadata(self) -> Any:
        return ((SERVICE_ERROR_TRAILER, "1"),) if self._status.permanent else ()


class BrokenConnectionError(BulkError):
    def __init__(self, cause: OSError) -> None:
        message = f"the bulk connection is broken: {cause}"
        super().__init__(BulkStatus(code=grpc.StatusCode.UNAVAILABLE.value[0], message=message))


class BulkResponse(NamedTuple):
    message: ReadResponse
    #: The bytes of the message's frame, if it has one.
    data: Array


class BulkCall:
    """One Read call. Only `cancel` may be called from another thread than the one that receives."""

    def __init__(self, connection: Connection, connected_socket: socket.socket, offer: TransportOffer) -> None:
        self._connection, self._socket, self._offer = connection, connected_socket, offer
        self._close_lock, self._pool = threading.Lock(), BufferPool()
        self._heartbeat_time = time.monotonic() + HEARTBEAT_SECONDS
        self._timeout = min(connection.keepalive, _MAX_RECEIVE_TIMEOUT_SECONDS)
        self._receive_flags = 0 if connection.tls else socket.MSG_WAITALL
        self._send_flags = 0 if connection.tls else getattr(socket, "MSG_NOSIGNAL", 0)

    def send_request(self, request: bytes) -> None:
        headers = BulkHeaders(
            authorization=dict(self._connection.build_metadata()).get("authorization"),
            certificate_identity=self._offer.certificate_identity,
            heartbeat_seconds=self._timeout / 3,
        )
        data = encode_message(MessageKind.HEADERS, headers.SerializeToString())
        try:
            self._socket.settimeout(self._timeout)
            self._socket.sendall(data + encode_message(MessageKind.REQUEST, request), self._send_flags)
            if self._receive_flags:
                # With the kernel's timeout instead of Python's, one system call receives a whole frame. Each return
                # to Python may wait for the trainer to release the GIL.
                timeval = struct.pack("ll", *divmod(int(self._timeout * 1e6), 10**6))
                self._socket.settimeout(None)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        except OSError as error:
            raise BrokenConnectionError(error) from None

    def receive_response(self) -> BulkResponse:
        while True:
            self._receive_into(prefix := bytearray(PREFIX_STRUCT.size))
            kind, size = PREFIX_STRUCT.unpack(prefix)
            self._receive_into(message := bytearray(size))
            if kind == MessageKind.RESPONSE:
                response = ReadResponse.FromString(bytes(message))
                self._receive_into(data := self._pool.allocate(sum(map(align_size, response.frame.buffers))))
                return BulkResponse(response, data)
            if kind == MessageKind.STATUS:
                raise BulkError(BulkStatus.FromString(bytes(message)))

    def _receive_into(self, buffer: Array | bytearray) -> None:
        """Fills `buffer` with the next bytes of the connection."""
        self.send_heartbeat()
        view = memoryview(buffer)
        try:
            while view:
                if not (size := self._socket.recv_into(view, len(view), self._receive_flags)):
                    raise ConnectionResetError("the server closed it")
                view = view[size:]
                self.send_heartbeat()
        except OSError as error:
            raise BrokenConnectionError(error) from None

    def send_heartbeat(self) -> None:
        """Sends a heartbeat if one is due. Without them, the server presumes that this host is unreachable."""
        if (now := time.monotonic()) >= self._heartbeat_time:
            self._heartbeat_time = now + HEARTBEAT_SECONDS
            with contextlib.suppress(OSError):  # The frames that have arrived can still be received.
                self._socket.sendall(encode_message(MessageKind.HEARTBEAT), self._send_flags)

    def cancel(self) -> None:
        """Ends the connection, also if a forked process has a copy of its descriptor."""
        with self._close_lock, contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's method would stop decrypting.

    def close(self) -> None:
        self.cancel()
        with self._close_lock:
            self._socket.close()


def is_bulk_allowed(connection: Connection) -> bool:
    """A loopback address alone does not protect a token: it may be a tunnel, whose other ports anyone can bind."""
    protects_token = connection.tls or connection.insecure or not (connection.token or connection.token_file)
    return IS_SUPPORTED and connection.bulk and protects_token and time.monotonic() >= connection.bulk_retry_time


def connect_bulk(
    connection: Connection, host: str, offer: TransportOffer, challenge: bytes, round_trip_seconds: float
) -> BulkCall | None:
    """Returns a call on a port that has proved to belong to the service, or None if there is none."""
    min_timeout = _REACHABLE_TIMEOUT_SECONDS if connection.has_used_bulk else 0
    with contextlib.ExitStack() as cleanup:
        try:
            timeout = max(_CONNECT_TIMEOUT_SECONDS + 2 * round_trip_seconds, min_timeout)
            connected_socket = cleanup.enter_context(_connect_socket(host, offer.bulk_port, timeout))
            connected_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected_socket.settimeout(max(_PROOF_TIMEOUT_SECONDS + 4 * round_trip_seconds, min_timeout))
            if offer.route:
                connected_socket.sendall(offer.route)
            if connection.tls:
                connected_socket = cleanup.enter_context(_start_tls(connection, connected_socket, host))
            connected_socket.sendall(MAGIC + challenge)
            with connected_socket.makefile("rb") as reader:
                if not hmac.compare_digest(reader.read(PROOF_BYTES), offer.proof):
                    return None
        except OSError as error:
            if isinstance(error, TimeoutError):
                connection.has_used_bulk, connection.bulk_retry_time = False, time.monotonic() + _RETRY_INTERVAL_SECONDS
            return None
        connection.has_used_bulk = True
        cleanup.pop_all()
    return BulkCall(connection, connected_socket, offer)


def _connect_socket(host: str, port: int, timeout: float) -> socket.socket:
    """Like `socket.create_connection`, except that the first timeout ends it. A host may have many addresses."""
    for family, kind, protocol, _, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        with contextlib.ExitStack() as cleanup:
            try:
                new_socket = cleanup.enter_context(socket.socket(family, kind, protocol))
                new_socket.settimeout(timeout)
                new_socket.connect(address)
            except TimeoutError:
                raise
            except OSError:
                continue
            cleanup.pop_all()
            return new_socket
    raise ConnectionRefusedError


def _start_tls(connection: Connection, connected_socket: socket.socket, host: str) -> socket.socket:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if connection.tls_ca:
        context.load_verify_locations(connection.tls_ca)
    else:
        context.load_default_certs()
    if connection.tls_cert:
        context.load_cert_chain(connection.tls_cert, connection.tls_key, password="")
    return context.wrap_socket(connected_socket, server_hostname=connection.tls_server_name or host)
