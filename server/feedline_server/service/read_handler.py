"""Serves Read calls, and tracks those in progress."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from feedline.errors import NotFoundError, ResourceExhaustedError
from feedline.v1 import service_pb2 as pb
from feedline.v1.state_pb2 import Snapshot
from feedline_server.common.digest import copy_without_fields
from feedline_server.execution.rank_group import RankGroupRegistry
from feedline_server.runtime.usage import Resource
from feedline_server.service import metrics
from feedline_server.service.auth import Role, TokenAuthenticator
from feedline_server.service.descriptors import check_descriptors_for_new_stream
from feedline_server.service.frame_pipeline import produce_frames
from feedline_server.service.lease_keeper import LeaseHolder, LeaseKeeper
from feedline_server.service.state_timer import WRITING, StateTimer
from feedline_server.service.statuses import RetryableError, get_status_code
from feedline_server.service.stream_stats import StreamStats
from feedline_server.service.transport.base import FrameTransport
from feedline_server.service.transport.bulk import BulkContext, BulkTransport
from feedline_server.service.transport.control_channel import ControlChannelListener
from feedline_server.service.transport.grpc import GrpcTransport, WriteThrottle
from feedline_server.service.transport.shared_memory import SharedMemoryTransport
from feedline_server.store.snapshots import check_name
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.open_stream import open_stream

_TOKEN_CHECK_INTERVAL_SECONDS = 1.0
#: The number of ended streams that can still be found by their tags.
_MAX_ENDED_STREAMS = 64
#: Each stripe counts as a stream, so stripes are allowed only up to this fraction of --max-streams.
_MAX_STRIPING_LOAD = 1 / 16
_NODE_FIELDS = ("nodes", "framing_seconds", "sharing_seconds")


@dataclass(eq=False)
class _ActiveStream:
    stats: StreamStats
    tag: str
    #: If set, it is raised before the next frame is sent.
    abort_error: Exception | None = None
    #: Whether every element has been sent. A client that disconnects on reading End may cancel that write.
    is_complete: bool = False
    token_check_time: float = field(default_factory=time.monotonic)


@contextmanager
def retry_if_reconnecting(request: pb.ReadRequest) -> Iterator[None]:
    """A stream that comes from another replica retries at a limit, so that its training loop does not fail."""
    try:
        yield
    except ResourceExhaustedError as error:
        raise (RetryableError(error) if request.HasField("reconnect") else error) from None


class ReadHandler:
    def __init__(
        self,
        dataset_manager: DatasetManager,
        authenticator: TokenAuthenticator,
        control_channels: ControlChannelListener,
        lease_keeper: LeaseKeeper,
    ) -> None:
        self._dataset_manager, self._environment = dataset_manager, dataset_manager.environment
        self._authenticator, self._control_channels, self._lease_keeper = authenticator, control_channels, lease_keeper
        self._rank_groups = RankGroupRegistry()
        self._stream_ids = itertools.count(1)
        #: An ordered set.
        self._active_streams: dict[_ActiveStream, None] = {}
        self._ended_streams: deque[tuple[str, pb.Stream]] = deque(maxlen=_MAX_ENDED_STREAMS)
        self._write_throttle = WriteThrottle(self._active_streams.__len__)
        metrics.OPEN_STREAMS.set_function(self._active_streams.__len__)
        metrics.scrape_hooks.append(self._publish_metrics)

    async def serve_stream(self, request: pb.ReadRequest, context: Any) -> None:
        self._check_capacity(request)
        if request.tag:
            check_name("tag", request.tag)
        stream_id = getattr(context, "stream_id", 0) or next(self._stream_ids)  # A supervisor numbers all streams.
        stream = _ActiveStream(StreamStats(stream_id, request, context.peer()), request.tag)
        self._active_streams[stream] = None
        self._publish_stream_count()
        try:
            with (
                closing(await self._create_transport(request, context, stream.stats.timer)) as transport,
                self._lease_keeper.hold_lease(request.name) as lease_holder,
            ):
                await self._send_stream(stream, request, context, transport, lease_holder)
        except BaseException as error:
            self._remove_stream(stream, None if stream.is_complete else error)
            raise
        self._remove_stream(stream, None)

    def list_streams(self, tag: str, with_nodes: bool) -> list[pb.Stream]:
        """Returns the streams with `tag`, including ended ones. Without a tag, it returns all active streams."""
        ended = [
            message if with_nodes else copy_without_fields(message, *_NODE_FIELDS)
            for stream_tag, message in self._ended_streams
            if stream_tag == tag
        ]
        return ended + [stream.stats.to_proto(with_nodes) for stream in self._active_streams if tag in ("", stream.tag)]

    def describe_open_streams(self, dataset_name: str) -> list[str]:
        """Describes, for an error message, the dataset's streams that have more to send."""
        statuses = [
            stream.stats.status for stream in self._active_streams if not (stream.is_complete or stream.abort_error)
        ]
        return [
            f"stream {status.id} from {status.peer}" + (f" as consumer {status.consumer!r}" if status.consumer else "")
            for status in statuses
            if status.name == dataset_name
        ]

    def record_commit(self, dataset_name: str, snapshot: Snapshot) -> None:
        for stream in self._active_streams:
            if stream.stats.status.consumer == snapshot.consumer and stream.stats.status.name == dataset_name:
                stream.stats.record_commit(snapshot)

    def abort_streams(self, error: Exception, dataset_name: str | None = None) -> None:
        """Makes the streams of one dataset, or of all, fail with `error` before their next frame."""
        for stream in self._active_streams:
            if dataset_name in (None, stream.stats.status.name):
                stream.abort_error = error

    def abort_deleted_dataset(self, dataset_name: str) -> None:
        self.abort_streams(NotFoundError(f"dataset {dataset_name!r} was deleted"), dataset_name)

    def _count_streams(self) -> int:
        return len(self._active_streams) + self._environment.usage.sum_other_amounts(Resource.STREAMS)

    def _check_capacity(self, request: pb.ReadRequest) -> None:
        with retry_if_reconnecting(request):
            stream_count = self._count_streams() + 1
            self._environment.settings.enforce_limit("max_streams", stream_count, "the number of open streams would be")
            check_descriptors_for_new_stream()

    def _publish_stream_count(self) -> None:
        self._environment.usage.publish_amount(Resource.STREAMS, self._active_streams.__len__)

    async def _create_transport(self, request: pb.ReadRequest, context: Any, timer: StateTimer) -> FrameTransport:
        if isinstance(context, BulkContext):
            return BulkTransport(request, context.connection, timer)
        transport = GrpcTransport(request, context.write, timer, self._write_throttle)
        if channel := await self._control_channels.claim_channel(request):
            return SharedMemoryTransport(channel, transport, timer, self._environment.settings.block_bytes)
        return transport

    async def _send_stream(
        self,
        stream: _ActiveStream,
        request: pb.ReadRequest,
        context: Any,
        transport: FrameTransport,
        lease_holder: LeaseHolder,
    ) -> None:
        stats, credential = stream.stats, self._authenticator.get_credential(context)
        stats.status.transport = transport.kind
        may_stripe = self._count_streams() <= _MAX_STRIPING_LOAD * self._environment.settings.max_streams
        arguments = self._dataset_manager, self._rank_groups, request, transport.encoding, stats.record_plan, credential
        planning_pool = self._environment.scheduler.planning
        header, producer = await asyncio.wrap_future(planning_pool.submit(open_stream, *arguments, may_stripe))
        await lease_holder.wait_until_acquired()
        stats.record_open(header, producer.metrics)
        await transport.send_response(pb.ReadResponse(opened=header))
        async with aclosing(produce_frames(producer, transport=transport)) as frames:
            async for frame in frames:
                self._raise_if_aborted(stream, context)
                if frame.element_count:
                    await transport.send_frame(frame)
                    stats.record_frame(frame, transport.kind)
        stream.is_complete = True
        stats.timer.enter_state(WRITING)
        await transport.send_response(pb.ReadResponse(end=producer.get_end()))

    def _raise_if_aborted(self, stream: _ActiveStream, context: Any) -> None:
        if stream.abort_error is not None:
            raise stream.abort_error
        if time.monotonic() > stream.token_check_time + _TOKEN_CHECK_INTERVAL_SECONDS:
            stream.token_check_time = time.monotonic()
            if self._authenticator.get_role(context.invocation_metadata()) is Role.NONE:
                raise RetryableError("the stream's token has been revoked")  # The client may have a newer one.

    def _remove_stream(self, stream: _ActiveStream, error: BaseException | None) -> None:
        del self._active_streams[stream]
        self._publish_stream_count()
        stream.stats.record_end(get_status_code(error).name)
        if stream.tag:
            message = stream.stats.to_proto(with_nodes=True)
            message.state, message.state_seconds = pb.STREAM_STATE_ENDED, 0
            self._ended_streams.append((stream.tag, message))

    def _publish_metrics(self) -> None:
        for stream in self._active_streams.copy():
            stream.stats.publish_metrics()
