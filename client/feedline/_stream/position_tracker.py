"""The consumer side of a stream, without I/O. The position counts the elements that were *returned* to the caller.

A read can be interrupted at any bytecode, by an exception from a signal handler. Two rules make that harmless:

- Accepting an event is idempotent, and the event stays with its producer until it has been accepted.
- `__next__` restores the position if it does not return, and discards the iterator over the frame, which may have
  advanced. The next read decodes the rest of the frame again.
"""

import copy
import sys
from collections import deque
from collections.abc import Iterator, Mapping

from feedline._stream.receiver import DecodedFrame, StreamEvent
from feedline._transport import calls
from feedline._wire.frames import decode_frame
from feedline._wire.info import SnapshotInfo
from feedline._wire.state import State, StateWriter, position_to_state
from feedline._wire.values import Element
from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline.schema import Schema, schema_from_proto
from feedline.v1 import service_pb2 as pb

#: The number of recent elements that `state_dict(after=...)` accepts.
MAX_LOOKBACK_ELEMENTS = 1024
NO_ELEMENTS: Iterator[Element] = iter(())
_UNREFERENCED_REFCOUNT = next(sys.getrefcount(entry[0]) for entry in [(object(),)])


class PositionTracker:
    """The base class of Stream and AsyncStream."""

    def __init__(self, request: pb.ReadRequest) -> None:
        self._request = request
        self._opened: pb.Opened | None = None
        self._writer: StateWriter | None = None
        self._row = self._rows_per_step = self._commit_count = 0
        self._elements = NO_ELEMENTS
        self._current_frame: DecodedFrame | None = None
        self._has_large_elements = False
        self._recent_elements: deque[tuple[Element, int, StateWriter | None]] = deque(maxlen=MAX_LOOKBACK_ELEMENTS)
        self._cursors: Iterator[bytes] | None = None
        self._skipped_rows: dict[int, int] = {}
        self._has_ended = False
        self._failure: BaseException | None = None
        if request.HasField("position") and request.epoch <= request.position.epoch and not request.skip:
            self._row, self._writer = request.position.row, StateWriter(request.position)

    @property
    def resumed_from(self) -> State | None:
        """The state that this stream resumed from, or None if it started without one."""
        opened = self._get_opened()
        return position_to_state(opened.position) if opened.resumed else None

    @property
    def epoch(self) -> int:
        """The epoch that is being read."""
        return self._get_opened().position.epoch

    @property
    def schema(self) -> Schema:
        """The type of each column, by name."""
        return schema_from_proto(self._get_opened().columns)

    @property
    def skipped_row_count(self) -> int:
        """The number of rows that on_error="skip" has dropped for this stream, including the server's read-ahead."""
        return sum(self._skipped_rows.values())

    def state_dict(self, after: Element | None = None) -> State:
        """Returns the position after the last element read, as a JSON-serializable dict. It makes no network call.

        With `after`, which must be one of the last 1,024 elements, returns the position after that element instead.
        """
        row, writer = (self._row, self._writer) if after is None else self._find_position_after(after)
        if writer is None:
            raise self._create_not_open_error()
        return writer.build_state(row)

    def _read_from_frame(self) -> Element | None:
        try:
            for element in self._elements:  # noqa: B007  Faster than next(), which matters for single rows.
                break
            else:
                return self._read_from_frame() if self._resume_frame() else None
        except BaseException:  # Some columns may be ahead of the rest.
            self._elements = NO_ELEMENTS
            raise
        if (
            self._has_large_elements
            and len(self._recent_elements) > 1
            and sys.getrefcount(self._recent_elements[-2][0]) <= _UNREFERENCED_REFCOUNT
        ):
            del self._recent_elements[-2]  # The next element's objects can then reuse memory that is in the CPU cache.
        if self._cursors is not None:
            self._use_cursor(next(self._cursors))
        row = self._row = self._row + self._rows_per_step
        # Signal handlers run after a call, so ending with one raises a pending Ctrl-C here, where it is rolled back.
        self._recent_elements.append((element, row, self._writer))
        return element

    def _resume_frame(self) -> bool:
        """Decodes the rest of the current frame again. Returns False unless an interrupted read left any of it."""
        if (decoded := self._current_frame) is None:
            return False
        start = (self._row - decoded.first_row) // self._rows_per_step
        if start >= decoded.frame.elements:
            return False
        while self._recent_elements and self._recent_elements[-1][1] > self._row:
            self._recent_elements.pop()
        self._cursors = iter(decoded.cursors[start:]) if decoded.cursors else None
        self._elements = decode_frame(self.schema, decoded.frame, decoded.data, start=start)
        return True

    def _needs_event(self) -> bool:
        """Returns whether more events follow the exhausted frame. Raises the stream's error, if it has failed."""
        self._current_frame = None
        if self._failure is not None:
            raise self._failure
        return not self._has_ended

    def _accept_event(self, event: StreamEvent | BaseException) -> None:
        if isinstance(event, DecodedFrame):
            if event.first_row == self._row:  # Otherwise it was accepted and read, but not acknowledged.
                self._begin_frame(event)
        elif isinstance(event, pb.Opened):
            self._row, self._rows_per_step = event.position.row, event.rows_per_step
            self._writer = StateWriter(event.position)
            self._opened = event
        elif isinstance(event, pb.End):
            self._merge_skipped_rows(event.skipped_rows)
            self._row, self._has_ended = event.row, True
        else:
            self._failure = event
            raise event

    def _begin_frame(self, decoded: DecodedFrame) -> None:
        self._release_unreferenced_elements()
        self._merge_skipped_rows(decoded.frame.skipped_rows)
        self._has_large_elements = decoded.frame.elements <= MAX_LOOKBACK_ELEMENTS
        self._cursors = iter(decoded.cursors) if decoded.cursors else None
        if self._cursors is None:
            self._use_cursor(decoded.cursor)
        self._current_frame = decoded
        self._elements = decoded.elements

    def _merge_skipped_rows(self, counts: Mapping[int, int]) -> None:
        """Keeps the maximum for each id, because a call that follows a reconnect may report lower counts."""
        for counter_id, count in counts.items():
            self._skipped_rows[counter_id] = max(count, self._skipped_rows.get(counter_id, 0))

    def _use_cursor(self, cursor: bytes) -> None:
        position = copy.copy(self._get_opened().position)
        position.cursor = cursor
        self._writer = StateWriter(position)

    def _mark_closed(self) -> None:
        if not self._has_ended and self._failure is None:
            self._failure = FailedPreconditionError("the stream is closed")
        self._elements, self._current_frame = NO_ELEMENTS, None
        self._release_unreferenced_elements()

    def _build_commit_call(self, label: str | None, after: Element | None) -> calls.UnaryCall[SnapshotInfo]:
        request = self._request
        if not request.consumer:
            raise FailedPreconditionError("commit needs a name to commit under: open the stream with consumer=")
        if request.rank:
            raise FailedPreconditionError(f"only rank 0 commits, for all ranks; this is rank {request.rank}")
        self._commit_count += 1
        state, ticket = self.state_dict(after), self._get_opened().ticket
        return calls.commit_snapshot(request.name, request.consumer, state, label, ticket, self._commit_count)

    def _get_opened(self) -> pb.Opened:
        if self._opened is None:
            raise self._create_not_open_error()
        return self._opened

    @staticmethod
    def _create_not_open_error() -> FailedPreconditionError:
        return FailedPreconditionError("the stream is not open yet: enter it with `async with`, or read from it")

    def _find_position_after(self, after: Element) -> tuple[int, StateWriter | None]:
        for element, row, writer in reversed(self._recent_elements):
            if element is after:
                return row, writer
        raise InvalidArgumentError(
            f"after= must be one of the last {MAX_LOOKBACK_ELEMENTS} elements of this stream: "
            "the dict itself, not a copy"
        )

    def _release_unreferenced_elements(self) -> None:
        """Drops the elements that only this tracker still references, so that their memory can be reused."""
        referenced = [entry for entry in self._recent_elements if sys.getrefcount(entry[0]) > _UNREFERENCED_REFCOUNT]
        self._recent_elements = deque(referenced, MAX_LOOKBACK_ELEMENTS)
