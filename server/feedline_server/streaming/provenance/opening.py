"""Resolves the plan and the position that a call refers to, as Read does."""

from typing import Any

from feedline.errors import FailedPreconditionError
from feedline.v1.state_pb2 import Position
from feedline.v1.store_pb2 import StoredDataset
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import annotate_errors
from feedline_server.plan.lineage import walk_upstream
from feedline_server.plan.node import Node
from feedline_server.planner.builder import Plan
from feedline_server.store.catalog import Version, get_version
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.migration import continue_after_schedule_edit
from feedline_server.streaming.open_stream import fetch_external_states, make_start_position
from feedline_server.streaming.positions import create_context, get_position_plan
from feedline_server.streaming.version_diff import make_mismatch_error
from feedline_server.streaming.versions import find_resumable_versions


def open_position(
    dataset_manager: DatasetManager,
    record: StoredDataset,
    position: Position | None,
    epoch: int | None = None,
    version_number: int = 0,
) -> tuple[Plan, Position, ExecutionContext]:
    """Without `position`, or in a later `epoch`, it is the start of the epoch."""
    version = get_version(record, version_number)
    if position is not None:
        if epoch is not None and epoch < position.epoch:
            raise FailedPreconditionError(
                f"epoch {epoch} is over: the state is in epoch {position.epoch}; leave out the state or the epoch"
            )
        version, position = _select_version(dataset_manager, record, position, version, bool(version_number))
    plan = dataset_manager.get_plan(record, version)
    if position is None or (epoch or 0) > position.epoch:
        position = make_start_position(plan, epoch or 0, 0)
        position.samples = fetch_external_states(plan, None)
    else:
        plan = get_position_plan(dataset_manager, record, plan, position, loads_removed_inputs=True)
    plan.check_epoch(position.epoch)
    return plan, position, create_context(dataset_manager, record, position)


def _select_version(
    dataset_manager: DatasetManager, record: StoredDataset, position: Position, preferred: Version, is_required: bool
) -> tuple[Version, Position]:
    """Returns `preferred` if a stream resumes on it, or else the newest version with the position's fingerprint."""
    resumable = find_resumable_versions(record, position)
    if preferred in resumable:
        return preferred, position
    if resumable and (continued := continue_after_schedule_edit(dataset_manager, record, position, preferred)):
        return preferred, continued
    if is_required or not resumable:
        raise make_mismatch_error(
            dataset_manager.catalog, record, position, preferred, resumable[-1] if resumable else None
        )
    return resumable[-1], position


def check_files(output: Node[Any]) -> None:
    for node in walk_upstream(output):
        with annotate_errors(node.label):
            node.check_resume()
