"""Chooses the worker for each call."""

import asyncio
import contextvars
import functools
import struct
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from feedline.errors import FeedlineError
from feedline.v1.service_pb2 import ReadRequest
from feedline.v1.transports_pb2 import GetTransportsRequest
from feedline_server.service.statuses import RetryableError
from feedline_server.service.supervision.channel import Call
from feedline_server.service.supervision.placement import Placement
from feedline_server.service.supervision.worker_process import WorkerProcess
from feedline_server.service.supervision.worker_set import WorkerSet
from feedline_server.service.transport.bulk_listener import ROUTE_BYTES, ROUTE_MARKER
from feedline_server.service.transport.offers import ServiceSigner

_ROUTE_STRUCT = struct.Struct("<c?IQ2x")
assert _ROUTE_STRUCT.size == ROUTE_BYTES
#: How long a placement is reused. Within that time, only another replica can replace the dataset unnoticed.
_PLACEMENT_SECONDS = 60.0
_MAX_REMEMBERED_KEYS = 4096


class Route(NamedTuple):
    """All that decides a stream's worker. It reveals no name, and means the same to every replica."""

    #: Whether the stream belongs on the dataset's home worker, whatever that worker's load.
    needs_home: bool = False
    dataset_hash: int = 0
    #: The streams with the same nonzero value are served by one worker.
    group_hash: int = 0

    @classmethod
    def from_bytes(cls, data: bytes) -> Route:
        return cls(*_ROUTE_STRUCT.unpack(data)[1:]) if data else cls()

    def to_bytes(self) -> bytes:
        return _ROUTE_STRUCT.pack(ROUTE_MARKER, *self)


class Router:
    """A dataset's *home* worker serves its unary calls, so that only it and those with streams need the plan."""

    def __init__(self, worker_set: WorkerSet, worker_count: int, signer: ServiceSigner) -> None:
        self._worker_set, self._worker_count, self._signer = worker_set, worker_count, signer
        self._placements: dict[tuple[str, int], asyncio.Task[Placement]] = {}
        #: By group or by link key: the worker that served it last, and the number of its open streams.
        self._last_workers: OrderedDict[int | bytes, WorkerProcess] = OrderedDict()
        self._open_counts = Counter[int | bytes]()

    def get_home_index(self, dataset_name: str) -> int:
        return self._hash_dataset(dataset_name) % self._worker_count

    def choose_home_worker(self, dataset_name: str) -> WorkerProcess:
        return self._list_workers(self._hash_dataset(dataset_name))[0]

    async def find_route(self, request: ReadRequest | GetTransportsRequest) -> Route:
        dataset_hash = self._hash_dataset(request.name)
        match await self._get_placement(request.name, request.version):
            case Placement.BY_DATASET:
                return Route(True, dataset_hash, self._signer.hash_route(request.name))
            case Placement.BY_JOB if request.world_size > 1:
                job_hash = self._signer.hash_route(request.name, request.consumer, request.world_size)
                return Route(False, dataset_hash, job_hash)
        return Route(False, dataset_hash)

    def clear_placements(self) -> None:
        self._placements.clear()

    @contextmanager
    def assign_stream(self, route: Route, link_key: bytes = b"", reused_key: bytes = b"") -> Iterator[WorkerProcess]:
        """Chooses a worker, and counts the stream against it. Raises RetryableError if none is running.

        A stream without a group follows the call with `reused_key`, whose slots only that call's worker can reuse.
        """
        workers, previous_key = self._list_workers(route.dataset_hash), route.group_hash or reused_key
        previous = self._last_workers.get(previous_key)
        if previous and previous in workers and self._open_counts[previous_key]:
            worker = previous
        elif route.needs_home:
            worker = workers[0]
        else:
            worker = min(workers, key=lambda candidate: (candidate.stream_count, candidate is not previous))
        if key := route.group_hash or link_key:
            self._remember_worker(key, worker)
        worker.stream_count += 1
        self._open_counts[key] += 1
        try:
            yield worker
        finally:
            worker.stream_count -= 1
            self._open_counts[key] -= 1
            if not self._open_counts[key]:
                del self._open_counts[key]

    def _remember_worker(self, key: int | bytes, worker: WorkerProcess) -> None:
        self._last_workers[key] = worker
        self._last_workers.move_to_end(key)
        while len(self._last_workers) > _MAX_REMEMBERED_KEYS + len(self._open_counts):
            oldest_key, oldest_worker = self._last_workers.popitem(last=False)
            if oldest_key in self._open_counts:
                self._last_workers[oldest_key] = oldest_worker

    def _hash_dataset(self, name: str) -> int:
        return self._signer.hash_route(name) % 2**32

    def _list_workers(self, dataset_hash: int) -> list[WorkerProcess]:
        """Returns the available workers, beginning with the home worker or the next after it."""
        if not (workers := self._worker_set.list_available_workers()):
            raise RetryableError("none of the server's workers is running; its log has the reason")
        return sorted(workers, key=lambda worker: (worker.index - dataset_hash) % self._worker_count)

    async def _get_placement(self, name: str, version: int) -> Placement:
        """The ranks of a job share one request to the home worker."""
        if (request := self._placements.get(key := (name, version))) is None:
            call = self.choose_home_worker(name).run_call(Call("get_placement", key, name))
            request = self._placements[key] = asyncio.create_task(call, context=contextvars.Context())
            request.add_done_callback(functools.partial(self._expire_placement, key), context=contextvars.Context())
        await asyncio.wait([request])
        return Placement.ANY if isinstance(request.exception(), FeedlineError) else request.result()  # Read reports it.

    def _expire_placement(self, key: tuple[str, int], request: asyncio.Task[Placement]) -> None:
        delay_seconds = 0 if request.cancelled() or request.exception() else _PLACEMENT_SECONDS
        asyncio.get_running_loop().call_later(delay_seconds, self._placements.pop, key, None)
