"""The supervisor's handle to one worker process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Any

from feedline_server.runtime.process import describe_exit_status
from feedline_server.service.statuses import RetryableError
from feedline_server.service.supervision.channel import (
    Call,
    CallSocket,
    Failure,
    StreamMessage,
    create_exit_error,
    send_sockets,
)

_WORKER_MODULE = f"{__package__}.worker"


class WorkerProcess:
    def __init__(self, index: int, process: asyncio.subprocess.Process, channel: socket.socket) -> None:
        #: Its replacement has the same index.
        self.index, self.pid, self._process = index, process.pid, process
        #: Whether it has started and accepts calls, and whether it has answered the last ping in time.
        self.is_ready, self.is_responsive = False, True
        #: The number of Read calls and bulk connections that it has been given and that have not ended.
        self.stream_count = 0
        self._channel, self._channel_lock = channel, asyncio.Lock()
        self._call_sockets: set[socket.socket] = set()

    @classmethod
    async def spawn(cls, index: int, usage_descriptor: int) -> WorkerProcess:
        """Starts a new interpreter, since gRPC does not survive a fork."""
        channel, worker_channel = socket.socketpair()
        channel.setblocking(False)
        with worker_channel:
            arguments = map(str, [worker_channel.fileno(), os.getpid(), f"worker-{index + 1}"])
            process = await asyncio.create_subprocess_exec(
                *[sys.executable, "-P", "-m", _WORKER_MODULE, *arguments],
                pass_fds=[worker_channel.fileno(), usage_descriptor],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C goes to the supervisor, which then stops its workers.
            )
        return cls(index, process, channel)

    @property
    def has_exited(self) -> bool:
        return self._process.returncode is not None

    async def run_call(
        self,
        call: Call,
        client_socket: socket.socket | None = None,
        write_message: Callable[[bytes], Awaitable[None]] | None = None,
    ) -> Any:
        """Returns the method's result, or raises its error. Raises RetryableError if the worker exits first.

        `client_socket` is passed to the worker, and closed here. `write_message` receives the messages of a Read.
        """
        with closing(call_socket := await self._open_call(client_socket)):
            self._call_sockets.add(call_socket.socket)
            try:
                await call_socket.send_object(call)
                while isinstance(message := await call_socket.receive_message(), StreamMessage):
                    assert write_message is not None
                    await write_message(message.data)
            finally:
                self._call_sockets.remove(call_socket.socket)
        if isinstance(message, Failure):
            raise message.to_error()
        return message

    def send_signal(self, signal_number: signal.Signals) -> None:
        self.is_ready = False
        if not self.has_exited:
            self._process.send_signal(signal_number)

    async def wait_for_exit(self) -> str:
        """Returns a description of its exit status."""
        status = await self._process.wait()
        self.is_ready = False
        # A process that a plugin has forked may still hold the other ends. What has been received remains readable.
        for connection in (self._channel, *self._call_sockets):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        async with self._channel_lock:
            self._channel.close()
        return describe_exit_status(status)

    async def _open_call(self, client_socket: socket.socket | None) -> CallSocket:
        async with self._channel_lock:
            try:
                own_end, worker_end = socket.socketpair()
            except OSError as error:
                raise RetryableError(f"cannot pass the call to a worker: {error.strerror}") from None
            try:
                with worker_end:
                    await send_sockets(self._channel, [worker_end, *filter(None, [client_socket])])
            except BaseException as error:
                own_end.close()
                if isinstance(error, ConnectionError):
                    self.is_ready = False
                if isinstance(error, OSError):
                    raise create_exit_error() from None
                raise
        if client_socket:
            client_socket.close()
        return CallSocket(own_end)
