"""The first rows of a dataset, by column. A final batch is split into its rows."""

from typing import Any

import numpy as np

from feedline._wire.info import DatasetInfo
from feedline._wire.values import Element, Ragged, Sparse
from feedline.schema import Array, Shape

_MAX_ROWS, _MIN_ROWS = 10_000, 200
_MAX_CELLS = 400_000
_MAX_BYTES = 64 << 20


class Sample:
    def __init__(self, info: DatasetInfo) -> None:
        self.schema, self.row_count = info.schema, 0
        self.columns: dict[str, list[Any]] = {name: [] for name in info.schema}
        self._is_batched, self._byte_count = bool(info.batch_size), 0
        self._max_rows = min(max(_MAX_CELLS // max(len(info.schema), 1), _MIN_ROWS), _MAX_ROWS)

    def add(self, element: Element) -> bool:
        """Adds the rows of `element`, and returns whether the sample has room for more."""
        for name, value in element.items():
            rows = _split_batch(value, self._max_rows - self.row_count) if self._is_batched else [value]
            self.columns[name] += rows
            self._byte_count += _count_bytes(value)
        self.row_count = min(map(len, self.columns.values()), default=self._max_rows)
        return self.row_count < self._max_rows and self._byte_count < _MAX_BYTES

    def get_row_shape(self, name: str) -> Shape:
        shape = self.schema[name].shape
        return shape[1:] if shape and self._is_batched else shape


def flatten_value(value: Any) -> Array:
    """Returns the numbers or strings in a value of any layout as a flat array."""
    while isinstance(value, Ragged | Sparse):
        value = value.values
    return np.array([value], object) if value is None or isinstance(value, str | bytes) else np.ravel(value)


def _count_bytes(value: Any) -> int:
    flat = flatten_value(value)
    return flat.nbytes + (sum(len(text or "") for text in flat) if flat.dtype == object else 0)


def _split_batch(batch: Any, max_rows: int) -> list[Any]:
    if not isinstance(batch, Sparse):
        return [batch[row] for row in range(min(len(batch), max_rows))]
    count, *shape = batch.dense_shape
    bounds = np.searchsorted(batch.indices[:, 0], np.arange(min(count, max_rows) + 1))
    spans = map(slice, bounds[:-1], bounds[1:], strict=True)
    return [Sparse(batch.indices[span, 1:], batch.values[span], tuple(shape)) for span in spans]
