"""The units of temporal columns: in the schema, in expressions, and where datasets are combined."""

from datetime import UTC, date, datetime, time, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.exports.writing import export
from support.stored_plans import read_format_1
from support.tables import FORMATS
from support.values import get_column

TIMESTAMPS = [datetime(2023, 12, 31, 23, 59, 59), datetime(2024, 1, 1), datetime(2024, 1, 2, 12)]
NEW_YEAR_SECONDS = int(datetime(2024, 1, 1, tzinfo=UTC).timestamp())
TABLE = pa.table(
    {
        "id": [0, 1, 2],
        "t": pa.array(TIMESTAMPS, pa.timestamp("us")),
        "ms": pa.array(TIMESTAMPS, pa.timestamp("ms", "UTC")),
        "ns": pa.array([NEW_YEAR_SECONDS * 10**9 + offset for offset in range(3)], pa.timestamp("ns")),
        "zoned": pa.array(TIMESTAMPS, pa.timestamp("us", "America/New_York")),
        "day": [date(2023, 12, 31), date(2024, 1, 1), date(2024, 1, 2)],
        "clock": [time(9), time(9, 30), time(17)],
        "wait": [timedelta(minutes=1), timedelta(minutes=90), timedelta(days=8)],
        "visits": pa.array([TIMESTAMPS[:1], TIMESTAMPS[1:], TIMESTAMPS], pa.list_(pa.timestamp("us"))),
    }
)


@pytest.fixture
def times(tmp_path):
    pq.write_table(TABLE, tmp_path / "times.parquet")
    return fl.read_parquet("times.parquet")


