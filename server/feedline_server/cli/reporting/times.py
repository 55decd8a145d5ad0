"""Shows the integers of a temporal column as dates, times and durations."""

import numpy as np

from feedline.schema import Array
from feedline_server.columnar.temporal_units import TemporalUnit


def format_times(values: Array | int, unit_text: str) -> Array:
    """Returns text in the shape of `values`. A timestamp with a time zone is shown in UTC."""
    unit, integers = TemporalUnit.parse(unit_text), np.asarray(values).astype(np.int64)
    resolution = "D" if unit.resolution == "day" else unit.resolution
    if unit.type_name == "duration" or resolution not in ("D", "s", "ms", "us", "ns"):
        return np.asarray(np.strings.add(integers.astype(str), f" {unit.resolution}"))
    texts = np.datetime_as_string(integers.view(f"datetime64[{resolution}]"), "D" if "date" in unit.type_name else None)
    texts = np.strings.replace(texts, "T", " ")
    if resolution in ("ms", "us", "ns") and "date" not in unit.type_name:
        texts = np.strings.rstrip(np.strings.rstrip(texts, "0"), ".")
    if unit.type_name in ("time32", "time64"):
        return np.strings.replace(texts, "1970-01-01 ", "")
    return np.strings.add(texts, " UTC" if unit.zone else "")
