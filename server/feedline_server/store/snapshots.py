"""One dataset's commits, by consumer."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from feedline._wire.state import position_to_state, state_to_position
from feedline.errors import DataLossError, FencedError, InvalidArgumentError, NotFoundError
from feedline.v1.state_pb2 import Position, Snapshot
from feedline.v1.store_pb2 import StoredConsumer
from feedline_server.store.base import StorePrefix
from feedline_server.store.fencing import check_fencing_token, issue_fencing_token
from feedline_server.store.launches import LaunchCoordinator, RankRequest, close_launches
from feedline_server.store.ownership import ANONYMOUS, Credential, check_owner, record_fencing_token, update_owner

type Commits = list[StoredConsumer.Commit]


def check_name(parameter: str, name: str) -> None:
    """Raises InvalidArgumentError, which names `parameter`, unless `name` is a valid name."""
    if not 0 < len(name) <= 200 or not name.isprintable():
        raise InvalidArgumentError(f"the {parameter} is {name[:200]!r}; it must be 1 to 200 printable characters")


class SnapshotStore:
    def __init__(self, dataset_prefix: StorePrefix, max_snapshots: int) -> None:
        self._consumers = (dataset_prefix / "consumers").for_frequent_writes()
        self._opens, self._max_snapshots = dataset_prefix / "opens", max_snapshots

    def issue_fencing_token(self, consumer: str, credential: Credential = ANONYMOUS) -> int:
        check_name("consumer", consumer)

        def issue_token(record: StoredConsumer) -> int:
            fencing_token = issue_fencing_token(record)
            record_fencing_token(record, credential, fencing_token)
            return fencing_token

        return self._consumers.update_message(consumer, StoredConsumer, issue_token)

    def commit(
        self,
        consumer: str,
        position: Position,
        label: str,
        fencing_token: int,
        sequence: int,
        credential: Credential = ANONYMOUS,
    ) -> Snapshot:
        """Stores `position`. Raises FencedError if a stream with a later `fencing_token` has committed.

        A token of 0 takes over the consumer. A delayed commit, whose `sequence` is not new, is ignored.
        """
        check_name("consumer", consumer)
        if label:
            check_name("label", label)
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        commit = StoredConsumer.Commit(state=json.dumps(position_to_state(position)), label=label, time=now)

        def append_commit(record: StoredConsumer) -> None:
            check_owner(record, consumer, credential, fencing_token)
            check_fencing_token(record, fencing_token)
            effective_token = fencing_token or issue_fencing_token(record)
            if effective_token < record.ticket:
                raise FencedError(
                    f"a stream opened after this one has committed as consumer {consumer!r}, so this one may not; "
                    "stop this job, or open the stream again to take over"
                )
            if effective_token == record.ticket and 0 < sequence <= record.sequence:
                return
            update_owner(record, credential, fencing_token)
            close_launches(record, effective_token)
            record.ticket, record.sequence = effective_token, sequence
            record.issued = max(effective_token, record.issued)
            self._retain_commits(
                record, [*(other for other in record.commits if not label or other.label != label), commit]
            )

        self._consumers.update_message(consumer, StoredConsumer, append_commit)
        return _to_snapshot(consumer, commit)

    def get_latest(self, consumer: str) -> Snapshot | None:
        return self._select_commit(consumer, "", self._read_commits(consumer))

    def get_snapshot(self, consumer: str, label: str) -> Snapshot:
        if snapshot := self._select_commit(consumer, label, self._read_commits(consumer)):
            return snapshot
        raise self._create_not_found_error(consumer, label, [])

    def join_launch(self, request: RankRequest, credential: Credential) -> Snapshot | None:
        """Returns the commit that this rank starts from, which is the same for all ranks of its job."""
        check_name("consumer", request.consumer)

        def select_commit(record: StoredConsumer) -> Snapshot | None:
            check_owner(record, request.consumer, credential)  # Its opens would be mistaken for the owner's.
            return self._select_commit(request.consumer, request.label, [*record.commits])

        return LaunchCoordinator(self._consumers, self._opens, request).join_launch(select_commit)

    def list_snapshots(self, consumer: str) -> list[Snapshot]:
        consumers = [consumer] if consumer else self._consumers.list_names()
        return [_to_snapshot(name, commit) for name in consumers for commit in self._read_commits(name)]

    def list_consumers(self) -> Sequence[str]:
        """Returns the consumers that have commits, or whose record is corrupt."""

        def has_commits(consumer: str) -> bool:
            try:
                return bool(self._read_commits(consumer))
            except DataLossError:
                return True

        return [*filter(has_commits, self._consumers.list_names())]

    def delete_snapshots(self, consumer: str, label: str) -> int:
        """Deletes the commit with `label`, or all commits, and returns their number.

        The fencing tokens stay, so that a fenced writer stays fenced. The owner is cleared with the last commit.
        """
        check_name("consumer", consumer)

        def remove_commits(record: StoredConsumer) -> int:
            commits = [*record.commits]
            kept = [commit for commit in commits if label and commit.label != label]
            if len(kept) == len(commits):
                raise self._create_not_found_error(consumer, label, commits)
            self._retain_commits(record, kept)
            close_launches(record, issue_fencing_token(record))
            if not kept:
                record.ClearField("owner")
            return len(commits) - len(kept)

        return self._consumers.update_message(consumer, StoredConsumer, remove_commits)

    def _read_commits(self, consumer: str) -> Commits:
        check_name("consumer", consumer)
        record = self._consumers.read_message(consumer, StoredConsumer)
        return [*record.commits] if record else []

    def _select_commit(self, consumer: str, label: str, commits: Commits) -> Snapshot | None:
        """Returns the commit with `label`, which must exist, or without a label the latest commit."""
        for commit in reversed(commits):
            if not label or commit.label == label:
                return _to_snapshot(consumer, commit)
        if label:
            raise self._create_not_found_error(consumer, label, commits)
        return None

    def _retain_commits(self, record: StoredConsumer, commits: Commits) -> None:
        """Labeled and unlabeled commits have separate limits, so frequent unlabeled ones never evict a label."""
        remaining = {True: self._max_snapshots, False: self._max_snapshots}
        kept = []
        for commit in reversed(commits):
            remaining[bool(commit.label)] -= 1
            if remaining[bool(commit.label)] >= 0:
                kept.append(commit)
        del record.commits[:]
        record.commits.extend(reversed(kept))

    def _create_not_found_error(self, consumer: str, label: str, commits: Commits) -> NotFoundError:
        if not label:
            return NotFoundError(f"consumer {consumer!r} has no commits")
        labels = [commit.label for commit in commits if commit.label]
        return NotFoundError(
            f"consumer {consumer!r} has no commit labeled {label!r}; its latest labels are {labels[-10:]}, "
            f"and the server keeps {self._max_snapshots} (--keep-snapshots)"
        )


def _to_snapshot(consumer: str, commit: StoredConsumer.Commit) -> Snapshot:
    try:
        state = json.loads(commit.state)
    except ValueError:
        raise DataLossError(f"a commit of consumer {consumer!r} is corrupt; open with label= or state=") from None
    return Snapshot(consumer=consumer, label=commit.label, position=state_to_position(state), commit_time=commit.time)
