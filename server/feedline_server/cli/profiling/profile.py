"""The measurements of a trial."""

from dataclasses import dataclass
from typing import Literal

from feedline import Client
from feedline._wire.activity import NodeCost, StreamInfo
from feedline._wire.info import DatasetInfo
from feedline.errors import FailedPreconditionError
from feedline_server.cli.number_format import format_duration
from feedline_server.cli.profiling.trial import ProgressCallback, Trial

type BottleneckLocation = Literal["server", "transport", "client"]

#: The server's threads reach this utilization only if it is CPU-bound, which slows its sending as well.
_SATURATION_FRACTION = 0.7
#: A client that is busy, or causes backpressure, for this fraction of the time is the bottleneck.
_BUSY_CLIENT_FRACTION = 0.4
#: Receiving a byte from a socket costs well under this, so more CPU time than this is spent on decoding.
_RECEIVE_SECONDS_PER_BYTE = 1.5e-9


@dataclass(frozen=True)
class Profile:
    info: DatasetInfo
    stream: StreamInfo
    address: str
    thread_count: int
    #: The number of elements read, and the time that took after the stream had opened.
    element_count: int
    seconds: float
    #: Whether the whole epoch was read.
    is_complete: bool
    #: The client's CPU time.
    cpu_seconds: float

    @property
    def nodes(self) -> tuple[NodeCost, ...]:
        return self.stream.nodes

    @property
    def row_count(self) -> int:
        """The number of rows read. The server's count also includes its read-ahead."""
        if not self.info.batch_size:
            return self.element_count
        return min(self.element_count * self.info.batch_size, self.nodes[self.nodes[-1].inputs[0]].rows)

    @property
    def byte_count(self) -> int:
        sent = self.stream.total
        return sent.bytes * self.element_count // max(sent.elements, 1)

    @property
    def work_seconds(self) -> float:
        return sum(node.seconds for node in self.nodes) + self.stream.framing_seconds

    @property
    def bottleneck(self) -> BottleneckLocation:
        """The reader discards its elements, so any backpressure comes from the transport or from decoding."""
        is_starved = 2 * self.stream.total.making_seconds >= self.seconds
        if is_starved or self.work_seconds >= _SATURATION_FRACTION * self.thread_count * self.seconds:
            return "server"
        if self.stream.shared_memory:  # Only headers are sent, which is slow only if the server is CPU-bound.
            return "client" if self.stream.total.held_seconds >= _BUSY_CLIENT_FRACTION * self.seconds else "server"
        is_decoding = self.cpu_seconds > max(
            _BUSY_CLIENT_FRACTION * self.seconds, _RECEIVE_SECONDS_PER_BYTE * self.byte_count
        )
        return "client" if is_decoding else "transport"

    @property
    def transport(self) -> str:
        if self.stream.shared_memory:
            return "shared memory"
        return "a unix socket" if self.address.startswith("unix:") else "TCP"

    def compute_fractions(self) -> tuple[list[float], float]:
        """Returns each node's fraction of the server's work, and that of frame encoding."""
        total_seconds = self.work_seconds or 1.0
        return [node.seconds / total_seconds for node in self.nodes], self.stream.framing_seconds / total_seconds

    def compute_rate(self, amount: int) -> float:
        return amount / self.seconds if self.seconds else 0.0

    def format_node(self, index: int) -> str:
        """Returns the node's name as the server's error messages give it."""
        node = self.nodes[index]
        return f"node {repr(node.id) if node.id else index} ({node.kind})"

    def get_user_id(self, index: int) -> str:
        """Returns the node's id, or "" if it has none or the builder generated it."""
        node = self.nodes[index]
        return "" if node.id == f"{node.kind}_{index}" else node.id

    def compute_phase_fractions(self) -> dict[str, float]:
        """Returns the fraction of the open stream's time that the server spent in each state."""
        total = self.stream.total
        seconds = {"producing frames": total.making_seconds, "sending": total.sending_seconds}
        seconds["waiting for the reader or the network"] = total.held_seconds
        return {name: value / (sum(seconds.values()) or 1.0) for name, value in seconds.items()}

    def format_summary(self) -> str:
        elements = f"{self.element_count:,} element{'s' * (self.element_count != 1)}"
        return (
            f"Read {elements}{', the whole epoch,' * self.is_complete} in {format_duration(self.seconds)} "
            f"over {self.transport}, after {format_duration(self.stream.total.opening_seconds)} to open."
        )


def run_profile(client: Client, trial: Trial, on_progress: ProgressCallback) -> Profile:
    activity = trial.run(on_progress)
    if not (activity.streams and activity.streams[-1].nodes):
        raise FailedPreconditionError(
            f"the server at {client.address} did not report on the stream that it served; "
            "upgrade it, or pass the address of one replica instead of a load balancer"
        )
    measurements = trial.element_count, trial.seconds, trial.is_complete, trial.cpu_seconds
    return Profile(trial.info, activity.streams[-1], client.address, activity.threads, *measurements)
