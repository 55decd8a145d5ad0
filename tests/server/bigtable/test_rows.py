"""bigtable_scan and bigtable_lookup on a table that does not change."""

import struct
import threading
import time
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
import pytest

import feedline as fl
from feedline_server.bigtable import client
from support.bigtable import INSTANCE, fake, make_row_keys, real  # noqa: F401
from support.in_process import InProcessServer
from support.servers import wait_until
from support.values import flatten_batches, get_column

# ruff: noqa: F811

Code = grpc.StatusCode
TABLE = f"{INSTANCE}/tables/t"
KEYS = [b"\0", b"a", b"a\0", b"a\n", b"a\xff", b"a\xff\xff1", b"b", b"m", b"m\0", b"z", b"\xff", b"\xff" * 4096]
VALUE = {"v": "f:q"}


def read_keys(local, dataset):
    return get_column(local.read(dataset), "key")


def create_lookup(keys, table, columns=VALUE, **options):
    return fl.from_arrays({"key": keys}).bigtable_lookup(table, columns, **options)


@pytest.mark.parametrize("sample", [[], [b""], [b"m"], [b"m", b""], [b"k", b"a\0", b"k", b"zz"], KEYS])
@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
def test_any_sample_covers_every_row_once(tmp_path, emulator, fake, sample, block_bytes):
    table = fake.proxy_table(emulator, emulator.create_table(KEYS), sample)
    rows = InProcessServer(tmp_path, block_bytes=block_bytes).read(fl.bigtable_scan(table, VALUE))
    assert rows == [{"key": key, "v": b"value"} for key in KEYS]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({"prefix": "a"}, KEYS[1:6]),
        ({"prefix": b"a\xff"}, KEYS[4:6]),
        ({"prefix": b"\xff"}, KEYS[-2:]),
        ({"prefix": "", "end": ""}, KEYS),
        ({"start": "a", "end": "b"}, KEYS[1:6]),
        ({"end": b"a\0"}, KEYS[:2]),
        ({"prefix": "a", "start": "a\n", "end": "z"}, KEYS[3:6]),
        ({"prefix": "a", "start": "c"}, []),
        ({"start": "m", "end": "m"}, []),
    ],
)
def test_prefixes_and_ranges(local, real, bounds, expected):
    assert local.read(fl.bigtable_scan(real.create_table(KEYS), **bounds)) == [{"key": key} for key in expected]


def test_ranges_are_read_concurrently_and_delivered_in_order(local, emulator, fake):
    barrier = threading.Barrier(2)

    def wait_for_concurrent_request(messages):
        barrier.wait(60)
        return messages

    keys = make_row_keys(60)
    table = fake.proxy_table(
        emulator, emulator.create_table(keys), keys[10::10], [list, *[wait_for_concurrent_request] * 2]
    )
    assert read_keys(local, fl.bigtable_scan(table)) == keys


def test_empty_read_makes_no_request(local, emulator, fake):
    table = fake.proxy_table(emulator, emulator.create_table(make_row_keys(2000)))
    assert local.read(fl.bigtable_scan(table).take(0)) == []
    assert local.read(fl.bigtable_scan(table, start="k", end="k")) == []
    assert local.read(create_lookup([b"a"], table).take(0)) == []
    assert (
        get_column(local.read(create_lookup([b"", None, b"k" * 5000], table, on_missing_row="null")), "v") == [None] * 3
    )
    assert fake.get_requests(table) == []
    assert read_keys(local, fl.bigtable_scan(table).take(3)) == make_row_keys(3)
    assert all(0 < request.rows_limit <= 1024 for request in fake.get_requests(table))


def test_no_request_stays_open_while_the_consumer_pauses(tmp_path, real, monkeypatch):
    open_calls, call_method = set(), client.TableClient._call_method

    def track_call(*arguments):
        open_calls.add(token := object())
        try:
            yield from call_method(*arguments)
        finally:
            open_calls.remove(token)

    monkeypatch.setattr(client.TableClient, "_call_method", track_call)
    local = InProcessServer(tmp_path, block_bytes=10_000)
    local.create("ds", fl.bigtable_scan(real.create_table(make_row_keys(1500))).batch(50))
    stream = local.stream("ds")
    first = next(stream)
    wait_until(lambda: not open_calls)
    assert flatten_batches([first, *stream], "key") == make_row_keys(1500)


