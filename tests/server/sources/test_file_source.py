"""The behavior that all file sources share: partitions, split order, skipping and projection."""

import datetime
import decimal
import gzip
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.fs.batch_read import BatchReader
from feedline_server.fs.local_file import LocalFile
from reference.file_sources import order_splits
from support.in_process import InProcessServer
from support.servers import require_shared_path
from support.tables import FORMATS, write_arrow
from support.values import get_column, to_python
from support.writers import encode_tfrecord


@pytest.fixture
def read_names(monkeypatch):
    """The names of the files whose contents are read."""
    names, read_file, read_batch = [], LocalFile.read_ranges, BatchReader.read_ranges

    def record_file(file, starts, sizes):
        names.append(os.path.basename(file.path))
        return read_file(file, starts, sizes)

    def record_batch(reader, file_indices, bounds, starts, sizes):
        if sizes.any():
            names.extend(os.path.basename(reader._pins.names[index]) for index in file_indices)
        return read_batch(reader, file_indices, bounds, starts, sizes)

    monkeypatch.setattr(LocalFile, "read_ranges", record_file)
    monkeypatch.setattr(BatchReader, "read_ranges", record_batch)
    return names


@pytest.mark.parametrize("format", FORMATS)
def test_rich_types_arrive_without_loss(local, tmp_path, format):
    write, read = FORMATS[format]
    table = {
        "at": pa.array([2**62 + 1, None], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(1970, 1, 3), datetime.date(1969, 12, 31)],
        "price": [decimal.Decimal("12345678901234567890.10"), None],
        "kind": pa.array(["b", "a"]).dictionary_encode(),
        "user": [{"name": "ann", "home": {"zip": 7}}, None],
        "items": [[{"n": 1, "tags": ["x"]}, {"n": 2, "tags": []}], None],
        "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    write(pa.table(table), tmp_path / "t")
    rows = local.read(read("t", fill_null=-1))
    assert {name: get_column(rows, name) for name in rows[0]} == {
        "at": [2**62 + 1, -1],
        "day": [2, -1],
        "price": ["12345678901234567890.10", None],
        "kind": ["b", "a"],
        "user.name": ["ann", None],
        "user.home.zip": [7, -1],
        "items.n": [[1, 2], []],
        "items.tags": [[["x"], []], []],
        "counts.key": [["a"], []],
        "counts.value": [[1], []],
    }
    selected_rows = local.read(read("t", ["items.n", "user.home", "counts.key"], fill_null=0))
    assert selected_rows[0] == {"items.n": [1, 2], "user.home.zip": 7, "counts.key": ["a"]}
    for name in rows[0]:
        assert local.read(read("t", fill_null=-1).select(name)) == [{name: row[name]} for row in rows]


def test_times_in_different_units_are_not_mixed(local, tmp_path):
    for unit in ("ms", "us"):
        pq.write_table(pa.table({"at": pa.array([1], pa.timestamp(unit))}), tmp_path / f"{unit}.parquet")
    with pytest.raises(fl.InvalidArgumentError, match=r"timestamp\[ms\].*timestamp\[us\]"):
        local.describe(fl.read_parquet("*.parquet"))


def test_public_parquet_files_match_pyarrow(local, tmp_path):
    def to_expected_value(value, arrow_type):
        if pa.types.is_list(arrow_type):
            return [to_expected_value(item, arrow_type.value_type) for item in value or []]
        if value is None:
            return -7 if pa.types.is_integer(arrow_type) else float("nan") if pa.types.is_floating(arrow_type) else None
        return str(value) if pa.types.is_decimal(arrow_type) else value

    for path in require_shared_path("formats/parquet").iterdir():
        table = pq.read_table(shutil.copy(path, tmp_path)).flatten()
        fills = {name: -7 for name in ("int32_field", "int64_list", "b_struct.b_c_int") if name in table.column_names}
        rows = local.read(fl.read_parquet(path.name, fill_null=fills))
        assert [*rows[0]] == table.column_names
        for name, values in zip(table.column_names, table.columns, strict=True):
            values = values.cast(pa.int64()) if pa.types.is_timestamp(values.type) else values
            np.testing.assert_equal(
                get_column(rows, name), [to_expected_value(item, values.type) for item in values.to_pylist()]
            )


def test_hugging_face_dataset_is_read_and_dataset_dict_is_rejected(local, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(2),
        "grid": datasets.Array2D((1, 2), "int32"),
    }
    rows = [{"text": str(n), "label": n % 2, "grid": [[n, 1]]} for n in range(5)]
    train = datasets.Dataset.from_list(rows, datasets.Features(features))
    datasets.DatasetDict(train=train, test=train).save_to_disk(tmp_path / "hf", num_shards={"train": 2})
    assert local.read(fl.read_arrow("hf/train")) == rows
    with pytest.raises(fl.InvalidArgumentError, match=r"DatasetDict.*hf/train"):
        local.describe(fl.read_arrow("hf"))


def test_arrow_stream_may_replace_its_dictionaries(local, tmp_path):
    chunks = [pa.array(words).dictionary_encode() for words in (["a", "b"], ["c", "a"])]
    write_arrow(pa.table({"word": pa.chunked_array(chunks)}), tmp_path / "t")
    assert get_column(local.read(fl.read_arrow("t"), start=1), "word") == ["b", "c", "a"]


def test_partitions_become_columns(local, tmp_path):
    for index, directory in enumerate(
        ["year=2023/shop=007", "year=2024/shop=a%2Fb", "year=2024/shop=__HIVE_DEFAULT_PARTITION__"]
    ):
        (tmp_path / "t" / directory).mkdir(parents=True)
        pq.write_table(pa.table({"n": [index]}), tmp_path / "t" / directory / "0.parquet")
        for name, text in {"0.csv": f"n\n{index}\n", "_SUCCESS": "", ".0.csv.crc": "?"}.items():
            (tmp_path / "t" / directory / name).write_text(text)
    for read in (fl.read_parquet, fl.read_csv):
        assert local.read(read("t")) == [
            {"n": 0, "year": 2023, "shop": "007"},
            {"n": 2, "year": 2024, "shop": None},
            {"n": 1, "year": 2024, "shop": "a/b"},
        ]
        assert local.read(read("t/year=2023", ["year"])) == [{"year": 2023}]
        assert local.read(read("t/year=2023", partitions=False)) == [{"n": 0}]
    shutil.copytree(tmp_path / "t/year=2023", tmp_path / "t/year=1999")
    first, other = (local.describe(fl.read_csv(f"t/year={year}")).fingerprint for year in (2023, 1999))
    assert first != other


@pytest.mark.parametrize("interleave", [1, 3, 50])
def test_every_source_has_the_same_split_order(local, tmp_path, interleave):
    splits = [list(range(100 * index, 100 * index + count)) for index, count in enumerate([5, 1, 9, 2, 2, 14, 3])]
    with pq.ParquetWriter(tmp_path / "t.parquet", pa.schema({"value": pa.int64()})) as writer:
        for index, split in enumerate(splits):
            writer.write_table(pa.table({"value": split}))
            np.save(tmp_path / f"{index}.npy", split)
            (tmp_path / f"{index}.csv").write_text("\n".join(map(str, ["value", *split])))
    options = {"shuffle_parts": True, "seed": 3, "interleave": interleave}
    assert order_splits(splits, 0, **options) != order_splits(splits, 1, **options)
    for read, paths in [(fl.read_parquet, "t.parquet"), (fl.read_npy, "*.npy"), (fl.read_csv, "*.csv")]:
        for epoch, on_error in enumerate(["error", "fail", "skip"]):
            rows = local.read(read(paths, on_error=on_error, **options), epoch=epoch)
            assert get_column(rows) == order_splits(splits, epoch, **options)


def test_options_are_checked_and_their_defaults_change_no_fingerprint(local, tmp_path):
    np.save(tmp_path / "a.npy", [1, 2])
    explicit = fl.read_npy("a.npy", interleave=1, on_error="fail", partitions=True, shuffle_parts=False)
    assert local.describe(explicit).fingerprint == local.describe(fl.read_npy("a.npy")).fingerprint
    for options in ({"interleave": 0}, {"on_error": "ignore"}, {"seed": 1}):
        with pytest.raises(fl.InvalidArgumentError, match=next(iter(options))):
            local.describe(fl.read_npy("a.npy", **options))
    with pytest.raises(TypeError, match="'shuffle'"):
        fl.read_npy("a.npy", shuffle=True)
    with pytest.raises(fl.InvalidArgumentError, match="leak"):
        local.describe(fl.read_npy("a.npy", shuffle_parts=True).skip(1).repeat())


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_resume_reads_no_earlier_file(local, tmp_path, read_names, compress):
    for index in range(4):
        (tmp_path / f"{index}.tfrecord").write_bytes(compress(encode_tfrecord([b"%d" % index] * 50)))
    servers = [InProcessServer(tmp_path, block_bytes=100), local]
    for server in servers:
        server.create("ds", fl.read_tfrecord("*.tfrecord"))
    stream = servers[0].stream("ds")
    assert len([next(stream) for _ in range(190)]) == 190
    state = stream.state_dict()
    assert len([*stream]) == 10
    read_names.clear()
    assert get_column(local.stream("ds", state=state), "record") == [b"3"] * 10
    assert "3.tfrecord" in read_names
    assert not {"0.tfrecord", "1.tfrecord"} & set(read_names)


def test_corrupt_row_group_or_file_is_skipped_entirely(tmp_path, caplog):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"n": range(30)}), path, row_group_size=10, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(2).column(0).dictionary_page_offset - 200] ^= 1
    data[pq.read_metadata(path).row_group(1).column(0).data_page_offset - 1] ^= 1
    path.write_bytes(data)
    with pytest.raises(fl.DataLossError, match=r"a\.parquet .*row group 1, which begins at offset \d+"):
        InProcessServer(tmp_path).read(fl.read_parquet("a.parquet"))
    (tmp_path / "b.parquet").write_bytes(data[:-9])
    for block_bytes in (16, 1 << 20):
        rows = InProcessServer(tmp_path, block_bytes=block_bytes).read(
            fl.read_parquet("*.parquet", on_error="skip", max_error_rate=0.9)
        )
        assert get_column(rows, "n") == [*range(10), *range(20, 30)]
    assert "skipped at least 11 corrupt" in caplog.text


