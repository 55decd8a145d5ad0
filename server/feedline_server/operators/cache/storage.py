"""The interface of the directory or bucket that --cache-store names."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from feedline.schema import Array
from feedline_server.kernels.jit import ByteArray, Int64Array

#: A lease that has not been renewed for this long can be taken over.
LEASE_TIMEOUT_SECONDS = 20.0


class StoredObject(NamedTuple):
    name: str
    size: int
    #: A time.time().
    modification_time: float


class RangeRequest(NamedTuple):
    """Byte ranges of several objects. Those of `names[i]` are from index `bounds[i]` to `bounds[i + 1]`, ascending."""

    names: Sequence[str]
    bounds: Int64Array
    starts: Int64Array
    sizes: Int64Array
    #: An estimate of the size of all objects that the reader will use.
    working_set_bytes: int


class Lease(Protocol):
    """Tells other servers that this one is doing some work. It only avoids duplicated work, so they may ignore it."""

    def renew(self) -> None: ...

    def release(self) -> None: ...


class Storage(ABC):
    """Objects with names such as "a/b/c". It is thread-safe, and raises only FeedlineErrors."""

    def __init__(self, location: str) -> None:
        self.location = location

    @abstractmethod
    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        """Returns None if the object does not exist, and fewer than `size` bytes if it ends before them."""

    @abstractmethod
    def read_ranges(self, request: RangeRequest) -> tuple[ByteArray, Array]:
        """Returns the concatenated ranges, and for each object whether it is missing or too short for its ranges."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Creates or replaces an object atomically. A power failure may lose or corrupt it.

        Raises ResourceExhaustedError if the disk is full.
        """

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def clear(self, directory: str) -> None:
        """Deletes all objects under `directory`."""

    @abstractmethod
    def list_objects(self, directory: str) -> Iterator[StoredObject]:
        """Yields all objects under `directory`, with names relative to it."""

    @abstractmethod
    def list_directories(self) -> list[str]:
        """Returns the names of the top-level directories."""

    @abstractmethod
    def acquire_lease(self, directory: str) -> Lease | None:
        """Returns the lease for writing in `directory`, or None if another server holds it."""
