"""Merging schemas whose columns differ in shape, and converting blocks to the merged schema."""

from dataclasses import replace

from feedline.errors import InvalidArgumentError
from feedline.schema import ColumnType, PhysicalLayout, Schema, Shape
from feedline_server.columnar.block import Block
from feedline_server.columnar.layout import widen_column
from feedline_server.columnar.temporal_units import merge_units


def merge_schemas(first: Schema, second: Schema, first_label: str, second_label: str) -> Schema:
    """Returns the most specific schema that fits both, which is the object `first` if that does.

    Raises InvalidArgumentError, which names the schemas by their labels, if there is none.
    """
    if first is second:
        return first
    for name in first.keys() ^ second.keys():
        present, absent = (first_label, second_label) if name in first else (second_label, first_label)
        raise InvalidArgumentError(
            f"column {name!r} is in {present} but not in {absent}; "
            "columns are matched by name, so select only the shared ones"
        )
    merged = {}
    for name, left in first.items():
        right = second[name]
        if left.unit != right.unit or left.is_filled != right.is_filled:
            left = replace(left, unit=merge_units(left.unit, right.unit), is_filled=left.is_filled or right.is_filled)
        if left == right:
            merged[name] = left
            continue
        shape = _merge_shapes(left.shape, right.shape)
        if left.dtype != right.dtype:
            mismatch = "dtypes"
        elif left.layout != right.layout:
            mismatch = "layouts"
        elif left.layout == "ragged" and (shape is None or _get_list_depth(left) != _get_list_depth(right)):
            mismatch = "depths of ragged columns"
        else:
            merged[name] = left.with_shape(shape, left.layout)
            continue
        raise InvalidArgumentError(
            f"column {name!r} is {first[name]} in {first_label} but {right} in {second_label}; "
            f"the {mismatch} must be equal"
        )
    # `conform_block` returns at once for an identical object.
    return first if all(merged[name] is column_type for name, column_type in first.items()) else merged


def _merge_shapes(first: Shape, second: Shape) -> Shape:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(left if left == right else None for left, right in zip(first, second, strict=True))


def _get_list_depth(column_type: ColumnType) -> int:
    return 1 + _get_list_depth(column_type.item_type) if column_type.physical_layout is PhysicalLayout.LIST else 0


def conform_block(block: Block, source: Schema, target: Schema) -> Block:
    """Converts a block of the schema `source` to `target`, which `merge_schemas` derived from it."""
    if not block.row_count or source is target:
        return block
    if source == target:
        return block.select(target)
    columns = {name: widen_column(block.columns[name], source[name], target[name]) for name in target}
    return block._replace(columns=columns)
