"""Analyzes a sample of JSON lines: its structure, and the paths that have NaN or an unpaired surrogate."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.errors import DataLossError
from feedline_server.columnar.arrow_arrays import to_arrow
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.json.structure import Path, Structure, convert_sniffed_structure, merge_structures
from feedline_server.formats.read_policy import ReadPolicy
from feedline_server.formats.text.sniffer import sniff_json_structure
from feedline_server.formats.text.values import NOT_UTF8
from feedline_server.kernels.jit import ByteArray, Int64Array

#: More lines than this that a native parser rejects are bisected first, since most of them are probably valid.
MAX_FALLBACK_LINES = 256
SURROGATE = re.compile("[\ud800-\udfff]")
_OVER_INT64 = r"[:,\[]\s*(9[2-9]\d{17}|\d{20,})\s*[,}\]]"
_NAN = r"[:,\[]\s*NaN\s*[,}\]]"
#: The sniffer's type for an empty object or a huge integer depends on the other lines in the sample.
CONTEXT_DEPENDENT_VALUE = re.compile(rb"\{\s*\}|" + _OVER_INT64.encode())


class Sample(NamedTuple):
    structure: Structure
    #: Each path has the number of lists around its NaN. NaN counts as null in `structure`.
    nan_paths: set[tuple[Path, int]]
    surrogate_paths: set[Path]


def parse_objects(data: ByteArray, starts: Int64Array, stops: Int64Array, policy: ReadPolicy) -> list[dict[str, Any]]:
    """Parses lines with Python's json module. Raises if one is invalid or is not an object."""
    objects = []
    for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
        try:
            objects.append(json.loads(data[start:stop].tobytes().decode("utf-8-sig")))
        except UnicodeDecodeError:
            raise DataLossError(NOT_UTF8) from None
        except json.JSONDecodeError as error:
            raise DataLossError(f"the line is not valid JSON ({error.msg}); each line must be one object") from None
        except (ValueError, RecursionError) as error:
            raise policy.create_unsupported_error(f"the line's JSON is unsupported ({error}); use read_text") from None
        if not isinstance(objects[-1], dict):
            raise policy.create_unsupported_error(
                f"the value {objects[-1]!r:.60} is unsupported as a row; each must be one object, as "
                "jq -c '{value: .}' writes, or read the lines with read_text"
            )
    return objects


def to_string_array(data: ByteArray, starts: Int64Array, stops: Int64Array) -> pa.Array:
    try:
        return to_arrow(BinaryColumn(starts, stops - starts, data)).cast(pa.large_string())
    except pa.ArrowInvalid:
        raise DataLossError(NOT_UTF8) from None


def sniff_sample(
    data: ByteArray, starts: Int64Array, stops: Int64Array, policy: ReadPolicy, nan_as_null: bool
) -> Sample:
    lines, sample = to_string_array(data, starts, stops), Sample({}, set(), set())

    def find_lines(pattern: str) -> Int64Array:
        return np.flatnonzero(pc.match_substring_regex(lines, pattern).to_numpy(zero_copy_only=False))

    def sniff_normalized(indices: Int64Array) -> Any:
        rows = parse_objects(data, starts[indices], stops[indices], policy)
        try:
            normalized = [json.dumps(_normalize(row, (), 0, sample, nan_as_null)) for row in rows]
        except RecursionError:
            return None
        mask = np.isin(np.arange(len(lines)), indices)
        return sniff_json_structure(pc.replace_with_mask(lines, pa.array(mask), pa.array(normalized, lines.type)))

    sniffed = sniff_json_structure(lines) if (data[starts] == ord("{")).all() else None
    if sniffed is None:
        if len(starts) > MAX_FALLBACK_LINES:
            raise DataLossError  # The caller bisects the lines.
        sniffed = sniff_normalized(np.arange(len(starts)))
    elif nan_as_null and b"NaN" in data[starts[0] : stops[-1]].tobytes():
        # To the sniffer NaN is a number. That matters where it reports mixed types, or has too few values to tell.
        nan_lines = find_lines(_NAN)
        if len(nan_lines) and (len(nan_lines) <= MAX_FALLBACK_LINES or '"JSON"' in json.dumps(sniffed)):
            sniffed = sniff_normalized(nan_lines)
    if sniffed is None:
        raise policy.create_unsupported_error("the line is nested too deeply, which is unsupported; use read_text")
    structure = convert_sniffed_structure(sniffed) if isinstance(sniffed, dict) else {}
    large_lines = find_lines(_OVER_INT64)[:MAX_FALLBACK_LINES]
    for row in parse_objects(data, starts[large_lines], stops[large_lines], policy):
        structure = _widen_integers(structure, row)
    return sample._replace(structure=structure)


def _normalize(value: Any, path: Path, depth: int, sample: Sample, nan_as_null: bool) -> Any:
    """Returns `value`, which is inside `depth` lists, without NaN and unpaired surrogates. Adds them to `sample`."""
    if isinstance(value, dict):
        items = ((SURROGATE.sub("\ufffd", key), item) for key, item in value.items())
        return {key: _normalize(item, (*path, key), depth, sample, nan_as_null) for key, item in items}
    if isinstance(value, list):
        return [_normalize(item, path, depth + 1, sample, nan_as_null) for item in value]
    if isinstance(value, str) and SURROGATE.search(value):
        sample.surrogate_paths.add(path)
        return ""
    if nan_as_null and value != value:
        sample.nan_paths.add((path, depth))
        return None
    return value


def _widen_integers(structure: Structure, value: Any) -> Structure:
    """The sniffer does not distinguish integers that fit int64 from those that need uint64 or a string."""
    if isinstance(structure, dict) and isinstance(value, dict):
        return {key: _widen_integers(field, value.get(key)) for key, field in structure.items()}
    if isinstance(structure, list) and isinstance(value, list):
        for item in value:
            structure = [_widen_integers(structure[0], item)]
    elif isinstance(value, int) and value >= 2**63:
        return merge_structures(structure, "uint64" if value < 2**64 else "string")
    return structure
