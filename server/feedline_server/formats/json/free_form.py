"""Finds nested objects that are maps: their keys are data, not a schema. They are kept as JSON text.

As columns they would be unbounded in number, and every row would get the keys of all other rows.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from feedline_server.formats.json.structure import Path, Structure, iter_objects, replace_item_type

#: An object is a map if its instances have fewer than this fraction of its keys on average, as in DuckDB's read_json.
_MIN_KEY_FRACTION = 0.1
#: The number of instances of an object that are counted.
_SAMPLE_SIZE = 1000
#: What chat formats call the arguments of a tool call, and the JSON Schema of a tool.
_TOOL_KEYS = {"arguments", "args", "input", "parameters", "input_schema"}
_TOOL_PARENT = re.compile(r"tools?|functions?|(tool|function)_?(calls?|use)", re.IGNORECASE)


class _Candidate(NamedTuple):
    key_count: int
    #: Whether it is free-form as soon as one instance lacks a key.
    may_be_arguments: bool
    #: The number of keys in each sampled instance that has any.
    sizes: list[int]

    def is_free_form(self) -> bool:
        if self.may_be_arguments and min(self.sizes, default=0) < self.key_count:
            return True
        return sum(self.sizes) < _MIN_KEY_FRACTION * self.key_count * len(self.sizes)


def collapse_free_form(
    structure: Structure, named_columns: Collection[str], read_lines: Callable[[], Iterable[pa.Array]]
) -> Structure:
    """Returns `structure` with each free-form object as a string, unless `named_columns` names one of its fields."""
    objects, candidates, free_form = dict(iter_objects(structure)), {}, []
    for path, fields in objects.items():
        if not path or any(name.startswith(".".join(path) + ".") for name in named_columns):
            continue
        is_tool_key = path[-1] in _TOOL_KEYS
        may_be_arguments = is_tool_key and (path[-1] == "arguments" or "name" in objects[path[:-1]])
        if is_tool_key and any(map(_TOOL_PARENT.fullmatch, path[:-1])):
            free_form.append(path)
        elif may_be_arguments or _MIN_KEY_FRACTION * len(fields) > 1:
            candidates[path] = _Candidate(len(fields), may_be_arguments, [])
    # A decision on an object also applies to everything inside it.
    candidates = {path: candidate for path, candidate in candidates.items() if not _is_inside(path, free_form)}
    if candidates:
        _count_keys(candidates, read_lines())
    free_form += [path for path, candidate in candidates.items() if candidate.is_free_form()]
    for path in free_form:
        structure = replace_item_type(structure, path, "string")
    return structure


def _is_inside(path: Path, parents: Collection[Path]) -> bool:
    return any(path[:length] in parents for length in range(1, len(path)))


def _count_keys(candidates: dict[Path, _Candidate], samples: Iterable[pa.Array]) -> None:
    """The result depends on the order of the lines, but not on how they are grouped into samples."""
    pending = dict(candidates)
    for lines in samples:
        while pending and len(lines):
            keys = {json.dumps(path[-1], ensure_ascii=escapes) for path in pending for escapes in (True, False)}
            if len(keys) < _SAMPLE_SIZE:  # Avoids parsing the lines that cannot contain a rare object.
                lines = lines.filter(pc.match_substring_regex(lines, "|".join(map(re.escape, sorted(keys)))))
            for line in lines[:_SAMPLE_SIZE].to_pylist():
                _count_line(line, pending)
            lines = lines[_SAMPLE_SIZE:]
        if not pending:
            return


def _count_line(line: str, pending: dict[Path, _Candidate]) -> None:
    try:
        instances = [*_iter_instances(json.loads(line), ())]
    except ValueError, RecursionError:
        return
    for path, size in instances:
        if size and (candidate := pending.get(path)):
            candidate.sizes.append(size)
            if len(candidate.sizes) == _SAMPLE_SIZE:
                del pending[path]
                if candidate.is_free_form():
                    for inner in [other for other in pending if _is_inside(other, [path])]:
                        del pending[inner]


def _iter_instances(value: Any, path: Path) -> Iterator[tuple[Path, int]]:
    """Yields the path and number of keys of every object in `value`."""
    if isinstance(value, list):
        for item in value:
            yield from _iter_instances(item, path)
    elif isinstance(value, dict):
        yield path, len(value)
        for key, item in value.items():
            if isinstance(item, dict | list):
                yield from _iter_instances(item, (*path, key))