@pytest.mark.parametrize("is_scan", [True, False])
def test_interrupted_read_continues_after_its_last_row(local, emulator, fake, is_scan):
    failures = [lambda messages: [*messages[:1], Code.UNAVAILABLE]] * 8 + [lambda _: [Code.ABORTED]]
    for count in (8, 12):  # With 8, the last row comes just before a failure.
        table = fake.proxy_table(emulator, emulator.create_table(make_row_keys(count + 5)), reads=failures)
        dataset = (
            fl.bigtable_scan(table, end=make_row_keys(count + 1)[-1])
            if is_scan
            else create_lookup(make_row_keys(count), table)
        )
        assert read_keys(local, dataset) == make_row_keys(count)
        assert all(request.rows.row_keys or request.rows.row_ranges for request in fake.get_requests(table))


@pytest.mark.parametrize("code", [Code.PERMISSION_DENIED, Code.UNAVAILABLE])
def test_errors_keep_their_status(local, emulator, fake, monkeypatch, code):
    monkeypatch.setattr(client, "RETRY_TIMEOUT_SECONDS", 0)
    table = fake.proxy_table(emulator, emulator.create_table([b"a"]), reads=[lambda _: [code]] * 10)
    for dataset in (fl.bigtable_scan(table, app_profile="p"), create_lookup([b"a"], table, app_profile="p")):
        with pytest.raises(fl.FeedlineError, match=r"\(bigtable_\w+\): Bigtable returned") as failure:
            local.read(dataset)
        assert (failure.value.code, fake.requests[-1].app_profile_id) == (code, "p")


def test_split_and_reset_chunks_are_merged(local, emulator, fake):
    def create_chunk(family, qualifier, value, **fields):
        names = {"family_name": family and {"value": family}, "qualifier": {"value": qualifier}}
        return {**names, "value": value, **fields}

    messages = [
        {"chunks": [create_chunk("f", b"q", b"lost", row_key=b"a", value_size=9), {"reset_row": True}]},
        {"chunks": [create_chunk("f", b"", b"e", row_key=b"a"), create_chunk(None, b"q", b"sp", value_size=5)]},
        {"chunks": [{"value": b"li", "value_size": 5}, {"value": b"t"}, {"value": b"", "commit_row": True}]},
        {"last_scanned_row_key": b"aa"},
        {"chunks": [create_chunk("g", b"q", b"", row_key=b"b"), {"value": b"g", "commit_row": True}]},
    ]
    columns = {"v": "f:q", "empty": "f:", "other": "g:q"}
    table = fake.proxy_table(emulator, emulator.create_table(), reads=[lambda _: messages])
    assert local.read(fl.bigtable_scan(table, columns)) == [
        {"key": b"a", "v": b"split", "empty": b"e", "other": None},
        {"key": b"b", "v": None, "empty": None, "other": b"g"},
    ]
    for invalid_messages in (messages[:2], messages * 2):
        fake.reads[table] = [lambda _, invalid_messages=invalid_messages: invalid_messages]
        with pytest.raises(fl.DataLossError):
            local.read(fl.bigtable_scan(table, columns))


def test_selected_columns_return_their_newest_cells(local, real):
    table, binary_column = real.create_table(), b"g:\xff.*:\n"
    real.write(table, {b"a": {"f:q": b"old", "f:q2": b"x", binary_column: b"\0"}, b"b": {"f:other": b"x"}})
    real.write(table, {b"a": {"f:q": b""}, b"c": {"f:q": bytes(5 << 20)}}, micros=3000)
    columns = {"v": "f:q", "odd": binary_column, "again": "f:q"}
    assert [tuple(row.values()) for row in local.read(fl.bigtable_scan(table, columns))] == [
        (b"a", b"", b"\0", b""),
        (b"b", None, None, None),
        (b"c", bytes(5 << 20), None, bytes(5 << 20)),
    ]
    many_columns = {f"c{number}": f"f:{number:0100}" for number in range(200)}
    dataset = fl.bigtable_scan(table, {**many_columns, "v": "f:q2"}, end="b", allow_empty_columns=True)
    assert local.read(dataset)[0]["v"] == b"x"


