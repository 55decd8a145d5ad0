"""Refuses the differences between two nodes that no migration can bridge."""

from feedline.v1.store_pb2 import Pins
from feedline_server.common.digest import compute_digest, copy_without_fields
from feedline_server.execution.properties import Volatility
from feedline_server.operators.tabular.join import Join
from feedline_server.planner.migration.files import FileChanges, compare_files
from feedline_server.planner.migration.node_pair import NodePair
from feedline_server.sources.file_source import FileSource
from feedline_server.store.migrations.text import FORMAT_1_PIN


def check_volatility(pair: NodePair) -> None:
    if any(node.properties.volatility & (Volatility.ROWS | Volatility.DELETES) for node in (pair.old, pair.new)):
        raise pair.create_refusal("it reads a table, whose rows cannot be counted again")


def check_operator(pair: NodePair) -> None:
    """Checks the nodes' own specs and pins, except for the files of a file source."""
    old, new = pair.old, pair.new
    if old.kind != new.kind or (len(old.inputs) != len(new.inputs) and old.kind != "concatenate"):
        raise pair.create_refusal(f"the state's version has {old.label} in its position")
    old_fields, new_fields = (
        {field.name: value for field, value in node.get_canonical_spec().ListFields()} for node in (old, new)
    )
    if compute_digest(old.get_canonical_spec()) != compute_digest(new.get_canonical_spec()):
        changes = (
            f"its {name} was {old_fields.get(name, 'unset')!s:.80} and is now {new_fields.get(name, 'unset')!s:.80}"
            for name in old_fields | new_fields
            if name not in ("path", "paths") and old_fields.get(name) != new_fields.get(name)
        )
        problem = "; ".join(changes)
        # The spec of a dataset from store format 1 has options that its author never wrote.
        unset_options = (
            f"{name}={value!r}"
            for name, value in old_fields.items()
            if name not in new_fields and isinstance(value, bool | int | str)
        )
        if options := ", ".join(unset_options):
            problem += f"; to keep its rows, pass {options}"
        raise pair.create_refusal(" ".join(problem.split()))
    if isinstance(old, Join) and isinstance(new, Join) and not new.has_rows_of(old):
        raise pair.create_refusal("its table changed; only keys may be added, and only without on_missing='flag'")
    if isinstance(old, FileSource) or old.kind in ("split", "cache", "window"):  # Their pins describe their rows.
        return
    if old.kind == "load_files":
        check_files(pair)
        return
    old_pins, new_pins = _get_pins(pair)
    for name in sorted({*old_pins.inferred, *new_pins.inferred}):
        if old_pins.inferred.get(name) != new_pins.inferred.get(name):
            raise pair.create_refusal(f"its pinned {name} changed")
    old_digest, new_digest = (
        compute_digest(copy_without_fields(pins, "versions", "base_directories")) for pins in (old_pins, new_pins)
    )
    if check_files(pair).added or old_digest != new_digest:
        raise pair.create_refusal("its files changed")


def check_files(pair: NodePair) -> FileChanges:
    """Returns the changes to the node's files, if files were at most added."""
    old_pins, new_pins = _get_pins(pair)
    changes = compare_files([old_pins], [new_pins])
    if changes.removed or changes.changed:
        raise pair.create_refusal(f"files may only be added ({changes._replace(added=[]).describe()})")
    if changes.new_indices != sorted(changes.new_indices):
        raise pair.create_refusal("its earlier files are in another order")
    return changes


def check_decoding(pair: NodePair) -> None:
    """Checks that a file source decodes its earlier files as it did before."""
    for name, old_type in pair.old.schema.items():
        # Equal column types can have different units.
        if (new_type := pair.new.schema.get(name)) and new_type == old_type and new_type.unit != old_type.unit:
            old_unit, new_unit = (column_type.unit or column_type.dtype for column_type in (old_type, new_type))
            raise pair.create_refusal(f"its column {name!r} was {old_unit} and is now {new_unit}")
    old_pins, new_pins = _get_pins(pair)
    if FORMAT_1_PIN in old_pins.inferred and (features := sorted({*new_pins.inferred} - {*old_pins.inferred})):
        raise pair.create_refusal(f"its files have {features[0]}, which the state's version reads differently")


def check_columns(pair: NodePair) -> None:
    """The rows that are held downstream must keep their values."""
    old, new = pair.old, pair.new
    for name in old.schema | new.schema:
        if old.schema.get(name) != new.schema.get(name):
            old_type, new_type = (node.schema.get(name, "absent") for node in (old, new))
            raise pair.create_refusal(f"its column {name!r} was {old_type} and is now {new_type}")
    if [*old.properties.classes] != [*new.properties.classes]:
        raise pair.create_refusal("its classes changed, and with them its labels; classes= fixes them")


def _get_pins(pair: NodePair) -> tuple[Pins, Pins]:
    return pair.old_builder.get_pins(pair.old), pair.migration.new_builder.get_pins(pair.new)
