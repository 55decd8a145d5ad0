"""A block's columns by name, where the numeric scalar columns are the members of one column group."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from feedline_server.columnar.column_group import ColumnGroup
from feedline_server.columnar.columns import Column, ListColumn, NumericColumn

#: A row id takes eight bytes, so narrower rows are cheaper to move directly.
_MIN_GROUPED_ROW_BYTES = 64
UNGROUPED = -1


class GroupedColumns(Mapping[str, Column]):
    """`member_indices` has each name's index in the group, or UNGROUPED for the columns in `ungrouped`.

    `group` is a ColumnGroup or, for batches of unequal size, a ListColumn of one.
    """

    def __init__(self, member_indices: dict[str, int], group: Column, ungrouped: dict[str, Column]) -> None:
        self.member_indices, self.group, self.ungrouped = member_indices, group, ungrouped
        self._materialized: dict[str, Column] = {}

    def __getitem__(self, name: str) -> Column:
        if (index := self.member_indices[name]) == UNGROUPED:
            return self.ungrouped[name]
        if name not in self._materialized:
            group, member = self.group, unwrap_group(self.group).get_member(index)
            self._materialized[name] = ListColumn(group.offsets, member) if isinstance(group, ListColumn) else member
        return self._materialized[name]

    def __contains__(self, name: object) -> bool:
        return name in self.member_indices

    def __iter__(self) -> Iterator[str]:
        return iter(self.member_indices)

    def __len__(self) -> int:
        return len(self.member_indices)

    def with_columns(self, columns: Mapping[str, Column]) -> GroupedColumns:
        if not columns:
            return self
        member_indices = self.member_indices | dict.fromkeys(columns, UNGROUPED)
        return GroupedColumns(member_indices, self.group, {**self.ungrouped, **columns})

    def __reduce__(self) -> tuple[type[dict[str, Column]], tuple[dict[str, Column]]]:
        return dict, (dict(self),)

    def map_columns(self, function: Callable[[Column], Column]) -> GroupedColumns:
        ungrouped = {name: function(column) for name, column in self.ungrouped.items()}
        return GroupedColumns(self.member_indices, function(self.group), ungrouped)

    def rename(self, names: Mapping[str, str]) -> GroupedColumns:
        member_indices = {names.get(name, name): index for name, index in self.member_indices.items()}
        ungrouped = {names.get(name, name): column for name, column in self.ungrouped.items()}
        return GroupedColumns(member_indices, self.group, ungrouped)

    def has_same_layout(self, other: Mapping[str, Column]) -> bool:
        """Whether the group can be concatenated with that of `other`, which has the same schema."""
        return (
            isinstance(other, GroupedColumns)
            and (other.member_indices is self.member_indices or other.member_indices == self.member_indices)
            and np.array_equal(unwrap_group(other.group).item_sizes, unwrap_group(self.group).item_sizes)
        )


def group_columns(columns: dict[str, Column]) -> dict[str, Column] | GroupedColumns:
    """Returns the same columns, grouped if the numeric scalars are wide enough together."""
    scalars = {
        name: column.values
        for name, column in columns.items()
        if isinstance(column, NumericColumn) and len(column.shape) == 1
    }
    arrays = {name: array for name, array in scalars.items() if array.itemsize <= 8 and array.flags.c_contiguous}
    if sum(array.itemsize for array in arrays.values()) < _MIN_GROUPED_ROW_BYTES:
        return columns
    member_indices = dict.fromkeys(columns, UNGROUPED) | {name: index for index, name in enumerate(arrays)}
    ungrouped = {name: column for name, column in columns.items() if name not in arrays}
    return GroupedColumns(member_indices, ColumnGroup.from_arrays([*arrays.values()]), ungrouped)


def unwrap_group(column: Column) -> ColumnGroup:
    group = column.items if isinstance(column, ListColumn) else column
    assert isinstance(group, ColumnGroup)
    return group
