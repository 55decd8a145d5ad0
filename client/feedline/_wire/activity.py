"""A server's report on its streams and its long-running tasks. The fields mirror those of service.proto."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, cast

from feedline._wire.info import Cardinality, SnapshotInfo, cardinality_from_proto
from feedline.v1 import service_pb2 as pb
from feedline.v1 import transports_pb2

type Transport = Literal["grpc", "bulk", "shared_memory"]
type StreamState = Literal["opening", "making", "sending", "held", "ended"]
type BottleneckKind = Literal["server", "transport", "trainer"]

#: A stream is backpressured only while its reader has buffered frames, so this fraction identifies a slow reader.
_BACKPRESSURE_FRACTION = 0.25
#: A state that has lasted this long determines the bottleneck, regardless of the preceding interval.
_STABLE_STATE_SECONDS = 2.0


@dataclass(frozen=True)
class Span:
    """A time interval of a stream that ends now: the seconds spent in each state, and the amounts sent."""

    opening_seconds: float
    #: The time during which no frame was ready.
    making_seconds: float
    sending_seconds: float
    #: The time under backpressure from the reader or the network.
    held_seconds: float
    elements: int
    bytes: int

    @property
    def seconds(self) -> float:
        return self.opening_seconds + self.making_seconds + self.sending_seconds + self.held_seconds


@dataclass(frozen=True)
class NodeCost:
    """The cumulative metrics of one node in one stream."""

    #: Empty if the spec sets no id.
    id: str
    kind: str
    #: Indices into `StreamInfo.nodes`.
    inputs: tuple[int, ...]
    indexed: bool
    rows: int
    #: The estimated in-memory size of the rows.
    bytes: int
    #: Wall time excluding that of the inputs, summed over threads.
    seconds: float
    #: The number of corrupt records, parts or files that were skipped.
    skipped: int


@dataclass(frozen=True)
class StreamInfo:
    """The server's view of one open stream."""

    id: int
    name: str
    version: int
    consumer: str | None
    rank: int
    world_size: int
    peer: str
    transport: Transport
    #: If this is one of several bulk connections of a stream: its index among them. Otherwise None.
    stripe: int | None
    #: The worker that serves it, counted from 1. None if the server is a single process.
    worker: int | None
    #: Whether the last frame was sent in shared memory.
    shared_memory: bool
    epoch: int
    #: The row index after the last frame sent. It is ahead of the position that the reader has consumed.
    row: int
    #: The number of rows in the epoch.
    rows: Cardinality
    rows_per_step: int
    state: StreamState
    state_seconds: float
    total: Span
    #: About the last ten seconds, or the last ten frames if that is longer.
    recent: Span
    last_commit: SnapshotInfo | None
    #: This and the next two fields are empty or 0 unless `nodes=True` was requested.
    nodes: tuple[NodeCost, ...]
    framing_seconds: float
    sharing_seconds: float

    @property
    def progress(self) -> float | None:
        """The fraction of the epoch that has been sent, or None if its length is unknown."""
        if not isinstance(self.rows, int):
            return None
        return min(self.row / self.rows, 1.0) if self.rows else 1.0

    @property
    def limit(self) -> BottleneckKind:
        """The current bottleneck. The server cannot distinguish a slow network from a slow trainer."""
        span = self.recent
        if self.state_seconds >= _STABLE_STATE_SECONDS and self.state != "sending":
            return "trainer" if self.state == "held" else "server"
        if span.held_seconds > max(
            _BACKPRESSURE_FRACTION * (span.seconds - span.opening_seconds), span.sending_seconds
        ):
            return "trainer"
        # With shared memory only headers are sent, which is slow only if the server is CPU-bound.
        return "transport" if span.sending_seconds > span.making_seconds and not self.shared_memory else "server"

    @classmethod
    def from_proto(cls, message: pb.Stream) -> StreamInfo:
        transport = message.transport or (  # A server of an earlier release does not set it.
            transports_pb2.TRANSPORT_SHARED_MEMORY if message.shared_memory else transports_pb2.TRANSPORT_GRPC
        )
        return _copy_fields(
            cls,
            message,
            consumer=message.consumer or None,
            worker=message.worker or None,
            stripe=message.stripe.index if message.HasField("stripe") else None,
            rows=cardinality_from_proto(message.rows),
            state=pb.StreamState.Name(message.state).removeprefix("STREAM_STATE_").lower(),
            transport=transports_pb2.Transport.Name(transport).removeprefix("TRANSPORT_").lower(),
            total=_copy_fields(Span, message.total),
            recent=_copy_fields(Span, message.recent),
            last_commit=SnapshotInfo.from_proto(message.last_commit) if message.HasField("last_commit") else None,
            nodes=tuple(_copy_fields(NodeCost, node, inputs=tuple(node.inputs)) for node in message.nodes),
        )


@dataclass(frozen=True)
class TaskInfo:
    """A long-running task: pinning, an index build, a cache fill, a replay, or a plugin call that has stalled."""

    dataset: str
    what: str
    done: int
    total: int | None
    unit: str
    seconds: float


@dataclass(frozen=True)
class Activity:
    """The result of `Client.activity`."""

    streams: list[StreamInfo]
    tasks: list[TaskInfo]
    #: The server's --threads.
    threads: int

    @classmethod
    def from_proto(cls, message: pb.ListStreamsResponse) -> Activity:
        tasks = [_copy_fields(TaskInfo, task, total=task.total or None) for task in message.tasks]
        return cls([*map(StreamInfo.from_proto, message.streams)], tasks, message.threads)


def _copy_fields[T](dataclass_type: type[T], message: Any, **overrides: Any) -> T:
    """Creates a dataclass from the same-named fields of `message`, except those in `overrides`."""
    return dataclass_type(
        **{field.name: getattr(message, field.name) for field in dataclasses.fields(cast(Any, dataclass_type))}
        | overrides
    )
