"""The default store on a shared file system and on a full one, and its conversion from format 1."""

import errno
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import feedline as fl
from feedline.v1.store_pb2 import StoredConsumer
from feedline_server.store import layout, posix, sqlite
from feedline_server.store.base import StorePrefix
from feedline_server.store.factory import open_store
from feedline_server.store.sqlite import SqliteStore
from support.servers import ROOT

ENTRIES = {"datasets/ds": b"dataset", "data/f/plans/p": b"plan" * 5000, "data/f/consumers/Job": b"commits"}
KEY_LOG = {"data/f/keys/log/0": b"keys"}


@pytest.fixture
def mount():
    """Runs a mount command whose last argument is a new directory. Skips the test where that is not possible."""
    with ExitStack() as cleanup:

        def mount(*command):
            command[-1].mkdir()
            if not shutil.which(command[0]) or subprocess.run(command, capture_output=True).returncode:
                pytest.skip(f"cannot mount a file system with {command[0]}")
            cleanup.callback(subprocess.run, ["umount", "--lazy", command[-1]])
            return command[-1]

        yield mount


@pytest.fixture
def small_directory(mount, tmp_path):
    return mount("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path / "small")


@pytest.fixture
def two_hosts(mount, tmp_path):
    """Two views of one directory that share neither locks nor caches."""
    (shared := tmp_path / "shared").mkdir()
    return [mount("bindfs", shared, tmp_path / name) for name in ("first", "second")]


def increment_record(record):
    record.issued += 1
    return record.issued


def read_all_entries(store):
    return {key: store.get(key).value for prefix in ("datasets/", "data/") for key in store.list_sizes(prefix)}


def write_format_1_store(directory, entries):
    """Returns the open store, whose entries are only in its WAL."""
    store = SqliteStore(str(directory))
    for key, value in entries.items():
        store.put(key, value, None)
    return store


def write_killed_format_1_store(directory, entries):
    with tempfile.TemporaryDirectory() as source, closing(write_format_1_store(source, entries)):
        shutil.copytree(source, directory)


def fill_file_system(directory):
    with (directory / "filler").open("ab", buffering=0) as file, suppress(OSError):
        while True:
            file.write(bytes(4096))


def test_two_hosts_lose_no_acknowledged_commit(two_hosts, start_server):
    servers = [start_server(f"--store={directory}/store") for directory in two_hosts]
    with servers[0].client() as first, servers[1].client() as second:
        first.create("ds", fl.range(100))
        for row in range(1, 21):
            with (first, second)[row % 2].stream("ds", consumer="job") as stream:
                next(stream)
                assert stream.commit(str(row)).row == row
        for server in servers:
            server.stop()
        servers[0].start()
        assert [snapshot.row for snapshot in first.snapshots("ds")] == [*range(1, 21)]


def test_concurrent_updates_from_two_hosts_apply_exactly_once(two_hosts, tmp_path):
    write_killed_format_1_store(tmp_path / "shared/store", ENTRIES)

    def increment_counter(directory):
        store = open_store(f"{directory}/store")
        assert read_all_entries(store) == ENTRIES
        return [StorePrefix(store).update_message("counter", StoredConsumer, increment_record) for _ in range(25)]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(number for numbers in pool.map(increment_counter, two_hosts * 2) for number in numbers) == [
            *range(1, 101)
        ]


def test_no_file_is_changed_in_place_or_kept_open(tmp_path):
    """Correctness then does not depend on any host's page cache or locks."""
    descriptor_count = len(os.listdir("/dev/fd"))
    prefix, contents = StorePrefix(open_store(str(tmp_path))), {}
    for _ in range(5):
        prefix.update_message("counter", StoredConsumer, increment_record)
        paths = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert all(contents.setdefault(path, path.read_bytes()) == path.read_bytes() for path in paths)
        assert len(paths) == 3
    assert len(os.listdir("/dev/fd")) <= descriptor_count


def test_stale_directory_listing_gives_no_old_value(tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    store.put("key", b"old", None)
    stale_listings = [os.listdir(tmp_path / "entries/key.entry")] * 3
    store.put("key", b"new", store.get("key").tag)
    list_directory = posix.list_directory
    monkeypatch.setattr(
        posix, "list_directory", lambda *paths: stale_listings.pop() if stale_listings else list_directory(*paths)
    )
    assert (store.get("key").value, stale_listings) == (b"new", [])


def test_rename_that_succeeds_but_reports_failure_counts_as_success(tmp_path, monkeypatch):
    store, rename = open_store(str(tmp_path)), Path.rename

    def rename_twice(source, target):
        rename(source, target)
        rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_twice)
    assert store.put("key", b"old", None)
    assert store.put("key", b"new", store.get("key").tag)
    assert store.get("key").value == b"new"


def test_file_system_without_hard_links_is_rejected(tmp_path, monkeypatch):
    def fail_link(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "link", fail_link)
    with pytest.raises(fl.FailedPreconditionError, match=r"no hard links.*its URL"):
        open_store(str(tmp_path))
    assert os.listdir(tmp_path) == []


def test_names_may_be_long_or_differ_only_in_case(tmp_path):
    prefix = StorePrefix(open_store(str(tmp_path))) / "names"
    names = sorted(["a" * 200, "A" * 200, "a" + "A" * 199, "😀" * 200, "😀" * 199, "!a", "+"])
    for name in names:
        assert prefix.put(name, name.encode(), None)
    assert [prefix.get(name).value.decode() for name in prefix.list_names()] == names
    paths = [str(path).lower() for path in tmp_path.rglob("*")]
    assert len(set(paths)) == len(paths)


def test_format_1_store_converts_with_the_entries_in_its_wal(tmp_path):
    write_killed_format_1_store(directory := tmp_path / "store", ENTRIES | KEY_LOG)
    assert read_all_entries(open_store(str(directory))) == ENTRIES | KEY_LOG
    assert sorted(os.listdir(directory)) == ["entries", "feedline.db"]
    with pytest.raises(fl.FailedPreconditionError, match="has format 2"):
        SqliteStore(str(directory))


@pytest.mark.parametrize("step", ["_copy_entries", "_finish_conversion", "_delete_journal"])
def test_interrupted_conversion_is_repeated(tmp_path, monkeypatch, step):
    write_killed_format_1_store(directory := tmp_path / "store", ENTRIES)
    function = getattr(layout, step)

    def interrupt(*arguments):
        if step != "_finish_conversion":
            function(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(layout, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            open_store(str(directory))
    assert read_all_entries(open_store(str(directory))) == ENTRIES


def test_store_that_an_earlier_release_has_open_is_not_converted(tmp_path, monkeypatch):
    with closing(write_format_1_store(tmp_path, ENTRIES)) as running:
        monkeypatch.setattr(sqlite, "LOCK_TIMEOUT_SECONDS", 0)
        with pytest.raises(fl.FailedPreconditionError, match="stop the servers of earlier releases"):
            open_store(str(tmp_path))
        running.put("datasets/later", b"later", None)
    assert read_all_entries(open_store(str(tmp_path))) == ENTRIES | {"datasets/later": b"later"}


def test_format_1_database_that_is_copied_into_a_newer_store_is_not_ignored(tmp_path):
    open_store(str(tmp_path))
    shutil.copy(ROOT / "tests/fixtures/format1/feedline.db", tmp_path)
    with pytest.raises(fl.FailedPreconditionError, match="holds two stores"):
        open_store(str(tmp_path))


def test_format_1_store_converts_when_its_key_log_fills_the_disk(small_directory, tmp_path, monkeypatch):
    with closing(write_format_1_store(tmp_path / "old", ENTRIES)) as store:
        for index in range(30):
            store.put(f"data/f/keys/log/{index}", bytes(100_000), None, durable=False)
        shutil.copytree(tmp_path / "old", directory := small_directory / "store")
    fill_file_system(small_directory)
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    assert read_all_entries(open_store(str(directory))) == ENTRIES
    assert (sorted(os.listdir(directory)), os.listdir(temporary_directory)) == (["entries", "feedline.db"], [])


def test_format_1_store_is_unchanged_without_space_to_convert(small_directory):
    write_format_1_store(directory := small_directory / "store", ENTRIES).close()
    fill_file_system(small_directory)
    with pytest.raises(fl.ResourceExhaustedError, match="Nothing in it is lost"):
        open_store(str(directory))
    assert not (directory / "feedline.db").is_symlink()
    (small_directory / "filler").unlink()
    assert read_all_entries(open_store(str(directory))) == ENTRIES


def test_key_log_leaves_space_for_commits_on_a_small_file_system(small_directory, start_server):
    server = start_server(f"--store={small_directory}/store", "--block-bytes=256KiB")
    with server.client() as client:
        client.create("ds", fl.range(1_000_000).unique().batch(10_000))
        client.create("other", fl.range(1))
        stream = client.stream("ds", consumer="job")
        batches = list(stream)
        assert 300_000 < shutil.disk_usage(small_directory).free < 1_000_000
        stream.commit(after=batches[49])

        fill_file_system(small_directory)
        server.restart()
        stream = client.stream("ds", consumer="job")
        assert next(stream)["value"][0] == 500_000
        assert stream.commit().row == 510_000
        fill_file_system(small_directory)
        client.delete("other")
        client.delete("ds", force=True)
        assert client.list() == []


def test_key_logs_are_evicted_when_a_quota_is_reached(tmp_path, monkeypatch):
    store, create_file = open_store(str(tmp_path)), posix.create_file

    def create_file_within_quota(path, data, durable):
        if sum(file.stat().st_size for file in tmp_path.rglob("*.value")) + len(data) > 1000:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        create_file(path, data, durable)

    monkeypatch.setattr(posix, "create_file", create_file_within_quota)
    for name in ("old", "new"):
        store.put(f"data/f/keys/{name}/0", bytes(500), None, durable=False)
    os.utime(tmp_path / "entries/data/f/keys/old", (0, 0))
    with pytest.raises(fl.ResourceExhaustedError):
        store.put("data/f/keys/new/1", bytes(500), None, durable=False)
    assert store.put("data/f/consumers/job", bytes(400), None)
    assert store.list_sizes("data/") == {"data/f/keys/new/0": 500, "data/f/consumers/job": 400}
    with pytest.raises(fl.ResourceExhaustedError, match="Nothing in it is lost"):
        store.put("data/f/consumers/job", bytes(700), store.get("data/f/consumers/job").tag)
    assert store.get("data/f/consumers/job").value == bytes(400)
