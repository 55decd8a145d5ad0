"""Resolves the position and version at which a Read starts, and creates its frame producer. All of it may block."""

from collections.abc import Callable
from typing import NamedTuple

from feedline._wire.state import STATE_FORMAT
from feedline.errors import FailedPreconditionError, FeedlineError, InvalidArgumentError
from feedline.schema import schema_to_proto
from feedline.v1 import service_pb2 as pb
from feedline.v1.state_pb2 import Position, Snapshot
from feedline.v1.store_pb2 import Samples, StoredDataset
from feedline_server.common.digest import copy_without_fields
from feedline_server.execution.cursor import MAX_INDEX, annotate_errors
from feedline_server.execution.properties import Access
from feedline_server.execution.rank_group import RankGroupRegistry
from feedline_server.plan.lineage import walk_upstream
from feedline_server.planner.builder import Plan
from feedline_server.store.base import StorePrefix
from feedline_server.store.catalog import Version, get_version
from feedline_server.store.launches import RankRequest
from feedline_server.store.ownership import ANONYMOUS, Credential
from feedline_server.store.snapshots import SnapshotStore
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.frame_producer import FrameProducer
from feedline_server.streaming.migration import continue_after_schedule_edit, migrate_position
from feedline_server.streaming.positions import create_context, get_position_plan, report_corrupt_states
from feedline_server.streaming.sharding import ShardOptions, apply_global_batch_size
from feedline_server.streaming.version_diff import make_mismatch_error
from feedline_server.streaming.versions import find_resumable_versions
from feedline_server.wire.frame_encoder import EncodingOptions


class OpenedStream(NamedTuple):
    header: pb.Opened
    producer: FrameProducer


def open_stream(
    dataset_manager: DatasetManager,
    rank_groups: RankGroupRegistry,
    request: pb.ReadRequest,
    encoding: EncodingOptions | None = None,
    on_planned: Callable[[Plan, Snapshot | None], None] = lambda plan, last_commit: None,
    credential: Credential = ANONYMOUS,
    may_stripe: bool = True,
) -> OpenedStream:
    """Opens the stream that `request` describes. `encoding` defaults to what the request allows.

    `on_planned` receives the plan and the consumer's last commit before any cache is filled.
    """
    record = dataset_manager.catalog.get_dataset(request.name)
    store_prefix, snapshots = dataset_manager.catalog.get_prefix(record), dataset_manager.get_snapshots(record)
    last_commit = _find_last_commit(snapshots, request)
    saved_position = _find_saved_position(snapshots, request, last_commit, credential)
    version, saved_position = _select_version(dataset_manager, record, request, saved_position)
    plan = dataset_manager.get_plan(record, version)
    if saved_position is not None and request.epoch <= saved_position.epoch:
        plan = get_position_plan(dataset_manager, record, plan, saved_position)
    on_planned(plan, last_commit)

    limit, world_size = request.limit if request.HasField("limit") else None, request.world_size or 1
    # Otherwise producing the frames limits the stream, or each stripe would decode the same chunks.
    properties = plan.output.properties
    allows_stripes = may_stripe and properties.access is Access.RANDOM and not properties.compute_intensive
    stripe = request.stripe if allows_stripes and request.HasField("stripe") else None
    shard = ShardOptions(request.rank, world_size, request.tail, limit, stripe=stripe)
    if request.HasField("global_batch_size"):
        plan, shard = apply_global_batch_size(plan, shard, request.global_batch_size)
    if saved_position is not None and request.epoch <= saved_position.epoch:
        position, is_resumed = saved_position, True
    else:
        position, is_resumed = make_start_position(plan, request.epoch, request.start), False
        position.fingerprint.CopyFrom(plan.fingerprint)
    if not position.samples and not (is_resumed and position.row):
        position.samples = fetch_external_states(plan, store_prefix if world_size > 1 else None)

    cursor_row = position.row
    if request.skip and (is_resumed or saved_position is None):  # A later epoch supersedes the position and its skip.
        position = _skip_elements(plan, position, request.skip)
    start = dataset_manager.cursor_cache.find_start(record, plan, position, cursor_row)

    # A stream that records its states must not share a scan that began at a state which may be wrong.
    group_key = plan.row_node, position.epoch, position.samples, world_size, start.recorder is None
    rank_group = rank_groups.get_group(group_key) if world_size > 1 else None
    encoding = encoding or EncodingOptions(request.compact, request.ended_texts)
    with report_corrupt_states():
        context = create_context(dataset_manager, record, position, world_size, rank_group)
        producer = FrameProducer(plan, context, start.position, shard, encoding, start.recorder)
    fencing_token = request.reconnect.ticket
    if request.consumer and request.rank == 0 and not fencing_token:
        fencing_token = snapshots.issue_fencing_token(request.consumer, credential)
    header = pb.Opened(
        position=position,
        rows_per_step=producer.rows_per_step,
        resumed=is_resumed,
        ticket=fencing_token,
        columns=schema_to_proto(producer.schema),
        version=version.description.version,
        batch_size=plan.batch_size,
        has_global_batches=request.HasField("global_batch_size"),
        has_skip=bool(request.skip),
        allows_stripes=allows_stripes,
    )
    return OpenedStream(header, producer)


