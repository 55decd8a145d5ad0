"""The size of decoded slices, and how often they are decoded."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.formats.arrow import ipc
from feedline_server.formats.arrow.columns import BatchConverter
from feedline_server.formats.parquet import reader as parquet_reader
from support.in_process import InProcessServer
from support.servers import Server
from support.values import flatten_batches, get_column, to_python

ROW_COUNT, STRING_BYTES = 3000, 4000
STRINGS = pa.array(["", "a" * STRING_BYTES, "b" * STRING_BYTES])
#: The first rows are short, so that a sample of them says nothing about the others.
INDICES = pa.array([0] * 1000 + [1, 2] * 1000, pa.int32())


def write_ipc(path, table, create_writer, **options):
    with create_writer(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)


def create_table(values):
    return pa.table({"id": np.arange(len(values)), "value": values})


@pytest.fixture
def slice_sizes(monkeypatch):
    """The size of each block that is converted from Arrow."""
    sizes, convert = [], BatchConverter.convert

    def record_size(converter, batch):
        sizes.append((block := convert(converter, batch)).nbytes)
        return block

    monkeypatch.setattr(BatchConverter, "convert", record_size)
    for module in (ipc, parquet_reader):
        monkeypatch.setattr(module, "MAX_SLICE_BYTES", 256 << 10)
    monkeypatch.setattr(ipc, "MAX_DECOMPRESSED_BYTES", 1 << 20)
    return sizes


@pytest.fixture
def decoded_rows(monkeypatch):
    """The number of Parquet rows that are decoded, by file name."""
    counts, advance = Counter(), parquet_reader._RowGroupDecoder.advance

    def count_rows(decoder, row_count):
        counts[Path(decoder._parquet.file.path).name] += row_count
        return advance(decoder, row_count)

    monkeypatch.setattr(parquet_reader._RowGroupDecoder, "advance", count_rows)
    return counts


def write_expanding_file(path, case):
    """Writes a small file whose `value` column expands to about 10 MB, and returns that column."""
    dictionary = pa.DictionaryArray.from_arrays(INDICES, STRINGS)
    lists = pa.array([[], [1] * 500, [2] * 500])
    uniform = STRINGS.take([1] * ROW_COUNT)
    match case.split():
        case ["parquet", "dictionary", compression]:
            pq.write_table(create_table(dictionary), path, store_schema=False, compression=compression)
        case ["parquet", "categorical"]:
            pq.write_table(create_table(dictionary), path)
        case ["parquet", "delta"]:
            pq.write_table(
                create_table(uniform), path, use_dictionary=False, column_encoding={"value": "DELTA_BYTE_ARRAY"}
            )
            return uniform
        case ["parquet", "lists"]:
            pq.write_table(create_table(values := lists.take(INDICES)), path)
            return values
        case ["arrow", "dictionary"]:
            write_ipc(path, create_table(dictionary), pa.ipc.new_stream)
        case ["arrow", "lists"]:
            write_ipc(path, create_table(pa.DictionaryArray.from_arrays(INDICES, lists)), pa.ipc.new_file)
            return lists.take(INDICES)
        case ["arrow", "runs"]:
            write_ipc(
                path, create_table(pa.RunEndEncodedArray.from_arrays([1000, 2000, 3000], STRINGS)), pa.ipc.new_file
            )
            return STRINGS.take(np.arange(ROW_COUNT) // 1000)
        case ["arrow", container, compression]:
            table = create_table(STRINGS.take(INDICES)).append_column(
                "label", pa.array(["x"] * ROW_COUNT).dictionary_encode()
            )
            table = pa.Table.from_batches(
                [table.to_batches()[0].slice(*span) for span in [(0, 10), (10, 2980), (2990, 10)]]
            )
            write_ipc(path, table, getattr(pa.ipc, f"new_{container}"), compression=compression)
    return STRINGS.take(INDICES)


@pytest.mark.parametrize(
    "case",
    [
        *(f"parquet dictionary {compression}" for compression in ("none", "snappy", "zstd", "lz4")),
        *(f"parquet {name}" for name in ("categorical", "delta", "lists")),
        *(f"arrow {name}" for name in ("dictionary", "lists", "runs", "file zstd", "stream lz4")),
    ],
)
def test_slices_of_an_expanding_file_are_small(tmp_path, slice_sizes, case):
    values = write_expanding_file(tmp_path / "t", case)
    local = InProcessServer(tmp_path, block_bytes=30_000)
    source = (fl.read_parquet if case.startswith("parquet") else fl.read_arrow)("t")
    for dataset in (source, source.shuffle()):
        batches = local.read_elements(dataset.batch(100))
        assert sorted(flatten_batches(batches, "id")) == [*range(ROW_COUNT)]
        for batch in map(to_python, batches[::7]):
            assert batch["value"] == values.take(batch["id"]).to_pylist()
    assert 0 < max(slice_sizes) < 1 << 20


def test_corrupt_oversized_arrow_batch_raises_data_loss(local, tmp_path, slice_sizes):
    write_ipc(path := tmp_path / "t", pa.table({"value": STRINGS.take(INDICES)}), pa.ipc.new_file, compression="zstd")
    path.write_bytes(path.read_bytes().replace(b"\x28\xb5\x2f\xfd", bytes(4)))
    with pytest.raises(fl.DataLossError, match="record batch 0"):
        local.read(fl.read_arrow("t"))


@pytest.fixture(scope="module")
def expanding_server(tmp_path_factory):
    """A server with files of under a megabyte that each decode to 1.25 GB."""
    directory, row_count, value_bytes = tmp_path_factory.mktemp("expanding"), 12_500, 100_000
    strings = pa.array([letter * value_bytes for letter in "abcd"])
    table = create_table(pa.DictionaryArray.from_arrays(np.arange(row_count, dtype=np.int32) % 4, strings))
    pq.write_table(table, directory / "dictionary.parquet", store_schema=False)
    write_ipc(directory / "dictionary.arrow", table, pa.ipc.new_file)
    buffers = (
        pa.py_buffer(np.arange(row_count + 1) * value_bytes),
        pa.py_buffer(np.zeros(row_count * value_bytes, np.uint8)),
    )
    table = create_table(pa.LargeStringArray.from_buffers(row_count, *buffers))
    write_ipc(directory / "compressed.arrow", table, pa.ipc.new_file, compression="zstd")
    server = Server(directory, "--threads=2", f"--cache-dir={directory}")
    yield server
    server.stop()


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the peak memory from /proc")
@pytest.mark.parametrize(
    "dataset",
    [
        fl.read_parquet("dictionary.parquet"),
        fl.read_parquet("dictionary.parquet").shuffle(window=100),
        fl.read_arrow("dictionary.arrow"),
        fl.read_arrow("compressed.arrow"),
    ],
    ids=["parquet", "windowed shuffle", "arrow dictionary", "arrow compressed"],
)
def test_server_stays_under_a_gibibyte_for_an_expanding_file(expanding_server, dataset):
    with expanding_server.client() as client:
        client.create("ds", dataset.batch(8))
        with client.stream("ds") as stream:
            assert [len(batch["value"][0]) for batch in islice(stream, 20)] == [100_000] * 20
        client.delete("ds", force=True)
    status = Path(f"/proc/{expanding_server.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 1 << 20


@pytest.mark.parametrize("row_group_size", [80_000, 160_000])
def test_mix_of_many_sources_decodes_each_row_once(tmp_path, decoded_rows, row_group_size):
    """With slices of the default size, one slice of each source would be four times the memory cache."""
    source_count, row_count = 40, 160_000
    pq.write_table(
        pa.table({"value": np.arange(row_count)}), tmp_path / "0", row_group_size=row_group_size, use_dictionary=False
    )
    for index in range(1, source_count):
        (tmp_path / str(index)).hardlink_to(tmp_path / "0")
    local = InProcessServer(tmp_path, block_bytes=400_000, memory_cache_bytes=12 << 20, threads=1)
    mixed = fl.mix([fl.read_parquet(str(index)) for index in range(source_count)], [1] * source_count)
    delivered_rows = sum(len(batch["value"]) for batch in local.stream(local.describe(mixed.batch(50_000)).name))
    assert delivered_rows > 0.9 * source_count * row_count
    assert decoded_rows.total() < 1.2 * source_count * row_count


def test_fast_stream_does_not_evict_the_decoder_of_a_slow_one(tmp_path, decoded_rows):
    for name, row_count in {"slow": 40_000, "fast": 400_000}.items():
        pq.write_table(pa.table({"value": np.arange(row_count)}), tmp_path / name)
    local = InProcessServer(tmp_path, block_bytes=10_000, memory_cache_bytes=200_000, threads=1)
    slow = local.stream(local.describe(fl.read_parquet("slow").batch(2000)).name)
    fast = local.stream(local.describe(fl.read_parquet("fast").repeat().batch(30_000)).name)
    assert flatten_batches(batch for batch, _ in zip(slow, fast, strict=False)) == [*range(40_000)]
    assert decoded_rows["slow"] <= 2 * 40_000  # No decoder keeps the last slice of a row group.


def test_sparse_indices_skip_row_groups(local, tmp_path, decoded_rows):
    pq.write_table(pa.table({"value": np.arange(10_000)}), tmp_path / "t", row_group_size=100)
    assert get_column(local.read(fl.read_parquet("t"), rank=7, world_size=2500)) == [7, 2507, 5007, 7507]
    assert decoded_rows["t"] == 400


def test_invalid_value_before_the_start_does_not_fail_a_stream(tmp_path):
    pq.write_table(pa.table({"value": [None, *range(1, 100)]}), tmp_path / "t")
    local = InProcessServer(tmp_path, block_bytes=32)
    assert get_column(local.read(fl.read_parquet("t"), start=30)) == [*range(30, 100)]


@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
def test_distinct_strings_with_one_outlier_are_decoded_in_one_slice(local, tmp_path, slice_sizes, page_version):
    values = ["x" * 20_000, *(f"{index:050}" for index in range(2999))]
    pq.write_table(create_table(values), tmp_path / "t", dictionary_pagesize_limit=1000, data_page_version=page_version)
    assert flatten_batches(local.read_elements(fl.read_parquet("t").batch(1000))) == values
    assert len(slice_sizes) == 1
