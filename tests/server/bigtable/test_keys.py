"""bigtable_sample_keys and bigtable_key_ranges, and the behavior that all Bigtable nodes share."""

from itertools import islice

import grpc
import pytest
from google.cloud.bigtable_v2.types import SampleRowKeysRequest

import feedline as fl
from support.bigtable import INSTANCE, fake, make_row_keys, real  # noqa: F401
from support.in_process import InProcessServer
from support.values import get_column

# ruff: noqa: F811

Code = grpc.StatusCode
TABLE = f"{INSTANCE}/tables/t"


def to_tuples(elements):
    return [tuple(element.values()) for element in elements]


def create_distinct_samples(count):
    """Returns `count` SampleRowKeys responses, no two of which are equal."""
    return [[(b"%d-%d" % (call, index), index) for index in range(call + 4)] for call in range(count)]


def test_describe_makes_no_request(local):
    info = local.describe(fl.bigtable_sample_keys(TABLE))
    assert info.schema == {"key": fl.ColumnType("bytes"), "offset_bytes": fl.ColumnType("int64")}
    assert (info.cardinality, info.indexed, info.external_state) == (fl.UNKNOWN, False, True)
    keys = fl.from_arrays({"key": [b"a"]})
    assert not local.describe(keys).external_state
    assert local.describe(keys.concatenate(fl.bigtable_sample_keys(TABLE).select("key"))).external_state


def test_sample_keys_on_the_emulator(local, real):
    keys = [b"\0\xff%s\0" % key for key in make_row_keys(1000)]
    sample = local.read(fl.bigtable_sample_keys(real.create_table(keys)))
    *inner, last = get_column(sample, "key")
    assert (last, inner[-1]) == (b"", keys[-1])
    assert inner == sorted(set(inner) & set(keys))
    assert get_column(sample, "offset_bytes") == sorted(get_column(sample, "offset_bytes"))
    assert to_tuples(local.read(fl.bigtable_sample_keys(real.create_table()))) == [(b"", 0)]
    with pytest.raises(fl.NotFoundError, match=r"node 0 \(bigtable_sample_keys\): Bigtable returned NOT_FOUND"):
        local.read(fl.bigtable_sample_keys(TABLE))


@pytest.mark.parametrize(
    "sample",
    [[], [(b"", 0)], [(b"m", 5)], [(b"\0", 0), (b"a\0\0", 1), (b"\xff\xfe", 2**63 - 1), (b"", -1)], [(b"a", 1)] * 2],
)
def test_sample_keys_are_returned_unchanged(local, fake, sample):
    assert to_tuples(local.read(fl.bigtable_sample_keys(fake.create_table(sample)))) == sample


@pytest.mark.parametrize(
    "code", [Code.PERMISSION_DENIED, Code.UNAUTHENTICATED, Code.RESOURCE_EXHAUSTED, Code.INTERNAL, Code.UNAVAILABLE]
)
def test_error_keeps_its_status_and_returns_no_partial_sample(local, fake, monkeypatch, code):
    monkeypatch.setattr("feedline_server.bigtable.client.RETRY_TIMEOUT_SECONDS", 0 if code is Code.UNAVAILABLE else 5)
    table = fake.create_table([(b"a", 1), code])
    with pytest.raises(fl.FeedlineError, match="injected failure") as failure:
        local.read(fl.bigtable_sample_keys(table))
    assert failure.value.code is code
    assert len(fake.get_requests(table, SampleRowKeysRequest)) == 1


