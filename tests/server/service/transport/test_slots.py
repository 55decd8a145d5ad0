"""Allocating slots, and writing frames into them with tasks that use the offered memory in every possible way."""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

from feedline._transport.shared_memory import IS_SUPPORTED
from feedline._wire.frames import split_buffers
from feedline.v1 import service_pb2 as pb
from feedline_server.common.settings import Settings
from feedline_server.kernels.placement import allocate_bytes
from feedline_server.service.transport.slots import MIN_SHARED_FRAME_BYTES, SlotAllocator, SlotPool
from feedline_server.wire.frame_encoder import Frame

pytestmark = pytest.mark.skipif(not IS_SUPPORTED, reason="shared memory needs Linux")


def make_frame(buffers):
    return Frame(pb.Frame(elements=1, buffers=map(len, buffers)), buffers, 0)


def make_buffer(value, size=MIN_SHARED_FRAME_BYTES):
    buffer = allocate_bytes(size)
    buffer[:] = value
    return buffer


def test_slot_being_created_counts_against_free_space(tmp_path, monkeypatch):
    allocator, concurrent_slots = SlotAllocator(Settings(shm_dir=str(tmp_path))), []
    usage = SimpleNamespace(f_blocks=4, f_bavail=2, f_frsize=MIN_SHARED_FRAME_BYTES)  # One block is not reserved.
    posix_fallocate = os.posix_fallocate

    def allocate_after_another_thread(*arguments):
        monkeypatch.setattr(os, "posix_fallocate", posix_fallocate)
        concurrent_slots.append(allocator.allocate_slot(2, MIN_SHARED_FRAME_BYTES))
        posix_fallocate(*arguments)

    monkeypatch.setattr(os, "statvfs", lambda path: usage)
    monkeypatch.setattr(os, "posix_fallocate", allocate_after_another_thread)
    assert allocator.allocate_slot(1, MIN_SHARED_FRAME_BYTES) is not None
    assert concurrent_slots == [None]
    assert allocator.allocated_bytes == 0


def test_frame_with_predicted_sizes_is_produced_in_its_slot():
    slots, addresses = SlotPool(SlotAllocator(Settings())), []

    def produce_frame():
        buffers = [make_buffer(1, 8), make_buffer(2)]
        addresses.append(buffers[1].ctypes.data)
        return make_frame(buffers)

    for _ in range(3):
        frame = slots.write_frame(produce_frame)
    assert addresses[-1] == slots[frame.header.slot].memory[64:].ctypes.data


@pytest.mark.parametrize("seed", range(40))
def test_no_use_of_offered_memory_corrupts_frame_or_cache(seed):
    generator, allocator = random.Random(seed), SlotAllocator(Settings())
    slots, cache, expected = SlotPool(allocator), [], []

    def produce_frame():
        allocated = [make_buffer(generator.randrange(256)) for _ in range(3)]
        if generator.random() < 0.1:
            cache.append((buffer := generator.choice(allocated), int(buffer[0])))
        buffers = generator.choices(allocated, k=2) if generator.random() < 0.5 else allocated[:2]
        if generator.random() < 0.1:
            buffers[0] = buffers[0][100:]
        expected[:] = [buffer.tobytes() for buffer in buffers]
        return make_frame(buffers)

    for _ in range(30):
        header = slots.write_frame(produce_frame).header
        memory = slots[header.slot].memory
        assert [buffer.tobytes() for buffer in split_buffers(memory, header.buffers)] == expected
        memory[:] = 0  # A client may write to its frames.
        slots.release_slot(header.slot)
        assert all(np.all(buffer == value) for buffer, value in cache)
    assert allocator.allocated_bytes < 10 * MIN_SHARED_FRAME_BYTES
