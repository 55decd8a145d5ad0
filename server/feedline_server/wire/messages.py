"""Splits frames into serialized ReadResponse messages."""

from collections.abc import Iterator

from feedline._wire.frames import ALIGNMENT, align_size
from feedline.v1 import service_pb2 as pb
from feedline_server.columnar.lazy_buffer import LazyBuffer
from feedline_server.common.settings import KIB, MIB
from feedline_server.wire.frame_encoder import Frame

#: The maximum data in a message. Each message wakes several threads at both ends, but a larger one would not fit the
#: CPU's cache.
_MAX_DATA_BYTES, _MAX_COMPACT_DATA_BYTES = 768 * KIB, 2 * MIB
_DATA_FIELD_TAG = b"\x0a"
_PADDING = memoryview(bytes(ALIGNMENT))


def encode_messages(frame: Frame) -> Iterator[bytes]:
    """Yields messages of about equal size. They are serialized without protobuf, which would copy the data twice."""
    header = pb.ReadResponse(frame=frame.header).SerializeToString()
    if frame.header.slot:
        yield header
        return
    remaining_bytes = sum(map(align_size, frame.buffer_sizes))
    message_count = remaining_bytes // (_MAX_COMPACT_DATA_BYTES if frame.compact else _MAX_DATA_BYTES) + 1
    free_bytes = message_bytes = -(-remaining_bytes // message_count)
    pending_views: list[memoryview] = []
    for view in iterate_padded_views(frame):
        while len(view) >= free_bytes and remaining_bytes > message_bytes:
            yield b"".join([_encode_data_prefix(message_bytes), *pending_views, view[:free_bytes], header])
            view, remaining_bytes = view[free_bytes:], remaining_bytes - message_bytes
            pending_views, free_bytes, header = [], message_bytes, b""
        pending_views.append(view)
        free_bytes -= len(view)
    yield b"".join([_encode_data_prefix(remaining_bytes), *pending_views, header])


def iterate_padded_views(frame: Frame) -> Iterator[memoryview]:
    """Yields the frame's bytes in order, without copying them if possible. A view may be empty."""
    for buffer in frame.buffers:
        yield from buffer.get_views() if isinstance(buffer, LazyBuffer) else [buffer.data]
        yield _PADDING[: -buffer.nbytes % ALIGNMENT]


def _encode_data_prefix(size: int) -> bytes:
    """Returns the tag and the varint length of ReadResponse.data."""
    prefix = bytearray(_DATA_FIELD_TAG)
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)
