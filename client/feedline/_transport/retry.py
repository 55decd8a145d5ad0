"""Decides whether to retry a failed call. An error without the service's trailer is from the transport or a proxy."""

import re
import time
from typing import Any

from grpc import StatusCode

from feedline._transport.connection import Connection
from feedline.errors import SERVICE_ERROR_TRAILER, FeedlineError, ResourceExhaustedError, UnavailableError, create_error

# A broken connection, a proxy's timeout (the client sets no deadline) or its rate limit can surface as any of these.
_TRANSIENT_CODES = {
    StatusCode.UNAVAILABLE,
    StatusCode.CANCELLED,
    StatusCode.INTERNAL,
    StatusCode.UNKNOWN,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.RESOURCE_EXHAUSTED,
}
#: gRPC reports a response that is not gRPC only in its message, and maps most HTTP statuses to UNKNOWN.
_HTTP_STATUS = re.compile(r"http2 header with status: (\d+)")
_TRANSIENT_HTTP_STATUSES = {408, 425, 429, 499, *range(500, 600)} - {501, 505}
_PROXY_SIZE_LIMIT = re.compile(r"status: (413|414|431)|(payload|entity|content) too large", re.IGNORECASE)
_PROXY_TIMEOUT = re.compile(r"RST_STREAM|status: (408|504)|timeout", re.IGNORECASE)
#: Up to this many timeouts without a frame between them may be unrelated to each other.
_MAX_STALL_COUNT = 3

_TLS_HINT = ". If it is, check that both ends use TLS or neither, and that each trusts the other's certificate"


class RetryPolicy:
    """Tracks the failures of one call or stream."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._failing_since: float | None = None
        #: The time of each timeout since the last progress.
        self._stall_times: list[float] = []

    def record_response(self, is_progress: bool = True) -> None:
        """Records that the server is up. The first message of a reconnected stream does not count as progress."""
        self._connection.has_connected = True
        self._failing_since = None
        if is_progress:
            self._stall_times.clear()

    def get_delay(self, rpc_error: Any) -> float:
        """Returns the seconds to wait after `rpc_error`. Raises a FeedlineError if a retry cannot succeed."""
        code, details, now = rpc_error.code(), rpc_error.details() or "", time.monotonic()
        if any(key == SERVICE_ERROR_TRAILER for key, _ in rpc_error.trailing_metadata() or ()):
            raise create_error(code, details) from None
        if (error := self._find_permanent_error(code, details)) is not None:
            raise error from None
        if code is StatusCode.DEADLINE_EXCEEDED or _PROXY_TIMEOUT.search(details):
            self._record_stall(now, details)
        if self._failing_since is None:
            self._failing_since = now
        connection, elapsed = self._connection, now - self._failing_since
        if elapsed >= (connection.reconnect_timeout if connection.has_connected else connection.connect_timeout):
            is_reachable = connection.has_connected or connection.socket_path or _HTTP_STATUS.search(details)
            raise UnavailableError(
                f"no answer from {connection.address} in {elapsed:.0f} s; is `feedline serve` running there? "
                f"({details})" + ("" if is_reachable or "onnection refused" in details else _TLS_HINT)
            ) from None
        return min(0.02 + elapsed / 4, 1.0)

    def _find_permanent_error(self, code: StatusCode, details: str) -> FeedlineError | None:
        address = self._connection.address
        if _PROXY_SIZE_LIMIT.search(details):
            return ResourceExhaustedError(
                f"a proxy at {address} refused the request as too large ({details}); raise its limit "
                "(client_max_body_size in nginx), or read files on the server instead of sending arrays in the spec"
            )
        if code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
            return ResourceExhaustedError(f"{details}; the server's limit is set by --max-spec-bytes")
        if code in (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED):
            return create_error(code, f"a proxy at {address} denied access ({details}); check the credentials it needs")
        status = int(match[1]) if (match := _HTTP_STATUS.search(details)) else None
        is_unknown_method = code is StatusCode.UNIMPLEMENTED and "Method not found" in details
        if self._connection.has_connected and code is StatusCode.UNIMPLEMENTED and not is_unknown_method:
            return None  # HTTP 404: some proxies drop the route while no replica is ready.
        if status is None:
            return (
                None if code in _TRANSIENT_CODES else create_error(code, details or f"{address} answered {code.name}")
            )
        if status in _TRANSIENT_HTTP_STATUSES:
            return None
        return UnavailableError(
            f"{address} answered with HTTP status {status} instead of gRPC; check the address, and that the proxy "
            "there forwards gRPC (grpc_pass in nginx)"
        )

    def _record_stall(self, now: float, details: str) -> None:
        """Each reconnect may restart the server's work, so a frame that outlasts a proxy's timeout never arrives."""
        self._stall_times.append(now)
        elapsed = now - self._stall_times[0]
        if len(self._stall_times) > _MAX_STALL_COUNT and elapsed >= self._connection.reconnect_timeout:
            raise UnavailableError(
                f"{len(self._stall_times)} calls to {self._connection.address} in {elapsed:.0f} s timed out before "
                f"any data arrived ({details}); if there is a proxy, raise its timeout (grpc_read_timeout in nginx)"
            ) from None