def get_units(info):
    return {name: column_type.unit for name, column_type in info.schema.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_schema_has_unit(local, tmp_path, format):
    write, read = FORMATS[format]
    write(TABLE, tmp_path / "times")
    info = local.describe(read("times"))
    assert get_units(info) == {
        "id": "",
        "t": "timestamp[us]",
        "ms": "timestamp[ms, tz=UTC]",
        "ns": "timestamp[ns]",
        "zoned": "timestamp[us, tz=America/New_York]",
        "day": "date32[day]",
        "clock": "time64[us]",
        "wait": "duration[us]",
        "visits": "timestamp[us]",
    }
    assert (info.schema["t"].dtype, str(info.schema["t"])) == ("int64", "int64 (timestamp[us])")
    assert get_column(local.read(read("times")), "t")[1] == NEW_YEAR_SECONDS * 10**6


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("t >= '2024-01-01'", [1, 2]),
        ("'2024-01-01' > t", [0]),
        ("t == '2024-01-02 12:00'", [2]),
        ("t != '2024-01-01T00:00:00Z'", [0, 2]),
        ("'2024-01-01' <= ms < '2024-01-02'", [1]),
        ("ms >= '2024-01-01T01:00+01:00'", [1, 2]),
        ("zoned >= '2023-12-31T19:00-05:00'", [1, 2]),
        ("ns > '2024-01-01T00:00:00.000000001'", [2]),
        ("'0001-01-01' < ns < '9999-12-31'", [0, 1, 2]),
        ("day >= '2024-01-01T12:00'", [2]),
        ("day > '2024-01-01T12:00'", [2]),
        ("day <= '2024-01-01T12:00'", [0, 1]),
        ("'2024-01-01T12:00' < day", [2]),
        ("'2024-01-01T12:00' <= day", [2]),
        ("day in ['2023-12-31', '2024-01-02']", [0, 2]),
        ("day + 'P1D' == '2024-01-02'", [1]),
        ("clock >= '09:30'", [1, 2]),
        ("wait == 'PT1H30M'", [1]),
        ("wait > 'P1W'", [2]),
        ("t + wait > '2024-01-10'", [2]),
        ("t - visits[0] > 'P1D'", [2]),
        ("(t - '2024-01-01') / 'P1D' == 1.5", [2]),
        ("max(visits) >= '2024-01-02'", [1, 2]),
        ("'2024-01-01' in visits", [1, 2]),
        ("clip(t, max='2024-01-01') == '2024-01-01'", [1, 2]),
        (f"t >= {NEW_YEAR_SECONDS * 10**6}", [1, 2]),
        ("int64(ms) * 1000 == t", [0, 1, 2]),
    ],
)
def test_expressions_convert_iso_8601_literals(local, times, expression, expected):
    assert get_column(local.read(times.filter(expression)), "id") == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("t > '01/02/2024'", "not an ISO 8601 date"),
        ("t > 'P1D'", "not an ISO 8601 date"),
        ("wait > 'P1M'", "without months or years"),
        ("clock > '2024-01-01T09:00'", "not an ISO 8601 time"),
        ("zoned > '2024-01-01'", "time zone America/New_York"),
        ("t > '2024-01-01T00:00+01:00'", "has no time zone"),
        ("day == '2024-01-01T12:00'", "cannot hold"),
        ("id > '2024-01-01'", "needs real numbers"),
        ("t // 1000 > '2024-01-01'", "needs real numbers"),
        ("t > ms", "different units"),
        ("day + wait > 0", "different units"),
        ("where(id > 0, t, ns) > 0", "different units"),
    ],
)
def test_ambiguous_time_expressions_are_rejected(local, times, expression, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(times.filter(expression))


def test_result_unit_is_inferred(local, times):
    expressions = {
        "t": "timestamp[us]",
        "visits[-2:]": "timestamp[us]",
        "t - wait": "timestamp[us]",
        "t - zoned": "duration[us]",
        "day - day": "duration[day]",
        "wait + wait": "duration[us]",
        "[t, ms]": "",
        "int64(t)": "",
        "float64(t)": "",
        "t * 1000": "",
        "len(visits)": "",
    }
    mapped = times.map({expression: expression for expression in expressions}).select(*expressions)
    assert get_units(local.describe(mapped)) == expressions


def test_operators_keep_the_unit(local, times):
    visits = times.select("visits").rename({"visits": "v"})
    for dataset in (
        visits.batch(2),
        visits.batch(2, pad={"v": 0}),
        visits.unbatch(),
        visits.batch(2, pad={"v": 0}).unbatch(),
        visits.pack(["v"], 4),
        visits.concatenate(visits.map({"v": "[v[0]]"})),
    ):
        assert local.describe(dataset).schema["v"].unit == "timestamp[us]"


@pytest.mark.parametrize("combine", [fl.Dataset.concatenate, lambda *inputs: fl.mix(inputs, [1, 1])])
def test_inputs_with_different_units_are_not_combined(local, times, combine):
    micro, milli, zoned = (times.map({"t": name}).select("t") for name in ("t", "ms", "zoned"))
    with pytest.raises(fl.InvalidArgumentError, match=r"'t' is timestamp\[us\] in .* but timestamp\[ms, tz=UTC\]"):
        local.describe(combine(micro, milli))
    assert local.describe(combine(micro, zoned)).schema["t"].unit == "timestamp[us]"
    converted = combine(micro, milli.map({"t": "int64(t) * 1000"}))
    assert set(get_column(local.read(converted), "t")) == set(get_column(local.read(micro), "t"))


def test_a_stored_dataset_that_mixes_units_still_opens(local, times):
    dataset = times.filter("t > ms").select("t").concatenate(times.map({"t": "ms"}).select("t"))
    assert get_column(read_format_1(local, dataset), "t")[1::3] == [NEW_YEAR_SECONDS * 10**6, NEW_YEAR_SECONDS * 10**3]


def test_an_export_keeps_the_unit(server, client):
    pq.write_table(TABLE, server.directory / "times.parquet")
    original = client.create("times", fl.read_parquet("times.parquet"))
    export(client, "times", server.directory / "times-export")
    exported = client.create("exported", fl.read_export("times-export").filter("t >= '2024-01-01'"))
    assert get_units(exported) == get_units(original)
    assert get_column(client.stream("exported"), "id") == [1, 2]