@pytest.mark.parametrize("as_of", [1000, 2999, "1970-01-01T01:00:00.002+01:00", datetime.fromtimestamp(0.001, UTC)])
def test_as_of_hides_later_writes(local, real, as_of):
    table = real.create_table([b"a"])
    real.write(table, {b"a": {"f:q": b"new"}, b"b": {"f:q": b"new"}}, micros=3000)
    expected = [{"key": b"a", "v": b"value"}]
    assert local.read(fl.bigtable_scan(table, VALUE, as_of=as_of)) == expected
    assert local.read(create_lookup([b"a", b"b"], table, as_of=as_of, on_missing_row="skip")) == expected
    assert read_keys(local, fl.bigtable_scan(table, as_of=as_of)) == [b"a"]


@pytest.mark.parametrize(
    ("cell_options", "stored", "value", "missing"),
    [
        (("string",), "é\0".encode(), "é\0", None),
        (("int64",), struct.pack(">q", -(2**53) - 1), -(2**53) - 1, 1),
        ((np.uint16, (), "little"), b"\1\2", 0x201, 1),
        (("bool",), b"\xff", True, True),
        (("float32", [2]), struct.pack(">2f", 1.5, -2), [1.5, -2], [np.nan] * 2),
        (("bfloat16",), b"\x3f\xc0", 1.5, np.nan),
        (("int16", [None, 2], "little"), struct.pack("<4h", 1, 2, 3, 4), [[1, 2], [3, 4]], []),
        (("uint64", (), "text"), b"%d" % (2**64 - 1), 2**64 - 1, 1),
        (("float64", (), "text"), b"-2.5e3", -2500, np.nan),
        (("bool", (), "text"), b"False", False, True),
    ],
)
def test_typed_values(local, real, cell_options, stored, value, missing):
    table, columns = real.create_table([b"b"]), {"v": fl.Cell("g:v", *cell_options)}
    real.write(table, {b"a": {"g:v": stored}})
    for dataset in (
        fl.bigtable_scan(table, columns, fill_null=1),
        create_lookup([b"a", b"b"], table, columns, fill_null=1),
    ):
        np.testing.assert_equal(get_column(local.read(dataset), "v"), [value, missing])


@pytest.mark.parametrize(
    ("cell_options", "valid", "invalid"),
    [
        (("string",), b"a", b"\xff"),
        (("int64",), bytes(8), b"12"),
        (("int64",), bytes(8), b""),
        (("int16", [None]), bytes(4), bytes(3)),
        (("uint8", (), "text"), b"255", b"256"),
        (("int64", (), "text"), b"1", b"1.5"),
        (("int64", (), "text"), b"1", b"1_0"),
        (("float32", (), "text"), b"1", b"1e99"),
        (("bool", (), "text"), b"1", b"maybe"),
    ],
)
def test_invalid_value_is_named_in_the_error(local, real, cell_options, valid, invalid):
    real.write(table := real.create_table(), {b"a": {"f:q": valid}, b"b": {"f:q": invalid}})
    with pytest.raises(fl.InvalidArgumentError, match=r"row b'b' has .* in 'f:q' for column 'v', which is not a valid"):
        local.read(fl.bigtable_scan(table, {"v": fl.Cell("f:q", *cell_options)}).batch(2))


def test_missing_rows_and_cells(local, real):
    real.write(table := real.create_table([b"a"]), {b"b": {"g:n": bytes(8)}})
    requested_keys, number = ["b", "none", "a", "b"], {"n": fl.Cell("g:n", "int64")}
    with pytest.raises(fl.NotFoundError, match="has no row b'none'; on_missing_row="):
        local.read(create_lookup(requested_keys, table))
    assert get_column(local.read(create_lookup(requested_keys, table, on_missing_row="null")), "v") == [
        None,
        None,
        b"value",
        None,
    ]
    assert read_keys(local, create_lookup(requested_keys, table, on_missing_row="skip")) == ["b", "a", "b"]
    assert len(local.read(create_lookup(["none", "a"], table, on_missing_row="null", on_missing_cell="error"))) == 2
    with pytest.raises(fl.NotFoundError, match="row b'b' has no cell 'f:q' for column 'v'; on_missing_cell="):
        local.read(fl.bigtable_scan(table, VALUE, on_missing_cell="error"))
    for dataset in (fl.bigtable_scan(table, number), create_lookup(["none"], table, number, on_missing_row="null")):
        with pytest.raises(fl.NotFoundError, match=r"has no cell 'g:n'.*fill_null="):
            local.read(dataset)


