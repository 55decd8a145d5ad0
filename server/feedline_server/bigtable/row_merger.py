"""Merges the cell chunks of ReadRows responses into rows. It does not import the Bigtable library."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from feedline.errors import DataLossError
from feedline_server.bigtable.cells import Row

#: An estimate of the memory that each item of a Row takes, in addition to its bytes.
_ITEM_OVERHEAD_BYTES = 40


class RowMerger:
    """One merger serves all attempts of a read, so that a retry can start after `last_key`."""

    def __init__(self, slots: Mapping[tuple[str, bytes], int]) -> None:
        self._slots = slots
        #: The greatest key that Bigtable has delivered, or has reported as scanned. Empty before the first.
        self.last_key = b""

    def merge_rows(self, responses: Iterable[Any]) -> Iterator[tuple[Row, int]]:
        """Yields each row and its size. A chunk omits the key, family and qualifier where those stay the same."""
        slots, empty_cells = self._slots, [None] * len(self._slots)
        row: Row = []
        fragments: list[bytes] = []
        family, qualifier, size = "", b"", 0
        for response in responses:
            for chunk in response.chunks:
                if chunk.reset_row:
                    if not row or chunk.row_key or chunk.value or chunk.commit_row or chunk.HasField("qualifier"):
                        raise _create_chunk_error("a reset_row chunk has data, or is outside a row", self.last_key)
                    row, fragments = [], []
                    continue
                key = chunk.row_key
                if not row:
                    row, family, size = [key, *empty_cells], "", 0
                    if key <= self.last_key:
                        raise _create_chunk_error(f"its key does not sort after {self.last_key!r}", key)
                elif key and key != row[0]:
                    raise _create_chunk_error(f"the row {key!r} begins before it is committed", row[0])
                if chunk.HasField("qualifier"):
                    column = chunk.family_name.value or family, chunk.qualifier.value
                    if fragments and column != (family, qualifier):
                        raise _create_chunk_error("the column changes within a cell", row[0])
                    family, qualifier = column
                elif chunk.HasField("family_name"):
                    raise _create_chunk_error("a family has no qualifier", row[0])
                if not family:
                    raise _create_chunk_error("its first cell has no family", row[0])
                value = chunk.value
                if chunk.value_size:
                    if chunk.commit_row:
                        raise _create_chunk_error("it is committed within a cell", row[0])
                    fragments.append(value)
                    continue
                if fragments:
                    value, fragments = b"".join([*fragments, value]), []
                # The cell that only shows that the row exists has no value, and may duplicate one that has.
                if (slot := slots.get((family, qualifier))) and not row[slot]:
                    row[slot] = value
                    size += len(value)
                if chunk.commit_row:
                    self.last_key = row[0]
                    yield row, size + len(row[0]) + _ITEM_OVERHEAD_BYTES * len(row)
                    row = []
            if (scanned_key := response.last_scanned_row_key) and not row:
                self.last_key = max(self.last_key, scanned_key)
        if row:
            raise _create_chunk_error("the response ends before it is committed", row[0])


def _create_chunk_error(reason: str, key: bytes) -> DataLossError:
    return DataLossError(f"Bigtable sent invalid chunks at the row {key!r}: {reason}")
