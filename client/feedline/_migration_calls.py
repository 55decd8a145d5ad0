"""The MigrateState call, without I/O."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline._transport.calls import UnaryCall, build_call
from feedline._wire.state import State, position_to_state, state_to_position
from feedline.v1.migration_pb2 import MigrateStateResponse


class MigrationReport(NamedTuple):
    state: State
    #: The version that the old state was on, or 0 if the store lacks it.
    from_version: int
    to_version: int
    #: A human-readable description of each change.
    changes: list[str]


def parse_state(response: MigrateStateResponse) -> State:
    return position_to_state(response.position)


def parse_report(response: MigrateStateResponse) -> MigrationReport:
    return MigrationReport(parse_state(response), response.from_version, response.to_version, [*response.changes])


def parse_has_other_length(response: MigrateStateResponse) -> bool:
    return response.has_other_length


def migrate_state[T](
    name: str, state: Mapping[str, Any], version: int | None, parse: Callable[[MigrateStateResponse], T]
) -> UnaryCall[T]:
    return build_call("MigrateState", parse, name=name, position=state_to_position(state), version=version)


def migrate_snapshot[T](
    name: str,
    consumer: str,
    label: str | None,
    version: int | None,
    parse: Callable[[MigrateStateResponse], T],
    dry_run: bool = False,
) -> UnaryCall[T]:
    return build_call(
        "MigrateState", parse, name=name, consumer=consumer, label=label, version=version, dry_run=dry_run
    )
