"""Bigtable calls, with retries. Errors keep their gRPC status.

The calls use the transport and messages of google-cloud-bigtable, but not its data client. That client applies one
timeout to a whole read, reports every persistent failure as DEADLINE_EXCEEDED, exports metrics, and takes several times
as much CPU for each row.
"""

import functools
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlencode

import grpc
from google.auth.exceptions import GoogleAuthError
from google.cloud.bigtable_v2 import types
from google.cloud.bigtable_v2.services.bigtable.transports.grpc import BigtableGrpcTransport

from feedline.errors import NotFoundError, create_error
from feedline_server.bigtable.cells import CellDecoder, Row
from feedline_server.bigtable.row_merger import RowMerger
from feedline_server.bigtable.spec import KeyRange, TableName
from feedline_server.runtime.scheduler import TaskLock, blocking

#: The timeout of one request. An interrupted read continues after its last row.
REQUEST_TIMEOUT_SECONDS = 60.0
#: How long a read that makes no progress is retried. It equals the timeout of Google's client.
RETRY_TIMEOUT_SECONDS = 600.0
#: The backoff between attempts, in seconds. The last delay repeats.
BACKOFF_SECONDS = (0.01, 0.04, 0.16, 0.64, 2.5, 5.0, 10.0)

_RETRYABLE_CODES = (
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.ABORTED,
    grpc.StatusCode.CANCELLED,
)
_BROKEN_STREAM_MESSAGES = ("rst_stream", "rst stream", "unexpected eos")
_MAX_FILTER_BYTES = 20_000
_FIRST_CELL_WITHOUT_VALUE = ({"cells_per_row_limit_filter": 1}, {"strip_value_transformer": True})
#: Calls that receive many small messages are serialized, since passing the GIL between them for each message would more
#: than halve their throughput. A call that has waited for the timeout proceeds without the lock.
_SMALL_MESSAGE_BYTES, _RECEIVE_LOCK_TIMEOUT_SECONDS = 4096, 0.1
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 30_000),
    # Without it, every message passes through a second thread.
    ("SingleThreadedUnaryStream", 1),
]

_ReadRequest, _ReadResponse = types.ReadRowsRequest.pb(), types.ReadRowsResponse.pb()
_SampleRequest, _SampleResponse = types.SampleRowKeysRequest.pb(), types.SampleRowKeysResponse.pb()
_Filter = types.RowFilter.pb()


class Page(NamedTuple):
    rows: list[Row]
    nbytes: int
    #: The keys that are still to be read, if any.
    remaining_keys: KeyRange | None


