"""Commits to a bucket that loses responses, or allows one write a second to an object."""

import socket
import socketserver
import threading
from collections import Counter
from contextlib import suppress

import pytest
from google.protobuf.message import DecodeError

import feedline as fl
from feedline.v1.state_pb2 import Position
from feedline.v1.store_pb2 import StoredConsumer
from feedline_server.store.base import StorePrefix
from feedline_server.store.factory import open_store
from feedline_server.store.rotating import SLOT_COUNT
from feedline_server.store.snapshots import SnapshotStore
from support.s3 import quick_retries  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick_retries")


class LossyProxy(socketserver.ThreadingTCPServer):
    """Forwards connections to the fake S3, and closes some instead of forwarding the response to a PUT."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._port = port
        #: For each of the next PUT requests to lose, whether S3 still performs it.
        self.losses = []

    def finish_request(self, client, address):
        is_put = client.recv(3, socket.MSG_PEEK) == b"PUT"
        is_lost = is_put and bool(self.losses)
        if is_lost and not self.losses.pop(0):
            return
        with socket.create_connection(("127.0.0.1", self._port)) as upstream:
            threading.Thread(target=forward_bytes, args=(client, upstream), daemon=True).start()
            if is_lost:
                upstream.recv(1)
                client.shutdown(socket.SHUT_RDWR)
            else:
                forward_bytes(upstream, client)


def forward_bytes(source, destination):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            destination.sendall(data)


@pytest.fixture
def proxy(s3, monkeypatch):
    with LossyProxy(int(s3.endpoint.rpartition(":")[2])) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_address[1]}")
        yield proxy
        proxy.shutdown()


def open_snapshots(bucket):
    return SnapshotStore(StorePrefix(open_store(bucket)), 1000)


def commit_row(snapshots, row, fencing_token=0):
    return snapshots.commit("job", Position(format=1, row=row), "", fencing_token, 0)


def list_rows(snapshots):
    return [snapshot.position.row for snapshot in snapshots.list_snapshots("")]


@pytest.mark.parametrize("losses", [[True], [False], [False, True]])
def test_commit_whose_response_is_lost_succeeds_once(proxy, bucket, losses):
    snapshots = open_snapshots(bucket)
    for row in (1, 2):
        proxy.losses[:] = losses
        commit_row(snapshots, row)
        assert proxy.losses == []
    assert list_rows(open_snapshots(bucket)) == [1, 2]


@pytest.mark.parametrize("exists", [False, True])
def test_write_whose_response_is_lost_succeeds(proxy, bucket, exists):
    store = open_store(bucket)
    tag = store.get("key").tag if exists and store.put("key", b"old", None) else None
    proxy.losses.append(True)
    assert store.put("key", b"new", tag)
    assert (store.get("key").value, proxy.losses) == (b"new", [])


def test_burst_of_commits_writes_no_object_twice(s3, bucket):
    snapshots, written_paths = open_snapshots(bucket), set()

    def enforce_rate_limit(request):
        """Models Google Cloud Storage for requests that all come within one second."""
        if request.method == "PUT":
            if request.path in written_paths:
                s3.fail(429, method="PUT")
            written_paths.add(request.path)

    s3.reset()
    s3.watch = enforce_rate_limit
    fencing_token = snapshots.issue_fencing_token("job")
    for row in range(50):
        commit_row(snapshots, row, fencing_token)
    assert Counter(request.method for request in s3.requests) == {"GET": 51, "PUT": 51}
    s3.reset()
    assert list_rows(open_snapshots(bucket)) == [*range(50)]


def test_rate_limited_commit_is_retried(s3, bucket):
    snapshots = open_snapshots(bucket)
    s3.fail(429, times=3, method="PUT")
    commit_row(snapshots, 1)
    assert list_rows(snapshots) == [1]


def test_fencing_holds_for_a_replica_that_is_a_whole_ring_behind(bucket):
    stale, current = open_snapshots(bucket), open_snapshots(bucket)
    commit_row(stale, 0, stale_token := stale.issue_fencing_token("job"))
    fencing_token = current.issue_fencing_token("job")
    for row in range(1, SLOT_COUNT + 10):
        commit_row(current, row, fencing_token)
        if row % 9 == 0:
            assert open_snapshots(bucket).get_latest("job").position.row == row
    with pytest.raises(fl.FencedError):
        commit_row(stale, 999, stale_token)
    assert list_rows(stale) == [*range(SLOT_COUNT + 10)]
    assert len(open_store(bucket).list_sizes("consumers/")) == SLOT_COUNT


def test_format_1_consumer_continues_and_old_releases_cannot_misread_it(bucket, tmp_path):
    directory_store = open_store(str(tmp_path))
    commit_row(SnapshotStore(StorePrefix(directory_store), 10), 1)
    store = open_store(bucket)
    store.put("consumers/job", directory_store.get("consumers/job").value, None)  # A bare message, as in format 1.

    snapshots = open_snapshots(bucket)
    assert list_rows(snapshots) == [1]
    for row in (2, 3):
        commit_row(snapshots, row)
    assert list_rows(open_snapshots(bucket)) == [1, 2, 3]
    with pytest.raises(DecodeError):
        StoredConsumer.FromString(store.get("consumers/job").value)
