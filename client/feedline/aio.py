"""The asyncio client. It has the methods of `feedline.Client` as coroutines.

It uses the blocking client's channel and threads instead of grpc.aio, whose poller cannot be stopped for a fork. A
child process would keep reading the parent's sockets, which crashes the child and corrupts the parent's frames.
"""

import asyncio
import builtins
import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from feedline._migration_calls import migrate_snapshot, migrate_state, parse_state
from feedline._spec.files import Spec
from feedline._stream.fetcher import Fetcher
from feedline._stream.position_tracker import NO_ELEMENTS, PositionTracker
from feedline._stream.receiver import StreamOptions, build_read_request
from feedline._transport import calls
from feedline._transport.call_thread import CallThread, UnaryCallThread
from feedline._transport.connection import DEFAULT_ADDRESS
from feedline._wire.activity import Activity
from feedline._wire.info import DatasetInfo, SnapshotInfo
from feedline._wire.provenance import RowOrigin, SourceProgress
from feedline._wire.state import State
from feedline._wire.values import Element
from feedline.client import Client
from feedline.v1 import service_pb2 as pb


class AsyncClient:
    """An asyncio connection to a server. The arguments, methods and errors are those of `feedline.Client`."""

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Any) -> None:
        self._blocking_client = Client(address, **options)
        self.address, self.connection = address, self._blocking_client.connection
        self._streams: weakref.WeakSet[AsyncStream] = weakref.WeakSet()

    async def create(self, name: str, ds: Spec, replace: bool = False) -> DatasetInfo:
        """Stores the pipeline `ds` under `name`. See `Client.create`."""
        return await self.call(calls.create_dataset(name, ds, replace))

    async def describe(
        self, name: str, *, version: int | None = None, pinned: bool = False, plan: bool = False
    ) -> DatasetInfo:
        """Returns the description of a dataset. See `Client.describe`."""
        return await self.call(calls.describe_dataset(name, version, pinned, plan))

    async def list(self) -> builtins.list[DatasetInfo]:
        """Returns the newest version of every dataset. See `Client.list`."""
        return await self.call(calls.list_datasets())

    async def repin(self, name: str, *, version: int | None = None) -> DatasetInfo:
        """Accepts the new modification times of a dataset's unchanged files. See `Client.repin`."""
        return await self.call(calls.repin_dataset(name, version))

    async def delete(self, name: str, force: bool = False) -> None:
        """Deletes a dataset with all its versions and commits. See `Client.delete`."""
        await self.call(calls.delete_dataset(name, force))

    async def reload_plugins(self) -> dict[str, str]:
        """Makes the server import its plugins again. See `Client.reload_plugins`."""
        return await self.call(calls.reload_plugins())

    async def peek(
        self, name: str, *, columns: Sequence[str] | None = None, **options: Any
    ) -> builtins.list[dict[str, Any]]:
        """Returns a few elements as plain Python values. See `Client.peek`."""
        return await self.call(calls.peek_elements(name, columns, **options))

    def stream(self, name: str, **options: Unpack[StreamOptions]) -> AsyncStream:
        """Returns an async iterator that opens when it is entered or first read. See `Client.stream`."""
        stream = AsyncStream(self, build_read_request(name, options))
        self._streams.add(stream)
        return stream

    async def get_provenance(
        self,
        name: str,
        index: int,
        *,
        state: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        version: int | None = None,
        global_batch_size: int | None = None,
    ) -> builtins.list[RowOrigin]:
        """Returns the source, file and row of every input row in an element. See `Client.get_provenance`."""
        return await self.call(
            calls.get_provenance(name, index, state, epoch=epoch, version=version, global_batch_size=global_batch_size)
        )

    async def get_progress(self, name: str, state: Mapping[str, Any]) -> dict[str, SourceProgress]:
        """Returns each source's rows, tokens and epoch at a state. See `Client.get_progress`."""
        return await self.call(calls.get_progress(name, state))

    async def activity(self, *, nodes: bool = False) -> Activity:
        """Returns the server's open streams and long-running tasks. See `Client.activity`."""
        return await self.call(calls.get_activity(nodes))

    async def snapshots(self, name: str, consumer: str | None = None) -> builtins.list[SnapshotInfo]:
        """Returns a dataset's retained commits. See `Client.snapshots`."""
        return await self.call(calls.list_snapshots(name, consumer))

    async def export_snapshot(self, name: str, consumer: str, label: str | None = None) -> State:
        """Returns a commit as a state dict. See `Client.export_snapshot`."""
        return await self.call(calls.export_snapshot(name, consumer, label))

    async def import_snapshot(
        self, name: str, consumer: str, state: Mapping[str, Any], label: str | None = None
    ) -> SnapshotInfo:
        """Commits a state dict for `consumer`. See `Client.import_snapshot`."""
        return await self.call(calls.commit_snapshot(name, consumer, state, label))

    async def migrate_state(self, name: str, state: Mapping[str, Any], *, version: int | None = None) -> State:
        """Returns the state on another version that continues `state`. See `Client.migrate_state`."""
        return await self.call(migrate_state(name, state, version, parse_state))

    async def migrate_snapshot(
        self, name: str, consumer: str, label: str | None = None, *, version: int | None = None
    ) -> State:
        """Migrates a commit, and commits the result. See `Client.migrate_snapshot`."""
        return await self.call(migrate_snapshot(name, consumer, label, version, parse_state))

    async def delete_snapshots(self, name: str, consumer: str, label: str | None = None) -> int:
        """Deletes commits and returns their number. See `Client.delete_snapshots`."""
        return await self.call(calls.delete_snapshots(name, consumer, label))

    async def call[T](self, call: calls.UnaryCall[T]) -> T:
        thread = UnaryCallThread(self.connection, self._blocking_client._get_channel, call)
        try:
            thread.start()
            await _wait_for_event(thread)
            return thread.get_result()
        finally:
            thread.cancel()

    async def close(self) -> None:
        """Closes the client and its streams."""
        for stream in [*self._streams]:
            await stream.close()
        self._blocking_client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncStream(PositionTracker):
    """An async iterator over elements that reconnects automatically. Cancelling a read loses no element."""

    def __init__(self, client: AsyncClient, request: pb.ReadRequest) -> None:
        super().__init__(request)
        self._client = client
        self._fetcher: Fetcher | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Element:
        has_yielded = False
        while True:
            row, writer = self._row, self._writer
            try:
                if (element := self._read_from_frame()) is not None:
                    return element
            except BaseException:  # As in Stream.__next__.
                self._row, self._writer, self._elements = row, writer, NO_ELEMENTS
                raise
            if not self._needs_event():
                raise StopAsyncIteration
            has_yielded = await self._advance(has_yielded)

    async def commit(self, label: str | None = None, *, after: Element | None = None) -> SnapshotInfo:
        """Stores the position under the stream's consumer name. See `Stream.commit`."""
        await self._wait_until_open()
        return await self._client.call(self._build_commit_call(label, after))

    async def close(self) -> None:
        """Stops reading. `state_dict` and `commit` still work."""
        self._mark_closed()
        if self._fetcher is not None:
            self._fetcher.cancel()

    async def __aenter__(self) -> Self:
        try:
            await self._wait_until_open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _wait_until_open(self) -> None:
        while self._opened is None and self._needs_event():
            await self._advance(may_accept=True)

    async def _advance(self, may_accept: bool) -> bool:
        """Accepts an event that is ready, or yields to the loop until one is. Returns whether it has yielded.

        It never does both, because another task may read or close the stream in between. `may_accept=False` prevents a
        stream whose frames are always ready from starving the loop.
        """
        fetcher = self._fetcher or self._start_fetcher()
        if may_accept and fetcher.has_event():
            self._accept_event(fetcher.peek_event())
            fetcher.acknowledge_event()
            return False
        await _wait_for_event(fetcher)
        return True

    def _start_fetcher(self) -> Fetcher:
        client = self._client._blocking_client
        fetcher = Fetcher(client.connection, client._get_channel, self._request)
        weakref.finalize(self, fetcher.cancel)
        try:
            fetcher.start()
            self._fetcher = fetcher
        except BaseException:
            fetcher.cancel()
            raise
        return fetcher


async def _wait_for_event(thread: CallThread[Any]) -> None:
    """Waits until `thread` has an event or is cancelled. Each call may use another loop, as after an interrupt."""
    # Not an asyncio.Event, whose wait() takes a process-wide lock that a KeyboardInterrupt can leave held.
    event_future = asyncio.get_running_loop().create_future()
    listener = functools.partial(_resolve_threadsafe, event_future)
    try:
        thread.listeners.add(listener)
        await (asyncio.sleep(0) if thread.has_event() else event_future)
    finally:
        thread.listeners.discard(listener)


def _resolve_threadsafe(future: asyncio.Future[None]) -> None:
    def resolve_future() -> None:
        with contextlib.suppress(asyncio.InvalidStateError):  # It was cancelled, or resolved by an earlier event.
            future.set_result(None)

    with contextlib.suppress(RuntimeError):  # The loop is closed, so there is no waiter.
        future.get_loop().call_soon_threadsafe(resolve_future)
