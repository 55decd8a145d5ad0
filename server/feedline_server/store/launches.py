"""Gives all ranks of a job the same commit to start from, or rejects one of them.

A launch is a run of opens that got the same commit. The consumer's record holds it, so that it changes atomically with
the commits. Each open is a separate empty entry, so that many ranks on many replicas do not contend for one key.
"""

import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

from feedline.errors import FailedPreconditionError
from feedline.v1.state_pb2 import Snapshot
from feedline.v1.store_pb2 import StoredConsumer
from feedline_server.store.base import StorePrefix
from feedline_server.store.launch_rules import Decision, decide_open, may_be_one_job

Launch = StoredConsumer.Launch

#: After this long without an open, no rank gets a launch's commit instead of a newer one.
LAUNCH_TIMEOUT_SECONDS = 600
#: How many launches a consumer keeps, and how many predecessors each is compared with.
_MAX_LAUNCHES = _MAX_PREDECESSORS = 8


class RankRequest(NamedTuple):
    consumer: str
    rank: int
    world_size: int
    epoch: int | None
    label: str

    @property
    def launch_key(self) -> str:
        """The ranks of one job agree on these arguments."""
        return f"{self.world_size}/{self.epoch}/{self.label}"


class _Open(NamedTuple):
    time_ns: int
    rank: int


class _LaunchState(NamedTuple):
    launch: Launch | None
    #: The commit that a single reader would get.
    commit: Snapshot | None
    #: Whether the launch starts at another position than that.
    is_stale: bool


class LaunchCoordinator:
    def __init__(self, consumers: StorePrefix, opens: StorePrefix, request: RankRequest) -> None:
        self._consumers, self._opens, self._request = consumers, opens, request

    def join_launch(self, select_commit: Callable[[StoredConsumer], Snapshot | None]) -> Snapshot | None:
        """Records the open, and returns the commit to start from."""
        request = self._request

        def read_state() -> _LaunchState:
            record = self._consumers.read_message(request.consumer, StoredConsumer) or StoredConsumer()
            launch, commit = self._find_launch(record), select_commit(record)
            return _LaunchState(
                launch, commit, launch is not None and not self._is_same_start(_get_start(launch), commit)
            )

        state = read_state()
        while True:
            launch, decision, predecessor_ids = state.launch, Decision.JOIN, []
            if launch and state.is_stale:
                opens = self._list_opens(launch.id)
                last_time_ns = opens[-1].time_ns if opens else launch.time_ns
                is_recent = time.time_ns() - last_time_ns < LAUNCH_TIMEOUT_SECONDS * 10**9
                ranks = [entry.rank for entry in opens]
                decision = decide_open(ranks, request.rank, request.world_size, launch.closed, is_recent)
                if is_recent and not launch.closed:
                    predecessor_ids = [*launch.predecessor_ids, launch.id][-_MAX_PREDECESSORS:]
            if launch is None or decision is Decision.RESTART:
                self._replace_launch(launch, state.commit, predecessor_ids)
                state = read_state()
                continue

            name = f"{time.time_ns()}-{request.rank}-{uuid.uuid4().hex[:8]}"
            (self._opens / launch.id).put(name, b"", None)
            previous, state = state, read_state()
            if (state.launch, state.is_stale) == (launch, previous.is_stale):
                break
            (self._opens / launch.id).delete(name)  # Another rank may have decided without seeing this open.

        if decision is Decision.REJECT:
            self._consumers.update_message(
                request.consumer, StoredConsumer, lambda record: _close_launch(record, launch.id)
            )
            raise self._create_rejection_error()
        if self._has_mixed_starts(launch):
            self._replace_launch(launch, state.commit, [])
            raise self._create_rejection_error()
        return _get_start(launch) if state.is_stale else state.commit

    def _find_launch(self, record: StoredConsumer) -> Launch | None:
        return next((launch for launch in record.launches if launch.key == self._request.launch_key), None)

    def _is_same_start(self, first: Snapshot | None, second: Snapshot | None) -> bool:
        def get_start_key(commit: Snapshot | None) -> tuple[object, ...] | None:
            """None is the beginning of the requested epoch."""
            if commit is None or (commit.position.epoch, commit.position.row) <= (self._request.epoch or 0, 0):
                return None
            return commit.position.fingerprint, commit.position.epoch, commit.position.row

        return get_start_key(first) == get_start_key(second)

    def _list_opens(self, launch_id: str) -> list[_Open]:
        return sorted(_Open(*map(int, name.split("-")[:2])) for name in (self._opens / launch_id).list_names())

    def _has_mixed_starts(self, launch: Launch) -> bool:
        """Whether this open may complete a job whose first ranks are in an earlier launch."""
        if not launch.predecessor_ids or launch.closed:
            return False
        earlier_ranks = [entry.rank for launch_id in launch.predecessor_ids for entry in self._list_opens(launch_id)]
        later_ranks = [entry.rank for entry in self._list_opens(launch.id)]
        return may_be_one_job(earlier_ranks, later_ranks, self._request.world_size)

    def _replace_launch(
        self, previous_launch: Launch | None, start: Snapshot | None, predecessor_ids: list[str]
    ) -> None:
        """Does nothing if another open has replaced `previous_launch` first."""
        key = self._request.launch_key

        def replace_launch(record: StoredConsumer) -> set[str]:
            if self._find_launch(record) != previous_launch:
                return set()
            old_ids = _get_launch_ids(record)
            launches = [launch for launch in record.launches if launch.key != key][1 - _MAX_LAUNCHES :]
            del record.launches[:]
            record.launches.extend(launches)
            record.launches.add(
                key=key,
                id=uuid.uuid4().hex,
                start=start,
                time_ns=time.time_ns(),
                last_earlier_ticket=record.issued,
                predecessor_ids=predecessor_ids,
            )
            return old_ids - _get_launch_ids(record)

        for launch_id in self._consumers.update_message(self._request.consumer, StoredConsumer, replace_launch):
            (self._opens / launch_id).clear()

    def _create_rejection_error(self) -> FailedPreconditionError:
        consumer, rank, world_size, *_ = self._request
        return FailedPreconditionError(
            f"rank {rank} of {world_size} could start at another commit than the rest of its job, because the commits "
            f"of consumer {consumer!r} changed after other ranks had opened; restart all ranks. To rule this out, "
            "open every rank before rank 0 first commits, and stop the earlier job; or pass one state= to all ranks"
        )


def close_launches(record: StoredConsumer, fencing_token: int) -> None:
    """Call it when the commits change under `fencing_token`. A launch stays open while only earlier jobs commit."""
    for launch in record.launches:
        launch.closed |= fencing_token > launch.last_earlier_ticket


def _close_launch(record: StoredConsumer, launch_id: str) -> None:
    for launch in record.launches:
        launch.closed |= launch.id == launch_id


def _get_start(launch: Launch) -> Snapshot | None:
    return launch.start if launch.HasField("start") else None


def _get_launch_ids(record: StoredConsumer) -> set[str]:
    return {launch_id for launch in record.launches for launch_id in (launch.id, *launch.predecessor_ids)}
