"""Converts Arrow schemas to column types, and record batches to blocks."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import INTEGER_DTYPES, ColumnType, Schema
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import Column, NumericColumn
from feedline_server.common.digest import compute_digest
from feedline_server.common.validation import require_column
from feedline_server.formats.arrow.extensions import TensorLayout, build_tensor_error, find_tensor, find_unit
from feedline_server.formats.arrow.json_text import convert_to_json_text
from feedline_server.formats.arrow.values import MissingValueError, convert_array, get_stored_type, is_list
from feedline_server.formats.base import FormatContext

_DTYPES_BY_ARROW_NAME = {"halffloat": "float16", "float": "float32", "double": "float64", "null": "string"}
_DTYPES_BY_ARROW_NAME |= dict.fromkeys(("string", "large_string", "string_view"), "string")
_DTYPES_BY_ARROW_NAME |= dict.fromkeys(("binary", "large_binary", "binary_view"), "bytes")
_DTYPES_BY_ARROW_NAME |= {name: name for name in ("bool", *INTEGER_DTYPES)}
_NUMERIC_ARRAY_TYPES = pa.IntegerArray, pa.FloatingPointArray

# Arrow imports pandas, where that is installed, when it first makes an array. No batch should wait for that.
pa.array([0])


class LeafField(NamedTuple):
    """One column: the names of its enclosing fields, the sizes of its enclosing lists, and the type of its values."""

    path: tuple[str, ...]
    list_sizes: tuple[int | None, ...]
    type: pa.DataType
    #: From its extension type: the tensor layout of the last `list_sizes`, its unit, or why it cannot be read.
    tensor: TensorLayout | None = None
    unit: str = ""
    error: str = ""
    #: Whether it stands for a whole top-level field of any type, which is read as JSON text.
    is_json: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def get_column_type(self) -> ColumnType:
        if self.error:
            raise InvalidArgumentError(self.error)
        arrow_type, unit = self.type, self.unit
        if pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type):
            dtype, unit = f"int{arrow_type.bit_width}", str(arrow_type)
        elif pa.types.is_decimal(arrow_type):
            dtype = "string"
        elif pa.types.is_fixed_size_binary(arrow_type):
            dtype = "bytes"
        elif not (dtype := _DTYPES_BY_ARROW_NAME.get(str(arrow_type), "")):
            raise InvalidArgumentError(
                f"column {self.name!r} has the unsupported type {arrow_type}; leave it out of columns="
            )
        return functools.reduce(ColumnType.with_leading_dim, reversed(self.list_sizes), ColumnType(dtype, unit=unit))


def find_leaves(schema: pa.Schema, flatten_tensors: bool) -> Iterator[LeafField]:
    for field in schema:
        yield from _find_field_leaves(field, (field.name,), (), flatten_tensors)


def merge_json_leaves(leaves: list[LeafField], json_columns: Mapping[str, bool]) -> list[LeafField]:
    """Returns `leaves` with one leaf for each of `PlanContext.json_columns`, instead of those of its fields."""
    if not json_columns:
        return leaves
    field_names = {leaf.path[0] for leaf in leaves}
    names = [name for name, is_optional in json_columns.items() if is_optional or name in field_names]
    json_leaves = [LeafField((name,), (), pa.large_string(), is_json=True) for name in names]
    return [leaf for leaf in leaves if leaf.path[0] not in names] + json_leaves


def _find_field_leaves(
    field: pa.Field, path: tuple[str, ...], list_sizes: tuple[int | None, ...], flatten_tensors: bool
) -> list[LeafField]:
    arrow_type = get_stored_type(field.type)
    if pa.types.is_struct(arrow_type):
        leaves = [
            leaf
            for child in arrow_type
            for leaf in _find_field_leaves(child, (*path, child.name), list_sizes, flatten_tensors)
        ]
    elif is_list(arrow_type):
        size = getattr(arrow_type, "list_size", None)
        leaves = _find_field_leaves(arrow_type.value_field, path, (*list_sizes, size), flatten_tensors)
    else:
        return [LeafField(path, list_sizes, arrow_type, unit=find_unit(field))]
    try:
        if flatten_tensors or not (tensor := find_tensor(field)):
            return leaves
        depth = len(list_sizes) + (1 if tensor.permutation else len(tensor.shape))
        if [(leaf.path, len(leaf.list_sizes)) for leaf in leaves] != [(path, depth)]:
            raise build_tensor_error(field)
    except InvalidArgumentError as error:
        return [leaf._replace(error=str(error)) for leaf in leaves]
    return [leaves[0]._replace(list_sizes=(*list_sizes, *tensor.shape), tensor=tensor)]


def select_leaves(leaves: Sequence[LeafField], context: FormatContext) -> list[LeafField]:
    counts = Counter(leaf.name for leaf in leaves)
    if not counts:
        raise InvalidArgumentError("it has no columns")
    by_name, names = {leaf.name: leaf for leaf in leaves}, context.select_columns(counts)
    for name in names:
        if counts[name] > 1:
            raise build_duplicate_error(name)
    return [by_name[name] for name in names]


def build_duplicate_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"several columns are named {name!r}; rename one, or leave it out of columns=")


class BatchConverter:
    """Converts record batches to blocks of one schema."""

    def __init__(
        self, columns: Sequence[LeafField], fill_null: Mapping[str, int], absent_fields: Collection[str] = ()
    ) -> None:
        """`absent_fields` names the top-level fields that the batches lack, whose values are all missing."""
        self.leaves, self._absent_fields = {leaf.name: leaf for leaf in columns}, absent_fields
        self.schema: Schema = {name: leaf.get_column_type() for name, leaf in self.leaves.items()}
        self._fill_values: dict[str, int] = {}
        #: The files that share this converter also share its projections.
        self._projections: dict[tuple[str, ...], BatchConverter] = {}
        for name in fill_null.keys() - {"*"}:
            require_column(name, self.schema)
            if self.schema[name].dtype not in ("bool", *INTEGER_DTYPES):
                raise InvalidArgumentError(
                    f"fill_null names {name!r}, which is {self.schema[name]}; it is for integers and bools"
                )
        for name, column_type in self.schema.items():
            fill_value = fill_null.get(name, fill_null.get("*"))
            if fill_value is not None and column_type.dtype in ("bool", *INTEGER_DTYPES):
                if np.array(fill_value).astype(column_type.dtype) != fill_value:
                    raise InvalidArgumentError(
                        f"fill_null is {fill_value} for column {name!r}, which does not fit {column_type.dtype}"
                    )
                self._fill_values[name], self.schema[name] = fill_value, replace(column_type, is_filled=True)

    @functools.cached_property
    def cache_key(self) -> str:
        """Identifies its results in caches."""
        return compute_digest(
            None, repr((self.schema, self._fill_values, [leaf.tensor for leaf in self.leaves.values()]))
        )

    @functools.cached_property
    def field_names(self) -> list[str]:
        """The top-level fields that it reads."""
        return [
            *dict.fromkeys(leaf.path[0] for leaf in self.leaves.values() if leaf.path[0] not in self._absent_fields)
        ]

    def with_projection(self, names: Iterable[str]) -> BatchConverter:
        names = tuple(names)
        if names not in self._projections:
            fill_values = {name: self._fill_values[name] for name in names if name in self._fill_values}
            leaves = [self.leaves[name] for name in names]
            self._projections[names] = BatchConverter(leaves, fill_values, self._absent_fields)
        return self._projections[names]

    def get_parquet_paths(self, arrow_schema: pa.Schema) -> list[str]:
        """Returns the column paths to request from Parquet. A dotted path can enter structs, but not lists."""
        names = {}
        for leaf in self.leaves.values():
            if leaf.path[0] not in self._absent_fields:
                depth, field_type = 1, arrow_schema.field(leaf.path[0]).type
                while (
                    not leaf.is_json
                    and pa.types.is_struct(field_type)
                    and (index := field_type.get_field_index(leaf.path[depth])) >= 0
                ):
                    depth, field_type = depth + 1, field_type.field(index).type
                names[".".join(leaf.path[:depth])] = True
        return [*names]

    def convert(self, batch: pa.RecordBatch) -> Block:
        """Errors name the column, but not the file or row."""
        columns: dict[str, Column] = {}
        for name, column_type in self.schema.items():
            field_name, *path = (leaf := self.leaves[name]).path
            array = pa.nulls(batch.num_rows) if field_name in self._absent_fields else batch.column(field_name)
            try:
                if leaf.is_json:
                    array = convert_to_json_text(array)
                if isinstance(array, _NUMERIC_ARRAY_TYPES) and not array.null_count:
                    # A fast path, since a table can have thousands of such columns.
                    columns[name] = NumericColumn(array.to_numpy())
                else:
                    columns[name] = convert_array(array, path, column_type, self._fill_values.get(name), leaf.tensor)
            except MissingValueError as error:
                raise MissingValueError(
                    error.row,
                    f"column {name!r} has a missing value, which {column_type.dtype} cannot hold; "
                    "give a replacement value with fill_null=",
                ) from None
            except pa.ArrowInvalid as error:
                raise DataLossError(f"column {name!r} is corrupt: {error}") from None
            except (pa.ArrowNotImplementedError, pa.ArrowCapacityError) as error:
                raise InvalidArgumentError(
                    f"column {name!r} has an unsupported type or size ({error}); leave it out of columns="
                ) from None
        return Block.from_table(batch.num_rows, columns)

    def convert_with_location(self, batch: pa.RecordBatch, path: str, first_row: int) -> Block:
        """Like `convert`, with `path` and a row index relative to `first_row` in errors."""
        try:
            return self.convert(batch)
        except MissingValueError as error:
            raise InvalidArgumentError(f"{path}, row {first_row + error.row}: {error}") from None
        except (DataLossError, InvalidArgumentError) as error:
            raise type(error)(f"{path}, from row {first_row}: {error}") from None
