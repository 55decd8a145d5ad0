"""Accepts the connections of the bulk port."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from feedline_server.service.tasks import cancel_tasks, start_task
from feedline_server.service.transport.bulk_connection import ProtocolError, wait_until_ready

#: A route may precede everything else on a connection. Neither TLS nor the magic bytes begin with its first byte.
ROUTE_MARKER, ROUTE_BYTES = b"R", 16
#: The time from accepting a connection until its request must have arrived.
HANDSHAKE_TIMEOUT_SECONDS = 10.0
_ACCEPT_RETRY_SECONDS = 0.1

type ConnectionHandler = Callable[[socket.socket, tuple[str, int]], Coroutine[Any, Any, None]]


class BulkListener:
    def __init__(self, listeners: Sequence[socket.socket], serve_connection: ConnectionHandler) -> None:
        """Starts accepting. `serve_connection` must close the socket that it is given."""
        self._serve_connection = serve_connection
        self._accept_tasks: set[asyncio.Task[None]] = set()
        self._connection_tasks: set[asyncio.Task[None]] = set()
        for listener in listeners:
            start_task(self._accept_connections(listener), self._accept_tasks)

    async def stop_accepting(self) -> None:
        await cancel_tasks(self._accept_tasks)

    async def close_connections(self) -> None:
        await cancel_tasks(self._connection_tasks)

    async def _accept_connections(self, listener: socket.socket) -> None:
        with listener:
            listener.setblocking(False)
            while True:
                await wait_until_ready(listener.fileno())
                try:
                    while True:
                        start_task(self._serve_connection(*listener.accept()), self._connection_tasks)
                        await asyncio.sleep(0)
                except BlockingIOError:
                    pass
                except OSError:  # No descriptor is free, or the client has disconnected.
                    await asyncio.sleep(_ACCEPT_RETRY_SECONDS)


async def receive_route(connection: socket.socket) -> bytes:
    """Returns the route that begins a new connection, or b"" if it has none. It consumes no other bytes."""
    route = b""
    while len(route) < ROUTE_BYTES:
        await wait_until_ready(connection.fileno())
        with contextlib.suppress(BlockingIOError):
            if not route and connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) not in (ROUTE_MARKER, b""):
                break
            if not (chunk := connection.recv(ROUTE_BYTES - len(route), socket.MSG_DONTWAIT)):
                raise ProtocolError("the connection ended before its request")
            route += chunk
    return route
