"""Summary statistics and histograms of a column's sampled values and lengths."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline._wire.values import Sparse
from feedline.schema import BINARY_DTYPES, Array, ColumnType, Shape
from feedline_server.cli.reporting.sample import flatten_value
from feedline_server.cli.reporting.times import format_times

_BIN_COUNT = 32
_MAX_COMMON_VALUES, _MIN_COMMON_FRACTION = 6, 0.005
#: Above this many values, bins are counted on a random sample. The other statistics use all values.
_MAX_BINNED_VALUES = 1 << 20


@dataclass(frozen=True)
class Histogram:
    """Bins of equal width from `low` to `high`."""

    title: str
    counts: list[int]
    low: str
    high: str
    mean: str


@dataclass
class ColumnSummary:
    #: Counts, by label.
    statistics: dict[str, int] = field(default_factory=dict)
    #: The counts of NaN, infinite and missing values, by label.
    anomalies: dict[str, int] = field(default_factory=dict)
    histograms: list[Histogram] = field(default_factory=list)
    #: The most frequent values of a non-numeric column, each with its fraction.
    common_values: list[tuple[Any, float]] = field(default_factory=list)


def summarize_column(rows: list[Any], column_type: ColumnType, row_shape: Shape) -> ColumnSummary:
    summary = ColumnSummary()
    if not rows:
        return summary
    values = (
        np.array(rows)
        if row_shape == () and column_type.layout == "dense" and column_type.dtype not in BINARY_DTYPES
        else None
    )
    values = np.concatenate([*map(flatten_value, rows)]) if values is None else values
    summary.statistics["values"] = len(values)
    if column_type.dtype in BINARY_DTYPES:
        _add_string_statistics(summary, values, "characters" if column_type.dtype == "string" else "bytes")
    elif column_type.dtype == "bool":
        true_fraction = float(values.mean()) if len(values) else 0
        summary.common_values = [(True, true_fraction), (False, 1 - true_fraction)] * bool(len(values))
    else:
        _add_numeric_statistics(summary, values)
        if column_type.unit and len(values):
            bounds = [values.min(), values.max(), round(sum(map(int, values)) / len(values))]
            low, high, mean = format_times(
                np.array(bounds, object).clip(bounds[0], bounds[1]), column_type.unit
            ).tolist()
            summary.histograms[0] = replace(summary.histograms[0], low=low, high=high, mean=mean)
    if isinstance(rows[0], Sparse):
        summary.histograms += _build_histograms("entries in a row", np.array([len(row.values) for row in rows]))
    elif row_shape and None not in row_shape[1:]:
        summary.histograms += _build_histograms("length", np.array([*map(len, rows)])) if row_shape[0] is None else []
    elif row_shape != ():
        summary.histograms += _build_histograms("values in a row", np.array([len(flatten_value(row)) for row in rows]))
    summary.anomalies = {label: count for label, count in summary.anomalies.items() if count}
    return summary


def _add_string_statistics(summary: ColumnSummary, values: Array, unit: str) -> None:
    counts = Counter(values.tolist())
    summary.anomalies["missing"] = counts.pop(None, 0)
    summary.statistics["distinct"] = len(counts)
    min_count = max(_MIN_COMMON_FRACTION * len(values), 2)
    summary.common_values = [
        (text, count / len(values)) for text, count in counts.most_common(_MAX_COMMON_VALUES) if count >= min_count
    ]
    summary.histograms += _build_histograms(
        f"length in {unit}", np.array([len(text) for text in values if text is not None])
    )


def _add_numeric_statistics(summary: ColumnSummary, values: Array) -> None:
    title = "magnitude" if values.dtype.kind == "c" else "value"
    if values.dtype.kind not in "iu":
        with np.errstate(all="ignore"):
            values = np.abs(values) if values.dtype.kind == "c" else values
            values = values.astype(np.float32) if values.itemsize < 4 else values
        summary.anomalies |= {"NaN": int(np.isnan(values).sum()), "infinite": int(np.isinf(values).sum())}
        values = values[np.isfinite(values)]
    summary.histograms += _build_histograms(title, values)


def _build_histograms(title: str, values: Array) -> list[Histogram]:
    """Returns a list with the histogram of the finite `values`, or an empty list if there are none."""
    if not len(values):
        return []
    low, high, scale = values.min().item(), values.max().item(), max(len(values) / _MAX_BINNED_VALUES, 1)
    if scale > 1:
        values = values[np.random.default_rng(0).integers(len(values), size=_MAX_BINNED_VALUES)]
    if isinstance(low, int):
        # Every bin covers equally many integers, and integers beyond 2^53 are never converted to floats.
        width = (high - low) // _BIN_COUNT + 1
        bins = (values.astype(np.uint64) - np.uint64(low % 2**64)) // np.uint64(width)
        counts, format_bound = np.bincount(bins.astype(np.int64), minlength=(high - low) // width + 1), "{:,}".format
    else:
        scale_factor = 0.5 if max(-low, high) > 1 else 1.0  # The width of the range could overflow.
        fractions = (values.astype(np.float64) * scale_factor - low * scale_factor) / (
            high * scale_factor - low * scale_factor or 1
        )
        bins = np.minimum(fractions * _BIN_COUNT, _BIN_COUNT - 1)
        counts, format_bound = (
            np.bincount(bins.astype(np.int64), minlength=_BIN_COUNT if high > low else 1),
            "{:.4g}".format,
        )
    with np.errstate(all="ignore"):
        mean = float(np.clip(np.divide(values, len(values), dtype=np.float64).sum(), float(low), float(high)))
    mean_text = f"{mean:,.0f}" if 1000 <= abs(mean) < 1e9 else f"{mean:.4g}"
    return [
        Histogram(title, np.rint(counts * scale).astype(int).tolist(), format_bound(low), format_bound(high), mean_text)
    ]
