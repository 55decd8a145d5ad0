"""The interface between a Read call and the mechanism that delivers its frames."""

from abc import ABC, abstractmethod

from feedline.v1 import service_pb2 as pb
from feedline.v1.transports_pb2 import Transport
from feedline_server.streaming.frame_producer import FrameTask
from feedline_server.wire.frame_encoder import EncodingOptions, Frame

#: Each frame has a fixed cost, so a reader that accepts large messages gets frames of twice --block-bytes.
_COMPACT_FRAME_SCALE = 2


def get_socket_encoding(request: pb.ReadRequest) -> EncodingOptions:
    """Returns the encoding for a transport that copies frames through a socket."""
    return EncodingOptions(request.compact, request.ended_texts, _COMPACT_FRAME_SCALE if request.compact else 1)


class FrameTransport(ABC):
    """Delivers one stream. Every method but `stage_frame` is called on the event loop.

    An implementation records in the stream's `StateTimer` whether it is sending or waiting for the reader.
    """

    #: The transport that the stream reports.
    kind: Transport
    #: Whether sending costs so little that frame production limits the stream. More tasks are then queued.
    has_cheap_sends = False

    def __init__(self, encoding: EncodingOptions) -> None:
        self.encoding = encoding

    @property
    def frame_size_factor(self) -> float:
        """The current multiplier of `encoding.frame_scale`."""
        return 1

    def stage_frame(self, task: FrameTask) -> Frame:
        """Runs `task`, and does the copying that sending its frame needs. Several worker threads call it at once."""
        return task()

    @abstractmethod
    async def send_response(self, response: pb.ReadResponse) -> None:
        """Sends the stream's Opened or End."""

    @abstractmethod
    async def send_frame(self, frame: Frame) -> None:
        """Sends a staged frame that has elements. It waits while the reader's flow-control window is full."""

    def close(self) -> None:  # noqa: B027
        """Releases the transport's resources. Calls of `stage_frame` may still be running."""
