"""Measures the time that a stream spends in each state. It is always in exactly one."""

from collections import deque
from time import monotonic
from typing import NamedTuple

from feedline.v1 import service_pb2 as pb

OPENING, PRODUCING = pb.STREAM_STATE_OPENING, pb.STREAM_STATE_MAKING
SENDING, BACKPRESSURED = pb.STREAM_STATE_SENDING, pb.STREAM_STATE_HELD
#: Inside a write. gRPC does not report when flow control blocks one, so its duration selects SENDING or BACKPRESSURED.
WRITING = pb.STREAM_STATE_UNSPECIFIED
#: Sending a message takes under a millisecond, and even the fastest reader blocks a write for a few milliseconds.
BACKPRESSURE_THRESHOLD_SECONDS = 0.008

#: The recent totals span this many checkpoints, which are taken between frames and at least a second apart.
_MAX_CHECKPOINTS, _CHECKPOINT_INTERVAL_SECONDS = 10, 1.0


class StreamTotals(NamedTuple):
    #: Indexed by state.
    seconds: list[float]
    element_count: int
    nbytes: int

    def __sub__(self, other: StreamTotals) -> StreamTotals:
        seconds = [max(later - earlier, 0.0) for later, earlier in zip(self.seconds, other.seconds, strict=True)]
        return StreamTotals(seconds, self.element_count - other.element_count, self.nbytes - other.nbytes)

    def to_proto(self) -> pb.StreamSpan:
        return pb.StreamSpan(
            opening_seconds=self.seconds[OPENING],
            making_seconds=self.seconds[PRODUCING],
            sending_seconds=self.seconds[SENDING],
            held_seconds=self.seconds[BACKPRESSURED],
            elements=self.element_count,
            bytes=self.nbytes,
        )


ZERO_TOTALS = StreamTotals([0.0] * len(pb.StreamState.keys()), 0, 0)


class StateTimer:
    """Only the event loop updates it. Another thread that reads it may miss the time of the latest state."""

    def __init__(self) -> None:
        self._seconds = ZERO_TOTALS.seconds.copy()
        self._element_count = self._nbytes = 0
        self._state, self._state_start_time = OPENING, monotonic()
        self._checkpoints: deque[StreamTotals] = deque(maxlen=_MAX_CHECKPOINTS)
        self._checkpoint_time = self._state_start_time

    def enter_state(self, state: pb.StreamState) -> None:
        now = monotonic()
        previous_state, seconds = self._state, now - self._state_start_time
        self._state_start_time, self._state = now, state
        self._seconds[previous_state or _classify_write(seconds)] += seconds

    def record_frame(self, element_count: int, nbytes: int) -> None:
        """Counts a frame and enters PRODUCING. Call it after the frame's last message."""
        self.enter_state(PRODUCING)
        self._element_count += element_count
        self._nbytes += nbytes
        if self._state_start_time >= self._checkpoint_time + _CHECKPOINT_INTERVAL_SECONDS:
            self._checkpoint_time = self._state_start_time
            self._checkpoints.append(self.get_totals())

    def get_current_state(self) -> tuple[pb.StreamState, float]:
        """Returns the state, and the seconds since it was entered."""
        state, seconds = self._state, monotonic() - self._state_start_time
        return state or _classify_write(seconds), seconds

    def get_totals(self) -> StreamTotals:
        seconds = self._seconds.copy()
        state, state_seconds = self.get_current_state()
        seconds[state] += state_seconds
        return StreamTotals(seconds, self._element_count, self._nbytes)

    def get_recent_totals(self) -> StreamTotals:
        """Excludes the stream's start as soon as possible, since the buffers of even a slow reader fill quickly."""
        return self.get_totals() - (self._checkpoints[0] if len(self._checkpoints) > 1 else ZERO_TOTALS)


def _classify_write(seconds: float) -> pb.StreamState:
    return SENDING if seconds < BACKPRESSURE_THRESHOLD_SECONDS else BACKPRESSURED
