"""Splitting frames into messages, checked with protobuf's own parser."""

import numpy as np
import pytest

from feedline._wire.frames import align_size, split_buffers
from feedline.v1 import service_pb2 as pb
from feedline_server.wire.frame_encoder import Frame
from feedline_server.wire.messages import encode_messages

MIB = 1 << 20


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("sizes", [[], [0], [127, 1], [768 << 10], [2 * MIB, 0, 5], [3, 5 * MIB + 1, 70_000]], ids=str)
def test_messages_carry_one_header_and_all_padded_buffers(sizes, compact):
    buffers = [np.random.default_rng(size).integers(0, 256, size, np.uint8) for size in sizes]
    frame = Frame(pb.Frame(elements=1, buffers=sizes), buffers, sum(sizes), compact)
    first, *others = messages = [pb.ReadResponse.FromString(message) for message in encode_messages(frame)]
    assert first.frame == frame.header
    assert not any(message.WhichOneof("kind") for message in others)
    assert max(len(message.data) for message in messages) <= (2 * MIB if compact else MIB)
    data = np.frombuffer(b"".join(message.data for message in messages), np.uint8)
    assert len(data) == sum(map(align_size, sizes))
    assert [buffer.tobytes() for buffer in split_buffers(data, sizes)] == [buffer.tobytes() for buffer in buffers]
