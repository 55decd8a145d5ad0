"""Stores the history of a migrated position, and derives the plan that such a position belongs to."""

import functools
import hashlib
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from google.protobuf.message import DecodeError

from feedline._wire.state import MIGRATED_STATE_FORMAT, STATE_FORMAT
from feedline.errors import DataLossError, FailedPreconditionError, ResourceExhaustedError
from feedline.v1.migration_pb2 import NodeHistory
from feedline.v1.state_pb2 import Fingerprint, Position
from feedline.v1.store_pb2 import Samples, StoredDataset
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.settings import MIB
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.rank_group import RankGroup
from feedline_server.planner.builder import Plan
from feedline_server.planner.migration.rebuild import MigratedPlan, VersionLoader
from feedline_server.runtime.cache import Cache
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.store.base import StorePrefix
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.streaming.versions import find_resumable_versions

#: A larger history goes to the store, so that a state with the cursors of ten sources stays under 4 KiB.
MAX_INLINE_HISTORY_BYTES = 1536
_MAX_HISTORY_BYTES = 16 * MIB
_CACHED_PLANS_PER_VERSION = 8


@contextmanager
def report_corrupt_states() -> Iterator[None]:
    try:
        yield
    except DecodeError:
        raise DataLossError("the position's cursor or samples are corrupt") from None


def create_context(
    dataset_manager: DatasetManager,
    record: StoredDataset,
    position: Position,
    world_size: int = 1,
    rank_group: RankGroup | None = None,
) -> ExecutionContext:
    """Returns the context for reading at `position`. Raises DecodeError if its samples are corrupt."""
    external_states = dict(Samples.FromString(position.samples).answers)
    store_prefix = dataset_manager.catalog.get_prefix(record)
    return ExecutionContext(dataset_manager.environment, store_prefix, external_states, world_size, rank_group)


def read_history(dataset_prefix: StorePrefix, position: Position) -> NodeHistory:
    """Returns an empty history for a position that has not been migrated."""
    try:
        samples = Samples.FromString(position.samples)
        if bool(samples.history or samples.history_digest) != (position.format == MIGRATED_STATE_FORMAT):
            raise DataLossError("the position's format does not fit its samples; copy the whole position")
        data = (
            _read_stored_history(dataset_prefix, samples.history_digest) if samples.history_digest else samples.history
        )
        decompressor = zlib.decompressobj()
        history = NodeHistory.FromString(decompressor.decompress(data, _MAX_HISTORY_BYTES))
    except DecodeError, zlib.error:
        raise DataLossError("the position's samples are corrupt") from None
    if data and not decompressor.eof:
        raise DataLossError("the position's history is truncated or too large")
    return history


def with_history(dataset_prefix: StorePrefix, position: Position, history: NodeHistory) -> Position:
    """Returns `position` with `history` in place of its own, and in the oldest format that can hold it."""
    samples = copy_without_fields(Samples.FromString(position.samples), "history", "history_digest")
    serialized = history.SerializeToString(deterministic=True)
    if len(serialized) >= _MAX_HISTORY_BYTES:
        raise ResourceExhaustedError(
            f"the history of the state's migrations would exceed {_MAX_HISTORY_BYTES // MIB} MiB; start a new epoch"
        )
    if len(data := zlib.compress(serialized, 9)) > MAX_INLINE_HISTORY_BYTES:
        samples.history_digest = _compute_history_digest(data)
        (dataset_prefix / "histories").put(samples.history_digest, data, None)
    elif serialized:
        samples.history = data
    result = copy_without_fields(position)
    result.format = MIGRATED_STATE_FORMAT if serialized else STATE_FORMAT
    result.samples = samples.SerializeToString(deterministic=True)
    return result


def _read_stored_history(dataset_prefix: StorePrefix, digest: str) -> bytes:
    if (stored := (dataset_prefix / "histories").get(digest)) is None:
        raise FailedPreconditionError(
            "the state has been migrated so often that its history is in the store of the server that migrated it, "
            "and this dataset's store lacks it; resume on that server, or on one with a copy of its store"
        )
    if _compute_history_digest(stored.value) != digest:
        raise DataLossError(f"the store's history {digest} is corrupt; resume from a state before its last migration")
    return stored.value


def _compute_history_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


class _CachedPlan(NamedTuple):
    plan: Plan
    #: The cache counts plans, not bytes.
    nbytes: int = 1


class _MigratedPlans:
    """Ranks share their scans only if they get the same nodes. An entry lasts as long as its version's plan."""

    def __init__(self, environment: RuntimeEnvironment) -> None:
        self._lock, self._caches = threading.Lock(), weakref.WeakKeyDictionary[Plan, Cache]()

    def get_cache(self, plan: Plan) -> Cache:
        with self._lock:
            return self._caches.setdefault(plan, Cache(_CACHED_PLANS_PER_VERSION))


def get_position_plan(
    dataset_manager: DatasetManager,
    record: StoredDataset,
    plan: Plan,
    position: Position,
    loads_removed_inputs: bool = False,
) -> Plan:
    """Returns the plan whose rows `position` counts, given that of its version. It is `plan` unless it was migrated.

    With `loads_removed_inputs`, the sources of the inputs that a migration has removed are upstream of its output too.
    """
    history = read_history(dataset_manager.catalog.get_prefix(record), position)
    if not history.last_generation:
        return plan
    loader = create_version_loader(dataset_manager, record)._replace(loads_removed_inputs=loads_removed_inputs)
    cache = dataset_manager.environment.get_shared(_MigratedPlans).get_cache(plan)
    key = position.samples, loads_removed_inputs
    return cache.get_or_load(key, lambda: _CachedPlan(MigratedPlan(plan, history, loader))).plan


def create_version_loader(dataset_manager: DatasetManager, record: StoredDataset) -> VersionLoader:
    name = record.versions[0].description.name
    return VersionLoader(dataset_manager.environment, functools.partial(_load_version, dataset_manager, name))


def _load_version(dataset_manager: DatasetManager, name: str, fingerprint: Fingerprint) -> Plan:
    record = dataset_manager.catalog.get_dataset(name)
    if not (versions := find_resumable_versions(record, Position(format=STATE_FORMAT, fingerprint=fingerprint))):
        raise FailedPreconditionError(
            f"the state needs an input that a migration has removed, and this server's store lacks the version of "
            f"{name!r} that had it; create that pipeline and then the current one, with replace=True"
        )
    return dataset_manager.get_plan(record, versions[-1])
