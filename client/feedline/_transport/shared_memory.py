"""The shared memory transport: the protocol's constants and the client side.

A slot is an anonymous file, so it is freed when the last process unmaps it, and no other process can open it. gRPC
cannot pass its descriptor, so each Read call has a *control channel*: a connection to the server's control socket. The
client first writes a random key there, which its request repeats, and then only slot messages.
"""

import contextlib
import ctypes
import enum
import mmap
import os
import socket
import struct
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

import numpy as np

from feedline._wire.buffers import create_base_view
from feedline._wire.finalizers import finalize_atomically
from feedline.schema import Array
from feedline.v1.service_pb2 import Frame, ReadRequest

IS_SUPPORTED = sys.platform == "linux"
CONTROL_SOCKET_SUFFIX = ".shm"
KEY_BYTES = 16
#: A SlotMessage and a slot number.
SLOT_MESSAGE_STRUCT = struct.Struct("<II")
#: The process, user and group ids of SO_PEERCRED.
_CREDENTIALS_STRUCT = struct.Struct("iII")


class SlotMessage(enum.IntEnum):
    #: The client has received the slot's frame, so the server may send another.
    RECEIVED = 1
    #: The frame is no longer referenced, so the slot may be overwritten.
    RELEASED = 2
    #: A forked process may still reference the frame, so the slot must never be overwritten.
    RETIRED = 3


class SlotMappingError(Exception):
    """A slot could not be mapped. The stream continues in a new call, without shared memory."""


def is_same_user(connection: socket.socket) -> bool:
    """Returns whether the peer of a unix socket runs as this process's user. An abstract socket has no file mode."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS_STRUCT.size)
    return bool(_CREDENTIALS_STRUCT.unpack(credentials)[1] == os.geteuid())


def map_slot(descriptor: int, size: int) -> Array:
    """Maps a slot. The mmap module would keep a descriptor, which a program that retains batches would run out of."""
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
    address = _libc.mmap(None, size, protection, flags, descriptor, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size))


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
        finalize_atomically(self, _libc.munmap, address, size)


class _Lease(NamedTuple):
    slot: int
    #: The fork count when the frame arrived.
    fork_count: int


class ControlChannel:
    """The slots of one Read call. Once it is garbage-collected, only the frames in use stay mapped."""

    def __init__(self, address: str, previous: ControlChannel | None = None) -> None:
        """Connects to a control socket, and takes over the slots of `previous`, whose call must have ended."""
        self.address, key = address, os.urandom(KEY_BYTES)
        #: The fields to add to the call's request.
        self.request_fields = ReadRequest(link_key=key)
        self._slots: dict[int, Array] = {}
        #: The current lease of each slot that may be referenced, and the leases that are no longer referenced.
        self._leases: dict[int, _Lease] = {}
        self._released: deque[_Lease] = deque()
        #: It stays connected until the server has moved its slots, since a disconnect would free them.
        self._previous = previous
        self._socket = socket.socket(socket.AF_UNIX)
        weakref.finalize(self, self._socket.close)
        self._socket.setblocking(False)
        self._socket.connect(address)
        if address.startswith("\0") and not is_same_user(self._socket):
            raise PermissionError("the control socket belongs to another user")
        self._socket.send(key, socket.MSG_NOSIGNAL)
        if previous is not None:
            self._take_over_slots(previous)

    @property
    def has_slots(self) -> bool:
        return bool(self._slots)

    def update_slots(self, frame: Frame) -> None:
        """Unmaps the slots that the server has dropped, and reports on the others. Call it for every frame."""
        self._previous = None
        for slot in frame.dropped_slots:
            self._slots.pop(slot, None)
            self._leases.pop(slot, None)
        messages = self._collect_released_slots()
        self._send_messages([*messages, (SlotMessage.RECEIVED, frame.slot)] if frame.slot else messages)

    def report_released_slots(self) -> None:
        """Unlike the other methods, it may run on the consumer's thread. An interrupt only leaves a slot unused."""
        self._send_messages(self._collect_released_slots())

    def lease_frame(self, frame: Frame, size: int) -> Array:
        """Returns the first `size` bytes of the slot of `frame`. The slot is released when they are unreferenced."""
        if frame.slot not in self._slots:
            self._slots[frame.slot] = self._receive_slot()
        leased = create_base_view(self._slots[frame.slot], size)
        self._leases[frame.slot] = lease = _Lease(frame.slot, _fork_count)
        finalize_atomically(leased, self._released.append, lease)
        return leased

    def _send_messages(self, messages: Sequence[tuple[SlotMessage, int]]) -> None:
        """Never blocks: too few slots can be outstanding to fill the socket's buffer."""
        if messages:
            with contextlib.suppress(OSError):  # The server has disconnected, and writes no more frames.
                self._socket.send(b"".join(starmap(SLOT_MESSAGE_STRUCT.pack, messages)), socket.MSG_NOSIGNAL)

    def _take_over_slots(self, previous: ControlChannel) -> None:
        self._slots, self._leases, self._released = previous._slots, previous._leases, previous._released
        previous._previous = None
        self.request_fields.reused_slots.link_key = previous.request_fields.link_key
        self.request_fields.reused_slots.slots.extend(self._slots)
        messages = [(SlotMessage.RELEASED, slot) for slot in self._slots.keys() - self._leases.keys()]
        self._send_messages(messages + self._collect_released_slots())

    def _collect_released_slots(self) -> list[tuple[SlotMessage, int]]:
        """Ends the leases that are no longer referenced, and returns the messages that report them."""
        messages = []
        with contextlib.suppress(IndexError):
            while lease := self._released.popleft():
                # Otherwise its slot was dropped, and a later call may have reused the number.
                if self._leases.get(lease.slot) is lease:
                    self._leases.pop(lease.slot, None)
                    if is_retired := lease.fork_count != _fork_count:
                        self._slots.pop(lease.slot, None)
                    messages.append((SlotMessage.RETIRED if is_retired else SlotMessage.RELEASED, lease.slot))
        return messages

    def _receive_slot(self) -> Array:
        """Maps the next slot. The server sends a slot's descriptor before the first frame that uses it."""
        try:
            with contextlib.ExitStack() as cleanup:
                (descriptor,) = socket.recv_fds(self._socket, 1, 1)[1]
                cleanup.callback(os.close, descriptor)
                return map_slot(descriptor, os.fstat(descriptor).st_size)
        except (OSError, ValueError) as error:
            raise SlotMappingError from error


def _count_fork() -> None:
    global _fork_count
    _fork_count += 1


_fork_count = 0
if IS_SUPPORTED:
    # Counted after the fork too, for a frame that another thread leases during the fork.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
