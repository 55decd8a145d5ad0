"""Reads an input of tokenize_chat as Python values: from one column of JSON text, or from a column for each field."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from feedline.errors import InvalidArgumentError
from feedline.schema import BINARY_DTYPES, ColumnType, Schema
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, get_numeric_values
from feedline_server.common.validation import require_column
from feedline_server.operators.chat.errors import ConversationError

#: The fields that are lists of objects. A schema does not say at which level of a dotted name a list is.
_LIST_FIELDS = ("tool_calls", "content")
_DIRECT_READ_HINT = "let tokenize_chat read it from the source, and name none of its fields before that"


def has_field(name: str, schema: Schema) -> bool:
    return any(other == name or other.startswith(name + ".") for other in schema)


class FieldReader:
    """Reads the column `name`, or assembles the objects whose fields are the columns below `name`."""

    def __init__(self, name: str, schema: Schema, list_depth: int | None = None) -> None:
        """`list_depth` is the number of lists around the field, or None for a top-level one."""
        if not has_field(name, schema):
            require_column(name, schema)
        self.name, self.column_names = name, [other for other in schema if has_field(name, {other: schema[other]})]
        self._fields: dict[str, FieldReader] = {}
        if name in schema:
            self.column_names = [name]
            _check_column_type(name, schema[name], is_top_level=list_depth is None)
            return
        self._is_list = all(len(schema[other].shape or ()) > (list_depth or 0) for other in self.column_names)
        if self._is_list and list_depth is not None and name.rpartition(".")[2] not in _LIST_FIELDS:
            raise InvalidArgumentError(f"{name!r} may be an object of lists or a list of objects; {_DIRECT_READ_HINT}")
        for key in dict.fromkeys(other[len(name) + 1 :].partition(".")[0] for other in self.column_names):
            self._fields[key] = FieldReader(f"{name}.{key}", schema, (list_depth or 0) + self._is_list)

    def read_values(self, columns: Mapping[str, Column]) -> list[Any]:
        """Returns a value for each row. Pass it to `decode_value`, which raises the errors of that row."""
        if not self._fields:
            return _to_python(columns[self.name])
        values = zip(*(_to_python(columns[name]) for name in self.column_names), strict=True)
        return [dict(zip(self.column_names, row, strict=True)) for row in values]

    def decode_value(self, value: Any) -> Any:
        return self._assemble_value(value) if self._fields else self._decode_strings(value)

    def _assemble_value(self, values: Mapping[str, Any]) -> Any:
        if not self._fields:
            value = self._decode_strings(values[self.name])
            if self.name.endswith(".content") and isinstance(value, str) and value.startswith('[{"type"'):
                raise ConversationError(f"{self.name!r} may be text or the JSON of content parts; {_DIRECT_READ_HINT}")
            return value
        if not self._is_list:
            return self._assemble_object(values)
        if len({len(values[name]) for name in self.column_names}) > 1:
            raise ConversationError(f"the fields of {self.name!r} have different lengths")
        items = zip(*(values[name] for name in self.column_names), strict=True)
        return [self._assemble_object(dict(zip(self.column_names, item, strict=True))) for item in items]

    def _assemble_object(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Omits what a column holds for a missing value."""
        fields = {key: field._assemble_value(values) for key, field in self._fields.items()}
        return {key: value for key, value in fields.items() if value not in (None, [], {}) and value == value}

    def _decode_strings(self, value: Any) -> Any:
        if isinstance(value, list):
            return [*map(self._decode_strings, value)]
        try:
            return value.decode() if isinstance(value, bytes) else value
        except UnicodeDecodeError as error:
            raise ConversationError(f"column {self.name!r} is not UTF-8, from byte {error.start} on") from None


def _check_column_type(name: str, column_type: ColumnType, is_top_level: bool) -> None:
    is_nested_list = column_type.shape is not None and all(size is None for size in column_type.shape)
    if (
        not is_nested_list
        or column_type.layout == "sparse"
        or (is_top_level and column_type.dtype not in BINARY_DTYPES)
    ):
        raise InvalidArgumentError(f"column {name!r} is {column_type}; it must hold objects, or their JSON text")


def _to_python(column: Column) -> list[Any]:
    """Strings are returned as bytes."""
    if isinstance(column, ListColumn):
        items = _to_python(column.items)
        return [items[start:stop] for start, stop in pairwise(column.offsets.tolist())]
    if isinstance(column, BinaryColumn):
        data, ranges = column.data.data, zip(column.starts.tolist(), column.lengths.tolist(), strict=True)
        return [None if length < 0 else data[start : start + length].tobytes() for start, length in ranges]
    return list(get_numeric_values(column).tolist())
