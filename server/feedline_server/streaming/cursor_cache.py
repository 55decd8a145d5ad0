"""Records the cursor states that sequential streams pass, so that a later stream can start near any row.

It is a cache: without a state, a stream replays its input and produces the same rows. Only states that descend from
the start of an epoch are recorded. Their signatures carry that fact through clients and restarts.
"""

import logging
import math
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from feedline.errors import FeedlineError
from feedline.v1.state_pb2 import Position
from feedline.v1.store_pb2 import StoredDataset
from feedline_server.common.digest import compute_digest, copy_without_fields
from feedline_server.execution.cursor import MAX_INDEX
from feedline_server.execution.properties import Volatility
from feedline_server.planner.builder import Plan
from feedline_server.runtime.scheduler import Task, io_pool
from feedline_server.runtime.task_context import TaskGroup
from feedline_server.store.catalog import Catalog
from feedline_server.streaming.cursor_pages import PAGE_BYTES, CursorPages, RecordedState
from feedline_server.streaming.cursor_signer import CursorSigner, remove_signature

log = logging.getLogger(__name__)

#: A stream records a state at most this often, and less often in proportion if it exceeds `_TYPICAL_STATE_BYTES`.
RECORD_INTERVAL_SECONDS = 0.01
_TYPICAL_STATE_BYTES = 512
#: How long states stay in memory before they are written to the store. `close` waits as long for the last write.
_WRITE_DELAY_SECONDS = 2.0
#: The number of unwritten states of one order. It is reached only if the store does not respond.
_MAX_PENDING_STATES = 4096


class _Order(NamedTuple):
    """One global order of one dataset."""

    #: It is unique among all datasets.
    key: tuple[str, str]
    signer: CursorSigner
    pages: CursorPages


class _PendingStates(NamedTuple):
    pages: CursorPages
    states_by_row: dict[int, bytes]


class StreamStart(NamedTuple):
    #: The requested position, with the nearest cursor state.
    position: Position
    #: None if the plan has no states to record, or if the cursor state of `position` cannot be trusted.
    recorder: CursorRecorder | None


