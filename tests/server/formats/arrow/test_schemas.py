"""Parquet and Arrow shards whose columns differ."""

import numpy as np
import pyarrow as pa
import pytest

import feedline as fl
from support.tables import FORMATS
from support.values import get_column

OLD_SHARD = {"id": [1], "user": [{"name": "ann"}], "items": [[{"n": 1}, {"n": 2}]]}
NEW_SHARD = {
    "note": ["new"],
    "id": [2],
    "user": [{"name": "bob", "age": 30}],
    "items": [[{"n": 3, "price": 0.5}]],
    "tags": [["a"]],
    "box": pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2)),
}


@pytest.fixture(params=FORMATS)
def read_shards(request, tmp_path):
    write, read = FORMATS[request.param]

    def read_shards(*shards, **options):
        for index, shard in enumerate(shards):
            write(pa.table(shard), tmp_path / f"shard-{index}")
        return read("shard-*", **options)

    return read_shards


@pytest.mark.parametrize("step", [1, -1])
def test_allow_missing_reads_every_column(local, read_shards, step):
    dataset = read_shards(*[OLD_SHARD, NEW_SHARD][::step], allow_missing=True, fill_null={"user.age": -1})
    expected = {
        "id": [1, 2],
        "user.name": ["ann", "bob"],
        "user.age": [-1, 30],
        "items.n": [[1, 2], [3]],
        "items.price": [[np.nan, np.nan], [0.5]],
        "note": [None, "new"],
        "tags": [[], ["a"]],
        "box": [[np.nan, np.nan], [1, 2]],
    }
    rows = local.read(dataset)[::step]
    np.testing.assert_equal({name: get_column(rows, name) for name in rows[0]}, expected)
    for name, values in expected.items():
        np.testing.assert_equal(get_column(local.read(dataset.select(name)), name)[::step], values)


@pytest.mark.parametrize("columns", [None, ["note"]])
@pytest.mark.parametrize("step", [1, -1])
def test_column_that_a_file_lacks_is_never_dropped(local, read_shards, step, columns):
    shards = [{"id": [1]}, {"id": [2], "note": ["new"]}][::step]
    with pytest.raises(fl.InvalidArgumentError, match=r"lacks the column 'note'.*allow_missing=True"):
        local.describe(read_shards(*shards, columns=columns))
    rows = local.read(read_shards(*shards, columns=columns, allow_missing=True))
    assert get_column(rows, "note")[::step] == [None, "new"]


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"id": [2], "count": [3]}, {}, "'count'.*int64 has no missing value.*fill_null="),
        ({"id": [2]}, {"columns": ["typo"]}, "no column 'typo'"),
        ({"id": [{"n": 1.0}]}, {"fill_null": 0}, "'id' is int64, but a struct in"),
        ({"id": [2.0]}, {}, "dtypes must be equal"),
    ],
)
def test_allow_missing_still_refuses_conflicts(local, read_shards, other, options, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.describe(read_shards({"id": [1]}, other, allow_missing=True, **options))


def test_null_typed_column_takes_its_type_from_other_files(local, read_shards):
    untyped = {"price": [None], "tokens": [[]], "user": [None]}
    rows = local.read(read_shards(untyped, {"price": [0.5], "tokens": [[1]], "user": [{"name": "ann"}]}))
    np.testing.assert_equal(
        rows, [{"price": np.nan, "tokens": [], "user.name": None}, {"price": 0.5, "tokens": [1], "user.name": "ann"}]
    )
