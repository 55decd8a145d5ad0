"""Reconciles the schemas of one source's Parquet or Arrow files."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES
from feedline.v1 import formats_pb2, sources_pb2
from feedline_server.columnar.temporal_units import is_same_unit
from feedline_server.formats.arrow.columns import (
    BatchConverter,
    LeafField,
    build_duplicate_error,
    find_leaves,
    merge_json_leaves,
    select_leaves,
)
from feedline_server.formats.base import FormatContext

type TableSpec = sources_pb2.ReadParquet | formats_pb2.ReadArrow


def build_converters(
    files: Sequence[tuple[str, pa.Schema]], spec: TableSpec, context: FormatContext
) -> list[BatchConverter]:
    """Returns a converter for each (path, schema). All have the same columns, and equal schemas share one."""
    keys = [schema.remove_metadata().serialize().to_pybytes() for _, schema in files]
    distinct: dict[bytes, tuple[str, pa.Schema]] = {}
    for key, file in zip(keys, files, strict=True):
        distinct.setdefault(key, file)
    leaves, json_columns = {}, context.plan_context.pin_json_columns()
    for path, schema in distinct.values():
        try:
            leaves[path] = merge_json_leaves([*find_leaves(schema, spec.flatten_tensors)], json_columns)
        except UnicodeDecodeError as error:
            raise DataLossError(f"{path} is corrupt: a field's name is not UTF-8 ({error})") from None
    union = _merge_leaves(leaves)
    converters = {}
    for key, (path, schema) in distinct.items():
        try:
            columns = select_leaves([leaf for leaf, _ in union.values()], context)
            matched = _match_leaves([union[leaf.name] for leaf in columns], leaves[path], spec)
            field_counts = {leaf.path[0]: len(schema.get_all_field_indices(leaf.path[0])) for leaf in matched}
            if repeated := next((name for name, count in field_counts.items() if count > 1), None):
                raise build_duplicate_error(repeated)
            absent = {name for name, count in field_counts.items() if not count}
            converters[key] = BatchConverter(matched, spec.fill_null, absent)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{path}: {error}") from None
    if context.plan_context.is_new:
        _require_same_units({distinct[key][0]: converter for key, converter in converters.items()})
    return [converters[key] for key in keys]


def _is_untyped(leaf: LeafField) -> bool:
    """Writers give the null type to a column that has no value in their file."""
    return bool(pa.types.is_null(leaf.type))


def _merge_leaves(leaves: Mapping[str, Sequence[LeafField]]) -> dict[str, tuple[LeafField, str]]:
    """Returns each column's leaf from the first file that has a type for it, with that file's path."""
    union: dict[str, tuple[LeafField, str]] = {}
    for path, file_leaves in leaves.items():
        for leaf in file_leaves:
            if leaf.name not in union or (_is_untyped(union[leaf.name][0]) and not _is_untyped(leaf)):
                union[leaf.name] = leaf, path
    structs = {parent for leaf, _ in union.values() for parent in _list_parents(leaf)}
    return {name: entry for name, entry in union.items() if not (_is_untyped(entry[0]) and entry[0].path in structs)}


def _list_parents(leaf: LeafField) -> list[tuple[str, ...]]:
    return [leaf.path[:depth] for depth in range(1, len(leaf.path))]


def _match_leaves(
    columns: Sequence[tuple[LeafField, str]], file_leaves: Sequence[LeafField], spec: TableSpec
) -> list[LeafField]:
    """Returns one file's leaf for each column. Where the file has no values, that is the merged leaf."""
    by_name: dict[str, list[LeafField]] = {}
    for leaf in file_leaves:
        by_name.setdefault(leaf.name, []).append(leaf)
    by_path = {leaf.path: leaf for leaf in file_leaves}
    matched = []
    for column, other_path in columns:
        match by_name.get(column.name, []):
            case []:
                parent = next(
                    (by_path[parent_path] for parent_path in _list_parents(column) if parent_path in by_path), None
                )
                _require_may_be_absent(column, other_path, parent, spec)
                matched.append(column)
            case [leaf]:
                matched.append(column if _is_untyped(leaf) and _can_adopt(leaf, column, spec) else leaf)
            case _:
                raise build_duplicate_error(column.name)
    return matched


def _can_adopt(untyped: LeafField, column: LeafField, spec: TableSpec) -> bool:
    """An untyped leaf is read as strings, which `merge_schemas` already reconciles with strings of any shape."""
    return len(untyped.list_sizes) <= len(column.list_sizes) and (
        spec.allow_missing or column.get_column_type().dtype != "string"
    )


def _require_may_be_absent(column: LeafField, other_path: str, parent: LeafField | None, spec: TableSpec) -> None:
    """`parent` is the file's leaf where `other_path` has a struct around the column, if there is one."""
    if parent and not _is_untyped(parent):
        raise InvalidArgumentError(
            f"column {parent.name!r} is {parent.type}, but a struct in {other_path}; read the files separately"
        )
    absence = f"it lacks the column {column.name!r}, which {other_path} has"
    if not (parent or spec.allow_missing):
        raise InvalidArgumentError(
            f"{absence}; give allow_missing=True to read missing values there, or name the shared ones in columns="
        )
    dtype = column.get_column_type().dtype
    if (
        dtype not in (*FLOAT_DTYPES, *BINARY_DTYPES)
        and None not in column.list_sizes
        and not {column.name, "*"} & spec.fill_null.keys()
    ):
        raise InvalidArgumentError(f"{absence}, and {dtype} has no missing value; give one with fill_null=")


def _require_same_units(converters: Mapping[str, BatchConverter]) -> None:
    """Temporal values are read as integers, so their units must be equal. `converters` is keyed by path."""
    (first_path, first), *others = converters.items()
    for path, converter in others:
        for name, column_type in converter.schema.items():
            if not is_same_unit(first.schema[name].unit, column_type.unit):
                raise InvalidArgumentError(
                    f"column {name!r} is {first.schema[name]} in {first_path} but {column_type} in {path}; times "
                    "arrive as integers, so their units must be equal. Read the files separately, or leave it out "
                    "of columns="
                )
