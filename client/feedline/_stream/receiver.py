"""The receiving side of a stream, without gRPC: it assembles messages into whole frames.

It tracks the position up to which frames have been *received*, which is where a broken connection resumes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np

from feedline._transport.calls import build_message
from feedline._transport.shared_memory import ControlChannel
from feedline._wire.buffers import BufferPool
from feedline._wire.frames import align_size, decode_frame
from feedline._wire.state import state_to_position
from feedline._wire.values import Element
from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline.schema import Array, Schema, schema_from_proto
from feedline.v1 import service_pb2 as pb

type Tail = Literal["pad", "drop", "uneven"]

_TAILS = {None: pb.TAIL_UNSPECIFIED, "pad": pb.TAIL_PAD, "drop": pb.TAIL_DROP, "uneven": pb.TAIL_UNEVEN}
_DATA_TAG = 0x0A


class StreamOptions(TypedDict, total=False):
    """The keyword arguments of `client.stream`."""

    #: A `state_dict()` to resume from. It overrides the consumer's commits.
    state: Mapping[str, Any] | None
    #: The name to commit under. Without `state` or `start`, the stream resumes at its last commit.
    consumer: str | None
    #: Resumes at the consumer's commit with this label instead.
    label: str | None
    #: The index of the first element in the global order.
    start: int | None
    #: The number of elements of the global order to skip after the start position.
    skip: int | None
    #: The epoch to read (default: the position's, or 0). A later epoch starts at its first element.
    epoch: int | None
    #: An earlier version of a replaced dataset.
    version: int | None
    #: Whether to migrate a state or a commit of another version to this one, as `migrate_state` does.
    migrate: bool
    rank: int
    world_size: int
    #: The policy for a last step that is incomplete for some rank.
    tail: Tail | None
    #: The number of rows in a step, over all ranks. Divided by `world_size`, it replaces the size of the final batch.
    global_batch_size: int | None


class DecodedFrame(NamedTuple):
    """A frame's elements, with either one `cursor` for all of them or `cursors` with one for each."""

    elements: Iterator[Element]
    cursor: bytes
    cursors: Sequence[bytes]
    #: The header and the bytes that the elements are decoded from.
    frame: pb.Frame
    data: Array
    #: The row of the position before the first element.
    first_row: int


type StreamEvent = pb.Opened | DecodedFrame | pb.End


def build_read_request(name: str, options: StreamOptions) -> pb.ReadRequest:
    if unknown := set(options) - set(StreamOptions.__annotations__):
        raise TypeError(f"stream() got an unexpected keyword argument {min(unknown)!r}")
    fields: dict[str, Any] = dict(options)
    state, tail = fields.pop("state", None), fields.pop("tail", None)
    if tail not in _TAILS:
        raise InvalidArgumentError(f"tail={tail!r} is not allowed; choose 'pad', 'drop' or 'uneven'")
    if fields.get("world_size") == 0:
        raise InvalidArgumentError("world_size=0 is not allowed; it must be at least 1")
    if state is not None:
        if fields.pop("start", None) is not None:
            raise InvalidArgumentError("state= and start= both set the start position; pass only one of them")
        fields["position"] = state_to_position(state)
    return build_message(pb.ReadRequest, name=name, tail=_TAILS[tail], compact=True, ended_texts=True, **fields)


class Receiver:
    def __init__(self, request: pb.ReadRequest) -> None:
        #: If it is set before `prepare_request`, that call's frames use shared memory if possible.
        self.control_channel: ControlChannel | None = None
        #: Whether the server of the last call would accept a stripe.
        self.allows_stripes = False
        self._request = pb.ReadRequest()
        self._request.CopyFrom(request)
        self._pool = BufferPool()
        self._schema: Schema = {}
        self._rows_per_step = 0
        self._frame = pb.Frame()
        self._buffer: Array = np.empty(0, np.uint8)
        self._received_bytes = 0

    def prepare_request(self) -> bytes:
        """Returns the request that opens the stream or resumes it after the last whole frame. Use once per RPC."""
        # Concatenating serialized messages merges their fields.
        channel_fields = self.control_channel.request_fields.SerializeToString() if self.control_channel else b""
        return self._request.SerializeToString() + channel_fields

    def receive_response(self, response: pb.ReadResponse, data: Array) -> StreamEvent | None:
        """Returns the event of a message whose frame, if it has one, has arrived whole in `data`."""
        if response.HasField("opened"):
            return self._handle_opened(response.opened)
        if response.HasField("end"):
            return response.end
        self._frame, self._buffer = response.frame, data
        return self._finish_frame()

    def receive_message(self, serialized: bytes) -> StreamEvent | None:
        """Returns the event that a gRPC message completes, if any. After a SlotMappingError, start a new call."""
        data, other_fields = _split_data(serialized)
        if other_fields:
            response = pb.ReadResponse.FromString(other_fields)
            if not response.HasField("frame"):
                return self.receive_response(response, self._buffer)
            self._frame = response.frame
            if self.control_channel is not None:
                self.control_channel.update_slots(self._frame)
            size = sum(map(align_size, self._frame.buffers))
            if self._frame.slot:
                assert self.control_channel is not None
                self._buffer = self.control_channel.lease_frame(self._frame, size)
                return self._finish_frame()
            self._buffer, self._received_bytes = self._pool.allocate(size), 0
        start, self._received_bytes = self._received_bytes, self._received_bytes + len(data)
        self._buffer[start : self._received_bytes] = np.frombuffer(data, np.uint8)
        return self._finish_frame() if self._received_bytes == len(self._buffer) else None

    def _handle_opened(self, opened: pb.Opened) -> pb.Opened | None:
        request, self.allows_stripes = self._request, opened.allows_stripes
        if request.HasField("global_batch_size") and not opened.has_global_batches:
            raise FailedPreconditionError("the server has ignored global_batch_size; upgrade it")
        if request.skip and not opened.has_skip:
            raise FailedPreconditionError("the server has ignored skip; upgrade it")
        if request.HasField("reconnect"):
            return None
        self._schema = schema_from_proto(opened.columns)
        self._rows_per_step = opened.rows_per_step
        request.position.CopyFrom(opened.position)
        request.ClearField("skip")  # The position includes it.
        request.reconnect.CopyFrom(pb.ReadRequest.Reconnect(ticket=opened.ticket, batch_size=opened.batch_size))
        return opened

    def _finish_frame(self) -> DecodedFrame:
        frame, buffer, self._buffer = self._frame, self._buffer, np.empty(0, np.uint8)
        first_row = self._request.position.row
        self._request.position.row += frame.elements * self._rows_per_step
        self._request.position.cursor = frame.cursor
        elements = decode_frame(self._schema, frame, buffer, self._pool.allocate)
        return DecodedFrame(elements, frame.cursor, frame.cursors, frame, buffer, first_row)


def _split_data(serialized: bytes) -> tuple[memoryview, bytes]:
    """Splits a serialized ReadResponse into `data` and its other fields. Protobuf would copy the data twice."""
    size = start = 0
    if serialized[0] == _DATA_TAG:
        for start, byte in enumerate(serialized[1:6], 2):
            size |= (byte & 0x7F) << 7 * (start - 2)
            if byte < 0x80:
                break
    return memoryview(serialized)[start : start + size], serialized[start + size :]
