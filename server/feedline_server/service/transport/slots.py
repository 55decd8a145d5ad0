"""Allocates slots of shared memory, and writes frames into them. A slot is an unnamed file that holds one frame."""

import asyncio
import itertools
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence

from feedline._transport.shared_memory import map_slot
from feedline._wire.buffers import create_base_view
from feedline._wire.frames import align_size, split_buffers
from feedline_server.common.settings import KIB, Settings
from feedline_server.kernels.placement import offer_buffers
from feedline_server.runtime.usage import Resource, UsageTable
from feedline_server.service.descriptors import DescriptorUse, is_descriptor_available
from feedline_server.streaming.frame_producer import FrameTask
from feedline_server.wire.frame_encoder import Frame

#: A smaller frame is as cheap to send through the socket.
MIN_SHARED_FRAME_BYTES = 64 * KIB
#: A reader that retains more frames than this gets the next ones through the socket.
MAX_SLOTS = 64
#: A slot is reused for a frame that is up to this many times smaller.
_MAX_SIZE_RATIO = 4
#: A stream's frames reach their full size within this many. Until then, adopted slots are kept whatever their size.
_WARM_UP_FRAMES = 16
#: How long, and how often, a new call checks whether the tasks of the client's previous call have finished.
_WRITE_POLL_COUNT, _WRITE_POLL_SECONDS = 100, 0.001
#: How long a task waits for a release before it exceeds `target_bytes`. Creating a large slot takes about as long.
_RELEASE_TIMEOUT_SECONDS = 0.2


class Slot:
    def __init__(self, slot_id: int, directory: str, size: int) -> None:
        self.id = slot_id
        #: It is closed once its descriptor has been sent to the client.
        self.file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        os.posix_fallocate(self.file.fileno(), 0, size)  # Writing to a hole in a full tmpfs would raise SIGBUS.
        self.memory = map_slot(self.file.fileno(), size)


