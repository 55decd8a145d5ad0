"""A share of a memory or disk budget."""

import weakref
from collections.abc import Callable

from feedline_server.runtime.usage import Resource, UsageTable


class ReservationLedger:
    """The sizes of the reservations of one budget."""

    def __init__(self, usage: UsageTable, resource: Resource) -> None:
        self._usage, self._resource = usage, resource
        self._sizes: dict[object, int] = {}

    def get_size(self, key: object) -> int:
        return self._sizes.get(key, 0)

    def set_size(self, key: object, nbytes: int) -> None:
        if nbytes:
            self._sizes[key] = nbytes
        else:
            self._sizes.pop(key, None)
        self._usage.publish_amount(self._resource, self.sum_local_sizes)

    def sum_local_sizes(self) -> int:
        return sum(self._sizes.copy().values())

    def sum_all_sizes(self) -> int:
        """Includes the reservations of the server's other workers."""
        return self.sum_local_sizes() + self._usage.sum_other_amounts(self._resource)


class Reservation:
    """Starts empty, and is released when it is dropped."""

    def __init__(
        self, ledger: ReservationLedger, check_total: Callable[[int], None], on_resize: Callable[[], None] | None = None
    ) -> None:
        """`check_total` raises if the sum of the sizes in `ledger` would be too large."""
        self._ledger, self._check_total, self._on_resize, self._key = ledger, check_total, on_resize, object()
        weakref.finalize(self, ledger.set_size, self._key, 0)

    @property
    def nbytes(self) -> int:
        return self._ledger.get_size(self._key)

    def resize(self, nbytes: int) -> None:
        """Call before allocating. Raises ResourceExhaustedError if the budget would be exceeded."""
        self._check_total(self._ledger.sum_all_sizes() - self.nbytes + nbytes)
        self._ledger.set_size(self._key, int(nbytes))
        if self._on_resize:
            self._on_resize()
