"""Per-node metrics of a stream. Every `Cursor.take` is measured here, so operators need no instrumentation."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Token
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from feedline_server.columnar.block import Block
from feedline_server.runtime.task_context import TaskContext, current_context, get_context

#: Labels for time that belongs to no node: encoding frames, and waiting while another rank advances a shared scan.
FRAMING_LABEL, SHARING_LABEL = "framing", "sharing"
#: `Block.nbytes` visits every column, so after the first tasks only one task in this many samples block sizes.
_SIZE_SAMPLING_INTERVAL = 16


@dataclass(slots=True)
class NodeMetrics:
    #: The number of rows that the node returned.
    rows: int = 0
    #: Wall time without that of the node's inputs, summed over threads. It includes waiting for I/O and for workers.
    seconds: float = 0.0
    sampled_rows: int = 0
    sampled_bytes: int = 0
    #: The number of corrupt records, parts or files that the node skipped.
    skipped: int = 0

    @property
    def nbytes(self) -> int:
        """The size of the returned rows, extrapolated from the sampled ones."""
        return self.sampled_bytes * self.rows // max(self.sampled_rows, 1)

    def __add__(self, other: NodeMetrics) -> NodeMetrics:
        return NodeMetrics(
            self.rows + other.rows,
            self.seconds + other.seconds,
            self.sampled_rows + other.sampled_rows,
            self.sampled_bytes + other.sampled_bytes,
            self.skipped + other.skipped,
        )


class TaskTimer:
    """Accumulates metrics for one task at a time, so it needs no lock and nothing is merged when the task ends."""

    __slots__ = ("_task_count", "_token", "label", "nodes", "samples_sizes", "start_time", "stream_metrics")

    def __init__(self, stream_metrics: StreamMetrics) -> None:
        self.stream_metrics = stream_metrics
        self.nodes: defaultdict[str, NodeMetrics] = defaultdict(NodeMetrics)
        #: The label that has been charged since `start_time`. None while the timer is paused or idle.
        self.label: str | None = None
        self.start_time, self.samples_sizes, self._task_count = 0.0, True, 0
        self._token: Token[TaskContext]

    def __enter__(self) -> None:
        self._task_count = count = self._task_count + 1
        self.samples_sizes = count % _SIZE_SAMPLING_INTERVAL == 0 or count & (count - 1) == 0
        group, deadline, _, running_task = get_context()
        self._token = current_context.set(TaskContext(group, deadline, self, running_task))

    def __exit__(self, *_: object) -> None:
        self.switch_label(None)
        current_context.reset(self._token)
        del self._token
        self.stream_metrics.idle_timers.append(self)

    def switch_label(self, label: str | None) -> str | None:
        """Charges `label` from now on, and returns the previous label."""
        previous_label, start_time, self.start_time = self.label, self.start_time, perf_counter()
        if previous_label is not None:
            self.nodes[previous_label].seconds += self.start_time - start_time
        self.label = label
        return previous_label


class StreamMetrics:
    def __init__(self) -> None:
        self._timers: list[TaskTimer] = []
        self.idle_timers: list[TaskTimer] = []

    def get_node_metrics(self) -> dict[str, NodeMetrics]:
        """Returns the metrics by label, running tasks included. A node that has not run yet is absent."""
        totals: defaultdict[str, NodeMetrics] = defaultdict(NodeMetrics)
        for timer in self._timers.copy():
            for label, node_metrics in timer.nodes.copy().items():
                totals[label] += node_metrics
            if (running_label := timer.label) is not None:
                start_time = timer.start_time
                totals[running_label].seconds += perf_counter() - start_time
        return dict(totals)

    def measure_task(self, label: str | None = FRAMING_LABEL) -> TaskTimer:
        """Returns a context manager that measures this thread, and charges `label` for the time outside nodes."""
        try:
            timer = self.idle_timers.pop()
        except IndexError:
            self._timers.append(timer := TaskTimer(self))
        timer.switch_label(label)
        return timer


def measure_call(label: str, function: Callable[..., Block], *arguments: Any) -> Block:
    """Charges `function(*arguments)` to a node. If a node's cursors are nested, only the outermost counts rows."""
    timer: TaskTimer | None = get_context().timer
    if timer is None or (outer_label := timer.label) == label or outer_label is None:
        return function(*arguments)
    # `switch_label` is inlined twice: the calls would be half of the cost of measuring.
    node_metrics, start_time = timer.nodes[label], timer.start_time
    timer.start_time = now = perf_counter()
    timer.nodes[outer_label].seconds += now - start_time
    timer.label = label
    try:
        block = function(*arguments)
        node_metrics.rows += block.row_count
        if timer.samples_sizes or not node_metrics.sampled_rows:
            node_metrics.sampled_rows += block.row_count
            node_metrics.sampled_bytes += block.nbytes
        return block
    finally:
        start_time = timer.start_time
        timer.start_time = now = perf_counter()
        node_metrics.seconds += now - start_time
        timer.label = outer_label


@contextmanager
def charge_time_to(label: str | None) -> Iterator[None]:
    """Charges the enclosed time to `label`. None pauses the timer, for time that another task is charged for."""
    timer: TaskTimer | None = get_context().timer
    outer_label = timer.switch_label(label) if timer else None
    try:
        yield
    finally:
        if timer:
            timer.switch_label(outer_label)


def get_current_label() -> str | None:
    """Returns the label that this thread is charging, or None if it is not measured."""
    timer: TaskTimer | None = get_context().timer
    return timer.label if timer else None


def record_skipped(count: int) -> None:
    """Adds `count` corrupt records, parts or files to the metrics of the running node."""
    if count and (label := get_current_label()) is not None:
        get_context().timer.nodes[label].skipped += count
