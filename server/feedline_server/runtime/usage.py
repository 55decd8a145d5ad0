"""What each worker of a server uses of the budgets that they share."""

import enum
import mmap
import os
import tempfile
from collections.abc import Callable

_CELL_BYTES = 8


class Resource(enum.IntEnum):
    STREAMS = 0
    COMPUTE_SLOTS = 1
    RESERVED_MEMORY_BYTES = 2
    #: The number of image decodes that hold, or are requesting, a memory reservation.
    MEDIA_DECODES = 3
    SHARED_MEMORY_BYTES = 4
    DISK_ENTRY_BYTES = 5
    RESERVED_DISK_BYTES = 6


class UsageTable:
    """A table in shared memory, with a row for each worker and then one for the supervisor. By default it is private.

    A process writes only its own row, so there is no lock that a dead or blocked worker could hold. Two workers that
    check a budget at the same moment may therefore exceed it by one allocation.
    """

    def __init__(self, descriptor: int | None = None, row_index: int = 0) -> None:
        memory = bytearray(_CELL_BYTES * len(Resource)) if descriptor is None else mmap.mmap(descriptor, 0)
        self._cells, self._row_index = memoryview(memory).cast("q"), row_index
        self.worker_count = max(len(self._cells) // len(Resource) - 1, 1)

    def publish_amount(self, resource: Resource, get_amount: Callable[[], int]) -> None:
        """Call it after each change. Any thread or finalizer may, since the last writer verifies what it wrote."""
        cell_index = self._row_index * len(Resource) + resource
        while self._cells[cell_index] != (amount := get_amount()):
            self._cells[cell_index] = amount

    def list_other_amounts(self, resource: Resource) -> list[int]:
        amounts = self._cells[resource :: len(Resource)].tolist()
        del amounts[self._row_index]
        return amounts

    def sum_other_amounts(self, resource: Resource) -> int:
        return sum(self.list_other_amounts(resource))

    def clear_row(self, row_index: int) -> None:
        """Releases everything that a process used. Call it after that process has exited."""
        for resource in Resource:
            self._cells[row_index * len(Resource) + resource] = 0


def create_table_file(worker_count: int) -> int:
    """Returns the descriptor of a new table, which has no file name."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes((worker_count + 1) * len(Resource) * _CELL_BYTES))
        return os.dup(file.fileno())
