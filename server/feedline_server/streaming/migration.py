"""Migrates a position or a commit to another version of its dataset. All of it may block."""

from contextlib import suppress
from typing import NamedTuple

from feedline._wire.state import STATE_FORMAT
from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline.v1.migration_pb2 import MigrateStateRequest, MigrateStateResponse, NodeHistory
from feedline.v1.state_pb2 import Position, Snapshot
from feedline.v1.store_pb2 import StoredDataset
from feedline_server.planner.builder import Plan
from feedline_server.planner.migration.migrator import migrate_node
from feedline_server.planner.migration.node_pair import InexactMigrationError, Migration, NodePair
from feedline_server.planner.migration.rebuild import NodeBuilder, get_row_node
from feedline_server.store.catalog import Version, get_version
from feedline_server.store.ownership import ANONYMOUS, Credential
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.positions import (
    create_context,
    create_version_loader,
    get_position_plan,
    read_history,
    report_corrupt_states,
    with_history,
)
from feedline_server.streaming.version_diff import make_mismatch_error
from feedline_server.streaming.versions import find_resumable_versions, is_schedule_edit


class MigratedPosition(NamedTuple):
    position: Position
    #: The version that it was on, or 0 if the store lacks that.
    old_version_number: int
    changes: list[str]
    #: Whether the new version alone produces the rows that the position has passed, so nothing had to be recorded.
    is_unaffected: bool = True


def migrate_state(
    dataset_manager: DatasetManager, request: MigrateStateRequest, credential: Credential = ANONYMOUS
) -> tuple[MigrateStateResponse, Snapshot | None]:
    """Implements MigrateState. Also returns the commit, if it has made one."""
    record = dataset_manager.catalog.get_dataset(request.name)
    version, snapshots = get_version(record, request.version), dataset_manager.get_snapshots(record)
    if request.HasField("position") and request.label:
        raise InvalidArgumentError(f"label={request.label!r} selects a commit; give consumer instead of position")
    is_commit = request.HasField("consumer")
    position = snapshots.get_snapshot(request.consumer, request.label).position if is_commit else request.position
    migrated, commit = migrate_position(dataset_manager, record, position, version), None
    if is_commit and not request.dry_run and migrated.position != position:
        commit = snapshots.commit(request.consumer, migrated.position, request.label, 0, 0, credential)
    response = MigrateStateResponse(
        position=migrated.position,
        from_version=migrated.old_version_number,
        to_version=version.description.version,
        changes=migrated.changes,
        has_other_length=_has_other_length(dataset_manager, record, version, migrated.position),
    )
    return response, commit


def _has_other_length(
    dataset_manager: DatasetManager, record: StoredDataset, version: Version, position: Position
) -> bool:
    if position.format == STATE_FORMAT:
        return False
    plan = dataset_manager.get_plan(record, version, waits_for_caches=False)
    return get_position_plan(dataset_manager, record, plan, position).row_node.cardinality != plan.row_node.cardinality


def migrate_position(
    dataset_manager: DatasetManager, record: StoredDataset, position: Position, version: Version
) -> MigratedPosition:
    """Returns the position on `version` that continues `position`.

    Raises FailedPreconditionError if the store lacks the position's version, or if a change cannot be migrated.
    """
    resumable, fingerprint = find_resumable_versions(record, position), version.description.fingerprint
    if version in resumable:
        return MigratedPosition(position, version.description.version, [])
    old_number = resumable[-1].description.version if resumable else 0
    if not position.row:
        start = Position(format=STATE_FORMAT, fingerprint=fingerprint, epoch=position.epoch)
        return MigratedPosition(start, old_number, ["no row has been read yet, so the epoch begins on the new version"])
    if not resumable:
        mismatch = make_mismatch_error(dataset_manager.catalog, record, position, version, None)
        raise FailedPreconditionError(f"{mismatch}. Then create the new version again, and migrate the state")
    old_plan = dataset_manager.get_plan(record, resumable[-1])
    new_plan = dataset_manager.get_plan(record, version, waits_for_caches=False)
    try:
        with report_corrupt_states():
            migrated = _migrate_between_plans(dataset_manager, record, position, old_plan, new_plan)
    except InexactMigrationError as error:
        raise FailedPreconditionError(
            f"the state cannot be migrated exactly from version {old_number} to version "
            f"{version.description.version}: {error}. Undo that change, or continue with version={old_number}"
        ) from None
    return migrated._replace(old_version_number=old_number)


def continue_after_schedule_edit(
    dataset_manager: DatasetManager, record: StoredDataset, position: Position, version: Version
) -> Position | None:
    """Returns `position` on `version`, if that differs from its own only in the future of a schedule."""
    old_version = find_resumable_versions(record, position)[-1]
    old_plan, new_plan = (dataset_manager.catalog.read_plan(record, each) for each in (old_version, version))
    has_same_data = old_version.description.fingerprint.data == version.description.fingerprint.data
    if has_same_data and is_schedule_edit(old_plan, new_plan):
        with suppress(FailedPreconditionError):
            if (migrated := migrate_position(dataset_manager, record, position, version)).is_unaffected:
                return migrated.position
    return None


def _migrate_between_plans(
    dataset_manager: DatasetManager, record: StoredDataset, position: Position, old_plan: Plan, new_plan: Plan
) -> MigratedPosition:
    prefix, cursor_cache = dataset_manager.catalog.get_prefix(record), dataset_manager.cursor_cache
    old_history = read_history(prefix, position)
    old_plan_with_history = get_position_plan(dataset_manager, record, old_plan, position)
    if not position.cursor:
        position = cursor_cache.find_start(record, old_plan_with_history, position).position
    root = _create_root_pair(dataset_manager, record, position, old_history, old_plan, new_plan)
    history = migrate_node(root)
    result = with_history(prefix, position, history)
    result.fingerprint.CopyFrom(new_plan.fingerprint)
    if history != old_history:  # The row of a stream that has ended may be past its end.
        result.row = root.row
    new_plan = get_position_plan(dataset_manager, record, new_plan, result)
    result.cursor = cursor_cache.transfer_cursor(record, old_plan_with_history, position, new_plan, result)
    return MigratedPosition(result, 0, [*root.migration.changes], is_unaffected=history == old_history)


def _create_root_pair(
    dataset_manager: DatasetManager,
    record: StoredDataset,
    position: Position,
    history: NodeHistory,
    old_plan: Plan,
    new_plan: Plan,
) -> NodePair:
    loader, context = create_version_loader(dataset_manager, record), create_context(dataset_manager, record, position)
    return NodePair(
        Migration(history.last_generation + 1, NodeBuilder(new_plan, loader), context),
        NodeBuilder(old_plan, loader),
        get_row_node(old_plan),
        get_row_node(new_plan),
        history,
        position.epoch,
        columns=old_plan.row_node.schema.keys(),
        find_row=lambda pair: pair.count_rows(position.row),
        find_state=lambda: position.cursor,
    )
