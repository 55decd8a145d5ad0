"""The structure of JSON values: a dict for an object, a list of one item for an array, or the name of a dtype.

It is pinned as JSON. The name is empty if only nulls have been seen.
"""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa

from feedline.errors import InvalidArgumentError
from feedline_server.formats.arrow.columns import LeafField
from feedline_server.formats.text.values import ARROW_TYPES

type Structure = Any
type Path = tuple[str, ...]

_MAX_DEPTH = 32
_SNIFFED_DTYPES = {"NULL": "", "BOOLEAN": "bool", "DOUBLE": "float64"} | dict.fromkeys(
    ("BIGINT", "UBIGINT", "HUGEINT"), "int64"
)
_NUMERIC_DTYPES = ("int64", "uint64", "float64")


def convert_sniffed_structure(sniffed: Any, depth: int = 0) -> Structure:
    """Values of mixed types, and those nested too deeply, become strings that hold their JSON."""
    if isinstance(sniffed, str) or depth > _MAX_DEPTH:
        return _SNIFFED_DTYPES.get(str(sniffed), "string") if isinstance(sniffed, str) else "string"
    if isinstance(sniffed, list):
        return [convert_sniffed_structure(sniffed[0], depth + 1)]
    return {key: convert_sniffed_structure(field, depth + 1) for key, field in sniffed.items()}


def merge_structures(first: Structure, second: Structure) -> Structure:
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: merge_structures(first.get(key, ""), second.get(key, "")) for key in first | second}
    if isinstance(first, list) and isinstance(second, list):
        return [merge_structures(first[0], second[0])]
    if first == second or "" in (first, second):
        return second if first == "" else first
    return (
        max(first, second, key=_NUMERIC_DTYPES.index)
        if first in _NUMERIC_DTYPES and second in _NUMERIC_DTYPES
        else "string"
    )


def iter_leaves(structure: Structure, path: Path = (), list_sizes: tuple[None, ...] = ()) -> Iterator[LeafField]:
    if isinstance(structure, dict):
        for key, field in structure.items():
            yield from iter_leaves(field, (*path, key), list_sizes)
    elif isinstance(structure, list):
        yield from iter_leaves(structure[0], path, (*list_sizes, None))
    else:
        yield LeafField(path, list_sizes, ARROW_TYPES[structure or "string"])


def iter_objects(structure: Structure, path: Path = ()) -> Iterator[tuple[Path, dict[str, Structure]]]:
    """Yields every object with its path, parents first. Lists add nothing to a path."""
    if isinstance(structure, list):
        yield from iter_objects(structure[0], path)
    elif isinstance(structure, dict):
        yield path, structure
        for key, field in structure.items():
            yield from iter_objects(field, (*path, key))


def get_item_type(structure: Structure, path: Path) -> Structure:
    """Returns the structure at `path`, inside any lists, or None if there is no such path."""
    if isinstance(structure, list):
        return get_item_type(structure[0], path)
    if not path:
        return structure
    return get_item_type(structure.get(path[0]), path[1:]) if isinstance(structure, dict) else None


def replace_item_type(structure: Structure, path: Path, dtype: str) -> Structure:
    """Returns a copy with `dtype` at `path`, inside any lists. It is unchanged if it has no such path."""
    if isinstance(structure, list):
        return [replace_item_type(structure[0], path, dtype)]
    if not path:
        return dtype
    if not (isinstance(structure, dict) and path[0] in structure):
        return structure
    return structure | {path[0]: replace_item_type(structure[path[0]], path[1:], dtype)}


def set_field_type(structure: Structure, name: str, dtype: str) -> Structure:
    """Returns a copy in which the field with the dotted `name` exists and has `dtype`. Each [] in it is a list."""
    item = dtype.replace("[]", "")
    if item not in ARROW_TYPES:
        raise InvalidArgumentError(
            f"schema gives {name!r} the type {dtype!r}; it must be one of {', '.join(ARROW_TYPES)}"
        )
    if isinstance(structure, list):
        return [set_field_type(structure[0], name, dtype if name else dtype.removesuffix("[]"))]
    if not name:
        return [set_field_type("", "", dtype[:-2])] if dtype.endswith("[]") else item
    fields = structure if isinstance(structure, dict) else {}
    key = name if name in fields else next((key for key in fields if name.startswith(key + ".")), name.split(".")[0])
    return fields | {key: set_field_type(fields.get(key, ""), name[len(key) + 1 :], dtype)}


def prune_structure(structure: Structure, paths: Collection[Path], path: Path = ()) -> Structure:
    """Returns a copy with only the leaves at `paths`, or None if it has none of them."""
    if isinstance(structure, dict):
        fields = {key: prune_structure(field, paths, (*path, key)) for key, field in structure.items()}
        return {key: field for key, field in fields.items() if field} or None
    if isinstance(structure, list):
        return [item] if (item := prune_structure(structure[0], paths, path)) else None
    return (structure or "string") if path in paths else None


def to_arrow_type(structure: Structure) -> pa.DataType:
    if isinstance(structure, dict):
        return pa.struct({key: to_arrow_type(field) for key, field in structure.items()})
    return pa.list_(to_arrow_type(structure[0])) if isinstance(structure, list) else ARROW_TYPES[structure]
