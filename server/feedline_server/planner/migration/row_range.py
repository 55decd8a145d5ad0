"""The node for a range of another node's rows, and the ranges of a concatenate whose inputs have grown."""

from collections.abc import Iterable, Set
from typing import Any, NamedTuple

from feedline.v1.migration_pb2 import Cut
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.cursor import Cursor, StridedCursor
from feedline_server.plan.node import Node
from feedline_server.planner.rules.base import DerivedNode


class RowRange(DerivedNode):
    """The rows of its input from `start` to `stop`, which must exist, or to its end. Its state is the input's."""

    forwards_columns = True

    def __init__(self, source: Node[Any], start: int, stop: int | None) -> None:
        self.start, self.stop = start, stop
        end = source.cardinality if stop is None else stop
        cardinality = end - start if isinstance(end, int) else end
        super().__init__(source, [source], source.properties.replace(cardinality=cardinality))

    @property
    def is_declared_infinite(self) -> bool:
        return self.stop is None and self.input.is_declared_infinite

    def depends_on_epoch(self, columns: Set[str]) -> bool:
        """A range begins and ends where its input once ended, so the input's order does not move rows out of it."""
        return self.input.depends_on_epoch(columns)

    def open(self, context: ExecutionContext, epoch: int, state: bytes) -> Cursor:
        max_rows = None if self.stop is None else self.stop - self.start
        return StridedCursor("", self.input.open(context, epoch, state), self.start, max_rows=max_rows)


class PartRange(NamedTuple):
    """Rows of one input of a concatenate."""

    part: int
    start: int = 0
    stop: int | None = None


def list_part_ranges(part_count: int, cuts: Iterable[Cut]) -> list[PartRange]:
    """Returns the ranges that a concatenate reads, in order. What a finished input has gained comes last."""
    ranges = [*map(PartRange, range(part_count))]
    last_range_indices = [*range(part_count)]
    for cut in cuts:
        for part, row_count in sorted(cut.input_row_counts.items()):
            ranges[last_range_indices[part]] = ranges[last_range_indices[part]]._replace(stop=row_count)
            last_range_indices[part] = len(ranges)
            ranges.append(PartRange(part, row_count))
    return ranges
