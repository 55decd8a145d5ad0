"""The statistics of one column, accumulated block by block."""

import math
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.schema import FLOAT_DTYPES, INTEGER_DTYPES, Array, ColumnType
from feedline_server.columnar.arrow_arrays import to_arrow
from feedline_server.columnar.columns import BinaryColumn, Column
from feedline_server.columnar.layout import as_leaf, flatten_rows

#: A last dimension of up to this size holds features or channels, each of which has its own mean.
_MAX_FEATURE_COUNT = 64
#: Counts are merged once this many entries, and at least as many as there are distinct values, are pending.
_MIN_PENDING_ENTRIES = 1 << 16


class Moments:
    """The range, mean and standard deviation of each feature's finite values."""

    def __init__(self, feature_count: int) -> None:
        self._counts, self._means, self._squared_deviations = np.zeros((3, feature_count))
        self._minimum: float = math.inf
        self._maximum: float = -math.inf

    def add_values(self, values: Array) -> None:
        features = values.reshape(-1, len(self._counts)).T.astype(np.float64, order="C")
        is_finite = np.isfinite(features)
        if len(finite := values.ravel()[is_finite.T.ravel()]):
            self._minimum, self._maximum = (
                min(self._minimum, finite.min().item()),
                max(self._maximum, finite.max().item()),
            )
        counts = is_finite.sum(axis=1)
        means = features.sum(axis=1, where=is_finite) / np.maximum(counts, 1)
        # Merging the blocks' means and deviations avoids the cancellation in a sum of squares.
        shifts, weights = means - self._means, counts / np.maximum(self._counts + counts, 1)
        self._squared_deviations += np.square(features - means[:, np.newaxis]).sum(axis=1, where=is_finite)
        self._squared_deviations += shifts**2 * self._counts * weights
        self._means += shifts * weights
        self._counts += counts

    def summarize(self) -> dict[str, Any]:
        if not self._counts.any():
            return {}
        deviations = np.sqrt(self._squared_deviations / np.maximum(self._counts, 1))
        means, deviations = (array.squeeze().tolist() for array in (self._means, deviations))
        return {"min": self._minimum, "max": self._maximum, "mean": means, "std": deviations}


class ValueCounts:
    def __init__(self, max_distinct: int) -> None:
        self._max_distinct = max_distinct
        #: The first has distinct values. None once there are too many of those.
        self._tables: list[pa.Table] | None = []

    def add_values(self, values: pa.Array) -> None:
        if self._tables is not None:
            self._tables.append(pa.Table.from_struct_array(values.drop_null().value_counts()))
            if sum(map(len, self._tables[1:])) > max(len(self._tables[0]), _MIN_PENDING_ENTRIES):
                self._merge_tables()

    def get_sorted_counts(self) -> pa.Table | None:
        """Returns `values` and `counts`, the most frequent first, or None if there are too many or no blocks."""
        self._merge_tables()
        return self._tables[0].sort_by([("counts", "descending"), ("values", "ascending")]) if self._tables else None

    def _merge_tables(self) -> None:
        if self._tables:
            merged = pa.concat_tables(self._tables).group_by("values").aggregate([("counts", "sum")])
            merged = merged.select(["values", "counts_sum"]).rename_columns(["values", "counts"])
            self._tables = [merged] if len(merged) <= self._max_distinct else None


class ColumnStatistics:
    def __init__(self, column_type: ColumnType, is_batched: bool, max_distinct: int) -> None:
        self._type, self._value_count, self._missing_count = column_type, 0, 0
        last_size = (column_type.shape or ())[is_batched:][-1:] or (None,)
        has_features = column_type.layout != "sparse" and 0 < (last_size[0] or 0) <= _MAX_FEATURE_COUNT
        is_real = column_type.dtype in ("bool", *INTEGER_DTYPES, *FLOAT_DTYPES)
        self._moments = Moments(last_size[0] or 1 if has_features else 1) if is_real else None
        self.counts = ValueCounts(max_distinct) if column_type.dtype in ("bool", "string", *INTEGER_DTYPES) else None

    def add_column(self, column: Column) -> None:
        leaf = as_leaf(flatten_rows(column).items)
        self._value_count += len(leaf)
        self._missing_count += int(
            (leaf.lengths < 0 if isinstance(leaf, BinaryColumn) else np.isnan(leaf.values)).sum()
        )
        if self._moments and not isinstance(leaf, BinaryColumn):
            self._moments.add_values(leaf.values)
        if self.counts:
            self.counts.add_values(to_arrow(leaf, self._type.dtype))

    def summarize(self, common_count: int) -> dict[str, Any]:
        summary = {"type": str(self._type), "count": self._value_count, "missing": self._missing_count}
        if self.counts and (counts := self.counts.get_sorted_counts()) is not None:
            common = [[row["values"], row["counts"]] for row in counts.slice(0, common_count).to_pylist()]
            summary |= {"distinct": len(counts), "most_common": common}
        return summary | (self._moments.summarize() if self._moments else {})
