"""The types of column values other than NumPy arrays."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.schema import Array

type Element = dict[str, Any]


class Sparse(NamedTuple):
    """A sparse tensor in coordinate (COO) format. `indices` has the shape [entries, rank], and is grouped by row."""

    indices: Array
    values: Array
    dense_shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of unequal length: row i is `values[offsets[i]:offsets[i + 1]]`.

    `values` is itself a Ragged when the rows' items are of unequal length too.
    """

    values: Array | Ragged
    offsets: Array

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, key: int | slice) -> Array | Ragged:
        rows = range(len(self))[key]
        if isinstance(rows, int):
            return self.values[self.offsets[rows] : self.offsets[rows + 1]]
        if rows.step != 1:
            raise IndexError("a Ragged can only be sliced with a step of 1")
        offsets = self.offsets[rows.start : rows.start + len(rows) + 1]
        return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])

    def tolist(self) -> list[Any]:
        return [self[row].tolist() for row in range(len(self))]
