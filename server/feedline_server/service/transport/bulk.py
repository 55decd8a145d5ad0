"""Sends frames over a bulk connection, with vectored writes from their source buffers."""

import contextlib
from itertools import chain

import grpc

from feedline._transport.bulk import MessageKind, encode_message
from feedline.v1 import service_pb2 as pb
from feedline.v1.transports_pb2 import TRANSPORT_BULK, BulkStatus
from feedline_server.service.auth import Metadata
from feedline_server.service.state_timer import StateTimer
from feedline_server.service.statuses import RetryableError
from feedline_server.service.transport.base import FrameTransport, get_socket_encoding
from feedline_server.service.transport.bulk_connection import BulkConnection
from feedline_server.wire.frame_encoder import Frame
from feedline_server.wire.messages import iterate_padded_views


class BulkContext:
    """The part of gRPC's servicer context that Read uses, so that both kinds of call run the same handler."""

    def __init__(self, connection: BulkConnection, authorization: str, client_subject: bytes) -> None:
        self.connection, self._authorization, self._client_subject = connection, authorization, client_subject
        #: The id that a supervisor has given the stream, or 0.
        self.stream_id = 0

    def peer(self) -> str:
        return self.connection.peer

    def invocation_metadata(self) -> Metadata:
        return [("authorization", self._authorization)]

    def auth_context(self) -> dict[str, list[bytes]]:
        return {"x509_subject": [self._client_subject]}

    async def abort(self, code: grpc.StatusCode, details: str, trailing_metadata: Metadata = ()) -> None:
        """Sends the status. The service's only trailer marks an error as permanent."""
        status = BulkStatus(code=code.value[0], message=details, permanent=bool(trailing_metadata))
        with contextlib.suppress(RetryableError):
            await self.connection.send_bytes(encode_message(MessageKind.STATUS, status.SerializeToString()))


class BulkTransport(FrameTransport):
    kind = TRANSPORT_BULK

    def __init__(self, request: pb.ReadRequest, connection: BulkConnection, timer: StateTimer) -> None:
        super().__init__(get_socket_encoding(request))
        self._connection, self._timer = connection, timer

    async def send_response(self, response: pb.ReadResponse) -> None:
        await self._connection.send_bytes(_encode_response(response))

    async def send_frame(self, frame: Frame) -> None:
        header = memoryview(_encode_response(pb.ReadResponse(frame=frame.header)))
        await self._connection.send_views(chain([header], iterate_padded_views(frame)), self._timer)


def _encode_response(response: pb.ReadResponse) -> bytes:
    return encode_message(MessageKind.RESPONSE, response.SerializeToString())
