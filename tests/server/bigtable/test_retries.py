"""Retries, invalid responses and misspelt columns."""

import gc
import threading
from types import SimpleNamespace

import grpc
import pytest

import feedline as fl
from feedline.v1.store_pb2 import StoredPlan
from feedline_server.bigtable import client
from feedline_server.bigtable.pages import PageReader
from feedline_server.bigtable.spec import KeyRange, TableName
from feedline_server.store.migrations import migrate_plan
from support.bigtable import fake, make_row_keys, real  # noqa: F401
from support.values import flatten_batches

# ruff: noqa: F811

Code = grpc.StatusCode
DEFAULT_BACKOFF_SECONDS = client.BACKOFF_SECONDS


@pytest.fixture(params=["scan", "lookup"])
def create_reader(request):
    """Builds a scan of a table, or a lookup of `keys` in it."""

    def create(table, keys, columns=None, **options):
        columns = columns or {"v": "f:q"}
        if request.param == "scan":
            return fl.bigtable_scan(table, columns, start=keys[0], end=keys[-1] + b"\0", **options)
        return fl.from_arrays({"key": keys}).bigtable_lookup(table, columns, on_missing_row="skip", **options)

    return create


def test_cancelled_read_is_retried(local, emulator, fake, create_reader):
    keys = make_row_keys(4)
    table = fake.proxy_table(
        emulator, emulator.create_table(keys), reads=[lambda messages: [messages[0], Code.CANCELLED]]
    )
    assert flatten_batches(local.read(create_reader(table, keys).batch(4)), "key") == keys


@pytest.mark.parametrize("scanned_index", [5, 9])
def test_retry_starts_after_the_last_scanned_row_key(local, emulator, fake, create_reader, scanned_index):
    keys = make_row_keys(10)
    stored_keys = [keys[0], *keys[scanned_index + 1 :]]
    reads = [lambda messages: [messages[0], {"last_scanned_row_key": keys[scanned_index]}, Code.UNAVAILABLE]]
    table = fake.proxy_table(emulator, emulator.create_table(stored_keys), reads=reads)
    assert flatten_batches(local.read(create_reader(table, keys).batch(10)), "key") == stored_keys
    retried_rows = [request.rows for request in fake.get_requests(table)[1:]]
    first_keys = [rows.row_keys[0] if rows.row_keys else rows.row_ranges[0].start_key_closed for rows in retried_rows]
    assert len(first_keys) == (scanned_index < 9)
    assert all(key > keys[scanned_index] for key in first_keys)


@pytest.fixture
def clock(fake, monkeypatch):
    """The default retry settings, on a clock that advances only by the delays of the tables from `clock.open_table`."""
    clock = SimpleNamespace(now=0.0)

    def wait(delay):
        clock.now += delay

    monkeypatch.setattr(client, "BACKOFF_SECONDS", DEFAULT_BACKOFF_SECONDS)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def open_table(name):
        table = client.TableClient(TableName(name, ""))
        table._closed = SimpleNamespace(wait=wait)
        return table

    clock.open_table = open_table
    return clock


def test_outage_is_retried_for_600_seconds(fake, clock):
    with pytest.raises(fl.UnavailableError):
        clock.open_table(fake.create_table([Code.UNAVAILABLE])).sample_keys()
    assert 600 <= clock.now <= 610


def test_scanned_keys_count_as_progress(emulator, fake, clock):
    reads = [lambda _, key=key: [{"last_scanned_row_key": key}, Code.DEADLINE_EXCEEDED] for key in make_row_keys(200)]
    table = clock.open_table(fake.proxy_table(emulator, emulator.create_table([b"z"]), reads=reads))
    assert table.read_page(KeyRange(b"", b""), 10, 1000).rows == [[b"z"]]
    assert clock.now <= 200 * DEFAULT_BACKOFF_SECONDS[0]


def test_retries_end_when_the_scan_is_dropped(fake):
    pages = PageReader(
        client.TableClient(TableName(fake.create_table([Code.UNAVAILABLE]), "")), KeyRange(b"", b""), 1000
    )
    finished = threading.Event()
    pages._subranges.add_done_callback(lambda _: finished.set())
    del pages
    gc.collect()
    assert finished.wait(60)


CELL = {"family_name": {"value": "f"}, "qualifier": {"value": b"q"}, "value": b"x"}
FIRST, COMMIT = {"row_key": b"a", **CELL}, {"commit_row": True}
INVALID_CHUNKS = {
    "no row key": [CELL | COMMIT],
    "new row before the commit": [FIRST, FIRST | {"row_key": b"b"} | COMMIT],
    "new row without a column": [FIRST | COMMIT, {"row_key": b"b", "value": b"y"} | COMMIT],
    "new row without a family": [FIRST | COMMIT, {"row_key": b"b", "qualifier": {"value": b"q"}} | COMMIT],
    "family without a qualifier": [FIRST, {"family_name": {"value": "g"}} | COMMIT],
    "column changes within a cell": [FIRST | {"value_size": 2}, {"qualifier": {"value": b"r"}} | COMMIT],
    "commit within a cell": [FIRST | {"value_size": 2} | COMMIT, {"value": b"y"} | COMMIT],
    "reset outside a row": [FIRST | COMMIT, {"reset_row": True}],
    "reset with data": [FIRST, {"reset_row": True, "value": b"y"}],
}


@pytest.mark.parametrize("name", INVALID_CHUNKS)
def test_invalid_chunks_are_rejected(local, emulator, fake, name):
    table = fake.proxy_table(emulator, emulator.create_table(), reads=[lambda _: [{"chunks": INVALID_CHUNKS[name]}]])
    with pytest.raises(fl.DataLossError, match="invalid chunks"):
        local.read(fl.bigtable_scan(table, {"v": "f:q"}))


@pytest.mark.parametrize("cell", ["f:pirce", "ff:q", "g:q"])
def test_column_that_no_row_has_is_an_error(local, real, create_reader, cell):
    keys = make_row_keys(3)
    table, columns = real.create_table(keys), {"v": "f:q", "price": fl.Cell(cell, "float32")}
    local.create("ds", create_reader(table, keys, columns))
    with pytest.raises(fl.NotFoundError, match=f"no row of {table} has the cell '{cell}'"):
        next(local.stream("ds"))
    assert len(local.read(create_reader(table, keys, columns, allow_empty_columns=True))) == 3


@pytest.mark.parametrize("key", [b"a", b"k00999", b"z"])
def test_sparse_column_is_found_at_any_key(local, emulator, fake, create_reader, key):
    keys = make_row_keys(1000)
    table = fake.proxy_table(emulator, emulator.create_table(keys))
    emulator.write(table, {key: {"g:rare": b""}})
    local.create("ds", create_reader(table, keys, {"rare": "g:rare"}).batch(1000))
    for _ in range(2):
        fake.requests.clear()
        assert [*next(local.stream("ds"))["rare"]] == [b"" if other == key else None for other in keys]
    assert not any(request.rows_limit == 1 for request in fake.get_requests(table))


def test_stored_dataset_with_an_empty_column_keeps_its_rows(local, real, create_reader):
    plan = StoredPlan(pipeline=create_reader(real.create_table([b"a"]), [b"a"], {"v": "f:absent"}).to_proto())
    assert local.read(migrate_plan(plan).pipeline) == [{"key": b"a", "v": None}]
