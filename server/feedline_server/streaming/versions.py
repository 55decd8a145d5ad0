"""Decides whether two versions of a dataset are equivalent, and on which versions a position can resume.

A fingerprint's data digest covers samples of large files, so a rewrite can leave it unchanged. The store also has full
checksums or modification times. Where only those differ, the new version's digest gets a suffix, its revision.
"""

from collections.abc import Iterator

from feedline._wire.state import check_state_format
from feedline.errors import InvalidArgumentError
from feedline.v1.service_pb2 import Dataset
from feedline.v1.state_pb2 import Fingerprint, Position
from feedline.v1.store_pb2 import Pins, StoredDataset, StoredPlan
from feedline_server.common.digest import compute_digest, copy_without_fields
from feedline_server.common.validation import get_options
from feedline_server.fs.pinning import find_content_change
from feedline_server.store.catalog import Version


def add_revision(fingerprint: Fingerprint, revision: str) -> Fingerprint:
    return Fingerprint(spec=fingerprint.spec, data=f"{fingerprint.data}.{revision}")


def remove_revision(fingerprint: Fingerprint) -> Fingerprint:
    return Fingerprint(spec=fingerprint.spec, data=fingerprint.data.partition(".")[0])


def find_resumable_versions(record: StoredDataset, position: Position) -> list[Version]:
    """Returns the versions with the position's fingerprint, oldest first. A revision of another store is ignored."""
    check_state_format(position.format)
    if not position.format:
        raise InvalidArgumentError("the position has no format; copy the whole position from Opened or GetSnapshot")
    for fingerprint in (position.fingerprint, remove_revision(position.fingerprint)):
        if versions := [version for version in record.versions if version.description.fingerprint == fingerprint]:
            return versions
    return []


def has_same_shape(first: Dataset, second: Dataset) -> bool:
    """Compares columns and counts only, since a description that an earlier release stored lacks the other fields."""
    first_columns, second_columns = (
        [(column.name, column.dtype, column.shape, column.unknown_rank, column.layout) for column in dataset.columns]
        for dataset in (first, second)
    )
    fields = "cardinality", "indexed", "batch_size"
    return first_columns == second_columns and all(getattr(first, name) == getattr(second, name) for name in fields)


def has_new_checks(old: StoredPlan, new: StoredPlan) -> bool:
    """Returns whether two plans with one fingerprint differ in an option that does not affect the rows.

    Such an option decides when a stream fails, or names the inputs of a mix.

    An option that a migration has set is retained until the new spec sets it too.
    """
    for nodes in zip(old.pipeline.nodes, new.pipeline.nodes, strict=False):
        old_options, new_options = (
            {field.name: value for field, value in get_options(node).ListFields()} for node in nodes
        )
        for name in ("max_error_rate", "reshuffle"):
            if old_options.get(name) != new_options.get(name) and (name in new_options or old.format == new.format):
                return True
    old_names, new_names = (
        sorted([*node.mix.names] for node in plan.pipeline.nodes if node.mix.names) for plan in (old, new)
    )
    return old_names != new_names


def is_schedule_edit(old: StoredPlan, new: StoredPlan) -> bool:
    """Returns whether two specs differ only in the schedules of their mixes, and in what no fingerprint covers."""

    def compute_other_digest(plan: StoredPlan) -> str:
        pipeline = copy_without_fields(plan.pipeline)
        for node in pipeline.nodes:
            if node.HasField("mix"):
                del node.mix.schedule[:], node.mix.names[:]
        if pipeline.nodes[-1].HasField("batch"):
            pipeline.nodes[-1].batch.size = 0
        return compute_digest(pipeline)

    return compute_other_digest(old) == compute_other_digest(new)


def pair_pins(old: StoredPlan, new: StoredPlan) -> Iterator[tuple[Pins, Pins]]:
    """Returns the corresponding pins of two plans with one fingerprint, whose nodes may be in different orders."""

    def get_sort_key(item: tuple[int, Pins]) -> tuple[list[str], str, int]:
        index, pins = item
        return pins.names[:1], compute_digest(Pins(digests=pins.digests)), index

    ordered = ([pins for _, pins in sorted(plan.pins.items(), key=get_sort_key)] for plan in (old, new))
    return zip(*ordered, strict=False)


def has_hidden_change(old: StoredPlan, new: StoredPlan) -> bool:
    """Returns whether the inputs of two plans with one fingerprint differ.

    Modification times are ignored for a copy in another directory.
    """
    for old_pins, new_pins in pair_pins(old, new):
        if find_content_change(old_pins, new_pins, trust_samples=old_pins.base != new_pins.base):
            return True
        common_names = old_pins.inferred.keys() & new_pins.inferred.keys()
        if any(old_pins.inferred[name] != new_pins.inferred[name] for name in common_names):
            return True
    return False
