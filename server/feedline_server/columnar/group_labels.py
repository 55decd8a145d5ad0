"""The provenance that a pack needs for counting: one small integer for each row."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from feedline.schema import Array
from feedline_server.columnar.columns import Column
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.memory import copy_ranges


class GroupLabels(Column):
    """Each operation is one NumPy call, because streams carry these labels in every block."""

    __slots__ = ("values",)

    def __init__(self, values: Int64Array) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.values[start:stop])

    def take(self, indices: Int64Array) -> Self:
        return type(self)(self.values[indices])

    def take_ranges(self, starts: Int64Array, counts: Int64Array) -> Self:
        return type(self)(copy_ranges(self.values, starts, counts))

    @classmethod
    def concat(cls, columns: Sequence[Self]) -> Self:
        return cls(np.concatenate([column.values for column in columns]))

    def compact(self) -> Self:
        return type(self)(self.values.copy())

    def get_buffers(self) -> list[Array]:
        return [self.values]
