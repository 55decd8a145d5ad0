"""Sets of a node's rows that have been consumed."""

from typing import Any, NamedTuple

import numpy as np

from feedline._wire.info import INFINITE
from feedline.errors import ResourceExhaustedError
from feedline_server.execution.complete_read import take_row
from feedline_server.execution.context import ExecutionContext
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.node import Node
from feedline_server.plan.tracing import InputNames

_NO_ROWS = np.empty(0, np.int64)
_MAX_LISTED_ROWS = 1 << 24
#: No sequential node has this row, and the nodes that multiply indices can still request it.
_MAX_READ_INDEX = 1 << 46


class Selection(NamedTuple):
    """The rows before `prefix`, and the distinct later rows `extras`, which a shuffle or a window has moved forward."""

    prefix: int
    extras: Int64Array = _NO_ROWS

    @property
    def size(self) -> int:
        return self.prefix + len(self.extras)

    def list_rows(self, start: int = 0) -> Int64Array:
        """Returns the rows from `start` on, which is at most `prefix`."""
        if (row_count := self.size - start) > _MAX_LISTED_ROWS:
            raise ResourceExhaustedError(
                f"it reorders or splits rows of several sources, or batches, so {row_count:,} rows would have to be "
                f"examined, and the limit is {_MAX_LISTED_ROWS:,}; shuffle and split each source before combining them"
            )
        return np.concatenate([np.arange(start, self.prefix), self.extras])


class Consumed(NamedTuple):
    """The rows of `node` in `epoch` that have been consumed."""

    node: Node[Any]
    #: The names of the mix inputs that enclose the node.
    names: InputNames
    epoch: int
    rows: Selection
    #: A cursor state of the node that is valid from `rows.prefix` on.
    state: bytes

    def for_input(self, rows: Selection, state: bytes = b"") -> Consumed:
        """Returns the consumed rows of the node's only input."""
        return self._replace(node=self.node.row_inputs[0], rows=rows, state=state)

    def find_length(self, context: ExecutionContext) -> int | None:
        """Returns the node's length. It may return None if the node continues after all of `rows`."""
        if self.node.is_indexed or self.node.cardinality is INFINITE:
            return self.node.length
        cursor = self.node.open(context, self.epoch, self.state)
        take_row(cursor, min(int(self.rows.extras.max(initial=self.rows.prefix)), _MAX_READ_INDEX))
        return cursor.length

    def limit_rows(self, length: int | None) -> Consumed:
        if length is None:
            return self
        return self._replace(rows=Selection(min(self.rows.prefix, length), self.rows.extras[self.rows.extras < length]))

    def clip_to_length(self, context: ExecutionContext) -> Consumed:
        """Removes the rows past the node's end, which a partial batch or the padding of a last step has counted."""
        return self.limit_rows(self.find_length(context))

    def read_to_end(self, context: ExecutionContext) -> Consumed:
        """Returns all rows of the finite node. Unless it is indexed, this reads them."""
        if self.node.length is not None:
            return self._replace(rows=Selection(self.node.length), state=b"")
        cursor = self.node.open(context, self.epoch, b"")
        take_row(cursor, _MAX_READ_INDEX)
        return self._replace(rows=Selection(cursor.length or 0), state=cursor.save_state())