class TableClient:
    def __init__(self, name: TableName, decoder: CellDecoder | None = None) -> None:
        self._name, self._decoder = name, decoder
        self._routing_metadata = [
            ("x-goog-request-params", urlencode({"table_name": name.path, "app_profile_id": name.profile}))
        ]
        self._slots = decoder.slots if decoder else {}
        self._receive_lock, self._column_search_lock = threading.Lock(), TaskLock()
        self._filter = _create_row_filter(decoder) if decoder else None
        self._closed = threading.Event()

    def close(self) -> None:
        """Ends the retries of the reads in progress, whose results are no longer needed."""
        self._closed.set()

    def sample_keys(self) -> list[tuple[bytes, int]]:
        """Returns the sampled row keys, each with its approximate byte offset in the table."""

        def try_call() -> list[tuple[bytes, int]]:
            responses = self._call_method("SampleRowKeys", _SampleRequest(), _SampleResponse)
            return [(response.row_key, response.offset_bytes) for response in responses]

        return self._call_with_retries(try_call, lambda: b"")

    def read_page(self, keys: KeyRange, max_rows: int, max_bytes: int) -> Page:
        """Returns the first rows of a range: at least one, unless it is empty. No request stays open afterwards."""
        page = self._read_range(keys, self._filter, max_rows, max_bytes)
        self._verify_columns(page.rows)
        return page

    def read_keys(self, keys: Sequence[bytes]) -> list[Row]:
        """Returns the rows that exist for the ascending `keys`."""
        rows: list[Row] = []
        merger = RowMerger(self._slots)

        def try_call() -> None:
            # Bigtable treats an empty key list as the whole table.
            if remaining_keys := [key for key in keys if key > merger.last_key]:
                request = _ReadRequest(rows={"row_keys": remaining_keys}, filter=self._filter)
                for row, _ in merger.merge_rows(self._call_method("ReadRows", request, _ReadResponse)):
                    rows.append(row)

        self._call_with_retries(try_call, lambda: merger.last_key)
        self._verify_columns(rows)
        return rows

    def _read_range(self, keys: KeyRange, row_filter: Any, max_rows: int, max_bytes: int) -> Page:
        rows: list[Row] = []
        size, merger = 0, RowMerger(self._slots)

        def get_remaining_keys() -> KeyRange | None:
            remaining_keys = keys.get_range_after(merger.last_key) if merger.last_key else keys
            return None if remaining_keys.is_empty else remaining_keys

        def try_call() -> Page:
            nonlocal size
            # Bigtable treats a limit of 0 as no limit.
            if len(rows) < max_rows and (remaining := get_remaining_keys()):
                request = _ReadRequest(rows_limit=max_rows - len(rows), filter=row_filter)
                request.rows.row_ranges.add(
                    start_key_closed=remaining.start or None, end_key_open=remaining.end or None
                )
                for row, row_bytes in merger.merge_rows(self._call_method("ReadRows", request, _ReadResponse)):
                    rows.append(row)
                    if (size := size + row_bytes) >= max_bytes:
                        return Page(rows, size, get_remaining_keys())
            return Page(rows, size, get_remaining_keys() if len(rows) >= max_rows else None)

        return self._call_with_retries(try_call, lambda: merger.last_key)

    def _verify_columns(self, rows: list[Row]) -> None:
        """Raises NotFoundError if a column is absent from `rows` and from every other row of the table."""
        if not rows or self._decoder is None or not self._decoder.unverified_columns:
            return
        unverified_columns = self._decoder.unverified_columns
        with self._column_search_lock:
            for column, slot in self._slots.items():
                is_present = column not in unverified_columns or any(row[slot] is not None for row in rows)
                if not is_present and not self._has_column(column, rows[-1][0]):
                    family, qualifier = column
                    raise NotFoundError(
                        f"no row of {self._name.path} has the cell '{family}:{qualifier.decode(errors='replace')}'; "
                        "check the spelling of its family and qualifier, or pass allow_empty_columns=True"
                    )
                unverified_columns.discard(column)

    def _has_column(self, column: tuple[str, bytes], first_key: bytes) -> bool:
        """Searches from `first_key` on and then before it, since a sparse column is most likely to be nearby."""
        row_filter = _Filter(chain={"filters": [_create_column_filter(*column), *_FIRST_CELL_WITHOUT_VALUE]})
        ranges = KeyRange(first_key, b""), KeyRange(b"", first_key)
        return any(self._read_range(keys, row_filter, 1, 1).rows for keys in ranges)

    @blocking()
    def _call_with_retries[T](self, try_call: Callable[[], T], get_last_key: Callable[[], bytes]) -> T:
        """Each attempt that advances `get_last_key()` resets the backoff and the timeout."""
        failure_count, deadline = 0, time.monotonic() + RETRY_TIMEOUT_SECONDS
        while True:
            previous_key = get_last_key()
            try:
                return try_call()
            except grpc.RpcError as error:
                code, details = error.code(), error.details() or ""
            if get_last_key() != previous_key:
                failure_count, deadline = 0, time.monotonic() + RETRY_TIMEOUT_SECONDS
            is_broken = code is grpc.StatusCode.INTERNAL and any(
                message in details.lower() for message in _BROKEN_STREAM_MESSAGES
            )
            delay = BACKOFF_SECONDS[min(failure_count, len(BACKOFF_SECONDS) - 1)] * random.uniform(0.5, 1)
            if not (code in _RETRYABLE_CODES or is_broken) or time.monotonic() >= deadline or self._closed.wait(delay):
                raise create_error(code, f"Bigtable returned {code.name}: {details}")
            failure_count += 1

    def _call_method(self, method: str, request: Any, response_type: Any) -> Iterator[Any]:
        request.table_name, request.app_profile_id = self._name
        channel = _get_channel(os.environ.get("BIGTABLE_EMULATOR_HOST"))
        send = channel.unary_stream(
            f"/google.bigtable.v2.Bigtable/{method}", type(request).SerializeToString, response_type.FromString
        )
        call = send(request, timeout=REQUEST_TIMEOUT_SECONDS, metadata=self._routing_metadata)
        holds_lock = False
        try:
            for index, message in enumerate(call):
                if index == 1 and message.ByteSize() < _SMALL_MESSAGE_BYTES:
                    holds_lock = self._receive_lock.acquire(timeout=_RECEIVE_LOCK_TIMEOUT_SECONDS)
                yield message
        finally:
            if holds_lock:
                self._receive_lock.release()
            call.cancel()


@functools.cache
def _get_channel(emulator_address: str | None) -> Any:
    if emulator_address:
        return grpc.insecure_channel(emulator_address, [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", 0)])
    try:
        return BigtableGrpcTransport.create_channel(options=_CHANNEL_OPTIONS)
    except GoogleAuthError as error:
        message = f"the server has no credentials for Bigtable: {error}"
        raise create_error(grpc.StatusCode.UNAUTHENTICATED, message) from None


def _create_column_filter(family: str, qualifier: bytes) -> Any:
    bounds = {"start_qualifier_closed": qualifier, "end_qualifier_closed": qualifier}
    return {"column_range_filter": {"family_name": family, **bounds}}


def _create_row_filter(decoder: CellDecoder) -> Any:
    """Selects the newest version of each column, and one cell without its value, since Bigtable omits empty rows."""
    filters: list[Any] = [{"cells_per_column_limit_filter": 1}]
    if decoder.end_timestamp_micros is not None:
        filters.insert(0, {"timestamp_range_filter": {"end_timestamp_micros": decoder.end_timestamp_micros}})
    selection: Any = {"chain": {"filters": _FIRST_CELL_WITHOUT_VALUE}}
    if column_filters := [_create_column_filter(*column) for column in decoder.slots]:
        selection = {"interleave": {"filters": [*column_filters, selection]}}
    row_filter = _Filter(chain={"filters": [*filters, selection]})
    if row_filter.ByteSize() > _MAX_FILTER_BYTES:
        return _Filter(chain={"filters": [*filters, {"pass_all_filter": True}]})
    return row_filter
