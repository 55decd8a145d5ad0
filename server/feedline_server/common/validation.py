"""Validation of the options and column names in a spec. Every check raises InvalidArgumentError."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from google.protobuf.message import Message

from feedline.errors import InvalidArgumentError
from feedline.schema import Schema
from feedline.v1.pipeline_pb2 import Node


def get_choice(spec: Message, field: str, choices: Sequence[str]) -> str:
    """Returns the value of a string field, which must be one of `choices`, or the first choice if it is unset."""
    value: str = getattr(spec, field) or choices[0]
    if value not in choices:
        choice_list = ", ".join(repr(choice) for choice in choices if choice)
        raise InvalidArgumentError(f"{field} is {value!r}; it must be one of {choice_list}, or be left out")
    return value


def get_options(node: Node) -> Any:
    """Returns the message with `on_error`, `seed` and `reshuffle`: a file source's FileOptions, or else the spec."""
    spec = getattr(node, node.WhichOneof("op") or "")
    return getattr(spec, "options", spec)


def reject_fields(spec: Message, fields: Sequence[str], required_option: str) -> None:
    """Raises if `spec` sets one of `fields`, which have no effect without `required_option`."""
    for field, _ in spec.ListFields():
        if field.name in fields:
            raise InvalidArgumentError(
                f"{field.name} only applies with {required_option}; give that too, or leave it out"
            )


class ColumnReplacement(NamedTuple):
    """The column `output` replaces `column`, or with `keep` is inserted after it."""

    column: str
    output: str
    keep: bool

    def apply[V](self, columns: Mapping[str, V], new_value: V) -> dict[str, V]:
        """Returns a copy of a schema or of a block's columns, with `new_value` as `output`."""
        items = [(name, value) for name, value in columns.items() if self.keep or name != self.column]
        if self.output in dict(items):
            raise InvalidArgumentError(f"there is a column {self.output!r} already; give output= another name")
        items.insert(list(columns).index(self.column) + self.keep, (self.output, new_value))
        return dict(items)


def require_at_least(minimum: int, field: str, value: int, hint: str = "") -> None:
    if value < minimum:
        raise InvalidArgumentError(f"{field} is {value}; it must be at least {minimum}{hint}")


def require_valid_cardinality(count: int) -> int:
    if count >= 2**64:
        raise InvalidArgumentError(f"it would have {count:,} elements; the maximum is 2^64 - 1")
    return count


def select_columns(schema: Schema, names: Iterable[str]) -> Schema:
    """Returns the columns of `schema` in `names`, in that order."""
    selected: Schema = {}
    for name in names:
        require_column(name, schema)
        if name in selected:
            raise InvalidArgumentError(f"column {name!r} is named twice")
        selected[name] = schema[name]
    return selected


def require_column(name: str, names: Iterable[str]) -> None:
    if name not in names:
        raise InvalidArgumentError(f"there is no column {name!r}; the columns are {', '.join(map(repr, names))}")
