"""Tests for missing values are rejected on a column whose missing values a source has replaced."""

import pytest

import feedline as fl
from feedline_server.bigtable.cells import CellDecoder
from support import writers
from support.stored_plans import read_format_1
from support.values import get_column

MESSAGE = "would find no missing value.*fill_null="


@pytest.fixture
def people(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"id": [0, 1, 2], "age": pd.array([30, None, 0], "Int64"), "price": [1.0, 2.0, None]})
    frame.to_parquet(tmp_path / "people.parquet")
    frame.to_feather(tmp_path / "people.arrow")
    frame.to_csv(tmp_path / "people.csv", index=False)
    frame.to_json(tmp_path / "people.jsonl", orient="records", lines=True)
    members = [("0.id", b"0"), ("0.age", b"30"), ("1.id", b"1"), ("2.id", b"2"), ("2.age", b"0")]
    (tmp_path / "people.tar").write_bytes(writers.encode_tar(members))
    records = [writers.serialize_example(row) for row in ({"id": 0, "age": 30}, {"id": 1}, {"id": 2, "age": 0})]
    (tmp_path / "people.tfrecord").write_bytes(writers.encode_tfrecord(records))
    return fl.read_parquet("people.parquet", fill_null={"age": -1})


@pytest.mark.usefixtures("people")
@pytest.mark.parametrize(
    "dataset",
    [
        fl.read_parquet("people.parquet", fill_null=-1),
        fl.read_arrow("people.arrow", fill_null=-1),
        fl.read_csv("people.csv", fill_null=-1),
        fl.read_jsonl("people.jsonl", fill_null=-1),
        fl.read_webdataset("people.tar", schema={"id": int, "age": int}, allow_missing=True, fill_null=-1),
        fl.read_tfrecord("people.tfrecord").parse_example({"id": fl.Feature(int), "age": fl.Feature(int, default=-1)}),
    ],
)
def test_every_source_marks_its_filled_columns(local, dataset):
    with pytest.raises(fl.InvalidArgumentError, match=MESSAGE):
        local.describe(dataset.filter("age is not None"))
    assert get_column(local.read(dataset.filter("age != -1")), "id") == [0, 2]


def test_bigtable_marks_its_filled_columns(local):
    columns = {"age": fl.Cell("f:age", "int64"), "price": fl.Cell("f:price", "float64")}
    spec = fl.bigtable_scan("projects/p/instances/i/tables/t", columns, fill_null=0).to_proto().nodes[0].bigtable_scan
    assert [column_type.is_filled for column_type in CellDecoder(spec, (), local.settings).schema.values()] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "expression",
    ["age is None", "isnan(age)", "fill_null(age, 48)", "fill_null(value=48, x=age)", "string(age) is None",
     "fill_null((float32(age) - 48) / 20, 0)", "(age + id) is None", "[age, id][0] is None"],
)  # fmt: skip
def test_null_tests_on_a_filled_column_are_rejected(local, people, expression):
    with pytest.raises(fl.InvalidArgumentError, match=MESSAGE):
        local.describe(people.map({"result": expression}))


def test_operators_preserve_is_filled(local, people):
    for dataset in (
        people.rename({"age": "x"}).select("x"),
        people.map({"x": "age * 2"}).shuffle().repeat(2),
        people.map({"x": "age"}).batch(2).unbatch(),
        people.map({"x": "[age][:id]"}).batch(2, pad={"x": 0}),
        people.map({"x": "id"}).concatenate(people.map({"x": "age"})),
        fl.mix([people.map({"x": "id"}), people.map({"x": "age"})], [1, 1]),
    ):
        with pytest.raises(fl.InvalidArgumentError, match=MESSAGE):
            local.describe(dataset.map({"result": "x is None"}))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("id is not None", [0, 1, 2]),
        ("where(age == -1, nan, age) is not None", [0, 2]),
        ("price * age is None", [2]),
        ("fill_null(price, age) == 0", [2]),
    ],
)
def test_meaningful_null_tests_are_allowed(local, people, expression, expected):
    assert get_column(local.read(people.filter(expression)), "id") == expected


def test_a_stored_dataset_keeps_its_null_test(local, people):
    assert get_column(read_format_1(local, people.filter("age is not None")), "id") == [0, 1, 2]
