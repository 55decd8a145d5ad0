"""Sends frames in slots of shared memory, to a client on the same host."""

import math

from feedline.v1 import service_pb2 as pb
from feedline.v1.transports_pb2 import TRANSPORT_SHARED_MEMORY
from feedline_server.service.state_timer import BACKPRESSURED, StateTimer
from feedline_server.service.transport.base import FrameTransport
from feedline_server.service.transport.control_channel import ControlChannel
from feedline_server.service.transport.frame_growth import FRAME_SCALE
from feedline_server.service.transport.slots import MIN_SHARED_FRAME_BYTES
from feedline_server.streaming.frame_producer import FrameTask
from feedline_server.wire.frame_encoder import Frame

#: The free shared memory that frames of FRAME_SCALE require, in multiples of --block-bytes.
_MIN_FREE_BLOCKS = 256


class SharedMemoryTransport(FrameTransport):
    """Frame headers go through `fallback`, and so does any frame for which no slot is available."""

    kind, has_cheap_sends = TRANSPORT_SHARED_MEMORY, True

    def __init__(self, channel: ControlChannel, fallback: FrameTransport, timer: StateTimer, block_bytes: int) -> None:
        self._channel, self._fallback, self._timer = channel, fallback, timer
        self._has_ample_memory = channel.slots.can_allocate(_MIN_FREE_BLOCKS * block_bytes)
        frame_scale = FRAME_SCALE if self._has_ample_memory else 1
        super().__init__(fallback.encoding._replace(compact=False, frame_scale=frame_scale))

    @property
    def frame_size_factor(self) -> float:
        return self._channel.growth.size_factor if self._may_grow_frames else 1

    @property
    def _may_grow_frames(self) -> bool:
        """Only frames of resident rows grow, since they need no memory besides their slots."""
        return self._has_ample_memory and self._channel.slots.has_resident_frames

    def stage_frame(self, task: FrameTask) -> Frame:
        return self._channel.slots.write_frame(task)

    async def send_response(self, response: pb.ReadResponse) -> None:
        await self._fallback.send_response(response)

    async def send_frame(self, frame: Frame) -> None:
        if frame.header.slot:
            self._timer.enter_state(BACKPRESSURED)
            await self._channel.lease_slot(frame.header)
            if self._may_grow_frames:
                self._channel.growth.record_frame()
            target_bytes = self._channel.growth.target_slot_bytes if self._may_grow_frames else math.inf
            self._channel.slots.target_bytes = target_bytes
            self.kind = TRANSPORT_SHARED_MEMORY
        elif frame.nbytes >= MIN_SHARED_FRAME_BYTES:
            self.kind = self._fallback.kind
        frame.header.dropped_slots.extend(self._channel.slots.pop_dropped_ids())
        await self._fallback.send_frame(frame)

    def close(self) -> None:
        self._channel.end_call()
        self._fallback.close()