def test_lookups_are_batched_and_keep_their_order(local, emulator, fake):
    stored = [key * 150 for key in make_row_keys(1500)]
    emulator.write(
        table := fake.proxy_table(emulator, emulator.create_table()), {key: {"f:q": key[:6]} for key in stored}
    )
    dataset = fl.from_arrays({"id": stored * 2}).shuffle().bigtable_lookup(table, VALUE, key="id").batch(3000)
    assert local.describe(dataset).indexed
    (batch,) = local.read(dataset)
    assert sorted(batch["id"]) == sorted(stored * 2) != batch["id"]
    assert batch["v"] == [key[:6] for key in batch["id"]]
    sizes = [len(type(request).serialize(request)) for request in fake.get_requests(table)]
    assert len(sizes) <= 6
    assert max(sizes) < 512 << 10


@pytest.mark.parametrize(
    ("create_dataset", "message"),
    [
        (lambda: fl.bigtable_scan(TABLE, start="b", end="a"), "sorts after end"),
        (lambda: fl.bigtable_scan(TABLE, ["f:q"]), "give a dict"),
        (lambda: fl.bigtable_scan(TABLE, {"v": "q"}), "column 'v'.*family:qualifier"),
        (lambda: fl.bigtable_scan(TABLE, {"key": "f:q"}), "named 'key'"),
        (lambda: fl.bigtable_scan(TABLE, {"v": fl.Cell("f:q", "int")}), "dtype is 'int'"),
        (lambda: fl.bigtable_scan(TABLE, {"v": fl.Cell("f:q", shape=[2])}), "need a numeric dtype"),
        (lambda: fl.bigtable_scan(TABLE, {"v": fl.Cell("f:q", "int8", [2, None])}), "shape is"),
        (lambda: fl.bigtable_scan(TABLE, {"v": fl.Cell("f:q", "int8", [0])}), "shape is"),
        (lambda: fl.bigtable_scan(TABLE, {"v": fl.Cell("f:q", "uint8")}, fill_null=-1), "does not fit uint8"),
        (lambda: fl.bigtable_scan(TABLE, VALUE, fill_null={"w": 1}), "no column 'w'"),
        (lambda: fl.bigtable_scan(TABLE, as_of=datetime(2020, 1, 1)), "with its zone"),
        (lambda: fl.bigtable_scan(TABLE, as_of=time.time()), "microseconds"),
        (lambda: fl.bigtable_scan(TABLE, as_of=datetime.now(UTC) + timedelta(days=1)), "from 1970 to now"),
        (lambda: create_lookup([1], TABLE), "key column 'key' is int64"),
        (lambda: create_lookup([b"a"], TABLE, key="id"), "no column 'id'"),
        (lambda: create_lookup([b"a"], TABLE, {}), "no columns"),
        (lambda: create_lookup([b"a"], TABLE, on_missing_row="drop"), "one of 'error', 'skip', 'null'"),
    ],
)
def test_invalid_specs_are_rejected_at_creation(local, create_dataset, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(create_dataset())


def test_equivalent_scan_specs_have_one_fingerprint(local, tmp_path):
    (path := tmp_path / "scan.yaml").write_text(
        f"nodes:\n- bigtable_scan: {{table: {TABLE}, prefix: user, as_of: '1970-01-01T00:00:01Z',"
        " columns: [{name: v, cell: 'f:q'}]}"
    )
    dataset = fl.bigtable_scan(TABLE, {"v": fl.Cell(b"f:q", bytes)}, start=b"user", end="uses", as_of=1_000_000)
    assert local.describe(path).fingerprint == local.describe(dataset).fingerprint
