"""The recorded cursor states of one global order, as pages in the store.

A page holds signed states, and is named after its first row. Each state is verified when it is read, so a page that is
corrupt, stale or from another order only lacks states. Writers therefore need no coordination: one that loses a
conflict drops its states.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from feedline.errors import DataLossError
from feedline.v1.store_pb2 import CursorState
from feedline_server.store.base import StorePrefix
from feedline_server.store.catalog import is_deleted
from feedline_server.streaming.cursor_signer import CursorSigner

#: The maximum size of a page's states. A dataset's capacity is a number of pages.
PAGE_BYTES = 64 << 10
#: A search reads at most this many pages. The first has a result, unless it is corrupt or was written concurrently.
_MAX_SEARCHED_PAGES = 4


class RecordedState(NamedTuple):
    #: The first row for which `state` is valid.
    row: int
    state: bytes


class CursorPages:
    """Its methods raise the store's errors."""

    def __init__(self, dataset_prefix: StorePrefix, order_id: str, signer: CursorSigner, capacity: int) -> None:
        """`capacity` is in bytes, for all orders of the dataset together."""
        self._dataset_prefix, self._orders_prefix = dataset_prefix, dataset_prefix / "cursors"
        self._order_id, self._prefix = order_id, self._orders_prefix / order_id
        self._signer, self._max_page_count = signer, capacity // PAGE_BYTES

    def find_state(self, row: int) -> RecordedState | None:
        """Returns the last state that is valid at `row`."""
        first_rows = self._list_pages()
        for first_row in reversed(first_rows[: bisect_right(first_rows, row)][-_MAX_SEARCHED_PAGES:]):
            if candidates := [item for item in self._read_page(first_row)[0].items() if item[0] <= row]:
                return RecordedState(*max(candidates))
        return None

    def add_states(self, new_states: Mapping[int, bytes]) -> None:
        """Stores signed states, which are keyed by their rows."""
        first_rows, has_new_page = self._list_pages(), False
        for page_index, group in groupby(sorted(new_states), key=lambda row: bisect_right(first_rows, row) - 1):
            rows = [*group]
            first_row = first_rows[page_index] if page_index >= 0 else rows[0]
            old_states, tag = self._read_page(first_row)
            if (states := old_states | {row: new_states[row] for row in rows}) != old_states:
                first_page, *later_pages = _split_into_pages(_sort_states(states))
                for page in later_pages:
                    self._write_page(page[0].row, page, None)
                self._write_page(first_row, first_page, tag)
                has_new_page |= bool(later_pages) or tag is None
        if has_new_page and is_deleted(self._dataset_prefix):  # A deleted dataset's streams can continue.
            self._orders_prefix.clear()
        elif has_new_page:
            self._enforce_capacity()

    def _list_pages(self) -> list[int]:
        return sorted(int(name) for name in self._prefix.list_names() if name.isdecimal())

    def _read_page(self, first_row: int) -> tuple[dict[int, bytes], Any]:
        """Returns the page's valid states by row, and its tag."""
        try:
            entry = self._prefix.get(str(first_row))
            states = CursorState.FromString(entry.value).parts if entry else ()
        except DataLossError, DecodeError:
            self._prefix.delete(str(first_row))
            return {}, None
        rows = map(self._signer.verify_state, states)
        return {row: state for row, state in zip(rows, states, strict=True) if row is not None}, entry and entry.tag

    def _write_page(self, first_row: int, page: list[RecordedState], tag: Any) -> None:
        value = CursorState(parts=[recorded.state for recorded in page]).SerializeToString()
        self._prefix.put(str(first_row), value, tag, durable=False)

    def _enforce_capacity(self) -> None:
        """Evicts pages of other orders until this one has half of the capacity. Beyond that, it is downsampled."""
        first_rows = self._list_pages()
        names = (name.partition("/") for name in self._orders_prefix.list_names())
        other_pages = [(order_id, name) for order_id, _, name in names if name and order_id != self._order_id]
        random.shuffle(other_pages)
        for _ in range(len(first_rows) + len(other_pages) - self._max_page_count):
            if len(first_rows) > max(self._max_page_count // 2, 1):
                self._merge_densest_pages(first_rows)
            else:
                order_id, name = other_pages.pop()
                (self._orders_prefix / order_id).delete(name)

    def _merge_densest_pages(self, first_rows: list[int]) -> None:
        """Replaces the two adjacent pages that span the fewest rows with one, and updates `first_rows`."""
        bounds = [*first_rows, math.inf]
        index = min(range(len(first_rows) - 1), key=lambda index: bounds[index + 2] - bounds[index])
        (states, tag), (next_states, _) = self._read_page(first_rows[index]), self._read_page(first_rows[index + 1])
        page = _sort_states(states | next_states)
        while len(page) > 1 and _count_bytes(page) > PAGE_BYTES:
            page = page[::2]
        self._write_page(first_rows[index], page, tag)
        self._prefix.delete(str(first_rows.pop(index + 1)))


def _sort_states(states_by_row: Mapping[int, bytes]) -> list[RecordedState]:
    return sorted(map(RecordedState._make, states_by_row.items()))


def _count_bytes(page: list[RecordedState]) -> int:
    return sum(len(recorded.state) for recorded in page)


def _split_into_pages(states: list[RecordedState]) -> Iterator[list[RecordedState]]:
    if len(states) == 1 or _count_bytes(states) <= PAGE_BYTES:
        yield states
    else:
        yield from _split_into_pages(states[: len(states) // 2])
        yield from _split_into_pages(states[len(states) // 2 :])
