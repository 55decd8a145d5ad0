"""The Arrow extension types whose storage alone lacks a shape or a unit.

A library's type is a field's metadata, unless a plugin has imported that library and so registered the type.
"""

import json
import math
import re
from typing import Any, NamedTuple

import pyarrow as pa

from feedline.errors import InvalidArgumentError

_HUGGING_FACE_ARRAY = re.compile(r"datasets\.[\w.]*Array\dDExtensionType")
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_PERMUTATION = re.compile(r"permutation=\[([\d,]*)\]")


class TensorLayout(NamedTuple):
    #: In the logical order of the axes. Only the first size may be None.
    shape: tuple[int | None, ...]
    #: If the storage is one flat list: the stored axis of each logical axis. Empty if it is nested lists.
    permutation: tuple[int, ...] = ()


def find_tensor(field: pa.Field) -> TensorLayout | None:
    """Raises InvalidArgumentError for a tensor type whose shape cannot be applied."""
    if isinstance(field.type, pa.FixedShapeTensorType):
        shape = field.type.shape
        permutation = tuple(field.type.permutation or range(len(shape)))
        return TensorLayout(tuple(shape[axis] for axis in permutation), permutation) if len(shape) > 1 else None
    name = _get_name(field)
    if name == "arrow.variable_shape_tensor" and (match := _PERMUTATION.search(str(field.type))):
        axes = json.loads(f"[{match[1]}]")
        if axes != sorted(axes):
            raise build_tensor_error(field)
    if not (name in _RAY_TENSORS or _HUGGING_FACE_ARRAY.fullmatch(name)):
        return None
    match _load_metadata(field):
        case [*shape] if name in _RAY_TENSORS and shape and _is_shape(shape):
            return TensorLayout(tuple(shape), tuple(range(len(shape))))
        case [] if name in _RAY_TENSORS:
            return None
        case [[None, *shape], str()] if _is_shape(shape):
            return TensorLayout((None, *shape))
        case [[*shape], str()] if _is_shape(shape):
            return TensorLayout(tuple(shape))
    raise build_tensor_error(field)


def build_tensor_error(field: pa.Field) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"field {field.name!r} is an unsupported variant of the tensor type {_get_name(field)}; give "
        "flatten_tensors=True to read its storage and shape that yourself, or leave it out of columns="
    )


def find_unit(field: pa.Field) -> str:
    """Returns the unit of a pandas period, whose integers count periods since 1970, or ""."""
    match _load_metadata(field) if _get_name(field) == "pandas.period" else None:
        case {"freq": str(frequency)}:
            return f"period[{frequency}]"
    return ""


def _get_name(field: pa.Field) -> str:
    if isinstance(field.type, pa.BaseExtensionType):
        return str(field.type.extension_name)
    return str((field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace"))


def _load_metadata(field: pa.Field) -> Any:
    """Returns None unless the metadata is JSON. Ray can write a pickle, which is never loaded."""
    is_registered = isinstance(field.type, pa.ExtensionType)
    data = field.type.__arrow_ext_serialize__() if is_registered else field.metadata.get(b"ARROW:extension:metadata")
    try:
        return json.loads(data or b"")
    except ValueError, RecursionError:
        return None


def _is_shape(sizes: list[Any]) -> bool:
    return (
        len(sizes) < 30
        and all(type(size) is int and size >= 0 for size in sizes)
        and math.prod(filter(None, sizes)) < 2**31
    )
