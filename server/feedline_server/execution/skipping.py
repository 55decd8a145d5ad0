"""on_error="skip": its options, the limit on the fraction of rows that it drops, and the counts sent to clients."""

import threading
import weakref
from typing import Any, Protocol

from feedline.errors import DataLossError, InvalidArgumentError
from feedline_server.common.validation import get_choice, reject_fields
from feedline_server.kernels.random import derive_key

#: The stage of a row-wise node that skips adds this column: each row's error message, or a missing value.
ERROR_COLUMN = "\0error"

_DEFAULT_MAX_ERROR_RATE = 0.05
#: By default a small input may lose this many rows, if those are at most half of it.
_DEFAULT_TOLERATED_ROWS = 10
#: Until a pass of unknown length has ended, it is assumed to have at least this many rows.
_MIN_ASSUMED_ROWS = 10_000


def is_skipping(spec: Any) -> bool:
    """Checks `on_error` and `max_error_rate` of a spec, and returns whether corrupt rows are skipped."""
    # Format 1 specs of file sources spell the default "fail".
    if spec.on_error == "fail" or get_choice(spec, "on_error", ["error", "skip"]) == "error":
        reject_fields(spec, ["max_error_rate"], "on_error='skip'")
        return False
    if not 0 <= spec.max_error_rate <= 1:
        raise InvalidArgumentError(f"max_error_rate is {spec.max_error_rate}; it must be from 0 to 1")
    return True


def check_error_rate(spec: Any, skipped_rows: float, total_rows: float, is_total_final: bool, last_error: str) -> None:
    """Raises DataLossError if `skipped_rows` of a pass's `total_rows` is more than the spec's `max_error_rate`."""
    assumed_rows = total_rows if is_total_final else max(total_rows, _MIN_ASSUMED_ROWS)
    if spec.HasField("max_error_rate"):
        rate, limit = spec.max_error_rate, spec.max_error_rate * assumed_rows
    else:
        rate = _DEFAULT_MAX_ERROR_RATE
        limit = max(rate * assumed_rows, min(_DEFAULT_TOLERATED_ROWS, assumed_rows / 2))
    if skipped_rows > limit * (1 + 1e-12):
        raise DataLossError(
            f"on_error='skip' has dropped {skipped_rows:,.0f} of {total_rows:,.0f} rows in this pass, which is more "
            f"than max_error_rate={rate:g} allows{last_error and '; the last was '}{last_error}. Repair the files, or "
            "check that they are in this format. If that loss is acceptable, create the dataset again with a higher "
            "max_error_rate; positions stay valid"
        )


class _HasDigest(Protocol):
    @property
    def digest(self) -> str: ...


class SkipCounter:
    """How many rows each pass of each node has dropped. The ranks that share scans share one counter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[int, int] = {}
        self._subscriptions: weakref.WeakSet[SkipSubscription] = weakref.WeakSet()

    def report(self, node: _HasDigest, epoch: int, skipped_rows: int) -> None:
        """`skipped_rows` counts from the beginning of the pass, so reporting rows again adds nothing."""
        pass_id = derive_key("skipped " + node.digest, epoch)
        with self._lock:
            if skipped_rows > self._counts.get(pass_id, 0):
                self._counts[pass_id] = skipped_rows
                for subscription in self._subscriptions:
                    subscription.pending[pass_id] = skipped_rows

    def subscribe(self) -> SkipSubscription:
        with self._lock:
            self._subscriptions.add(subscription := SkipSubscription(self._lock, dict(self._counts)))
            return subscription


class SkipSubscription:
    def __init__(self, lock: threading.Lock, counts: dict[int, int]) -> None:
        self._lock, self.pending = lock, counts

    def take_updates(self) -> dict[int, int]:
        """Returns the counts that have grown since the last call, by pass id."""
        with self._lock:
            updates, self.pending = self.pending, {}
            return updates
