"""The scan of a node that keeps some of its input's rows."""

from collections.abc import Callable, Set

import numpy as np

from feedline.errors import InvalidArgumentError
from feedline.schema import Array
from feedline_server.columnar.block import Block
from feedline_server.execution.context import ExecutionContext
from feedline_server.execution.input_reader import InputReader
from feedline_server.execution.operator import Operator
from feedline_server.execution.scan import Scan


class FilterScan(Scan):
    """State: that of its reader."""

    honors_row_limit = True

    def __init__(
        self,
        reader: InputReader,
        position: int,
        get_mask: Callable[[Block, int], Array],
        context: ExecutionContext,
        detector: StallDetector | None = None,
    ) -> None:
        """`get_mask(block, start)` returns which rows to keep of a block that begins at the input's row `start`."""
        self._reader, self.position, self._get_mask = reader, position, get_mask
        self._keeps_origins, self._detector = context.tracks_origins, detector

    def save_state(self) -> bytes:
        return self._reader.save_state()

    def read_block(self) -> Block | None:
        start, block = self._reader.position, self._reader.read_block(self.max_rows)
        if block is None or not block.row_count:
            return block
        indices = np.flatnonzero(self._get_mask(block, start))
        if self._detector:
            self._detector.record_block(block.row_count, len(indices))
        return (block if self._keeps_origins else block.with_origins(None)).take(indices)


class StallDetector:
    """Raises InvalidArgumentError once a whole period of an infinite input has been dropped."""

    def __init__(self, source: Operator, columns: Set[str], problem: str, remedy: str) -> None:
        """`columns` of `source` decide which rows are kept. `problem` and `remedy` complete the error message."""
        self._source, self._columns, self._problem, self._remedy = source, columns, problem, remedy
        self._dropped_rows = 0

    def record_block(self, input_rows: int, kept_rows: int) -> None:
        self._dropped_rows = 0 if kept_rows else self._dropped_rows + input_rows
        if self._dropped_rows and self._dropped_rows >= (self._source.get_period(self._columns) or np.inf):
            raise InvalidArgumentError(
                f"its input, {self._source.label}, repeats the same rows without end, and {self._problem}, so the "
                f"stream would wait for ever; {self._remedy}"
            )
