"""The server side of a framework adapter: one version of a dataset, its passes and its commits."""

import time
from collections.abc import Generator, Mapping
from typing import Any

from feedline._migration_calls import migrate_state, parse_has_other_length
from feedline._passes import PassRequest, PassStep, find_start, read_pass
from feedline._stream.lengths import count_elements
from feedline._stream.receiver import StreamOptions, Tail
from feedline._transport import calls
from feedline._wire.info import SnapshotInfo
from feedline._wire.state import STATE_FORMAT, State, position_to_state, state_to_position
from feedline.client import Client
from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline.v1.state_pb2 import Fingerprint, Position


class DatasetReader:
    """It holds neither a position nor a connection, so it can be pickled and used after a fork.

    Each `shard` parameter has the `rank`, `world_size`, `tail` and `global_batch_size` of `client.stream`.

    Args:
        migrate: Whether a state of an earlier version is migrated instead of rejected.
        needs_row_count: Whether `info.row_count` must be filled in, which takes a plan for some stored versions.
    """

    def __init__(
        self,
        name: str,
        address: str,
        client_options: Mapping[str, Any],
        *,
        version: int | None = None,
        migrate: bool = False,
        needs_row_count: bool = False,
    ) -> None:
        with Client(address, **client_options) as client:
            self.info = client.describe(name, version=version, plan=needs_row_count)
        # The server has responded already, so later clients wait as long as a restart may take.
        self._client_options = {**client_options, "connect_timeout": client.connection.reconnect_timeout}
        self._address, self._migrate = address, migrate
        self.consumer: str | None = None
        self._fencing_token = self._commit_sequence = 0
        #: Whether `count_elements` has returned, and whether it would be wrong for the epoch of a loaded state.
        self._has_reported_length = self._has_other_length = False

    def count_elements(self, rank: int, world_size: int, tail: Tail | None, global_batch_size: int | None) -> int:
        """Returns a rank's number of elements in each epoch. Raises TypeError if there is no such number."""
        if self._has_other_length:
            raise TypeError(f"the length of {self.info.name!r} varies, because a migration has changed one epoch")
        count = count_elements(self.info, rank, world_size, tail, global_batch_size)
        self._has_reported_length = True
        return count

    def build_epoch_start_state(self, epoch: int) -> State:
        spec, data = self.info.fingerprint
        return position_to_state(
            Position(format=STATE_FORMAT, fingerprint=Fingerprint(spec=spec, data=data), epoch=epoch)
        )

    def read_steps(self, state: State, shard: StreamOptions) -> Generator[PassStep]:
        """Reads from `state` to the end of its epoch."""
        return read_pass(self._build_request(state, shard))

    def resolve_state(self, state: Mapping[str, Any], shard: StreamOptions, skip: int = 0) -> State:
        """Validates a saved state, migrates it if necessary, and advances it by `skip` elements."""
        valid_state = position_to_state(state_to_position(state))
        needs_migration = self._migrate and (valid_state["spec"], valid_state["data"]) != self.info.fingerprint
        if needs_migration or skip:
            valid_state = find_start(
                self._build_request(valid_state, self._build_probe_options(shard) | {"skip": skip})
            )
        self._check_length(valid_state)
        return valid_state

    def open_consumer(self, consumer: str | None, label: str | None, shard: StreamOptions) -> State | None:
        """Makes `consumer` the name to commit under. Returns its commit with `label`, or its last commit, if any."""
        if consumer is None:
            if label is not None:
                raise InvalidArgumentError(f"label={label!r} selects one of a consumer's commits; give consumer= too")
            return None
        if not consumer:
            raise InvalidArgumentError("consumer is empty; pass a name, or None")
        options = self._build_probe_options(shard) | {"consumer": consumer, "label": label}
        with Client(self._address, **self._client_options) as client:
            stream = client.stream(self.info.name, **options)
        self.consumer, self._fencing_token = consumer, stream._get_opened().ticket
        if stream.resumed_from:
            self._check_length(stream.resumed_from)
        return stream.resumed_from

    def commit_state(self, state: State, label: str | None, rank: int) -> SnapshotInfo:
        """Stores `state` under the consumer's name. Raises FencedError if a later reader has committed."""
        if self.consumer is None:
            raise FailedPreconditionError("commit needs a name to commit under: create the Feed with consumer=")
        if rank or not self._fencing_token:
            raise FailedPreconditionError("only one process commits, for all ranks: call commit on the first rank")
        # The server ignores a sequence number that is not new. Copies of a reader share the token, and the clock.
        self._commit_sequence = max(self._commit_sequence + 1, time.time_ns())
        call = calls.commit_snapshot(
            self.info.name, self.consumer, state, label, self._fencing_token, self._commit_sequence
        )
        with Client(self._address, **self._client_options) as client:
            return client.call(call)

    def _check_length(self, state: State) -> None:
        """Raises FailedPreconditionError if the reported length is wrong for the epoch of a migrated `state`."""
        is_on_version = (state["spec"], state["data"]) == self.info.fingerprint
        if state["format"] == STATE_FORMAT or not is_on_version or not isinstance(self.info.cardinality, int):
            return
        with Client(self._address, **self._client_options) as client:
            if not client.call(migrate_state(self.info.name, state, self.info.version, parse_has_other_length)):
                return
        if self._has_reported_length:
            raise FailedPreconditionError(
                f"a migration has changed the length of epoch {state['epoch']} of {self.info.name!r}, but len() has "
                "already returned that of its version. Load the state into a new Feed before anything asks for its "
                "length, or finish the epoch on the earlier version"
            )
        self._has_other_length = True

    def _build_probe_options(self, shard: StreamOptions) -> StreamOptions:
        """Returns the options of a stream that is opened only for its start position, so its tail is irrelevant."""
        options: StreamOptions = {**shard, "tail": "uneven", "version": self.info.version}
        return options | {"migrate": True} if self._migrate else options

    def _build_request(self, state: State, options: StreamOptions) -> PassRequest:
        stream_options: StreamOptions = {**options, "state": state, "version": self.info.version}
        return PassRequest(self._address, self._client_options, self.info.name, stream_options)
