"""A projection makes a record format convert fewer columns, and changes neither its rows nor its structural checks."""

import json

import numpy as np
import pytest

import feedline as fl
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.tfrecord.example import ExampleParser
from support import writers
from support.in_process import InProcessServer
from support.text_files import write_files

ROWS = [{"a": n, "b": n + 0.5, "c": f"text {n}", "d": None if n % 3 else n} for n in range(40)]


def encode_csv(rows):
    lines = [rows[0], *(["" if value is None else str(value) for value in row.values()] for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)


def encode_uniform_json(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def encode_escaped_json(rows):
    """The escapes make the fast path decline every line."""
    return encode_uniform_json(rows).replace("text ", "text\\u0020")


def encode_tar(rows):
    fields = ((index, name, value) for index, row in enumerate(rows) for name, value in row.items())
    return writers.encode_tar((f"{index}.{name}", str(value).encode()) for index, name, value in fields)


SCHEMA = {"a": "int64", "b": "float64", "c": "string", "d": "int64"}
FORMATS = {
    "csv": (fl.read_csv, encode_csv, {}),
    "uniform json": (fl.read_jsonl, encode_uniform_json, {}),
    "escaped json": (fl.read_jsonl, encode_escaped_json, {}),
    "json with columns": (fl.read_jsonl, encode_escaped_json, {"columns": [*SCHEMA]}),
    "indexed tar": (fl.read_webdataset, encode_tar, {}),
    "sequential tar": (fl.read_webdataset, encode_tar, {"index": False}),
}


def create_dataset(tmp_path, format, *files, **options):
    read, encode, format_options = FORMATS[format]
    directory = write_files(tmp_path, *map(encode, files))
    return read(directory, schema=SCHEMA, fill_null={"d": -1}, **format_options, **options)


@pytest.mark.parametrize("columns", [["a"], ["c", "b"], ["d"]])
@pytest.mark.parametrize("format", FORMATS)
def test_projection_returns_the_same_values(tmp_path, format, columns):
    dataset = create_dataset(tmp_path, format, ROWS[:10], ROWS[10:])
    for server in (InProcessServer(tmp_path), InProcessServer(tmp_path, block_bytes=100)):
        expected = [{name: row[name] for name in columns} for row in server.read(dataset)]
        assert server.read(dataset.select(*columns)) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_omitted_column_is_not_converted_unless_errors_are_skipped(local, tmp_path, format):
    rows = [*ROWS, ROWS[0] | {"a": "invalid"}]
    assert len(local.read(create_dataset(tmp_path, format, rows).select("b"))) == len(rows)
    for dataset in (
        create_dataset(tmp_path, format, rows).select("a"),
        create_dataset(tmp_path, format, rows, on_error="skip").select("b"),
    ):
        with pytest.raises(fl.InvalidArgumentError, match=r"column 'a' has the value b?'invalid'"):
            local.read(dataset)


@pytest.mark.parametrize("format", ["csv", "uniform json", "escaped json"])
def test_projection_still_rejects_an_unknown_column(tmp_path, format):
    dataset = create_dataset(tmp_path, format, ROWS, [ROWS[0] | {"e": 1}])
    with pytest.raises(fl.InvalidArgumentError, match="column 'e'"):
        InProcessServer(tmp_path, max_inference_bytes=100).read(dataset.select("a"))


def test_projection_of_a_nested_json_field(local, tmp_path):
    rows = [{"meta": {"id": n, "tags": ["x"] * n}, "items": [{"x": n, "y": "s"}]} for n in range(3)]
    dataset = fl.read_jsonl(write_files(tmp_path, encode_uniform_json(rows)))
    assert local.read(dataset.select("meta.id", "items.x")) == [{"meta.id": n, "items.x": [n]} for n in range(3)]


def test_example_parser_decodes_only_projected_features():
    def parse_record(features):
        records = BinaryColumn.from_values([writers.serialize_example(features)])
        return projected(Block(1, {"record": records, "other": records}), np.arange(1), 0).columns

    parser = ExampleParser([formats_pb2.Feature(name=name, dtype="int64") for name in "ab"], "record", True)
    projected = parser.with_projection({"b", "other"})
    assert ([*parser.schema], [*projected.schema]) == (["a", "b"], ["b"])
    columns = parse_record({"a": b"not an integer", "b": 7})
    assert ([*columns], columns["b"].values.tolist()) == (["other", "b"], [7])
    with pytest.raises(fl.InvalidArgumentError, match="has a feature 'c'"):
        parse_record({"b": 7, "c": 1})
