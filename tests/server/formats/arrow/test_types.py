"""The column types that pandas, Polars, datasets, DuckDB and Spark write to Parquet and Arrow files."""

import io
import json
import re
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.stored_plans import read_format_1
from support.tables import FORMATS
from support.values import get_column

TENSORS = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
DATES = [datetime(2024, 5, 1), datetime(9999, 12, 31), datetime(1, 1, 1)]


def count_microseconds(timestamp):
    return (timestamp - datetime(1970, 1, 1)) // timedelta(microseconds=1)


def write_int96(path, **columns):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, store_schema=False)


def build_extension_table(name, metadata, storage):
    """A column as it looks in a process that has not registered its extension type."""
    field = pa.field("x", storage.type, metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": metadata})
    return pa.table([storage], schema=pa.schema([field]))


def test_int96_dates_beyond_nanoseconds_arrive_in_microseconds(local, tmp_path):
    write_int96(tmp_path / "a.parquet", t=DATES[:1], nested=[{"all": DATES[:1], "n": 1}])
    write_int96(tmp_path / "b.parquet", t=DATES[1:], nested=[{"all": DATES, "n": 2}] * 2)
    dataset = fl.read_parquet("*.parquet")
    assert local.describe(dataset).schema["t"].unit == "timestamp[us]"
    rows, expected = local.read(dataset), [*map(count_microseconds, DATES)]
    assert (get_column(rows, "t"), rows[-1]["nested.all"]) == (expected, expected)
    assert len(local.read(dataset.filter("t == '9999-12-31'"))) == 1
    assert get_column(local.read(fl.read_parquet("*.parquet", ["nested.n"])), "nested.n") == [1, 2, 2]
    assert get_column(local.read(fl.read_parquet("a.parquet")), "t") == [1000 * expected[0]]
    assert get_column(read_format_1(local, dataset), "t")[0] == 1000 * expected[0]


def test_int96_that_fits_no_unit_is_rejected(local, tmp_path):
    write_int96(tmp_path / "a.parquet", t=DATES)
    write_int96(tmp_path / "b.parquet", t=pa.array([1], pa.timestamp("ns")))
    with pytest.raises(fl.InvalidArgumentError, match=r"a\.parquet has INT96.*b\.parquet has nanoseconds"):
        local.describe(fl.read_parquet("*.parquet"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_fixed_shape_tensors_have_their_logical_shape(local, tmp_path, format, axes):
    write, read = FORMATS[format]
    storage = pa.FixedSizeListArray.from_arrays(TENSORS.ravel(), 24)
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=axes), storage)
    write(pa.table({"x": tensors, "many": pa.ListArray.from_arrays([0, 2, 2], tensors)}), tmp_path / "t")
    expected = [tensor.transpose(axes).tolist() for tensor in TENSORS]
    assert local.read(read("t")) == [{"x": expected[0], "many": expected}, {"x": expected[1], "many": []}]
    flat = TENSORS.reshape(2, -1).tolist()
    assert get_column(local.read(read("t", flatten_tensors=True)), "x") == flat
    assert get_column(read_format_1(local, read("t")), "x") == flat
    assert local.describe(read("t")).fingerprint != local.describe(read("t", flatten_tensors=True)).fingerprint


def test_flatten_tensors_does_not_change_the_fingerprint_of_other_columns(local, tmp_path):
    pq.write_table(pa.table({"x": [[1, 2]]}), tmp_path / "t")
    first, second = (local.describe(fl.read_parquet("t", flatten_tensors=flatten)) for flatten in (False, True))
    assert first.fingerprint == second.fingerprint


def test_hugging_face_arrays_have_their_shape(server, client):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(x=datasets.Array3D((2, 3, 4), "float32"), y=datasets.Array2D((None, 2), "int8"))
    rows = {"x": TENSORS.tolist(), "y": [[[1, 2]], [[3, 4], [5, 6]]]}
    dataset = datasets.Dataset.from_dict(rows, features)
    dataset.save_to_disk(server.directory / "arrays")
    dataset.to_parquet(server.directory / "arrays.parquet")
    local = InProcessServer(server.directory)  # Unlike the server's process, this one has the types registered.
    for source in (fl.read_arrow("arrays"), fl.read_parquet("arrays.parquet")):
        for info in (client.create("arrays", source, replace=True), local.describe(source)):
            assert [*map(str, info.schema.values())] == ["float32[2,3,4]", "int8[?,2]"]
        assert local.read(source.batch(2)) == [rows]


def test_ray_tensors_have_their_shape_and_other_variants_are_refused(local, tmp_path):
    storage = pa.array(TENSORS.reshape(2, -1).tolist(), pa.large_list(pa.float32()))
    table = build_extension_table("ray.data.arrow_tensor_v2", json.dumps([2, 3, 4]), storage)
    pq.write_table(table, tmp_path / "fixed")
    assert get_column(local.read(fl.read_parquet("fixed")), "x") == TENSORS.tolist()
    storage = pa.array(
        [{"data": [1, 2], "shape": [1, 2]}], pa.struct({"data": pa.list_(pa.int8()), "shape": pa.list_(pa.int32(), 2)})
    )
    table = build_extension_table("arrow.variable_shape_tensor", '{"permutation": [1, 0]}', storage)
    pq.write_table(table.append_column("id", [[7]]), tmp_path / "permuted")
    with pytest.raises(fl.InvalidArgumentError, match=r"unsupported variant.*flatten_tensors=True"):
        local.describe(fl.read_parquet("permuted"))
    assert local.read(fl.read_parquet("permuted", ["id"])) == [{"id": 7}]


@pytest.mark.parametrize("method", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_polars_categorical_and_view_columns_are_read(local, tmp_path, method):
    pl = pytest.importorskip("polars")
    long = "longer than a view holds inline"
    frame = pl.DataFrame(
        {
            "category": pl.Series([long, None], dtype=pl.Categorical),
            "enum": pl.Series(["b", None], dtype=pl.Enum(["a", "b"])),
            "categories": pl.Series([["a", None], None], dtype=pl.List(pl.Categorical)),
            "words": pl.Series([[long], []]),
            "pair": pl.Series([["a", long], None], dtype=pl.Array(pl.String, 2)),
            "items": pl.Series([[{"data": b"x"}], None], dtype=pl.Array(pl.Struct({"data": pl.Binary}), 1)),
        }
    )
    getattr(frame, method)(tmp_path / "t")
    assert local.read((fl.read_parquet if method == "write_parquet" else fl.read_arrow)("t").batch(2)) == [
        {
            "category": [long, None],
            "enum": ["b", None],
            "categories": [["a", None], []],
            "words": [[long], []],
            "pair": [["a", long], [None, None]],
            "items.data": [[b"x"], [None]],
        }
    ]


def test_pandas_period_has_its_frequency_as_unit(local, tmp_path):
    pd = pytest.importorskip("pandas")
    for frequency in "MD":
        pd.DataFrame({"p": pd.period_range("1970-02", periods=1, freq=frequency)}).to_parquet(tmp_path / frequency)
    assert str(local.describe(fl.read_parquet("M")).schema["p"]) == "int64 (period[M])"
    with pytest.raises(fl.InvalidArgumentError, match="units must be equal"):
        local.describe(fl.read_parquet(["M", "D"]))


@pytest.mark.parametrize("block_bytes", [32, 1 << 20])
@pytest.mark.parametrize("empty_pages", [[0], [2], [2, 3], [5]])
@pytest.mark.parametrize(("version", "header"), [("1.0", rb"\x2c\x15\x10"), ("2.0", rb"\x5c\x15\x10")])
def test_empty_parquet_pages_are_skipped(tmp_path, version, header, empty_pages, block_bytes):
    values, output = np.arange(100, 148), io.BytesIO()
    table = pa.table([values], pa.schema([pa.field("value", pa.int64(), nullable=False)]))
    options = {"use_dictionary": False, "compression": "none", "store_schema": False}
    pq.write_table(table, output, max_rows_per_page=8, data_page_version=version, **options)
    # Arrow does not write empty pages, so the value counts of some pages, and those in the footer, are edited.
    data = bytearray(output.getvalue())
    count_offsets = [match.end() - 1 for match in re.finditer(header, data)]
    for page in empty_pages:
        data[count_offsets[page]] = 0
    expected = np.delete(values.reshape(6, 8), empty_pages, axis=0).ravel().tolist()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    data[footer:] = data[footer:].replace(bytes([0x16, 2 * len(values)]), bytes([0x16, 2 * len(expected)]))
    (tmp_path / "t").write_bytes(data)
    local = InProcessServer(tmp_path, block_bytes=block_bytes)
    for on_error in ({}, {"on_error": "skip"}):
        assert get_column(local.read(fl.read_parquet("t", **on_error))) == expected
