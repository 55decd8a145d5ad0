"""The default pad value of label columns, for pack, batch and bucket."""

from collections.abc import Mapping

import numpy as np

from feedline._builder.labels import IGNORE_INDEX, is_label_name
from feedline.errors import InvalidArgumentError
from feedline.schema import INTEGER_DTYPES, ColumnType, Schema
from feedline.v1.operators_pb2 import Pad
from feedline_server.columnar.pad import is_padded_by_wildcard
from feedline_server.common.digest import copy_without_fields
from feedline_server.plan.context import PlanContext

_PIN_NAME = "pad value of the label columns"


def resolve_label_pads(
    pads: Mapping[str, Pad], schema: Schema, context: PlanContext, is_explicit: bool
) -> dict[str, Pad]:
    """Returns the pads to add to `pads` for the label columns that "*" would pad with a valid id.

    `is_explicit` says whether the user gave the value of "*". A pin records the result, since a stored spec does not
    list its columns. Datasets of format 1 have no such pin, and keep their padding.
    """
    if "*" not in pads or not (context.is_new or _PIN_NAME in context.pins.inferred):
        return {}
    wildcard = pads["*"]
    columns = {
        name: column_type
        for name, column_type in schema.items()
        if name not in pads and is_padded_by_wildcard(column_type)
    }
    names = find_label_columns(columns, (wildcard.value or wildcard.real) if is_explicit else None)
    if names:
        context.get_or_pin(_PIN_NAME, str(IGNORE_INDEX).encode)
    label_pad = copy_without_fields(wildcard)
    label_pad.value = IGNORE_INDEX
    return dict.fromkeys(names, label_pad)


def find_label_columns(columns: Schema, wildcard_value: float | None) -> list[str]:
    """Returns those of `columns` that are padded with IGNORE_INDEX instead of `wildcard_value`.

    `columns` are the padded columns that have no pad value of their own. `wildcard_value` is None if the spec has none.
    """
    names = [name for name, column_type in columns.items() if is_label_name(name) and _is_integer_list(column_type)]
    if wildcard_value is not None and (wildcard_value < 0 or len(names) == len(columns)):
        return []
    for name in names:
        if np.dtype(columns[name].dtype).kind == "u":
            raise InvalidArgumentError(
                f"label column {name!r} is {columns[name].dtype}, which cannot hold the pad value {IGNORE_INDEX} that "
                f"losses ignore; cast it to int64 with map, or name it in pad= with a value that your loss ignores"
            )
    return names


def _is_integer_list(column_type: ColumnType) -> bool:
    return column_type.dtype in INTEGER_DTYPES and column_type.layout == "dense" and len(column_type.shape or ()) == 1
