"""The control sockets for shared memory. They carry slot descriptors to the client, and slot messages back."""

import asyncio
import contextlib
import contextvars
import hmac
import logging
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

from feedline._transport.shared_memory import (
    CONTROL_SOCKET_SUFFIX,
    IS_SUPPORTED,
    KEY_BYTES,
    SLOT_MESSAGE_STRUCT,
    SlotMessage,
    is_same_user,
)
from feedline.v1 import service_pb2 as pb
from feedline_server.common.settings import Settings
from feedline_server.runtime.usage import UsageTable
from feedline_server.service import metrics
from feedline_server.service.descriptors import DescriptorUse, is_descriptor_available
from feedline_server.service.statuses import RetryableError
from feedline_server.service.transport.frame_growth import FrameGrowth
from feedline_server.service.transport.slots import SlotAllocator, SlotPool

log = logging.getLogger(__name__)

#: The flow-control window for slots. gRPC's flow control sees only their headers.
_MAX_FRAMES_IN_FLIGHT = 2
#: How long an accepted connection waits for its Read call.
_CLAIM_TIMEOUT_SECONDS = 10.0
#: How long the slots of a call that has ended are kept for the client's next call, unless the client disconnects.
_IDLE_TIMEOUT_SECONDS = 5.0


class ControlChannel:
    """One stream's connection. Nothing is sent on it until an authorized call has presented its key."""

    def __init__(
        self, connection: socket.socket, allocator: SlotAllocator, on_close: Callable[[], object] = lambda: None
    ) -> None:
        self.slots, self.growth, self._on_close = SlotPool(allocator), FrameGrowth(allocator.settings), on_close
        self._socket, self._partial_message = connection, b""
        self._in_flight_ids: set[int] = set()
        self._leased_ids: set[int] = set()
        self._state_changed = asyncio.Event()
        self._is_closed = False
        # With the caller's context, the callback would keep that stream's task group alive.
        contextvars.Context().run(asyncio.get_running_loop().add_reader, connection, self._receive_messages)

    def adopt_slots(self, slot_ids: Sequence[int], previous: ControlChannel | None) -> None:
        """Takes over the slots of `previous` that the client has mapped. They are leased until it releases them."""
        self._leased_ids.update(self.slots.adopt_slots(slot_ids, previous.slots if previous else None))
        if previous and self._leased_ids:
            self.growth = previous.growth

    async def lease_slot(self, header: pb.Frame) -> None:
        """Waits for the flow-control window, and hands the frame's slot to the client. Send `header` afterwards.

        Raises RetryableError if the connection is broken.
        """
        while len(self._in_flight_ids) >= _MAX_FRAMES_IN_FLIGHT and not self._is_closed:
            self._state_changed.clear()
            await self._state_changed.wait()
        if not self._is_closed and not (file := self.slots[header.slot].file).closed:
            try:
                with file:
                    socket.send_fds(self._socket, [b"\0"], [file.fileno()])
            except OSError:
                self.close()
        if self._is_closed:
            raise RetryableError("the control channel for shared memory is broken")
        self._in_flight_ids.add(header.slot)
        self._leased_ids.add(header.slot)

    def end_call(self) -> None:
        """Closes the connection after a delay, in which the client's next call may take over the slots."""
        if not self._is_closed:
            asyncio.get_running_loop().call_later(_IDLE_TIMEOUT_SECONDS, self.close, context=contextvars.Context())

    def close(self) -> None:
        """Closes the connection. The slots that are leased to the client are never written again."""
        if not self._is_closed:
            self._is_closed = True
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self.slots.close()
            self._state_changed.set()
            self._on_close()

    def _receive_messages(self) -> None:
        try:
            data = self._socket.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
        data = self._partial_message + data
        complete_size = len(data) - len(data) % SLOT_MESSAGE_STRUCT.size
        self._partial_message = data[complete_size:]
        for message, slot_id in SLOT_MESSAGE_STRUCT.iter_unpack(data[:complete_size]):
            self._in_flight_ids.discard(slot_id)
            if message != SlotMessage.RECEIVED and slot_id in self._leased_ids:
                self._leased_ids.remove(slot_id)
                (self.slots.release_slot if message == SlotMessage.RELEASED else self.slots.drop_slot)(slot_id)
        self._state_changed.set()


