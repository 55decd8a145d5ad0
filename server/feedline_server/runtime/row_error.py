"""The error that a stage raises for one row."""

from typing import Any

from feedline.errors import InvalidArgumentError


class RowError(InvalidArgumentError):
    """`row_index` is the row's index in the node's input. A ParallelMapNode adds the source file and row."""

    def __init__(self, row_index: int, problem: str) -> None:
        super().__init__(f"row {row_index}: {problem}")
        self.row_index, self.problem = row_index, problem

    def __reduce__(self) -> tuple[Any, ...]:
        """Keeps the index when a worker process returns the error."""
        return RowError, (self.row_index, self.problem)