class CursorCache:
    def __init__(self, catalog: Catalog, capacity: int) -> None:
        """`capacity` is the store space for each dataset, in bytes. Nothing is recorded if it is less than a page."""
        self._catalog, self._capacity = catalog, capacity
        self._lock, self._is_closing = threading.Lock(), threading.Event()
        self._pending: dict[tuple[str, str], _PendingStates] = {}
        #: It runs while `_pending` is not empty.
        self._write_task: Task[None] | None = None

    def find_start(
        self, record: StoredDataset, plan: Plan, position: Position, cursor_row: int | None = None
    ) -> StreamStart:
        """Returns the best start for a stream at `position`. It may block, and raises none of the store's errors.

        `cursor_row` is the row at which `position.cursor` was saved, by default `position.row`.
        """
        properties = plan.output.properties
        is_volatile = properties.volatility & (Volatility.ROWS | Volatility.DELETES)
        if properties.is_indexed or is_volatile or self._capacity < PAGE_BYTES:
            return StreamStart(position, None)
        order = self._get_order(record, plan, position)
        signed_row = order.signer.verify_state(position.cursor) if position.cursor else 0
        if signed_row is not None and signed_row <= position.row:
            is_trusted, min_row = True, signed_row
        else:  # It may be from another store, and is presumed to be near the row at which it was saved.
            is_trusted, min_row = False, position.row if cursor_row is None else cursor_row
        if position.row and (recorded := self._find_state(order, position.row)) and recorded.row >= min_row:
            position, is_trusted = copy_without_fields(position), True
            position.cursor = recorded.state
        return StreamStart(position, CursorRecorder(self, order, position.row) if is_trusted else None)

    def find_nearest_cursor(self, record: StoredDataset, plan: Plan, position: Position) -> bytes:
        """Returns the cursor state from which `position.row` is reached soonest: its own, or a recorded one."""
        return self.find_start(record, plan, position).position.cursor

    def transfer_cursor(
        self, record: StoredDataset, old_plan: Plan, old_position: Position, new_plan: Plan, new_position: Position
    ) -> bytes:
        """Returns `old_position.cursor` for the order that continues it at `new_position`. It is signed if it was."""
        signed_row = self._get_order(record, old_plan, old_position).signer.verify_state(old_position.cursor)
        if signed_row is None or signed_row > old_position.row:
            return old_position.cursor
        signer = self._get_order(record, new_plan, new_position).signer
        return signer.sign_state(remove_signature(old_position.cursor), new_position.row)

    def add_state(self, order: _Order, row: int, state: bytes) -> None:
        """Queues a signed state. It never waits for the store."""
        with self._lock:
            states_by_row = self._pending.setdefault(order.key, _PendingStates(order.pages, {})).states_by_row
            if len(states_by_row) < _MAX_PENDING_STATES:
                states_by_row[row] = state
            if self._write_task is None or self._write_task.done():
                with TaskGroup().activate():  # The task outlives the stream.
                    self._write_task = io_pool.submit(self._write_periodically)

    def write_pending_states(self) -> None:
        """Writes the queued states to the store. They remain visible to `find_start` meanwhile."""
        with self._lock:
            batches = [(key, pending, dict(pending.states_by_row)) for key, pending in self._pending.items()]
        for key, pending, states_by_row in batches:
            try:
                pending.pages.add_states(states_by_row)
            except FeedlineError as error:
                log.info("cannot store cursor states, so a seek will replay more of its input: %s", error)
            with self._lock:
                for row, _ in states_by_row.items() & pending.states_by_row.items():
                    del pending.states_by_row[row]
                if not pending.states_by_row and self._pending.get(key) is pending:
                    del self._pending[key]

    def close(self) -> None:
        """Writes the queued states, unless the store is slow."""
        self._is_closing.set()
        if write_task := self._write_task:
            write_task.wait(_WRITE_DELAY_SECONDS)

    def _get_order(self, record: StoredDataset, plan: Plan, position: Position) -> _Order:
        """Every field of a position but its row and cursor state may select another order."""
        order_fields = copy_without_fields(position, "format", "row", "cursor")
        order_fields.fingerprint.CopyFrom(plan.fingerprint)
        order_id = compute_digest(
            None, order_fields.SerializeToString(deterministic=True).hex(), plan.row_node.cache_key
        )
        # The id of a dataset's first plan is random and constant. All replicas know it, and no call returns it.
        signer = CursorSigner(record.versions[0].plan_id, order_id)
        pages = CursorPages(self._catalog.get_prefix(record), order_id, signer, self._capacity)
        return _Order((record.folder, order_id), signer, pages)

    def _find_state(self, order: _Order, row: int) -> RecordedState | None:
        with self._lock:
            pending = self._pending.get(order.key)
            candidates = [RecordedState(*item) for item in pending.states_by_row.items()] if pending else []
        with suppress(FeedlineError):
            candidates += filter(None, [order.pages.find_state(row)])
        return max((state for state in candidates if state.row <= row), key=lambda state: state.row, default=None)

    def _write_periodically(self) -> None:
        while True:
            self._is_closing.wait(_WRITE_DELAY_SECONDS)
            self.write_pending_states()
            with self._lock:
                if not self._pending:
                    self._write_task = None
                    return


class CursorRecorder:
    """Signs and records the states of one stream. Rows are counted from the stream's start position."""

    def __init__(self, cache: CursorCache, order: _Order, start_row: int) -> None:
        self._cache, self._order, self._start_row = cache, order, start_row
        self._next_record_time = -math.inf

    def sign_state(self, state: bytes, row: int, may_record: bool) -> bytes:
        """Returns `state`, which is valid from `row` on, with its signature. With `may_record`, some are recorded."""
        if not state:
            return state
        row = min(self._start_row + row, MAX_INDEX)
        state = self._order.signer.sign_state(state, row)
        if may_record and (now := time.monotonic()) >= self._next_record_time and len(state) <= PAGE_BYTES:
            self._next_record_time = now + RECORD_INTERVAL_SECONDS * max(len(state) / _TYPICAL_STATE_BYTES, 1)
            self._cache.add_state(self._order, row, state)
        return state
