"""The frame size of the shared-memory transport, with a simulated clock."""

import itertools
import os
import socket
from contextlib import aclosing, closing

import numpy as np
import pytest

import feedline as fl
from feedline._stream.receiver import build_read_request
from feedline._transport.shared_memory import IS_SUPPORTED, SLOT_MESSAGE_STRUCT, SlotMessage
from feedline._wire.frames import decode_frame
from feedline_server.execution.rank_group import RankGroupRegistry
from feedline_server.service.frame_pipeline import produce_frames
from feedline_server.service.state_timer import StateTimer
from feedline_server.service.transport import frame_growth, shared_memory
from feedline_server.service.transport.control_channel import ControlChannel
from feedline_server.service.transport.grpc import GrpcTransport, WriteThrottle
from feedline_server.service.transport.slots import SlotAllocator
from feedline_server.streaming.open_stream import open_stream
from support.in_process import InProcessServer

pytestmark = pytest.mark.skipif(not IS_SUPPORTED, reason="shared memory needs Linux")

ROWS = np.random.default_rng(0).random((64, 8192))
CACHED_ROWS = fl.read_npy("rows.npy").repeat()


@pytest.fixture
def measure_growth(tmp_path, monkeypatch):
    async def discard_message(message):
        pass

    async def measure(dataset, seconds_per_frame, frame_index=280):
        """Returns the size of frame `frame_index` relative to that of frame 30."""
        monkeypatch.setattr(frame_growth, "monotonic", itertools.count(0, seconds_per_frame).__next__)
        np.save(tmp_path / "rows.npy", ROWS)
        local, timer = InProcessServer(tmp_path, block_bytes=64 << 10, threads=2), StateTimer()
        request = build_read_request(local.describe(dataset).name, {})
        server_socket, client_socket = socket.socketpair()
        channel = ControlChannel(server_socket, SlotAllocator(local.settings))
        fallback = GrpcTransport(request, discard_message, timer, WriteThrottle(lambda: 1))
        transport = shared_memory.SharedMemoryTransport(channel, fallback, timer, local.settings.block_bytes)
        producer = open_stream(local.dataset_manager, RankGroupRegistry(), request, transport.encoding).producer
        element_counts, known_slot_ids = [], set()
        with client_socket, closing(channel):
            async with aclosing(produce_frames(producer, transport=transport)) as frames:
                while len(element_counts) <= frame_index:
                    await transport.send_frame(frame := await anext(frames))
                    if (slot_id := frame.header.slot) not in known_slot_ids:
                        known_slot_ids.add(slot_id)
                        os.close(*socket.recv_fds(client_socket, 1, 1)[1])
                    first_element = next(decode_frame(producer.schema, frame.header, channel.slots[slot_id].memory))
                    assert np.array_equal(first_element["value"], ROWS[sum(element_counts) % len(ROWS)])
                    element_counts.append(frame.element_count)
                    client_socket.send(SLOT_MESSAGE_STRUCT.pack(SlotMessage.RELEASED, slot_id))
        return element_counts[frame_index] / element_counts[30]

    return measure


async def test_frame_size_grows_for_fast_consumer(measure_growth):
    assert 2 <= await measure_growth(CACHED_ROWS, seconds_per_frame=0.001) < 3


async def test_frame_size_is_constant_in_short_stream(measure_growth):
    assert await measure_growth(CACHED_ROWS, seconds_per_frame=0.001, frame_index=150) == 1


async def test_frame_size_is_constant_for_slow_consumer(measure_growth):
    assert await measure_growth(CACHED_ROWS, seconds_per_frame=0.1) == 1


async def test_frame_size_is_constant_for_computed_rows(measure_growth):
    assert await measure_growth(CACHED_ROWS.map({"value": "value * 1"}), seconds_per_frame=0.001) == 1
