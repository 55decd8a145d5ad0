"""Sends frames as the messages of the Read call itself."""

import asyncio
from collections.abc import Awaitable, Callable

from feedline.v1 import service_pb2 as pb
from feedline.v1.transports_pb2 import TRANSPORT_GRPC
from feedline_server.service.state_timer import SENDING, WRITING, StateTimer
from feedline_server.service.transport.base import FrameTransport, get_socket_encoding
from feedline_server.wire.frame_encoder import Frame
from feedline_server.wire.messages import encode_messages

_MAX_WRITES_PER_ITERATION = 4


class WriteThrottle:
    """Limits the writes that start in one iteration of the event loop, so that health checks and commits get served."""

    def __init__(self, count_streams: Callable[[], int]) -> None:
        self._count_streams = count_streams
        self._semaphore = asyncio.Semaphore(_MAX_WRITES_PER_ITERATION)

    async def yield_to_other_calls(self) -> None:
        if self._count_streams() > _MAX_WRITES_PER_ITERATION:
            async with self._semaphore:
                await asyncio.sleep(0)


class GrpcTransport(FrameTransport):
    kind = TRANSPORT_GRPC

    def __init__(
        self,
        request: pb.ReadRequest,
        write_message: Callable[[bytes], Awaitable[None]],
        timer: StateTimer,
        throttle: WriteThrottle,
    ) -> None:
        super().__init__(get_socket_encoding(request))
        self._write_message, self._timer, self._throttle = write_message, timer, throttle

    async def send_response(self, response: pb.ReadResponse) -> None:
        await self._write_message(response.SerializeToString())

    async def send_frame(self, frame: Frame) -> None:
        self._timer.enter_state(SENDING)
        await self._throttle.yield_to_other_calls()
        for message in encode_messages(frame):
            self._timer.enter_state(WRITING)
            await self._write_message(message)
            self._timer.enter_state(SENDING)
            await self._throttle.yield_to_other_calls()
