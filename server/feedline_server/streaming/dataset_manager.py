"""Creates and deletes datasets, and caches the plans of stored ones. Every method may block."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from feedline._spec.files import load_spec_file
from feedline.errors import AlreadyExistsError, FailedPreconditionError, FeedlineError, ResourceExhaustedError
from feedline.v1.pipeline_pb2 import Node, Pipeline
from feedline.v1.service_pb2 import Dataset
from feedline.v1.state_pb2 import Fingerprint
from feedline.v1.store_pb2 import Pins, StoredDataset, StoredPlan
from feedline_server.common.digest import copy_without_fields
from feedline_server.common.logs import log_event
from feedline_server.common.settings import GIB, MIB
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.pinning import repin_files
from feedline_server.plan.context import CONTENT_PIN_PREFIX
from feedline_server.planner.builder import Plan
from feedline_server.planner.explain import format_plan
from feedline_server.runtime.cache import Cache
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.task_context import TaskGroup
from feedline_server.sources.delta import VERSION_PIN
from feedline_server.store.base import Store
from feedline_server.store.catalog import Catalog, Version, get_version
from feedline_server.store.migrations import PLAN_FORMAT
from feedline_server.store.snapshots import SnapshotStore
from feedline_server.streaming.caches import is_length_pending, register_caches, release_caches
from feedline_server.streaming.cursor_cache import CursorCache
from feedline_server.streaming.version_diff import describe_differences
from feedline_server.streaming.versions import (
    add_revision,
    has_hidden_change,
    has_new_checks,
    has_same_shape,
    pair_pins,
    remove_revision,
)

log = logging.getLogger(__name__)

_PLAN_CACHE_BYTES = GIB
#: A description omits a larger pipeline, unless the pinned one is requested.
_MAX_DESCRIBED_PIPELINE_BYTES = MIB


class _CachedPlan(NamedTuple):
    plan: Plan

    @property
    def nbytes(self) -> int:
        """Inline arrays are held both as a message and as columns. The constant bounds the number of plans."""
        return 2 * self.plan.pipeline.ByteSize() + MIB


class DatasetManager:
    def __init__(self, environment: RuntimeEnvironment, store: Store) -> None:
        self.environment, self.catalog = environment, Catalog(store)
        self._roots = DataRoots(environment.settings.data_root, environment.settings)
        #: By name, the extended data roots of the datasets that were created from spec files.
        self._spec_file_roots: dict[str, DataRoots] = {}
        self._plans = Cache(_PLAN_CACHE_BYTES)
        self.cursor_cache = CursorCache(self.catalog, environment.settings.cursor_cache_bytes)

    def create(self, name: str, pipeline: Pipeline, replace: bool, roots: DataRoots | None = None) -> Dataset:
        """Plans and stores `pipeline`, and returns the newest version. An equivalent dataset is left unchanged.

        Raises AlreadyExistsError if another dataset has the name, unless `replace` is set.
        """
        previous_record = self.catalog.find_dataset(name)
        self.environment.settings.enforce_limit("max_spec_bytes", pipeline.ByteSize(), "the spec takes")
        plan = Plan(pipeline, self.environment, roots or self._roots)
        # Format 1 does not record whether a seed of 0 was explicit, so existing datasets are exempt.
        if not previous_record or not any(_has_fingerprint(plan, version) for version in previous_record.versions):
            plan.check_alignment()
        description, new_plan = plan.to_dataset_message(), plan.to_stored_plan()
        description.name = name
        is_migrated = False

        def is_new_version(record: StoredDataset) -> bool:
            nonlocal is_migrated
            is_migrated, newest = False, record.versions[-1]
            description.fingerprint.CopyFrom(self._choose_fingerprint(record, plan, new_plan))
            old_plan = self.catalog.read_plan(record, newest)
            has_same_fingerprint = newest.description.fingerprint == description.fingerprint
            if has_same_fingerprint and has_same_shape(newest.description, description):
                if any(old_pins.base != new_pins.base for old_pins, new_pins in pair_pins(old_plan, new_plan)):
                    return True  # The same files are in another directory, and the old directory may be gone.
                if has_new_checks(old_plan, new_plan):
                    return True
                is_migrated = old_plan.format < PLAN_FORMAT
                self._refresh_pins(record, newest, old_plan, new_plan)
                newest.description.classes[:] = description.classes
                _copy_row_fields(description, newest.description)
                return False
            if not replace:
                difference = next(describe_differences(old_plan, new_plan, newest.description, description))
                raise AlreadyExistsError(
                    f"dataset {name!r} exists, and {difference}; use another name, or replace=True (--replace) "
                    "to make a new version"
                )
            return True

        record = self.catalog.add_version(description, new_plan, is_new_version)
        newest = record.versions[-1]
        if not is_migrated:  # A migrated plan has options that this one lacks.
            plan.fingerprint = newest.description.fingerprint
            self._plans.get_or_load(newest.plan_id, lambda: _CachedPlan(plan))
        if previous_record is None or previous_record.versions[-1].plan_id != newest.plan_id:
            log_event(log, "dataset_created", dataset=name, version=newest.description.version, nodes=len(plan.nodes))
        if plan.has_caches:
            self.get_plan(record, newest, waits_for_caches=False)
        elif previous_record:
            register_caches(self.environment, name, plan, self.catalog.get_prefix(record), is_newest_version=True)
        return self.add_cached_length(_with_pipeline(newest.description, pipeline))

    def create_from_file(self, path: Path) -> Dataset:
        """Creates the dataset of a spec file that was given to `serve`."""
        pipeline, roots = load_spec_file(path), self.add_spec_file_roots(path)
        try:
            with TaskGroup(path.stem).activate():
                return self.create(path.stem, pipeline, True, roots)
        except FeedlineError as error:
            error.node = f"{path}: {error.node}" if error.node else str(path)
            raise

    def add_spec_file_roots(self, path: Path) -> DataRoots:
        """Lets the dataset of a spec file also read the file's directory."""
        settings = self.environment.settings
        self._spec_file_roots[path.stem] = roots = DataRoots([str(path.parent), *settings.data_root], settings)
        return roots

    def describe(self, name: str, version_number: int, pinned: bool, with_plan: bool = False) -> Dataset:
        """Returns a version, or the newest for 0. With `pinned`, its pipeline lists files in place of globs.

        `with_plan` adds the text of the optimized plan, which requires planning unless the plan is cached.
        """
        record = self.catalog.get_dataset(name)
        version = get_version(record, version_number)
        if pinned:
            stored_plan = self.catalog.read_plan(record, version)
            for index, pins in stored_plan.pins.items():
                _expand_paths(stored_plan.pipeline.nodes[index], pins)
            description = copy_without_fields(version.description)
            description.pipeline.CopyFrom(stored_plan.pipeline)
        else:
            cached = self._plans.find(version.plan_id)
            pipeline = cached.plan.pipeline if cached else self.catalog.read_plan(record, version).pipeline
            description = _with_pipeline(version.description, pipeline)
        if with_plan:
            plan = self.get_plan(record, version, waits_for_caches=False)
            description.plan = format_plan(plan)
            _copy_row_fields(plan.to_dataset_message(), description)
        return description

    def add_cached_length(self, description: Dataset) -> Dataset:
        """Sets a cardinality that is unknown only because a cache was not complete. It may have to plan."""
        if is_length_pending(description):
            with suppress(FeedlineError):  # A dataset can be described even if its files are gone.
                record = self.catalog.get_dataset(description.name)
                plan = self.get_plan(record, get_version(record, description.version), waits_for_caches=False)
                description.cardinality.CopyFrom((current := plan.to_dataset_message()).cardinality)
                _copy_row_fields(current, description)
        return description

    def repin(self, name: str, version_number: int) -> Dataset:
        """Accepts the current modification times of a version's files, if their checksums are unchanged."""
        record = self.catalog.get_dataset(name)
        version = get_version(record, version_number)
        stored_plan = self.catalog.read_plan(record, version)
        for pins in stored_plan.pins.values():
            if pins.names:
                repin_files(pins, self._spec_file_roots.get(name, self._roots))
        self.catalog.replace_pins(record, version, stored_plan.pins)
        self._plans.pop(version.plan_id)
        log_event(log, "dataset_repinned", dataset=name, version=version.description.version)
        return _with_pipeline(version.description, stored_plan.pipeline)

    def list_datasets(self) -> list[Dataset]:
        records = map(self.catalog.find_dataset, self.catalog.list_names())
        return [copy_without_fields(record.versions[-1].description, "classes") for record in records if record]

    def delete(self, name: str) -> None:
        for version in self.catalog.delete_dataset(name).versions:
            self._plans.pop(version.plan_id)
        self.release_resources(name)
        log_event(log, "dataset_deleted", dataset=name)

    def release_resources(self, name: str) -> None:
        """Frees what this process holds for a deleted dataset."""
        self._plans.release_dataset(name)
        self.environment.release_dataset(name)
        release_caches(self.environment, name)

    def get_snapshots(self, record: StoredDataset) -> SnapshotStore:
        return SnapshotStore(self.catalog.get_prefix(record), self.environment.settings.keep_snapshots)

    def get_plan(self, record: StoredDataset, version: Version, waits_for_caches: bool = True) -> Plan:
        """Returns the version's plan. A cached plan is rebuilt if the status of its files has changed.

        It waits until the caches that a global shuffle reads are complete. Without that, do not execute the plan.
        """
        cached = self._plans.find(version.plan_id)
        if cached is not None and not cached.plan.is_current():
            self._plans.pop(version.plan_id)
        plan = self._plans.get_or_load(version.plan_id, lambda: _CachedPlan(self._load_plan(record, version))).plan
        if not plan.has_caches:
            return plan
        is_newest = version.plan_id == record.versions[-1].plan_id
        register_caches(self.environment, version.description.name, plan, self.catalog.get_prefix(record), is_newest)
        return plan.with_cache_lengths(waits_for_caches)

    def _load_plan(self, record: StoredDataset, version: Version) -> Plan:
        stored_plan, description = self.catalog.read_plan(record, version), version.description
        roots = self._spec_file_roots.get(description.name, self._roots)
        stored_size = stored_plan.ByteSize()
        plan = Plan(stored_plan.pipeline, self.environment, roots, stored_plan.pins)
        # The options that a migration writes change the plan's fingerprint, but preserve the stored plan's rows.
        has_same_rows = _has_fingerprint(plan, version) or stored_plan.format < PLAN_FORMAT
        if not has_same_rows or not has_same_shape(plan.to_dataset_message(), description):
            raise FailedPreconditionError(
                f"the files of dataset {description.name!r} no longer have the columns or rows that they had "
                "when it was created; create it again with replace=True"
            )
        plan.fingerprint = description.fingerprint
        if stored_plan.ByteSize() > stored_size:  # Planning has added the pins that format 1 lacks.
            with suppress(ResourceExhaustedError):
                self.catalog.replace_pins(record, version, stored_plan.pins)
        return plan

    def _choose_fingerprint(self, record: StoredDataset, plan: Plan, new_plan: StoredPlan) -> Fingerprint:
        """Returns the fingerprint of an earlier version with the same rows, or else one that no version has."""
        fingerprint = plan.fingerprint
        for version in reversed(record.versions):
            existing = version.description.fingerprint
            if _has_fingerprint(plan, version):
                if not has_hidden_change(self.catalog.read_plan(record, version), new_plan):
                    return existing
                if existing == plan.fingerprint:
                    fingerprint = add_revision(plan.fingerprint, plan.nodes[-1].cache_key[:8])
        return fingerprint

    def _refresh_pins(self, record: StoredDataset, version: Version, old: StoredPlan, new: StoredPlan) -> None:
        """Stores the current versions of files whose contents are unchanged, and the pins that format 1 lacks."""
        is_stale = False
        for old_pins, new_pins in pair_pins(old, new):
            additions = {
                name: value for name, value in new_pins.inferred.items() if name.startswith(CONTENT_PIN_PREFIX)
            }
            if old_pins.versions != new_pins.versions or additions.keys() - old_pins.inferred.keys():
                if new_pins.names:
                    old_pins.versions.CopyFrom(new_pins.versions)
                old_pins.inferred.update(additions)
                is_stale = True
        if is_stale:
            self.catalog.replace_pins(record, version, old.pins)


