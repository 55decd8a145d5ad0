"""The decorator that registers a function for `Dataset.apply`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from feedline.errors import InvalidArgumentError
from feedline.schema import DTYPES, ColumnType, Schema

#: Column types by name, each a ColumnType or its text: "int64", "float32[3,?]", "sparse float32[1000]".
type Types = Mapping[str, ColumnType | str]

#: The attribute of a decorated function that contains its FunctionSpec.
FUNCTION_SPEC_ATTRIBUTE = "__feedline__"

_TYPE_PATTERN = re.compile(
    r"(?:(ragged|sparse) )?(\w+)(?:\[(unknown rank|(?:(?:\d+|\?)(?:, ?(?:\d+|\?))*)?)\])?(?: \((\w+\[.+\])\))?"
)


@dataclass(frozen=True)
class FunctionSpec:
    """The arguments of the `function` decorator."""

    name: str
    version: str
    inputs: tuple[str, ...] | None
    outputs: Schema | Callable[..., Types]
    per: Literal["row", "block"]
    processes: bool
    files: tuple[str, ...]


def function[F: Callable[..., Any]](
    *,
    version: int | str,
    inputs: Sequence[str] | None = None,
    outputs: Types | Callable[..., Types] | None = None,
    per: Literal["row", "block"] = "row",
    processes: bool = False,
    name: str | None = None,
    files: Sequence[str | os.PathLike[str]] = (),
) -> Callable[[F], F]:
    """Returns a decorator that lets specs call a function with `apply`, on a server that loads its module.

    The function itself is unchanged. It takes a dict of columns and the spec's arguments, and returns a dict of the
    columns that it adds or changes. Its only source of randomness may be a parameter `seed` (`seeds` with
    `per="block"`).

    Args:
        version: Pinned by datasets, together with the function's source code. Change it when the results change for
            another reason, such as a library upgrade.
        inputs: The columns that the function receives (default: all).
        outputs: The types of the columns that are new or change type, or a function `outputs(schema, **arguments)` that
            returns them.
        per: "row" passes one element at a time. "block" passes many, stacked; they must be processed independently.
        processes: Whether to run it in worker processes, for code that holds the GIL or may crash.
        name: The name that specs use (default: the function's `__name__`).
        files: The files and directories that the function or its module reads. Datasets pin their contents.

    Raises:
        InvalidArgumentError: An argument or an output type is invalid.
    """
    if not isinstance(version, int | str) or version == "":
        raise InvalidArgumentError(f"version is {version!r}; pass a number or a string, as in version=1")
    if per not in ("row", "block"):
        raise InvalidArgumentError(f"per is {per!r}; it must be 'row' or 'block'")
    if inputs is not None and not len(inputs):
        raise InvalidArgumentError("inputs is empty; name at least one column, or omit it to receive all columns")
    names = None if inputs is None else (inputs,) if isinstance(inputs, str) else tuple(inputs)
    types = outputs if callable(outputs) else parse_types(outputs or {})
    paths = tuple(os.fspath(path) for path in ([files] if isinstance(files, str | os.PathLike) else files))

    def decorate(decorated: F) -> F:
        setattr(
            decorated,
            FUNCTION_SPEC_ATTRIBUTE,
            FunctionSpec(name or decorated.__name__, str(version), names, types, per, processes, paths),
        )
        return decorated

    return decorate


def parse_types(types: Types) -> Schema:
    if not isinstance(types, Mapping) or not all(isinstance(name, str) and name for name in types):
        raise InvalidArgumentError(f"outputs is {types!r:.100}; pass types by column name, as in {{'x': 'float32[3]'}}")
    return {name: _parse_type(name, str(column_type)) for name, column_type in types.items()}


def _parse_type(name: str, text: str) -> ColumnType:
    match = _TYPE_PATTERN.fullmatch(text)
    if not match or match[2] not in DTYPES:
        raise InvalidArgumentError(
            f"output {name!r} has the type {text!r}; write one like 'int64', 'float32[3,?]' or 'sparse float32[1000]', "
            f"with one of the dtypes {', '.join(DTYPES)}"
        )
    layout: Any = match[1] or "dense"
    sizes = tuple(None if size == "?" else int(size) for size in re.findall(r"\d+|\?", match[3] or ""))
    if layout == "ragged" and sizes[1:2] != (None,):
        raise InvalidArgumentError(
            f"output {name!r} has the type {text!r}; a ragged type's second dimension is ?. A plain list is 'int32[?]'"
        )
    return ColumnType(match[2], None if match[3] == "unknown rank" else sizes, layout, match[4] or "")
