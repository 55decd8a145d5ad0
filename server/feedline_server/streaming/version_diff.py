"""Describes how two versions of a dataset differ, for error messages."""

from collections.abc import Iterator
from itertools import zip_longest

from feedline.errors import FailedPreconditionError
from feedline.v1.pipeline_pb2 import Node
from feedline.v1.service_pb2 import Dataset
from feedline.v1.state_pb2 import Position
from feedline.v1.store_pb2 import StoredDataset, StoredPlan
from feedline_server.common.digest import compute_digest, copy_without_fields
from feedline_server.fs.pinning import find_content_change
from feedline_server.plan.context import CONTENT_PIN_PREFIX
from feedline_server.planner.migration.files import compare_files
from feedline_server.planner.wiring import format_node_label
from feedline_server.store.catalog import Catalog, Version

_MAX_NODE_CHARACTERS = 200


def make_mismatch_error(
    catalog: Catalog, record: StoredDataset, position: Position, requested: Version, resumable: Version | None
) -> FailedPreconditionError:
    """Returns the error for a position that cannot resume on `requested`. It can on `resumable`, if there is one."""
    new, saved = requested.description, position.fingerprint
    is_spec_changed, is_data_changed = new.fingerprint.spec != saved.spec, new.fingerprint.data != saved.data
    subjects = ["spec"] * is_spec_changed + ["files or plugins"] * is_data_changed
    problem = (
        f"the position does not fit version {new.version} of {new.name!r}: "
        f"the {' and the '.join(subjects) or 'batch size'} changed since it was saved"
    )
    if resumable is None:
        hint = "; `feedline describe --pinned` on the server that saved it lists its files" if is_data_changed else ""
        return FailedPreconditionError(
            f"{problem}. This server's store lacks the position's version, so it cannot list the differences{hint}. "
            f"To continue, create the dataset from its earlier {' and '.join(subjects) or 'spec'}, with replace=True"
        )

    old = resumable.description
    old_plan, new_plan = catalog.read_plan(record, resumable), catalog.read_plan(record, requested)
    changes = compare_files(*([pins for _, pins in sorted(plan.pins.items())] for plan in (old_plan, new_plan)))
    details = changes.describe() or next(describe_differences(new_plan, old_plan, new, old))
    has_lost_files = changes.changed or (changes.removed and not is_spec_changed)
    if has_lost_files:
        remedy = "To continue without repeating rows, restore the removed or changed files and open it with "
    else:
        remedy = (
            f"To continue on version {new.version} without repeating or losing rows, open it with migrate=True, or use "
            "client.migrate_state or `feedline migrate`. To continue unchanged, open it with "
        )
    remedy += f"version={old.version}"
    if not old.cardinality.infinite:
        remedy += f". After that epoch, switch to version {new.version} with epoch={position.epoch + 1} and start=0"
    return FailedPreconditionError(f"{problem} ({details}). {remedy}")


def describe_differences(
    old: StoredPlan, new: StoredPlan, old_description: Dataset, new_description: Dataset
) -> Iterator[str]:
    """Yields the ways in which `old` differs from `new`, the most informative first. There is always at least one."""
    if old_description.fingerprint.spec != new_description.fingerprint.spec:
        for index, (old_node, new_node) in enumerate(zip_longest(old.pipeline.nodes, new.pipeline.nodes)):
            if old_node is None or new_node is None:
                yield f"it has {len(old.pipeline.nodes)} nodes, not {len(new.pipeline.nodes)}"
            elif _digest_node(old_node) != _digest_node(new_node):
                label = format_node_label(index, old_node)
                yield f"its {label} is `{_abbreviate_node(old_node)}`, not `{_abbreviate_node(new_node)}`"
        yield "its nodes are wired differently"
    elif old_description.batch_size != new_description.batch_size:
        yield f"its final batch has size {old_description.batch_size}, not {new_description.batch_size}"
    old_files, new_files = (
        {(name, size) for pins in plan.pins.values() for name, size in zip(pins.names, pins.sizes, strict=True)}
        for plan in (old, new)
    )
    old_names, new_names = ({name for name, _ in files} for files in (old_files, new_files))
    for name, _ in sorted(old_files ^ new_files):
        change = "is new" if name not in old_names else "has another size" if name in new_names else "is gone"
        yield f"its files differ: {name} {change}"
    for index in sorted(old.pins.keys() & new.pins.keys()):
        old_pins, new_pins = old.pins[index], new.pins[index]
        label = format_node_label(index, new.pipeline.nodes[index])
        is_comparable = old_pins.sizes == new_pins.sizes and new_pins.HasField("versions")
        if old_pins.names != new_pins.names:
            yield f"the files of {label} are in another order"
        elif is_comparable and (content_change := find_content_change(old_pins, new_pins, trust_samples=False)):
            yield f"its files differ: {content_change}"
        names = {*old_pins.inferred, *new_pins.inferred}
        for name in sorted(names, key=lambda name: (name.startswith(CONTENT_PIN_PREFIX), name)):
            if old_pins.inferred.get(name) != new_pins.inferred.get(name):
                yield f"the {name} differs in {label}"
    yield "the contents of its files differ"


def _digest_node(node: Node) -> str:
    return compute_digest(copy_without_fields(node, "id", "inputs"))


def _abbreviate_node(node: Node) -> str:
    text = " ".join(str(node)[: 5 * _MAX_NODE_CHARACTERS].split())
    return text if len(text) <= _MAX_NODE_CHARACTERS else text[:_MAX_NODE_CHARACTERS] + " ..."
