"""Reads a key range with concurrent requests, and returns its rows in key order.

The range is split at the table's sampled keys, and each of the first few subranges has one page in flight or buffered.
A page is always read to its end, so no request can time out while the consumer pauses.
"""

import weakref
from collections.abc import Iterator
from itertools import islice

from feedline_server.bigtable.cells import Row
from feedline_server.bigtable.client import Page, TableClient
from feedline_server.bigtable.spec import KeyRange
from feedline_server.runtime.prefetch import OrderedPrefetcher
from feedline_server.runtime.scheduler import io_pool

MAX_CONCURRENT_RANGES = 4
#: Smaller sampled ranges are merged.
MIN_RANGE_BYTES = 64 << 10
_INITIAL_PAGE_ROWS = 256
_MAX_PAGE_ROWS = 1 << 14
_POLL_TIMEOUT_SECONDS = 0.05


class PageReader:
    def __init__(self, table: TableClient, keys: KeyRange, page_bytes: int) -> None:
        self._table, self._page_bytes = table, page_bytes
        self._subranges = io_pool.submit(_split_range, table, keys)
        weakref.finalize(self, table.close)  # The retries of a closed stream must not occupy the I/O pool.
        # Concurrency and page size start low, so that the first rows arrive quickly and a short read is cheap.
        self._pages = OrderedPrefetcher[Page](io_pool, max_tasks=1)
        self._page_rows = _INITIAL_PAGE_ROWS

    def read_next_page(self) -> list[Row] | None:
        """Returns the next rows, an empty list if they have not arrived yet, or None at the end of the range."""
        if not self._subranges.wait(_POLL_TIMEOUT_SECONDS):
            return []
        self._request_pages()
        if not self._pages:
            return None
        if not (task := self._pages.peek_task()).wait(_POLL_TIMEOUT_SECONDS):
            return []
        page = task.result()
        self._pages.pop_task()  # A failed task stays queued, so that its rows can never be skipped.
        if page.rows:
            rows_per_page = self._page_bytes * len(page.rows) // page.nbytes
            self._page_rows = max(1, min(4 * self._page_rows, rows_per_page, _MAX_PAGE_ROWS))
        if page.remaining_keys is not None:
            self._pages.submit_first(self._table.read_page, page.remaining_keys, self._page_rows, self._page_bytes)
        self._pages.max_tasks = min(2 * self._pages.max_tasks, MAX_CONCURRENT_RANGES)
        self._request_pages()
        return page.rows

    def _request_pages(self) -> None:
        for keys in islice(self._subranges.result(), self._pages.max_tasks - len(self._pages)):
            self._pages.submit(self._table.read_page, keys, self._page_rows, self._page_bytes)


def _split_range(table: TableClient, keys: KeyRange) -> Iterator[KeyRange]:
    if keys.is_empty:
        return iter(())
    split_keys, previous_offset = [], 0
    for key, offset in table.sample_keys():
        if offset - previous_offset >= MIN_RANGE_BYTES:
            split_keys.append(key)
            previous_offset = offset
    return iter(keys.split_at(split_keys))
