"""Holds a lease on each dataset for as long as this server has open streams of it."""

import asyncio
import contextvars
import functools
import hashlib
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress

from feedline.errors import FeedlineError
from feedline_server.store.catalog import Catalog
from feedline_server.store.leases import LEASE_SECONDS, Leases

#: How long a stream waits for its lease before it continues without one.
_ACQUIRE_TIMEOUT_SECONDS = 1.0


class LeaseHolder:
    """Renews one dataset's lease. A stream does not depend on it, so the store's errors are ignored."""

    def __init__(self, get_leases: Callable[[], Leases], store_pool: Executor) -> None:
        self.stream_count = 0
        self.is_unused = asyncio.Event()
        self._get_leases, self._store_pool, self._is_acquired = get_leases, store_pool, asyncio.Event()
        self._release_lease: Callable[[], None] = lambda: None

    async def wait_until_acquired(self) -> None:
        await _wait_for_event(self._is_acquired, _ACQUIRE_TIMEOUT_SECONDS)

    async def renew_until_unused(self) -> None:
        while not self.is_unused.is_set():
            with suppress(FeedlineError):
                await asyncio.wrap_future(self._store_pool.submit(self._renew_lease))
            self._is_acquired.set()
            await _wait_for_event(self.is_unused, LEASE_SECONDS / 3)
        with suppress(FeedlineError):
            await asyncio.wrap_future(self._store_pool.submit(self._release_lease))

    def _renew_lease(self) -> None:
        leases = self._get_leases()
        release_previous, self._release_lease = self._release_lease, functools.partial(leases.release, leases.acquire())
        release_previous()


class LeaseKeeper:
    def __init__(self, catalog: Catalog, addresses: Sequence[str], store_pool: Executor) -> None:
        self._catalog, self._store_pool = catalog, store_pool
        #: It is stable across restarts.
        self._server_id = hashlib.sha256(repr([socket.gethostname(), *addresses]).encode()).hexdigest()[:16]
        self._holders: dict[str, LeaseHolder] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def get_leases(self, dataset_name: str) -> Leases:
        """Reads the store, so it may block."""
        return Leases(self._catalog.get_prefix(self._catalog.get_dataset(dataset_name)), self._server_id)

    @contextmanager
    def hold_lease(self, dataset_name: str) -> Iterator[LeaseHolder]:
        """Call on the event loop. The lease is acquired in the background."""
        if (holder := self._holders.get(dataset_name)) is None:
            get_leases = functools.partial(self.get_leases, dataset_name)
            holder = self._holders[dataset_name] = LeaseHolder(get_leases, self._store_pool)
            context = contextvars.Context()  # The task must not keep this stream's task group alive.
            self._tasks.add(task := asyncio.create_task(holder.renew_until_unused(), context=context))
            task.add_done_callback(self._tasks.discard, context=context)
        holder.stream_count += 1
        try:
            yield holder
        finally:
            holder.stream_count -= 1
            if not holder.stream_count:
                del self._holders[dataset_name]
                holder.is_unused.set()


async def _wait_for_event(event: asyncio.Event, timeout_seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_seconds)