def test_read_files_reads_only_the_requested_files(local, tmp_path, read_names):
    for index in range(1000):
        (directory := tmp_path / "images" / ["dog", "cat"][index % 2]).mkdir(parents=True, exist_ok=True)
        (directory / f"{index:03}.jpg").write_bytes(b"%d" % index)
    ds = fl.read_files("images", label="folder")
    name = local.describe(ds.skip(499).take(2)).name
    names_only = local.describe(fl.read_files("images", columns=["path"])).name
    read_names.clear()
    assert [*map(to_python, local.stream(name))] == [
        {"path": "cat/999.jpg", "data": b"999", "label": 0},
        {"path": "dog/000.jpg", "data": b"0", "label": 1},
    ]
    assert len([*local.stream(names_only)]) == 1000
    assert len(set(read_names)) == 2
    (tmp_path / "images/README").write_text("")
    with pytest.raises(fl.InvalidArgumentError, match="README is not inside a class directory"):
        local.describe(ds)


def plan_source(local, dataset):
    record = local.dataset_manager.catalog.get_dataset(local.describe(dataset).name)
    return local.dataset_manager.get_plan(record, record.versions[-1]).output


@pytest.mark.parametrize("format", FORMATS)
def test_projection_is_a_copy_that_reads_only_its_columns(local, tmp_path, monkeypatch, format):
    write, read = FORMATS[format]
    rng, read_sizes, read_ranges = np.random.default_rng(0), [], LocalFile.read_ranges
    table = pa.table({f"c{index}": rng.integers(0, 2**62, 10_000) for index in range(20)})
    write(table, tmp_path / "t")
    source = plan_source(local, read("t"))
    projected = source.with_projection({"c1", "c2", "c7"}).with_projection({"c7"})
    monkeypatch.setattr(
        LocalFile,
        "read_ranges",
        lambda file, starts, sizes: read_sizes.append(sizes.sum()) or read_ranges(file, starts, sizes),
    )
    block = projected.take(np.arange(10_000), 0)
    assert ([*block.columns], [*projected.schema], len(source.schema)) == (["c7"], ["c7"], 20)
    assert np.array_equal(block.columns["c7"].values, table["c7"])
    assert projected.row_bytes < source.row_bytes / 10
    if format != "stream":  # A message of the stream format is read whole.
        assert sum(read_sizes) < (tmp_path / "t").stat().st_size / 10


def test_projection_to_partition_columns_reads_no_file(local, tmp_path, read_names):
    for day in range(3):
        (directory := tmp_path / f"t/day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"value": [day] * 2}), directory / f"{day}.parquet")
    source = plan_source(local, fl.read_parquet("t"))
    read_names.clear()
    assert source.get_partition_values().columns["day"].values.tolist() == [0, 1, 2]
    projected = source.with_projection({"day"}).with_random_access()
    projected.prepare()
    assert projected.take(np.array([5, 0]), 0).columns["day"].values.tolist() == [2, 0]
    assert not read_names
    assert source.take(np.array([2, 3]), 0).columns["value"].values.tolist() == [1, 1]
    assert set(read_names) == {"1.parquet"}


def test_projection_of_read_files_without_data_reads_no_file(local, tmp_path, read_names):
    (tmp_path / "images/cat").mkdir(parents=True)
    (tmp_path / "images/cat/0.jpg").write_bytes(b"image")
    source = plan_source(local, fl.read_files("images", label="folder"))
    read_names.clear()
    assert [*source.with_projection({"label"}).take(np.array([0]), 0).columns] == ["label"]
    assert not read_names
