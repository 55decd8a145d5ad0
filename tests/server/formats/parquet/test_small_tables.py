"""Decoding many small Parquet files together must change only the speed."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.formats.arrow import small_files
from feedline_server.formats.checked_splits import CheckedSplitReader
from feedline_server.formats.parquet.reader import ParquetFile
from support.in_process import InProcessServer
from support.values import flatten_batches

FILE_COUNT = 40
HALVES = {"train": 0.5, "test": 0.5}
PIPELINES = {
    "ordered": lambda path: fl.read_parquet(path),
    "parts": lambda path: fl.read_parquet(path, shuffle_parts=True, interleave=3).repeat(2),
    "projected": lambda path: fl.read_parquet(path).shard(3, 1).select("id", "tags"),
    "shuffled": lambda path: fl.read_parquet(path).shuffle(),
    "skipping": lambda path: fl.read_parquet(path, on_error="skip", interleave=2).split(HALVES)["train"],
}


def write_table(path, ids, **options):
    columns = {
        "id": pa.array(ids, pa.int64()),
        "kind": pa.array([f"k{id % 5}" for id in ids], pa.string()).dictionary_encode(),
        "tags": pa.array([[id] * (id % 3) for id in ids], pa.list_(pa.int32())),
        "meta": pa.array([{"score": id / 2} for id in ids], pa.struct({"score": pa.float64()})),
    }
    names = sorted(columns, reverse=bool(ids) and ids[0] % 70 == 0)
    pq.write_table(pa.table(columns).select(names), path, **options)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Some files are empty, have several row groups, or have another column order."""
    directory = tmp_path_factory.mktemp("small")
    for index in range(FILE_COUNT):
        ids = list(range(10 * index, 10 * index + (index + 3) % 6))
        write_table(directory / f"{index:02}.parquet", ids, row_group_size=3 if index % 4 == 1 else 10)
    return directory


@pytest.mark.parametrize("settings", [{}, {"block_bytes": 4000, "memory_cache_bytes": 1}])
@pytest.mark.parametrize("name", PIPELINES)
def test_groups_have_rows_of_separate_reads(directory, monkeypatch, name, settings):
    dataset, decoded_files, read_table = PIPELINES[name](directory).batch(16), [], ParquetFile.read_table
    monkeypatch.setattr(ParquetFile, "read_table", lambda *arguments: decoded_files.append(1) or read_table(*arguments))
    server = InProcessServer(directory, **settings)
    epochs = [server.read(dataset, epoch=epoch) for epoch in range(2)]
    assert decoded_files

    monkeypatch.setattr(small_files, "MIN_FILE_COUNT", FILE_COUNT + 1)
    monkeypatch.setattr(CheckedSplitReader, "count_small_splits", lambda *arguments: 0)
    server = InProcessServer(directory)
    assert epochs == [server.read(dataset, epoch=epoch) for epoch in range(2)]


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"{index:02}.parquet" for index in range(FILE_COUNT)]
    for index, path in enumerate(paths):
        write_table(path, [index + 1], write_page_checksum=True)
    return paths


def test_corrupt_file_in_group_is_named_or_skipped(local, paths):
    column = pq.read_metadata(paths[25]).row_group(0).column(0)
    data = bytearray(paths[25].read_bytes())
    data[column.dictionary_page_offset + column.total_compressed_size - 1] ^= 1
    paths[25].write_bytes(data)

    with pytest.raises(fl.DataLossError, match=r"25\.parquet"):
        local.read(fl.read_parquet(paths).batch(FILE_COUNT))
    rows = flatten_batches(local.read(fl.read_parquet(paths, on_error="skip").batch(FILE_COUNT)), "id")
    assert rows == [index + 1 for index in range(FILE_COUNT) if index != 25]


def test_rewritten_file_in_cached_group_is_rejected(local, paths):
    local.create("ds", fl.read_parquet(paths).batch(FILE_COUNT))
    list(local.stream("ds"))
    stream = local.stream("ds")
    write_table(paths[25], [7], write_page_checksum=True)
    with pytest.raises(fl.FailedPreconditionError, match=r"25\.parquet"):
        list(stream)