class ControlChannelListener:
    def __init__(self, settings: Settings, usage: UsageTable) -> None:
        self._allocator = SlotAllocator(settings, usage)
        self._shm_directory = settings.shm_dir if IS_SUPPORTED else ""
        self._unclaimed: dict[socket.socket, asyncio.TimerHandle] = {}
        self._claimed: dict[bytes, ControlChannel] = {}
        self._listeners: dict[Path, socket.socket] = {}
        self._abstract_name = f"feedline-{secrets.token_hex(16)}"
        self._abstract_listener: socket.socket | None = None
        self._min_free_bytes = settings.block_bytes
        metrics.SHARED_MEMORY_BYTES.set_function(lambda: self._allocator.allocated_bytes)

    def listen(self, server_socket_path: str) -> None:
        """Listens beside a unix: address, whose lock the caller holds. A failure only disables shared memory."""
        if not self._shm_directory:
            return
        path, listener = Path(server_socket_path + CONTROL_SOCKET_SUFFIX), socket.socket(socket.AF_UNIX)
        try:
            os.statvfs(self._shm_directory)
            if path.is_socket():
                path.unlink()
            listener.bind(str(path))
        except OSError as error:
            listener.close()
            log.warning("unix:%s will send frames without shared memory: %s", server_socket_path, error)
            return
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self._listeners[path] = listener

    def listen_abstract(self) -> None:
        """Listens for the clients of the HOST:PORT addresses, on a socket that has no file."""
        if self._shm_directory:
            address = "\0" + self._abstract_name
            self._abstract_listener = socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
            self._abstract_listener.setblocking(False)

    def offer_abstract_socket(self) -> str | None:
        """Returns its name, or None if a new stream could get no slot."""
        self._accept_connections()  # Other users' connections must not fill the backlog.
        is_available = self._abstract_listener and is_descriptor_available(DescriptorUse.SHARED_MEMORY)
        return self._abstract_name if is_available and self._allocator.can_allocate(self._min_free_bytes) else None

    async def claim_channel(self, request: pb.ReadRequest) -> ControlChannel | None:
        """Returns the connection that began with the request's key, or None. A client writes it before its call."""
        if not (key := request.link_key) or key in self._claimed:
            return None
        if previous := self._claimed.get(request.reused_slots.link_key):
            await previous.slots.stop_writes()
        channel = None
        if connection := self.take_connection(key):
            connection.recv(KEY_BYTES)
            channel = ControlChannel(connection, self._allocator, lambda: self._claimed.pop(key, None))
            self._claimed[key] = channel
            channel.adopt_slots(request.reused_slots.slots, previous)
        if previous:
            previous.close()
        return channel

    def close(self) -> None:
        if self._abstract_listener:
            self._abstract_listener.close()
        for path, listener in self._listeners.items():
            listener.close()
            path.unlink(missing_ok=True)

    def take_connection(self, key: bytes) -> socket.socket | None:
        """Removes and returns the connection that begins with `key`, which it leaves unread."""
        if len(key) != KEY_BYTES:
            return None
        self._accept_connections()
        for connection in self._unclaimed:
            with contextlib.suppress(OSError):
                if hmac.compare_digest(connection.recv(KEY_BYTES, socket.MSG_PEEK), key):
                    self._unclaimed.pop(connection).cancel()
                    return connection
        return None

    def add_connection(self, connection: socket.socket) -> None:
        """Takes ownership of a connection that this process or its supervisor has accepted."""
        connection.setblocking(False)
        # With the caller's context, the timer would keep that stream's task group alive.
        self._unclaimed[connection] = asyncio.get_running_loop().call_later(
            _CLAIM_TIMEOUT_SECONDS, self._close_unclaimed, connection, context=contextvars.Context()
        )

    def _accept_connections(self) -> None:
        for listener in filter(None, [*self._listeners.values(), self._abstract_listener]):
            with contextlib.suppress(OSError):  # The backlog is empty, or no descriptor is free.
                while True:
                    connection, _ = listener.accept()
                    is_allowed = listener is not self._abstract_listener or is_same_user(connection)
                    if not (is_allowed and is_descriptor_available(DescriptorUse.SHARED_MEMORY)):
                        connection.close()  # Its stream will use gRPC.
                        continue
                    self.add_connection(connection)

    def _close_unclaimed(self, connection: socket.socket) -> None:
        del self._unclaimed[connection]
        connection.close()