def make_start_position(plan: Plan, epoch: int, element_index: int) -> Position:
    row = element_index * (plan.batch_size or 1)
    if row >= MAX_INDEX:
        raise InvalidArgumentError(f"start is {element_index}, which is row {row}; positions end at 2^63 - 2")
    return Position(format=STATE_FORMAT, epoch=epoch, row=row)


def fetch_external_states(plan: Plan, shared_prefix: StorePrefix | None) -> bytes:
    """Queries the external systems that the plan reads, and returns a serialized Samples message.

    Ranks must agree, so with `shared_prefix` the first response is stored there and all later calls return it.
    """
    states = Samples()
    for node in walk_upstream(plan.output):
        if not node.properties.reads_external_state or node.digest in states.answers:
            continue
        stored = shared_prefix and (shared_prefix / "samples").get(node.digest)
        with annotate_errors(node.label):
            state = stored.value if stored else node.fetch_external_state()
        if state is None:
            continue
        if shared_prefix and not stored and not (shared_prefix / "samples").put(node.digest, state, None):
            return fetch_external_states(plan, shared_prefix)
        states.answers[node.digest] = state
    return states.SerializeToString(deterministic=True)


def _skip_elements(plan: Plan, position: Position, element_count: int) -> Position:
    """Returns the position `element_count` elements later. The cursor state remains valid."""
    row = position.row + element_count * (plan.batch_size or 1)
    if row >= MAX_INDEX:
        raise InvalidArgumentError(f"skip is {element_count}, which leads to row {row}; positions end at 2^63 - 2")
    later_position = copy_without_fields(position)
    later_position.row = row
    return later_position


def _find_last_commit(snapshots: SnapshotStore, request: pb.ReadRequest) -> Snapshot | None:
    try:
        return snapshots.get_latest(request.consumer) if request.consumer else None
    except FeedlineError:
        if request.WhichOneof("origin") or request.label:
            return None  # A stream that starts elsewhere only reports the commit.
        raise


def _find_saved_position(
    snapshots: SnapshotStore, request: pb.ReadRequest, last_commit: Snapshot | None, credential: Credential
) -> Position | None:
    """Returns the position that the request gives or whose commit it selects, if any."""
    position: Position | None = None
    is_distributed = request.world_size > 1 and request.rank < request.world_size
    if request.HasField("position"):
        position = request.position
    elif request.label and not request.consumer:
        raise InvalidArgumentError(f"label={request.label!r} selects one of a consumer's commits; give consumer= too")
    elif request.label and request.HasField("start"):
        raise InvalidArgumentError(
            f"label={request.label!r} and start={request.start} both select the start position; give one of them"
        )
    elif request.consumer and not request.HasField("start") and is_distributed:
        epoch = request.epoch if request.HasField("epoch") else None
        rank_request = RankRequest(request.consumer, request.rank, request.world_size, epoch, request.label)
        launch_snapshot = snapshots.join_launch(rank_request, credential)
        position = launch_snapshot.position if launch_snapshot else None
    elif request.label:
        position = snapshots.get_snapshot(request.consumer, request.label).position
    elif last_commit and not request.HasField("start"):
        position = last_commit.position
    if position is not None and request.HasField("epoch") and request.epoch < position.epoch:
        raise FailedPreconditionError(
            f"epoch {request.epoch} is over: the position is in epoch {position.epoch}. Start the loop at that epoch "
            "(stream.epoch, or state['epoch']), or open without the state or consumer to read the earlier one"
        )
    return position


def _select_version(
    dataset_manager: DatasetManager, record: StoredDataset, request: pb.ReadRequest, position: Position | None
) -> tuple[Version, Position | None]:
    """Returns the version to read, and `position` as it is on that version."""
    catalog, requested = dataset_manager.catalog, get_version(record, request.version)
    may_migrate = request.migrate and not request.HasField("reconnect")
    if position is None or (may_migrate and request.epoch > position.epoch):
        return requested, position
    if may_migrate:
        return requested, migrate_position(dataset_manager, record, position, requested).position
    resumable = find_resumable_versions(record, position)
    if request.HasField("reconnect"):
        if not request.HasField("global_batch_size"):
            batch_size = request.reconnect.batch_size
            resumable = [version for version in resumable if version.description.batch_size == batch_size]
        if resumable:
            return resumable[-1], position
    if requested in resumable:
        return requested, position
    if resumable and (continued := continue_after_schedule_edit(dataset_manager, record, position, requested)):
        return requested, continued
    raise make_mismatch_error(catalog, record, position, requested, resumable[-1] if resumable else None)
