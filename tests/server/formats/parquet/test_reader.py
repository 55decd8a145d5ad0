import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import flatten_batches, get_column


@pytest.fixture
def write(tmp_path):
    def write(columns, name="a.parquet", **options):
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return fl.read_parquet(name)

    return write


def test_lists_strings_and_binaries_keep_their_values_and_types(local, write):
    columns = {
        "big": pa.array([2**53 + 1, -(2**63)]),
        "text": pa.array(["é\0", None], pa.large_string()),
        "blob": pa.array([b"\xff\0", b""]),
        "label": pa.array(["cat", "dog"]).dictionary_encode(),
        "tokens": pa.array([[1, 2], []], pa.list_(pa.uint16())),
        "words": pa.array([["a", None], ["b"]]),
        "nested": pa.array([[[1], [2, 3]], [[]]]),
        "pair": pa.array([[1.5, 2], [3, 4]], pa.list_(pa.float32(), 2)),
    }
    ds = write(columns)
    assert local.read(ds) == pa.table(columns).to_pylist()
    assert local.read(ds.batch(2)) == [pa.table(columns).to_pydict()]
    types = [str(local.describe(ds).schema[name]) for name in ("label", "tokens", "nested", "pair")]
    assert types == ["string", "uint16[?]", "ragged int64[?,?]", "float32[2]"]


def test_null_float_string_and_list_become_nan_none_and_empty(local, write):
    _, row = local.read(write({"x": [1.0, None], "text": ["a", None], "list": [[1], None]}))
    assert math.isnan(row.pop("x"))
    assert row == {"text": None, "list": []}


@pytest.mark.parametrize(
    ("values", "expected"), [([2**53 + 1, None], 0), ([True, None], False), ([[1, 2], [None]], [0])]
)
def test_null_integer_or_bool_needs_fill_null(local, write, values, expected):
    ds = write({"n": values[:1] * 6 + values}, row_group_size=5)
    with pytest.raises(fl.InvalidArgumentError, match=r"a\.parquet, row 7: column 'n'.*fill_null="):
        local.read(ds)
    for fill in (0, {"n": False}):
        assert get_column(local.read(fl.read_parquet("a.parquet", fill_null=fill)), "n")[-2:] == [values[0], expected]


def test_columns_are_matched_across_files_by_name(local, write):
    write({"a": [1], "b": ["x"]})
    write({"a": pa.array([], pa.null()), "b": pa.array([], pa.null())}, "b.parquet")
    write({"b": ["y"], "a": [2]}, "c.parquet")
    assert local.read(fl.read_parquet("*.parquet")) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
    write({"a": [3.0], "b": ["z"]}, "d.parquet")
    assert get_column(local.read(fl.read_parquet("*.parquet", columns=["b"])), "b") == ["x", "y", "z"]
    with pytest.raises(fl.InvalidArgumentError, match=r"'a' is int64.*a\.parquet but float64.*d\.parquet"):
        local.describe(fl.read_parquet("*.parquet"))
    with pytest.raises(fl.InvalidArgumentError, match="no column 'c'"):
        local.describe(fl.read_parquet("*.parquet", columns=["c"]))


@pytest.mark.parametrize("window", [None, 7000])
def test_shuffle_has_the_same_order_as_for_a_range(tmp_path, write, window):
    ids = np.arange(30_000)
    ds = write({"value": ids, "text": ids.astype(str)}, row_group_size=11_000)
    local = InProcessServer(tmp_path, block_bytes=20_000, memory_cache_bytes=200_000)
    batches = local.read_elements(ds.shuffle(window=window).batch(1000), start=3)
    assert flatten_batches(batches) == flatten_batches(
        local.read_elements(fl.range(30_000).shuffle(window=window).batch(1000), start=3)
    )
    assert flatten_batches(batches, "text") == [str(value) for value in flatten_batches(batches)]


def test_corruption_error_names_the_file(local, write, tmp_path):
    ds = write({"value": np.arange(9999)}, write_page_checksum=True)
    data = bytearray((path := tmp_path / "a.parquet").read_bytes())
    data[5000] ^= 1
    for corrupt_data in (data, data[:-9]):
        path.write_bytes(corrupt_data)
        with pytest.raises(fl.DataLossError, match=r"a\.parquet"):
            local.read(ds)


def test_size_statistics_that_contradict_the_column_type_raise_data_loss(local, write, tmp_path):
    """Arrow aborts the process if such a column's metadata is accessed."""
    dataset = write({"value": ["a", "b"]}, store_schema=False)
    data = (path := tmp_path / "a.parquet").read_bytes()
    # The schema element's physical type, BYTE_ARRAY, becomes BOOLEAN, and its string annotations are removed.
    element = re.search(rb"\x15\x0c\x25\x02\x18\x05value.*?\x00\x00\x00", data[4:], re.DOTALL)[0]
    replacement = b"\x15\x00\x25\x02\x18\x05value\x00"
    footer_size = int.from_bytes(data[-8:-4], "little") + len(replacement) - len(element)
    path.write_bytes(data[:-8].replace(element, replacement) + footer_size.to_bytes(4, "little") + b"PAR1")
    with pytest.raises(fl.DataLossError, match="Unencoded byte array"):
        local.read(dataset)