def test_missing_credentials_are_reported(local, monkeypatch, tmp_path):
    monkeypatch.delenv("BIGTABLE_EMULATOR_HOST", raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    with pytest.raises(fl.FeedlineError, match="no credentials for Bigtable") as failure:
        local.read(fl.bigtable_sample_keys(TABLE))
    assert failure.value.code is Code.UNAUTHENTICATED


def test_interrupted_sample_is_retried_from_the_start(local, fake):
    table = fake.create_table([(b"a", 1), Code.UNAVAILABLE], [Code.DEADLINE_EXCEEDED], [(b"b", 2)])
    assert to_tuples(local.read(fl.bigtable_sample_keys(table))) == [(b"b", 2)]


def test_app_profile_is_sent_and_not_fingerprinted(local, fake):
    table = fake.create_table([])
    local.read(dataset := fl.bigtable_sample_keys(table, app_profile="batch-1"))
    assert fake.requests[-1].app_profile_id == "batch-1"
    assert fake.headers[-1]["x-goog-request-params"].endswith(f"%2F{table.split('/')[-1]}&app_profile_id=batch-1")
    for create_source in (fl.bigtable_sample_keys, fl.bigtable_scan, fl.bigtable_key_ranges):
        assert (
            local.describe(create_source(table, app_profile="x")).fingerprint
            == local.describe(create_source(table)).fingerprint
        )
    assert local.describe(dataset).fingerprint != local.describe(fl.bigtable_sample_keys(TABLE)).fingerprint


def test_new_stream_samples_again_and_resumed_stream_does_not(local, fake, tmp_path):
    samples, other = create_distinct_samples(3), InProcessServer(tmp_path)
    dataset = fl.bigtable_sample_keys(table := fake.create_table(*samples)).repeat(2)
    local.create("ds", dataset)
    other.create("ds", dataset)
    stream = local.stream("ds")
    first = to_tuples(islice(stream, 2))
    assert to_tuples(local.stream("ds")) == samples[1] * 2
    assert first + to_tuples(other.stream("ds", state=stream.state_dict())) == samples[0] * 2
    assert len(fake.get_requests(table, SampleRowKeysRequest)) == 2
    assert to_tuples(local.stream("ds", start=1)) == (samples[2] * 2)[1:]


def test_ranks_share_one_sample(local, fake):
    samples = create_distinct_samples(4)
    local.create("ds", fl.bigtable_sample_keys(fake.create_table(*samples)))
    rows_by_rank = [to_tuples(local.stream("ds", rank=rank, world_size=3, tail="uneven")) for rank in range(3)]
    assert rows_by_rank == [samples[0][rank::3] for rank in range(3)]


def test_sample_survives_a_server_restart(start_server, fake):
    samples = create_distinct_samples(5)
    server = start_server(f"--allow-bigtable={INSTANCE}/tables/*")
    with server.client() as client:
        client.create("ds", fl.bigtable_sample_keys(fake.create_table(*samples)).repeat())
        stream, rank_stream = client.stream("ds", consumer="job"), client.stream("ds", rank=0, world_size=2)
        assert to_tuples(islice(stream, 3)) == samples[0][:3]
        stream.commit()
        assert to_tuples(islice(rank_stream, 1)) == samples[1][:1]
        rank_stream.close()
        server.restart()
        assert to_tuples(islice(client.stream("ds", consumer="job"), 5)) == (samples[0] * 2)[3:]
        assert to_tuples(islice(client.stream("ds", rank=1, world_size=2), 2)) == samples[1][1::2]
        assert to_tuples(islice(stream, 1, 5)) == samples[0]

        client.create("down", fl.bigtable_sample_keys(fake.create_table([Code.PERMISSION_DENIED])))
        with pytest.raises(fl.PermissionDeniedError, match="injected failure"):
            next(client.stream("down"))
        with pytest.raises(fl.PermissionDeniedError, match="--allow-bigtable"):
            client.create("other", fl.bigtable_sample_keys("projects/p/instances/j/tables/t"))
        server.flags = ()
        server.restart()
        with pytest.raises(fl.PermissionDeniedError, match="--allow-bigtable"):
            next(client.stream("ds"))


@pytest.mark.parametrize(
    "create_source",
    [
        fl.bigtable_sample_keys,
        fl.bigtable_key_ranges,
        fl.bigtable_scan,
        lambda table, **options: fl.from_arrays({"key": [b"a"]}).bigtable_lookup(table, {"v": "f:q"}, **options),
    ],
)
def test_only_allowed_tables_are_read(tmp_path, create_source):
    with pytest.raises(fl.PermissionDeniedError, match=f"--allow-bigtable '{TABLE}'"):
        InProcessServer(tmp_path, allow_bigtable=[]).describe(create_source(TABLE))
    local = InProcessServer(tmp_path, allow_bigtable=[TABLE, f"{INSTANCE}/tables/u*"])
    assert local.describe(create_source(TABLE)).external_state
    with pytest.raises(fl.PermissionDeniedError):
        local.describe(create_source(TABLE + "2"))
    for name in ["t", TABLE + "\n", f"{INSTANCE}/tables/u/../t2", f"{INSTANCE}/tables/u&x=y"]:
        with pytest.raises(fl.InvalidArgumentError, match="must look like"):
            local.describe(create_source(name))
    with pytest.raises(fl.InvalidArgumentError, match="app_profile"):
        local.describe(create_source(TABLE, app_profile="a&table_name=b"))


@pytest.mark.parametrize(
    ("sample", "bounds", "expected"),
    [
        ([], {}, [("", "")]),
        ([""], {}, [("", "")]),
        (["m"], {}, [("", "m"), ("m", "")]),
        (["m", ""], {}, [("", "m"), ("m", "")]),
        (["a", "c", "e", "g", ""], {"start": "b", "end": "f"}, [("b", "c"), ("c", "e"), ("e", "f")]),
        (["b", "c", "c", "f"], {"start": "b", "end": "f"}, [("b", "c"), ("c", "f")]),
        (["a", "c"], {"end": "b"}, [("", "a"), ("a", "b")]),
        (["a", "b1", "c"], {"prefix": "b"}, [("b", "b1"), ("b1", "c")]),
        (["a"], {"prefix": b"a\xff\xff"}, [("a\xff\xff", "b")]),
        (["a"], {"prefix": b"\xff"}, [("\xff", "")]),
        (["a", "c"], {"start": "b", "end": "b"}, []),
    ],
)
def test_key_ranges(local, fake, sample, bounds, expected):
    dataset = fl.bigtable_key_ranges(fake.create_table([(key.encode(), 0) for key in sample]), **bounds)
    assert [(start.decode("latin1"), end.decode("latin1")) for start, end in to_tuples(local.read(dataset))] == expected


def test_key_ranges_partition_the_table(local, real):
    table = real.create_table(make_row_keys(600))
    ranges = local.read(fl.bigtable_key_ranges(table))
    assert [
        row["key"] for key_range in ranges for row in local.read(fl.bigtable_scan(table, **key_range))
    ] == make_row_keys(600)
