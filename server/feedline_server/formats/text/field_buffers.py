"""The output buffers of a tokenizer kernel, in the layout of Arrow's large string arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feedline._wire.frames import align_size, lengths_to_offsets
from feedline_server.kernels.jit import Int64Array
from feedline_server.kernels.simd import VECTOR_BYTES


class FieldGroup(NamedTuple):
    """Columns whose fields are written to one array."""

    #: In ascending order.
    column_indices: Sequence[int]
    #: A non-negative parameter of these columns, which the kernel interprets.
    tag: int


class FieldBuffers:
    """Buffers for `groups`, out of the `width` columns of the records between `starts` and `stops`.

    `column_table` has three integers for each column: the index of its first field in `offsets` and `validity`, the
    stride between its fields, and its group's tag. They are -1 for a column that is in no group. The kernel writes a
    field to `text` at its offset, and then sets the next offset.
    """

    def __init__(self, starts: Int64Array, stops: Int64Array, width: int, groups: Sequence[FieldGroup]) -> None:
        self._field_counts = np.array([len(starts) * len(group.column_indices) for group in groups], np.int64)
        self._group_starts = lengths_to_offsets(align_size(self._field_counts + 1))
        capacity = int(stops[-1] - starts[0]) + VECTOR_BYTES  # Memory pages that a group does not fill stay unmapped.
        self.text = np.empty(capacity * len(groups), np.uint8)
        self.offsets = np.empty(self._group_starts[-1], np.int64)
        self.validity = np.full(self._group_starts[-1] // 8, 255, np.uint8)
        table = np.full((width, 3), -1)
        for group_index, ((column_indices, tag), start) in enumerate(zip(groups, self._group_starts, strict=False)):
            self.offsets[start] = group_index * capacity
            table[column_indices] = start, len(column_indices), tag
            table[column_indices, 0] += np.arange(len(column_indices))
        self.column_table = table.ravel()

    def to_arrays(self) -> list[pa.Array]:
        """Returns each group's fields in row-major order. The kernel must have filled the buffers."""
        arrays = []
        for count, start in zip(self._field_counts.tolist(), self._group_starts, strict=False):
            buffers = [*map(pa.py_buffer, (self.validity[start // 8 :], self.offsets[start:], self.text))]
            arrays.append(pa.Array.from_buffers(pa.large_string(), count, buffers))
        return arrays
