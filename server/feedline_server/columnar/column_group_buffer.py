"""All buffers of a frame of grouped columns as one lazy buffer, so that encoding takes no Python step per column."""

from collections.abc import Collection

import numpy as np

from feedline._wire.frames import ALIGNMENT, align_size, lengths_to_offsets
from feedline.schema import Array
from feedline_server.columnar.column_group import ColumnGroup
from feedline_server.columnar.column_map import UNGROUPED, GroupedColumns, unwrap_group
from feedline_server.columnar.columns import ListColumn
from feedline_server.columnar.lazy_buffer import LazyBuffer
from feedline_server.kernels.jit import ByteArray
from feedline_server.kernels.memory import as_bytes, copy_into


class ColumnGroupBuffer(LazyBuffer):
    """The wire buffers of the columns in `names`, in that order, each padded with zeros to ALIGNMENT.

    `sizes` has the size of each wire buffer without its padding.
    """

    def __init__(self, columns: GroupedColumns, names: Collection[str]) -> None:
        self._group = unwrap_group(columns.group)
        # If the members are lists, a buffer with these counts precedes each member's values.
        self._counts = columns.group.counts if isinstance(columns.group, ListColumn) else None
        member_indices = np.array([*map(columns.member_indices.__getitem__, names)])
        is_member = member_indices != UNGROUPED
        self._member_indices = member_indices[is_member]
        ungrouped = [columns[name].get_lazy_buffers() for name in names if name in columns.ungrouped]
        self._ungrouped: list[Array | LazyBuffer] = [buffer for buffers in ungrouped for buffer in buffers]

        buffer_counts = np.full(len(member_indices), 1 if self._counts is None else 2)
        buffer_counts[~is_member] = [*map(len, ungrouped)]
        self._value_buffer_indices = buffer_counts.cumsum()[is_member] - 1
        is_ungrouped_buffer = np.repeat(~is_member, buffer_counts)

        self.sizes = np.full(len(is_ungrouped_buffer), 0 if self._counts is None else self._counts.nbytes)
        self.sizes[self._value_buffer_indices] = self._group.row_ids.size * self._group.item_sizes[self._member_indices]
        self.sizes[is_ungrouped_buffer] = [buffer.nbytes for buffer in self._ungrouped]
        self._offsets = lengths_to_offsets(align_size(self.sizes))
        self._ungrouped_offsets = self._offsets[:-1][is_ungrouped_buffer].tolist()
        super().__init__((), int(self._offsets[-1]))

    def write_into(self, out: ByteArray) -> None:
        padded_ends = self._offsets[1:][self.sizes % ALIGNMENT > 0]
        out.reshape(-1, ALIGNMENT)[padded_ends // ALIGNMENT - 1] = 0
        self._group.write_members(self._member_indices, self._offsets[self._value_buffer_indices], out)
        if self._counts is not None:
            offsets = self._offsets[self._value_buffer_indices - 1]
            ColumnGroup.from_arrays([self._counts]).write_members(np.zeros_like(self._member_indices), offsets, out)
        for buffer, offset in zip(self._ungrouped, self._ungrouped_offsets, strict=True):
            if isinstance(buffer, LazyBuffer):
                buffer.write_into(out[offset : offset + buffer.nbytes])
            else:
                copy_into(as_bytes(buffer), out, offset)
