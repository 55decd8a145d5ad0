"""One suite for both stores, and the faults that only a bucket has."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import feedline as fl
from feedline.v1.service_pb2 import Dataset
from feedline.v1.state_pb2 import Position
from feedline.v1.store_pb2 import StoredConsumer, StoredPlan
from feedline_server.store import bucket as bucket_store
from feedline_server.store.base import StorePrefix
from feedline_server.store.catalog import Catalog
from feedline_server.store.factory import open_store
from feedline_server.store.snapshots import SnapshotStore
from support.s3 import quick_retries  # noqa: F401
from support.values import get_column


@pytest.fixture(params=["directory", "bucket"])
def location(request, tmp_path):
    return str(tmp_path / "store") if request.param == "directory" else request.getfixturevalue("bucket") + "/a/store"


@pytest.fixture
def store(location):
    store = open_store(location)
    yield store
    store.close()


def run_concurrently(*calls):
    """Starts all `calls` at once, and returns the result or the exception of each."""
    barrier = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(lambda call=call: (barrier.wait(), call())[1]) for call in calls]
    return [future.exception() or future.result() for future in futures]


def create_position(row):
    return Position(format=1, row=row)


def increment_record(record):
    record.issued += 1
    return record.issued


@pytest.mark.parametrize("value", [b"", b"\0value\0", bytes(range(256)) * 25_000], ids=len)
def test_value_is_created_once_and_outlives_the_process(store, location, value):
    assert store.get("a/b") is None
    assert store.put("a/b", value, None)
    assert not store.put("a/b", b"other", None)
    assert open_store(location).get("a/b").value == value
    assert store.list_sizes("a/") == {"a/b": len(value)}


def test_tag_is_valid_for_one_write_even_if_the_value_recurs(store):
    store.put("key", b"a", None)
    first = store.get("key").tag
    assert store.put("key", b"b", first)
    assert store.put("key", b"a", store.get("key").tag)
    assert not store.put("key", b"c", first)
    assert store.get("key").value == b"a"


def test_tag_does_not_outlive_its_key(store):
    store.put("key", b"a", None)
    tag = store.get("key").tag
    store.delete("key")
    store.delete("key")
    assert not store.put("key", b"b", tag)
    assert store.get("key") is None
    store.put("key", b"a", None)
    assert not store.put("key", b"b", tag)


def test_prefix_matches_only_whole_segments(store):
    for key in ["a/1", "a/b/2", "ab/3", "b/4"]:
        store.put(key, key.encode(), None)
    assert store.list_sizes("a/") == {"a/1": 3, "a/b/2": 5}
    store.clear("a/")
    store.clear("none/")
    assert (store.list_sizes("a/"), store.list_sizes("ab/"), store.list_sizes("b/")) == ({}, {"ab/3": 4}, {"b/4": 3})


def test_name_may_contain_any_character(store):
    names = ["..", ".", "a/b", "a%2Fb", "../x", "a b+c", "é日本", "?x=1#y", "*", "~", "\\", "A", "a"]
    prefix = StorePrefix(store) / "names"
    for name in names:
        assert prefix.put(name, name.encode(), None)
    assert [*prefix.list_sizes()] == sorted(names)
    assert [prefix.get(name).value.decode() for name in names] == names
    prefix.clear()
    assert prefix.list_sizes() == {}


def test_one_of_many_writers_wins(location):
    stores = [open_store(location) for _ in range(4)]
    for attempt in range(4):
        tag = stores[0].get("key").tag if attempt else None
        results = run_concurrently(*(lambda n=n, tag=tag: stores[n].put("key", bytes([n]), tag) for n in range(4)))
        assert sorted(results) == [False, False, False, True]
        assert stores[0].get("key").value == bytes([results.index(True)])


def test_concurrent_updates_apply_exactly_once(location):
    prefixes = [StorePrefix(open_store(location)) for _ in range(3)]
    results = run_concurrently(
        *(
            lambda prefix=prefix: [prefix.update_message("n", StoredConsumer, increment_record) for _ in range(5)]
            for prefix in prefixes
        )
    )
    assert sorted(number for numbers in results for number in numbers) == [*range(1, 16)]


def test_two_writers_racing_for_one_consumer_leave_one_winner(location):
    writers = [SnapshotStore(StorePrefix(open_store(location)), 10) for _ in range(2)]
    for name in "abcd":
        tokens = run_concurrently(
            *(lambda writer=writer, name=name: writer.issue_fencing_token(name) for writer in writers)
        )
        assert tokens[0] != tokens[1]
        for step in (1, 2):
            commits = [(name, create_position(10 * step + n), "", tokens[n], step) for n in range(2)]
            outcomes = run_concurrently(
                *(lambda n=n, commits=commits: writers[n].commit(*commits[n]) for n in range(2))
            )
        winner = tokens.index(max(tokens))
        assert isinstance(outcomes[1 - winner], fl.FencedError)
        assert [writer.get_latest(name).position.row for writer in writers] == [20 + winner] * 2


def test_two_servers_share_datasets_and_commits(location, start_server):
    first, second = (start_server(f"--store={location}") for _ in range(2))
    with first.client() as one, second.client() as two:
        one.create("ds", fl.range(100))
        stale_stream = one.stream("ds", consumer="job")
        assert get_column(islice(stale_stream, 3)) == [0, 1, 2]
        stale_stream.commit()
        successor = two.stream("ds", consumer="job")
        assert get_column(islice(successor, 2)) == [3, 4]
        successor.commit()
        with pytest.raises(fl.FencedError):
            stale_stream.commit()
        two.delete("ds", force=True)
        assert one.list() == []


class TestBucketFaults:
    @pytest.fixture
    def location(self, bucket, quick_retries):  # noqa: F811
        return bucket

    @pytest.fixture
    def server(self, s3):
        return s3

    @pytest.mark.parametrize("exists", [False, True])
    def test_write_whose_response_is_lost_succeeds(self, store, server, exists):
        tag = store.get("key").tag if exists and store.put("key", b"old", None) else None
        server.fail(500, method="PUT", is_applied=True)
        assert store.put("key", b"new", tag)
        assert store.get("key").value == b"new"

    def test_write_whose_response_is_lost_succeeds_after_a_later_write(self, store, server, location):
        first_catalog, second_catalog = Catalog(store), Catalog(open_store(location))

        def add_version(catalog):
            catalog.add_version(Dataset(name="ds"), StoredPlan(), lambda record: True)

        server.fail(503, method="PUT", path="datasets/ds", is_applied=True, then=lambda: add_version(second_catalog))
        add_version(first_catalog)
        record = first_catalog.get_dataset("ds")
        assert [first_catalog.read_plan(record, version) for version in record.versions] == [StoredPlan()] * 2

    def test_lost_write_loses_to_a_concurrent_write(self, store, server):
        server.fail(500, method="PUT", then=lambda: store.put("key", b"same", None))
        assert not store.put("key", b"same", None)

    def test_write_with_an_unknown_outcome_is_an_error(self, store, server):
        def overwrite_history():
            for _ in range(bucket_store.WRITE_HISTORY_LENGTH):
                store.put("key", b"concurrent", store.get("key").tag)

        server.fail(500, method="PUT", is_applied=True, then=overwrite_history)
        with pytest.raises(fl.UnavailableError, match="cannot tell whether key was written"):
            store.put("key", b"value", None)

    def test_conflict_with_a_failed_write_is_retried(self, store, server):
        server.fail(409, method="PUT")
        assert store.put("key", b"value", None)
        assert store.get("key").value == b"value"

    @pytest.mark.parametrize(("status", "error_type"), [(500, fl.UnavailableError), (403, fl.PermissionDeniedError)])
    def test_persistent_errors_keep_their_type(self, store, server, status, error_type):
        server.fail(status, times=1000)
        for call in (lambda: store.get("key"), lambda: store.put("key", b"", None), lambda: store.list_sizes("a/")):
            with pytest.raises(error_type, match="s3://"):
                call()

    @pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
    def test_service_that_ignores_conditions_is_rejected(self, location, server, header):
        server.ignored = [header]
        with pytest.raises(fl.FailedPreconditionError, match="ignores the conditions"):
            open_store(location)

    def test_invalid_store_is_rejected(self, store, location, server):
        with pytest.raises(fl.NotFoundError, match="s3://absent"):
            open_store("s3://absent/store")
        with pytest.raises(fl.InvalidArgumentError, match="bucket URL"):
            open_store("ftp://host/store")
        server.put(f"{location}/key", b"someone else's")
        with pytest.raises(fl.DataLossError, match="key is corrupt"):
            store.get("key")
        with pytest.raises(fl.InvalidArgumentError, match="too long"):
            StorePrefix(store).get("日" * 200)
        store.put("format", b"2", store.get("format").tag)
        with pytest.raises(fl.FailedPreconditionError, match="has format 2"):
            open_store(location)
