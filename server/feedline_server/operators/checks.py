"""Validation that several operators share."""

from collections.abc import Collection, Sequence
from typing import Any

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, INTEGER_DTYPES, Schema
from feedline_server.columnar.columns import NumericColumn
from feedline_server.columnar.layout import LeafColumn
from feedline_server.columnar.schema_merge import merge_schemas
from feedline_server.columnar.temporal_units import require_same_units
from feedline_server.common.validation import require_column, select_columns
from feedline_server.plan.context import PlanContext
from feedline_server.plan.node import Node


def require_column_names(names: Collection[str]) -> None:
    if not names:
        raise InvalidArgumentError("it names no column; name at least one")
    if "" in names:
        raise InvalidArgumentError("a column's name is empty")


def resolve_output_column(column: str, output: str, schema: Schema) -> str:
    """Returns the name of a result that replaces `column`, unless `output` names a new column for it."""
    require_column(column, schema)
    if output != column and output in schema:
        raise InvalidArgumentError(f"there is a column {output!r} already; give the output another name")
    return output or column


def select_key_columns(schema: Schema, names: Sequence[str], field: str) -> Schema:
    """Returns the columns `names`, whose values are compared for equality. `field` is the option that names them."""
    for name, column_type in (columns := select_columns(schema, names)).items():
        if column_type.dtype not in ("bool", *INTEGER_DTYPES, *BINARY_DTYPES):
            raise InvalidArgumentError(
                f"{field} names column {name!r}, which is {column_type}; it must hold integers, bools, strings or "
                "bytes, so convert it with map"
            )
    return columns


def format_value(values: LeafColumn, index: int) -> str:
    """Returns one of the flat `values` for an error message."""
    if isinstance(values, NumericColumn):
        return str(values.values[index])
    text = values.slice(index, index + 1).concat_values()[:80].tobytes().decode(errors="replace")
    return "None" if values.lengths[index] < 0 else repr(text)


def require_not_declared_infinite(node: Node[Any]) -> None:
    """Raises if the input `node`, which has ended, repeats infinitely. It can only have ended by being empty."""
    if node.is_declared_infinite:
        raise InvalidArgumentError(
            f"its input {node.label} should repeat without end, but a pass of it has no rows; check its paths and "
            "its filters, or remove that input"
        )


def merge_input_schemas(inputs: Sequence[Node[Any]], context: PlanContext) -> Schema:
    """Returns the schema of the union of the rows of `inputs`. Raises if their columns are incompatible."""
    if context.is_new:
        require_same_units((node.label, node.schema) for node in inputs)
    schema = inputs[0].schema
    for node in inputs[1:]:
        schema = merge_schemas(schema, node.schema, inputs[0].label, node.label)
    if context.is_new:
        _require_same_classes([node for node in inputs if node.properties.classes])
    return schema


def _require_same_classes(inputs: Sequence[Node[Any]]) -> None:
    for node in inputs[1:]:
        if list(node.properties.classes) != list(inputs[0].properties.classes):
            raise InvalidArgumentError(
                f"{inputs[0].label} and {node.label} have different classes, so one label would denote two classes; "
                "give each read_files the same classes=, with the names of both"
            )
