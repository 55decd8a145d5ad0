"""The blocking client."""

import builtins
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

import grpc

from feedline._migration_calls import migrate_snapshot, migrate_state, parse_state
from feedline._spec.files import Spec
from feedline._stream.fetcher import Fetcher
from feedline._stream.position_tracker import NO_ELEMENTS, PositionTracker
from feedline._stream.receiver import StreamEvent, StreamOptions, build_read_request
from feedline._transport import calls
from feedline._transport.call_thread import UnaryCallThread, close_channel
from feedline._transport.connection import DEFAULT_ADDRESS, Connection
from feedline._transport.credentials import PemFiles
from feedline._transport.flow_control import MIN_WINDOW_BYTES
from feedline._wire.activity import Activity
from feedline._wire.info import DatasetInfo, SnapshotInfo
from feedline._wire.provenance import RowOrigin, SourceProgress
from feedline._wire.state import State
from feedline._wire.values import Element
from feedline.errors import FailedPreconditionError
from feedline.v1 import service_pb2 as pb


class Client:
    """A connection to a server.

    Every method retries while the server is unreachable, and raises `UnavailableError` after the timeout. A method that
    takes a dataset's name raises `NotFoundError` if it does not exist.

    Args:
        address: "HOST:PORT" or "unix:PATH".
        connect_timeout: The seconds to wait for a server that has never responded (default 10).
        reconnect_timeout: The seconds to wait for a server that has become unreachable (default 600).
        keepalive: The seconds between pings, and until an unresponsive connection is replaced (default 10).
        shared_memory: Whether streams from a server on this host may use shared memory (default true).
        bulk: Whether streams may use the server's bulk port instead of gRPC (default true).
        token: A bearer token.
        token_file: A file whose first token is read again for each call.
        tls: Whether to use TLS with the public certificate authorities. Each tls_ option implies it.
        tls_ca: A PEM file of certificate authorities to trust instead.
        tls_cert: The PEM file of a client certificate.
        tls_key: The PEM file of that certificate's private key.
        tls_server_name: The name to verify in the server's certificate, if not the host in `address`.
        insecure: Whether to allow sending a token to another machine without TLS.
    """

    def __init__(self, address: str = DEFAULT_ADDRESS, **options: Any) -> None:
        self.address, self.connection = address, Connection(address, **options)
        self._channels: dict[tuple[int, PemFiles | None, int], grpc.Channel] = {}
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._closed = False

    def create(self, name: str, ds: Spec, replace: bool = False) -> DatasetInfo:
        """Stores a dataset under `name`, and returns its description. The call is idempotent.

        Args:
            ds: A `Dataset`, a `Pipeline` message, or the `pathlib.Path` of a spec file.
            replace: Whether to create a new version if a different dataset has the name.

        Raises:
            InvalidArgumentError: The pipeline is invalid. The message names the node.
            AlreadyExistsError: A different dataset has the name, and `replace` is false.
        """
        return self.call(calls.create_dataset(name, ds, replace))

    def describe(
        self, name: str, *, version: int | None = None, pinned: bool = False, plan: bool = False
    ) -> DatasetInfo:
        """Returns the description of a dataset.

        Args:
            version: The version to describe (default: the newest).
            pinned: Whether the spec lists the files that its directories and globs matched, regardless of its size.
            plan: Whether to fill in `plan`, the optimized plan as text.
        """
        return self.call(calls.describe_dataset(name, version, pinned, plan))

    def list(self) -> builtins.list[DatasetInfo]:
        """Returns the newest version of every dataset, sorted by name, without `spec` and `classes`."""
        return self.call(calls.list_datasets())

    def repin(self, name: str, *, version: int | None = None) -> DatasetInfo:
        """Accepts the new modification times of the files of `version` (default: the newest), and describes it.

        Call it only if the contents are unchanged. Raises `FailedPreconditionError` if a size or a checksum differs.
        """
        return self.call(calls.repin_dataset(name, version))

    def delete(self, name: str, force: bool = False) -> None:
        """Deletes a dataset with all its versions and commits.

        Raises `FailedPreconditionError` if it has commits or open streams, unless `force` is true.
        """
        self.call(calls.delete_dataset(name, force))

    def reload_plugins(self) -> dict[str, str]:
        """Makes the server import its plugins again, and returns the version of each function, by name.

        Existing datasets keep the functions that they were created with. After an error, the server is unchanged.
        """
        return self.call(calls.reload_plugins())

    def peek(self, name: str, *, columns: Sequence[str] | None = None, **options: Any) -> builtins.list[dict[str, Any]]:
        """Returns a few elements as plain Python values, with long values truncated.

        Args:
            columns: The columns to return (default: all).
            limit: The maximum number of elements (default 5).
            start: The index of the first element (default 0).
            node: The id or index of the node to read (default: the output node).
            epoch: The epoch to read (default 0).
            version: The version to read (default: the newest).
            summarize: Whether to replace a large numeric tensor with a text that has its dtype, shape and range.
            full: Whether to return all values, without truncation.
            global_batch_size: Replaces the size of the final batch, so that element n is step n of such a stream.
        """
        return self.call(calls.peek_elements(name, columns, **options))

    def stream(self, name: str, **options: Unpack[StreamOptions]) -> Stream:
        """Opens an iterator over a dataset's elements. Each element is a dict of columns.

        Args:
            state: A `state_dict()` to resume from. It overrides the consumer's commits.
            consumer: The name to commit under. Without `state` or `start`, the stream resumes at its last commit.
            label: Resumes at the consumer's commit with this label instead.
            start: The index of the first element in the global order.
            skip: The number of elements to skip after the state, commit or start. A step has `world_size` elements.
            epoch: The epoch to read (default: the position's, or 0). A later epoch starts at its first element.
            version: The version to read (default: the newest).
            migrate: Whether to migrate a state or a commit of another version to this one, as `migrate_state` does.
            rank: This reader's index among `world_size` readers (default 0).
            world_size: The number of readers that share the elements (default 1).
            tail: The policy for a last step that is incomplete for some rank: "pad", "drop" or "uneven".
            global_batch_size: The number of rows in a step, over all ranks. Divided by `world_size`, it replaces the
                size of the final batch. Each step then has the same rows for every world size.

        Raises:
            FailedPreconditionError: The spec or the files differ from those that the position was saved with.
            DataLossError: `state` is corrupt.
        """
        stream = Stream(self, build_read_request(name, options))
        self._streams.add(stream)
        return stream

    def get_provenance(
        self,
        name: str,
        index: int,
        *,
        state: Mapping[str, Any] | None = None,
        epoch: int | None = None,
        version: int | None = None,
        global_batch_size: int | None = None,
    ) -> builtins.list[RowOrigin]:
        """Returns the source, file and row of every input row in element `index` of the global order, in order.

        Args:
            state: A `state_dict()` from which `index` counts (default: the start of the epoch).
            epoch: The epoch (default: the state's, or 0). In a later epoch, `index` counts from its start.
            version: The version (default: the newest on which `state` resumes).
            global_batch_size: As in `stream`. `index` then counts steps, and the result covers all ranks.

        Raises:
            InvalidArgumentError: The epoch ends before that element.
        """
        return self.call(
            calls.get_provenance(name, index, state, epoch=epoch, version=version, global_batch_size=global_batch_size)
        )

    def get_progress(self, name: str, state: Mapping[str, Any]) -> dict[str, SourceProgress]:
        """Returns each source's rows, tokens and epoch at the position of a `state_dict()`, by the source's name."""
        return self.call(calls.get_progress(name, state))

    def activity(self, *, nodes: bool = False) -> Activity:
        """Returns the server's open streams and long-running tasks. `nodes=True` adds the metrics of each node."""
        return self.call(calls.get_activity(nodes))

    def snapshots(self, name: str, consumer: str | None = None) -> builtins.list[SnapshotInfo]:
        """Returns the retained commits of `consumer` (default: all consumers), grouped by consumer, oldest first."""
        return self.call(calls.list_snapshots(name, consumer))

    def export_snapshot(self, name: str, consumer: str, label: str | None = None) -> State:
        """Returns the commit of `consumer` that has `label` (default: the last commit) as a state dict."""
        return self.call(calls.export_snapshot(name, consumer, label))

    def import_snapshot(
        self, name: str, consumer: str, state: Mapping[str, Any], label: str | None = None
    ) -> SnapshotInfo:
        """Commits a state dict for `consumer`, and returns the commit. Its open streams can no longer commit."""
        return self.call(calls.commit_snapshot(name, consumer, state, label))

    def migrate_state(self, name: str, state: Mapping[str, Any], *, version: int | None = None) -> State:
        """Returns the state on `version` (default: the newest) that continues `state`. No row is lost or repeated.

        Raises `FailedPreconditionError`, which names the node, if a change cannot be migrated exactly.
        """
        return self.call(migrate_state(name, state, version, parse_state))

    def migrate_snapshot(
        self, name: str, consumer: str, label: str | None = None, *, version: int | None = None
    ) -> State:
        """Migrates the commit of `consumer` that has `label` (default: the last commit), and commits the result.

        The result keeps `label`, and is returned. The consumer's open streams can no longer commit.
        """
        return self.call(migrate_snapshot(name, consumer, label, version, parse_state))

    def delete_snapshots(self, name: str, consumer: str, label: str | None = None) -> int:
        """Deletes the commit of `consumer` that has `label` (default: all commits). Returns the number deleted."""
        return self.call(calls.delete_snapshots(name, consumer, label))

    def call[T](self, call: calls.UnaryCall[T]) -> T:
        """Makes a unary call of the service, and retries it while the server restarts."""
        thread = UnaryCallThread(self.connection, self._get_channel, call)
        try:
            thread.start()
            return thread.get_result()
        finally:
            thread.cancel()

    def close(self) -> None:
        """Closes the client and its streams."""
        self._closed = True
        for stream in [*self._streams]:
            stream.close()
        for key in [*self._channels]:
            if key[0] == os.getpid():
                close_channel(self._channels.pop(key))

    def _get_channel(self, window_bytes: int = MIN_WINDOW_BYTES) -> Any:
        """Returns the channel for the current certificates. One inherited through a fork is never used or closed."""
        if self._closed:
            raise FailedPreconditionError("the client is closed")
        key = os.getpid(), self.connection.read_pem_files(), window_bytes
        if key not in self._channels:
            self._channels.setdefault(key, self.connection.open_channel(key[1], window_bytes))
        return self._channels[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Stream(PositionTracker):
    """An iterator over elements that reconnects automatically, without skipping or repeating an element."""

    def __init__(self, client: Client, request: pb.ReadRequest) -> None:
        super().__init__(request)
        self._client = client
        self._fetcher = Fetcher(client.connection, client._get_channel, request)
        self._cancel = weakref.finalize(self, self._fetcher.cancel)
        try:
            self._fetcher.start()
            self._accept_event(self._fetcher.peek_event())
        except BaseException:
            self._cancel()  # The traceback may keep this object, and so the server's stream, alive.
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Element:
        while True:
            row, writer = self._row, self._writer
            try:
                if (element := self._read_from_frame()) is not None:
                    return element
            except BaseException:  # No call may precede the rollback, or a second signal could prevent it.
                self._row, self._writer, self._elements = row, writer, NO_ELEMENTS
                raise
            if not self._needs_event():
                raise StopIteration
            self._accept_event(self._fetcher.peek_event())

    def commit(self, label: str | None = None, *, after: Element | None = None) -> SnapshotInfo:
        """Stores the position under the stream's consumer name, and returns the commit once it is durable.

        Args:
            label: A label for the commit. It replaces an earlier commit with the same label.
            after: A recent element to commit the position after, as in `state_dict`.

        Raises:
            FailedPreconditionError: The stream has no consumer, or its rank is not 0.
            FencedError: A stream that was opened later has committed under the same consumer name.
        """
        return self._client.call(self._build_commit_call(label, after))

    def close(self) -> None:
        """Stops reading. `state_dict` and `commit` still work."""
        self._mark_closed()
        self._cancel()

    def _accept_event(self, event: StreamEvent | BaseException) -> None:
        super()._accept_event(event)
        self._fetcher.acknowledge_event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
