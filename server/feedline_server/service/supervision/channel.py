"""The protocol between the supervisor and a worker.

For each call, the supervisor creates a socket pair, and passes one end over the worker's *channel*, together with the
client's bulk connection or control channel if there is one. On that socket it sends a `Call`. The worker replies with
the messages of a Read, if any, and then with the result or a `Failure`. Closing the socket cancels the call, and its
buffer is the backpressure. No other process can reach these sockets, so objects are sent as pickles.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from feedline.errors import create_error
from feedline_server.common.settings import MIB, Settings
from feedline_server.service.statuses import RetryableError, get_status_code, get_status_message, is_retryable
from feedline_server.service.transport.bulk_connection import wait_until_ready

#: Whether the message is a pickle rather than a serialized ReadResponse, and its size.
_PREFIX_STRUCT = struct.Struct("<?Q")
#: It holds one message of a Read, if the kernel's limit allows.
_SEND_BUFFER_BYTES = MIB
_MAX_RECEIVE_BYTES = 4 * MIB
_MAX_PASSED_SOCKETS = 2


class WorkerConfiguration(NamedTuple):
    """The request of a worker's first call, "start"."""

    settings: Settings
    #: The worker's row in the usage table, whose descriptor it inherits.
    worker_index: int
    usage_descriptor: int
    addresses: list[str]
    service_key: bytes
    spec_files: list[Path]
    #: The spec files whose datasets this worker creates. It is empty after a restart.
    new_spec_files: list[Path]


class Caller(NamedTuple):
    """What the supervisor knows about the client of a gRPC call."""

    peer: str
    authorization: str
    auth_context: dict[str, list[bytes]]


class Call(NamedTuple):
    #: A method of the Feedline service, or of `worker.WorkerMethods`.
    method: str
    request: Any = None
    #: The name for the call's task group.
    dataset: str = ""
    caller: Caller | None = None
    stream_id: int = 0


class Failure(NamedTuple):
    """An exception of any class, reduced to what determines the call's status."""

    code: grpc.StatusCode
    message: str
    node: str | None
    is_retryable: bool

    @classmethod
    def from_error(cls, error: Exception) -> Failure:
        node = getattr(error, "node", None)
        message = get_status_message(error).removeprefix(f"{node}: " if node else "")
        return cls(get_status_code(error), message, node, is_retryable(error))

    def to_error(self) -> Exception:
        if self.is_retryable:
            return RetryableError(self.message)
        error = create_error(self.code, self.message)
        error.node = self.node
        return error


class StreamMessage(NamedTuple):
    data: bytes


class CallSocket:
    """One end of a call. Its methods raise RetryableError once the other end is closed."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

    async def send_object(self, value: object) -> None:
        await self._send_message(True, pickle.dumps(value))

    async def send_stream_message(self, data: bytes) -> None:
        await self._send_message(False, data)

    async def receive_message(self) -> Any:
        """Returns the next object, or a `StreamMessage`."""
        is_pickle, size = _PREFIX_STRUCT.unpack(await self._receive_exactly(_PREFIX_STRUCT.size))
        data = await self._receive_exactly(size)
        return pickle.loads(data) if is_pickle else StreamMessage(data)

    def close(self) -> None:
        self.socket.close()

    async def _send_message(self, is_pickle: bool, data: bytes) -> None:
        views = [memoryview(_PREFIX_STRUCT.pack(is_pickle, len(data))), memoryview(data)]
        while views:
            try:
                size = self.socket.sendmsg(views)
            except BlockingIOError:
                await wait_until_ready(self.socket.fileno(), for_writing=True)
                continue
            except OSError:
                raise create_exit_error() from None
            while views and size >= len(views[0]):
                size -= len(views.pop(0))
            if size:
                views[0] = views[0][size:]

    async def _receive_exactly(self, size: int) -> bytes:
        loop, chunks = asyncio.get_running_loop(), []
        with contextlib.suppress(OSError):
            while size and (chunk := await loop.sock_recv(self.socket, min(size, _MAX_RECEIVE_BYTES))):
                chunks.append(chunk)
                size -= len(chunk)
        if size:
            raise create_exit_error()
        return b"".join(chunks)


def create_exit_error() -> RetryableError:
    return RetryableError("the server's worker process has exited")


async def send_sockets(channel: socket.socket, sockets: Sequence[socket.socket]) -> None:
    """Only one coroutine may call it at a time. Raises OSError if the worker has closed the channel."""
    while True:
        with contextlib.suppress(BlockingIOError):
            socket.send_fds(channel, [b"\0"], [passed.fileno() for passed in sockets])
            return
        await wait_until_ready(channel.fileno(), for_writing=True)


async def receive_sockets(channel: socket.socket) -> list[socket.socket] | None:
    """Returns None once the supervisor has exited. The sockets for which no descriptor was free are missing."""
    while True:
        await wait_until_ready(channel.fileno())
        with contextlib.suppress(BlockingIOError):
            data, descriptors, *_ = socket.recv_fds(channel, 1, _MAX_PASSED_SOCKETS)
            sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors]
            for received in sockets:
                received.set_inheritable(False)
            return sockets if data else None