def _has_fingerprint(plan: Plan, version: Version) -> bool:
    return remove_revision(version.description.fingerprint) in (plan.fingerprint, plan.format_1_fingerprint)


def _copy_row_fields(source: Dataset, target: Dataset) -> None:
    """Sets the fields that a description from an earlier release lacks."""
    target.drop_remainder = source.drop_remainder
    if source.HasField("row_count"):
        target.row_count = source.row_count


def _with_pipeline(description: Dataset, pipeline: Pipeline) -> Dataset:
    description = copy_without_fields(description)
    if pipeline.ByteSize() <= _MAX_DESCRIBED_PIPELINE_BYTES:
        description.pipeline.CopyFrom(pipeline)
    return description


def _expand_paths(node: Node, pins: Pins) -> None:
    """Replaces a source's directories and globs with the pinned files, preserving its row origins and its labels."""
    spec = getattr(node, node.WhichOneof("op") or "")
    if node.HasField("read_delta"):
        spec.version = int(pins.inferred[VERSION_PIN])
    if not pins.names or not hasattr(spec, "paths"):
        return
    spec.paths[:] = [os.path.join(pins.base, name) for name in pins.names]
    if any(directory != pins.base for directory in pins.base_directories) or any("/" in name for name in pins.names):
        spec.options.base_directories[:] = pins.base_directories
    if pins.classes:
        spec.classes[:] = pins.classes
