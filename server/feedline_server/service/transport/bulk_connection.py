"""The socket of one bulk connection, with or without TLS.

The event loop waits for the socket and transfers small messages, and the sending pool writes frames. A connection
whose reader is stalled therefore occupies no thread.
"""

import asyncio
import contextlib
import ipaddress
import os
import select
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from itertools import groupby, islice

from feedline._transport.bulk import HEARTBEAT_SECONDS, PREFIX_STRUCT, MessageKind, encode_message
from feedline_server.common.settings import KIB
from feedline_server.service.state_timer import SENDING, WRITING, StateTimer
from feedline_server.service.statuses import RetryableError

#: How long a pool thread waits for room in the socket's buffer before it leaves the wait to the event loop.
_POLL_MILLISECONDS = 2
#: A client that has sent nothing for this long is presumed to be unreachable, as with gRPC's keepalive.
_SILENCE_TIMEOUT_SECONDS = 4 * HEARTBEAT_SECONDS
_MAX_VIEWS_PER_WRITE = os.sysconf("SC_IOV_MAX")
#: Smaller views are joined, since each would be a TLS record.
_MIN_VIEW_BYTES = 4 * KIB
_RECEIVE_BYTES = 64 * KIB


class ProtocolError(ConnectionError):
    """The client sent something that the protocol does not allow."""


async def wait_until_ready(descriptor: int, for_writing: bool = False) -> None:
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if for_writing else loop.add_reader)(descriptor, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        (loop.remove_writer if for_writing else loop.remove_reader)(descriptor)


class BulkConnection:
    """Use it on the event loop. Close it only after all its coroutines have finished."""

    def __init__(self, accepted_socket: socket.socket, address: tuple[str, int], sending_pool: Executor) -> None:
        self._socket, self._descriptor, self._sending_pool = accepted_socket, accepted_socket.fileno(), sending_pool
        self._address = address
        #: Keeps a heartbeat from being written inside another message.
        self._message_lock = asyncio.Lock()
        #: Keeps the descriptor from being closed, and then reused, while a pool thread writes to it.
        self._descriptor_lock = threading.Lock()
        accepted_socket.setblocking(False)

    @property
    def peer(self) -> str:
        """The client's address, in the form that gRPC reports."""
        host, port = ipaddress.ip_address(self._address[0]), self._address[1]
        host = getattr(host, "ipv4_mapped", None) or host
        return f"ipv4:{host}:{port}" if host.version == 4 else f"ipv6:%5B{host}%5D:{port}"

    @property
    def client_certificate(self) -> bytes | None:
        """The verified certificate in DER form, if the server requires one."""
        return self._socket.getpeercert(binary_form=True) if isinstance(self._socket, ssl.SSLSocket) else None

    async def start(self, tls_context: ssl.SSLContext | None) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls_context is not None:
            self._socket = tls_context.wrap_socket(self._socket, server_side=True, do_handshake_on_connect=False)
            await self._call_when_ready(self._socket.do_handshake)

    async def receive_exactly(self, size: int) -> bytes:
        """Memory grows with the bytes that arrive, not with the `size` that a client has announced."""
        data = bytearray()
        while len(data) < size:
            chunk = await self._call_when_ready(self._socket.recv, min(size - len(data), _RECEIVE_BYTES))
            if not chunk:
                raise ProtocolError("the connection ended inside a message")
            data += chunk
            if len(data) < size:
                await asyncio.sleep(0)
        return bytes(data)

    async def receive_message(self, expected_kind: MessageKind, max_bytes: int) -> bytes:
        kind, size = PREFIX_STRUCT.unpack(await self.receive_exactly(PREFIX_STRUCT.size))
        if kind != expected_kind or size > max_bytes:
            raise ProtocolError(f"expected {expected_kind.name} of up to {max_bytes} bytes; got kind {kind} of {size}")
        return await self.receive_exactly(size)

    async def wait_until_disconnected(self) -> None:
        """Discards the client's heartbeats. They are not decrypted, since a pool thread may be using the TLS state."""
        with contextlib.suppress(OSError):
            while True:
                async with asyncio.timeout(_SILENCE_TIMEOUT_SECONDS):
                    await wait_until_ready(self._descriptor)
                with contextlib.suppress(BlockingIOError):
                    if not os.read(self._descriptor, _RECEIVE_BYTES):
                        return

    async def send_heartbeats(self, interval_seconds: float) -> None:
        with contextlib.suppress(RetryableError):
            while True:
                await asyncio.sleep(interval_seconds)
                await self.send_bytes(encode_message(MessageKind.HEARTBEAT))

    async def send_bytes(self, data: bytes) -> None:
        """Writes on the event loop. Raises RetryableError if the connection is broken."""
        views = deque([memoryview(data)])
        async with self._message_lock:
            while not self._check_write(self._write_views(views, poll_milliseconds=0)):
                await wait_until_ready(self._descriptor, for_writing=True)

    async def send_views(self, source_views: Iterable[memoryview], timer: StateTimer) -> None:
        """Iterates over `source_views` and writes them on the sending pool. Raises as `send_bytes` does."""
        views, unread_views = deque[memoryview](), iter(source_views)

        def write_frame() -> bool | None:
            for is_small, group in groupby(filter(None, unread_views), lambda view: len(view) < _MIN_VIEW_BYTES):
                run = [*group]
                views.extend([memoryview(b"".join(run))] if is_small else run)
            return self._write_views(views, _POLL_MILLISECONDS)

        timer.enter_state(WRITING)
        async with self._message_lock:
            timer.enter_state(SENDING)
            while not self._check_write(await asyncio.wrap_future(self._sending_pool.submit(write_frame))):
                timer.enter_state(WRITING)
                await wait_until_ready(self._descriptor, for_writing=True)
                timer.enter_state(SENDING)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It ends a write that is in progress.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's method would stop encrypting.
        with self._descriptor_lock:
            self._socket.close()

    async def _call_when_ready[T](self, operation: Callable[..., T], *arguments: int) -> T:
        while True:
            try:
                return operation(*arguments)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                for_writing = isinstance(error, ssl.SSLWantWriteError)
            await wait_until_ready(self._descriptor, for_writing)

    @staticmethod
    def _check_write(is_complete: bool | None) -> bool:
        if is_complete is None:
            raise RetryableError("the bulk connection is broken")
        return is_complete

    def _write_views(self, views: deque[memoryview], poll_milliseconds: int) -> bool | None:
        """Removes what it writes from `views`. Returns whether that was all, or None if the connection is broken."""
        poller = select.poll()
        poller.register(self._descriptor, select.POLLOUT)
        with self._descriptor_lock:
            while True:
                try:
                    self._write_available(views)
                except BlockingIOError, ssl.SSLWantWriteError:
                    pass
                except OSError:
                    return None
                if not views or not poller.poll(poll_milliseconds):
                    return not views

    def _write_available(self, views: deque[memoryview]) -> None:
        if isinstance(self._socket, ssl.SSLSocket):
            size = self._socket.send(views[0])
        else:
            size = self._socket.sendmsg(islice(views, _MAX_VIEWS_PER_WRITE))
        while views and size >= len(views[0]):
            size -= len(views.popleft())
        if size:
            views[0] = views[0][size:]
