"""The statistics of one Read call, for ListStreams, the metrics and the log."""

import logging
import threading
from collections import defaultdict
from typing import Any

from feedline._wire.info import cardinality_to_proto
from feedline.v1 import service_pb2 as pb
from feedline.v1.state_pb2 import Snapshot
from feedline.v1.transports_pb2 import TRANSPORT_BULK, Transport
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.logs import log_event
from feedline_server.planner.builder import Plan
from feedline_server.runtime.metrics import FRAMING_LABEL, SHARING_LABEL, NodeMetrics, StreamMetrics
from feedline_server.service import metrics
from feedline_server.service.state_timer import PRODUCING, ZERO_TOTALS, StateTimer
from feedline_server.wire.frame_encoder import Frame

log = logging.getLogger(__name__)

#: A longer name is invalid and will be rejected. It is truncated so that it cannot fill the log.
_MAX_NAME_LENGTH = 201
_LOGGED_FIELDS = ("consumer", "rank", "world_size", "peer", "version", "epoch", "row")


class StreamStats:
    def __init__(self, stream_id: int, request: pb.ReadRequest, peer: str) -> None:
        self.status = pb.Stream(
            id=stream_id,
            name=request.name[:_MAX_NAME_LENGTH],
            consumer=request.consumer[:_MAX_NAME_LENGTH],
            rank=request.rank,
            world_size=request.world_size or 1,
            peer=peer,
            stripe=request.stripe if request.HasField("stripe") else None,
        )
        self.timer = StateTimer()
        self._stream_metrics = StreamMetrics()
        self._last_commit: Snapshot | None = None
        self._plan: Plan | None = None
        self._publish_lock = threading.Lock()
        self._published_state_seconds = ZERO_TOTALS.seconds.copy()
        #: By node kind and field of NodeMetrics.
        self._published_node_values: defaultdict[tuple[str, str], float] = defaultdict(float)

    def record_plan(self, plan: Plan, last_commit: Snapshot | None) -> None:
        """Called on a worker thread, so it must not modify `status`."""
        self._plan = plan
        self.record_commit(last_commit)

    def record_commit(self, commit: Snapshot | None) -> None:
        self._last_commit = commit and strip_opaque_fields(commit)

    def record_open(self, header: pb.Opened, stream_metrics: StreamMetrics) -> None:
        assert self._plan is not None
        status, self._stream_metrics = self.status, stream_metrics
        status.version, status.epoch, status.row = header.version, header.position.epoch, header.position.row
        status.rows_per_step = header.rows_per_step
        if not header.allows_stripes:
            status.ClearField("stripe")
        status.rows.CopyFrom(cardinality_to_proto(self._plan.row_node.cardinality))
        self.timer.enter_state(PRODUCING)
        self._log_event("stream_opened", resumed=header.resumed)

    def record_frame(self, frame: Frame, transport: Transport) -> None:
        status, element_count, nbytes = self.status, frame.element_count, frame.nbytes
        self.timer.record_frame(element_count, nbytes)
        status.row += element_count * status.rows_per_step * (status.stripe.stripe_count or 1)
        status.elements_sent += element_count
        status.bytes_sent += nbytes
        status.transport, status.shared_memory = transport, bool(frame.header.slot)
        metrics.SENT_ELEMENTS.inc(element_count)
        label = "shared_memory" if frame.header.slot else "bulk" if transport == TRANSPORT_BULK else "socket"
        metrics.SENT_BYTES.labels(label).inc(nbytes)

    def record_end(self, status_code: str) -> None:
        self.publish_metrics()
        totals = self.timer.get_totals().to_proto()
        fields = {name: round(getattr(totals, name), 3) for name in totals.DESCRIPTOR.fields_by_name}
        self._log_event("stream_ended", code=status_code, **fields)

    def to_proto(self, with_nodes: bool) -> pb.Stream:
        state, state_seconds = self.timer.get_current_state()
        message = pb.Stream(
            state=state,
            state_seconds=state_seconds,
            total=self.timer.get_totals().to_proto(),
            recent=self.timer.get_recent_totals().to_proto(),
            last_commit=self._last_commit,
        )
        message.MergeFrom(self.status)
        if with_nodes and (plan := self._plan):
            metrics_by_label = defaultdict(NodeMetrics, self._stream_metrics.get_node_metrics())
            message.framing_seconds = metrics_by_label[FRAMING_LABEL].seconds
            message.sharing_seconds = metrics_by_label[SHARING_LABEL].seconds
            for node, spec in zip(plan.nodes, plan.pipeline.nodes, strict=True):
                node_metrics = metrics_by_label[node.label]
                message.nodes.add(
                    id=spec.id,
                    kind=node.kind,
                    inputs=[input_node.index for input_node in (*node.inputs, *node.side_inputs)],
                    indexed=node.is_indexed,
                    rows=node_metrics.rows,
                    bytes=node_metrics.nbytes,
                    seconds=node_metrics.seconds,
                    skipped=node_metrics.skipped,
                )
        return message

    def publish_metrics(self) -> None:
        """Adds what has been measured since the last call to the server's counters. It is thread-safe."""
        kinds_by_label = {node.label: node.kind for node in self._plan.nodes} if self._plan else {}
        kinds_by_label[FRAMING_LABEL] = "framing"
        with self._publish_lock:
            for state, seconds in enumerate(self.timer.get_totals().seconds):
                if (increase := seconds - self._published_state_seconds[state]) > 0:
                    self._published_state_seconds[state] = seconds
                    metrics.STATE_SECONDS[state].inc(increase)
            metrics_by_kind: defaultdict[str, NodeMetrics] = defaultdict(NodeMetrics)
            for label, node_metrics in self._stream_metrics.get_node_metrics().items():
                if label in kinds_by_label:
                    metrics_by_kind[kinds_by_label[label]] += node_metrics
            for kind, node_metrics in metrics_by_kind.items():
                for field, counter in metrics.NODE_COUNTERS.items():
                    if (increase := getattr(node_metrics, field) - self._published_node_values[kind, field]) > 0:
                        self._published_node_values[kind, field] += increase
                        counter.labels(kind).inc(increase)

    def _log_event(self, event: str, **extra_fields: Any) -> None:
        fields = {name: getattr(self.status, name) for name in _LOGGED_FIELDS}
        log_event(log, event, stream=self.status.id, **fields, **extra_fields)


def strip_opaque_fields(snapshot: Snapshot) -> Snapshot:
    """Returns a copy without the position's cursor and samples."""
    stripped = copy_without_fields(snapshot)
    stripped.position.CopyFrom(copy_without_fields(snapshot.position, "cursor", "samples"))
    return stripped
