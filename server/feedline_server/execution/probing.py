"""Reads single rows of a cursor, to find out where they are. Each function blocks until it has the answer."""

from feedline_server.execution.complete_read import take_row
from feedline_server.execution.cursor import Cursor, unpack_state

#: No finite sequential node can be read this far, and a batch can multiply it by its size without overflow.
_UNREACHABLE_ROW = 1 << 44


def count_rows(cursor: Cursor, max_rows: int) -> int:
    """Returns the length of a finite cursor, or `max_rows` if that is less. Its state must be valid at `max_rows`."""
    return max_rows if take_row(cursor, min(max_rows, _UNREACHABLE_ROW)).row_count else cursor.length or 0


def locate_part(cursor: Cursor, row: int) -> tuple[int, int, bytes]:
    """For a ChainCursor, returns the index, the first row and a state of the part that has `row`, or of the last."""
    (initial_part,), (initial_state,) = unpack_state(cursor.save_state(), 1, 1)
    take_row(cursor, row)
    (part, start), _ = unpack_state(cursor.save_state(), 2, 0)
    return part, start, initial_state if part == initial_part else b""