class SlotAllocator:
    """Creates the slots of all streams, within --shm-bytes and the free space of --shm-dir."""

    def __init__(self, settings: Settings, usage: UsageTable | None = None) -> None:
        """With `usage`, the slots of the server's other workers count against --shm-bytes too."""
        self._usage = usage or UsageTable()
        self.settings, self._directory, self._max_bytes = settings, settings.shm_dir, settings.shm_bytes
        self._lock = threading.RLock()  # A slot's finalizer may run on a thread that holds it.
        self.allocated_bytes = 0
        #: The size of the slots being created, which the file system may not count yet.
        self._pending_bytes = 0

    def can_allocate(self, size: int) -> bool:
        try:
            usage = os.statvfs(self._directory)
        except OSError:
            return False
        # A quarter is left to other programs: NCCL and PyTorch's loaders crash if /dev/shm is full.
        free_bytes = (usage.f_bavail - usage.f_blocks // 4) * usage.f_frsize - self._pending_bytes
        total_bytes = self.allocated_bytes + self._usage.sum_other_amounts(Resource.SHARED_MEMORY_BYTES)
        return (size <= free_bytes or not usage.f_blocks) and total_bytes + size <= self._max_bytes

    def allocate_slot(self, slot_id: int, size: int) -> Slot | None:
        """Returns a slot that is charged until it is dropped, or None if there is no memory for it."""
        with self._lock:
            if not self.can_allocate(size):
                return None
            self._add_bytes(allocated=size, pending=size)
        try:
            slot = Slot(slot_id, self._directory, size)
        except OSError:
            self._add_bytes(allocated=-size, pending=-size)
            return None
        self._add_bytes(pending=-size)
        weakref.finalize(slot, self._add_bytes, allocated=-size)
        return slot

    def _add_bytes(self, allocated: int = 0, pending: int = 0) -> None:
        with self._lock:
            self.allocated_bytes += allocated
            self._pending_bytes += pending
            self._usage.publish_amount(Resource.SHARED_MEMORY_BYTES, lambda: self.allocated_bytes)


class SlotPool:
    """One stream's slots. Each is idle, being written by one task, or leased to the client. It is thread-safe."""

    def __init__(self, allocator: SlotAllocator) -> None:
        self._allocator, self._slot_ids = allocator, itertools.count(1)
        #: It is notified when a slot is released, and when the pool stops.
        self._lock = threading.Condition(threading.Lock())
        #: A task waits briefly for a release rather than exceed this total.
        self.target_bytes: float = math.inf
        self._pending_bytes = 0
        self._slots: dict[int, Slot] = {}
        self._idle_slots: list[Slot] = []
        self._dropped_ids: list[int] = []
        #: The buffer sizes of the last frame. If the frame before had the same, they are predicted for the next.
        self._last_sizes: Sequence[int] = ()
        self._predicted_sizes: Sequence[int] = ()
        self._may_write_in_place = True
        #: Whether the last frame only referenced cached arrays. Such a task allocates no buffer to write in place.
        self.has_resident_frames = False
        self._is_closed = self._is_stopped = False
        self._frame_count = 0
        #: The existing slots that each running task has acquired, by its thread.
        self._busy_ids: dict[int, set[int]] = {}
        #: The slots from an earlier call that this call has not written yet.
        self._adopted_ids: set[int] = set()

    def __getitem__(self, slot_id: int) -> Slot:
        return self._slots[slot_id]

    def can_allocate(self, size: int) -> bool:
        return self._allocator.can_allocate(size)

    def write_frame(self, task: FrameTask) -> Frame:
        """Runs `task`, and moves its frame into a slot if one is available.

        The frame then has no buffers, and its header names the slot.
        """
        with self._lock:
            self._frame_count += 1
            if self._adopted_ids and self._frame_count > _WARM_UP_FRAMES:
                self._drop_unfit_adopted_slots()
        try:
            return self._write_frame(task)
        finally:
            with self._lock:
                self._busy_ids.pop(threading.get_ident(), None)

    async def stop_writes(self) -> None:
        """Gives no more slots to tasks, and waits briefly for those that are running."""
        with self._lock:
            self._is_stopped = True
            self._lock.notify_all()
        for _ in range(_WRITE_POLL_COUNT):
            if not self._busy_ids:
                return
            await asyncio.sleep(_WRITE_POLL_SECONDS)

    def adopt_slots(self, slot_ids: Sequence[int], previous: SlotPool | None) -> set[int]:
        """Moves slots from a stopped pool to this new one, and returns their ids. The other ids count as dropped."""
        slot_ids = slot_ids[: 2 * MAX_SLOTS]
        if previous is not None:
            with previous._lock:
                free_ids = (previous._slots.keys() & slot_ids).difference(*previous._busy_ids.values())
                self._slots = {slot_id: previous._slots.pop(slot_id) for slot_id in free_ids}
            self.has_resident_frames, self.target_bytes = previous.has_resident_frames, previous.target_bytes
        self._adopted_ids = set(self._slots)
        self._dropped_ids = [slot_id for slot_id in slot_ids if slot_id not in self._slots]
        self._slot_ids = itertools.count(max(slot_ids, default=0) + 1)
        return set(self._slots)

    def _write_frame(self, task: FrameTask) -> Frame:
        sizes = self._predicted_sizes
        is_in_place = self._may_write_in_place and not self.has_resident_frames
        if is_in_place and max(sizes, default=0) >= MIN_SHARED_FRAME_BYTES and (slot := self._acquire_slot(sizes)):
            frame = self._produce_in_place(task, slot, sizes)
        else:
            frame = task()
            self.has_resident_frames = frame.is_resident
        sizes = sizes if frame.header.slot else frame.buffer_sizes
        self._predicted_sizes, self._last_sizes = sizes if sizes == self._last_sizes else (), sizes
        if not frame.header.slot and (slot := self._acquire_slot(sizes)):
            _move_into_slot(frame, slot)
        return frame

    def release_slot(self, slot_id: int) -> None:
        """Makes a slot available for another frame."""
        with self._lock:
            if not self._is_closed:
                self._idle_slots.append(self._slots[slot_id])
                self._lock.notify()

    def drop_slot(self, slot_id: int) -> None:
        """Removes a slot that must never be written again."""
        with self._lock:
            self._slots.pop(slot_id, None)
            self._adopted_ids.discard(slot_id)
            self._dropped_ids.append(slot_id)

    def pop_dropped_ids(self) -> list[int]:
        with self._lock:
            dropped_ids, self._dropped_ids = self._dropped_ids, []
        return dropped_ids

    def close(self) -> None:
        """Frees the slots now, since a cancelled call's traceback retains the pool until a garbage collection."""
        with self._lock:
            self._is_closed = self._is_stopped = True
            self._slots.clear()
            self._idle_slots.clear()
            self._lock.notify_all()

    def _produce_in_place(self, task: FrameTask, slot: Slot, sizes: Sequence[int]) -> Frame:
        """Offers the slot's memory to the task, so that a large buffer is written there directly and never copied."""
        offered_view = create_base_view(slot.memory, len(slot.memory))
        offered_view_reference = weakref.ref(offered_view)
        with offer_buffers(
            buffer for buffer in split_buffers(offered_view, sizes) if len(buffer) >= MIN_SHARED_FRAME_BYTES
        ):
            del offered_view
            frame = task()
        has_predicted_sizes = frame.buffer_sizes == sizes
        frame.detach_buffers(slot.memory, keep_placed=has_predicted_sizes)
        if offered_view_reference() is not None:  # A cache or a window references the slot, so it must not be reused.
            self._may_write_in_place = False
            frame.detach_buffers(slot.memory, keep_placed=False)
            self.drop_slot(slot.id)
        elif has_predicted_sizes:
            _move_into_slot(frame, slot)
        else:
            self.release_slot(slot.id)
        return frame

    def _acquire_slot(self, buffer_sizes: Sequence[int]) -> Slot | None:
        size = sum(map(align_size, buffer_sizes))
        if size < MIN_SHARED_FRAME_BYTES:
            return None
        with self._lock:
            while not self._is_stopped:
                if slot := self._take_idle_slot(size):
                    return slot
                total_bytes = sum(len(slot.memory) for slot in self._slots.values()) + self._pending_bytes + size
                if total_bytes <= self.target_bytes:
                    break
                has_small_slot = any(len(slot.memory) < size for slot in self._idle_slots)  # It will be dropped.
                if not (has_small_slot or self._lock.wait(_RELEASE_TIMEOUT_SECONDS)):
                    break
            if self._is_stopped or len(self._slots) >= MAX_SLOTS:
                return None
            has_open_file = any(not slot.file.closed for slot in self._slots.values())
            self._pending_bytes += size
        new_slot = None
        if is_descriptor_available(DescriptorUse.PREFETCHED_SLOT if has_open_file else DescriptorUse.SHARED_MEMORY):
            headroom = 0 if buffer_sizes == self._predicted_sizes else size // 8
            new_slot = self._allocator.allocate_slot(next(self._slot_ids), size + headroom)
        with self._lock:
            self._pending_bytes -= size
            if new_slot is not None and not self._is_closed:
                self._slots[new_slot.id] = new_slot
        return new_slot

    def _take_idle_slot(self, size: int) -> Slot | None:
        """If none fits, it may drop one to make room for a new slot. The caller holds the lock."""
        is_warming_up = self._frame_count <= _WARM_UP_FRAMES
        for slot in reversed(self._idle_slots):  # The last one released is the likeliest to be in the CPU's cache.
            if size <= len(slot.memory) and (is_warming_up or len(slot.memory) <= _MAX_SIZE_RATIO * size):
                self._idle_slots.remove(slot)
                self._adopted_ids.discard(slot.id)
                self._busy_ids.setdefault(threading.get_ident(), set()).add(slot.id)
                return slot
        # If frames vary in size, a slot that is too large for this frame will fit a later one.
        smallest = min(self._idle_slots, key=lambda slot: len(slot.memory), default=None)
        if smallest and (len(smallest.memory) < size or len(self._idle_slots) > 2 or len(self._slots) >= MAX_SLOTS):
            self._drop_idle_slot(smallest)
        return None

    def _drop_unfit_adopted_slots(self) -> None:
        """Drops the idle ones that do not suit this stream's frames. The caller holds the lock."""
        size = sum(self._last_sizes)
        for slot in [slot for slot in self._idle_slots if slot.id in self._adopted_ids]:
            self._adopted_ids.remove(slot.id)
            if not size <= len(slot.memory) <= _MAX_SIZE_RATIO * size:
                self._drop_idle_slot(slot)

    def _drop_idle_slot(self, slot: Slot) -> None:
        """The caller holds the lock."""
        self._idle_slots.remove(slot)
        self._adopted_ids.discard(slot.id)
        self._dropped_ids.append(self._slots.pop(slot.id).id)


def _move_into_slot(frame: Frame, slot: Slot) -> None:
    frame.write_into(slot.memory)
    frame.header.slot = slot.id
    frame.buffers.clear()
