"""TFRecord files: indexing, compression and checksums."""

import gzip
import shutil
import zlib

import pytest

import feedline as fl
from support.servers import require_shared_path
from support.values import get_column
from support.writers import encode_tfrecord, parse_features


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, data):
        (tmp_path / name).write_bytes(data)
        return name

    return write_file


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_tfrecords_are_indexed_unless_compressed(local, write_file, compress):
    # The first length begins with gzip's magic number.
    records = [bytes(0x088B1F), b"", b"abc"]
    dataset = fl.read_tfrecord([write_file("a", compress(encode_tfrecord(records))), write_file("b", b"")])
    assert get_column(local.read(dataset), "record") == records
    assert local.describe(dataset).cardinality == (3 if compress is bytes else fl.UNKNOWN)


def test_tfrecord_checksums_are_the_published_ones(local, write_file):
    data = bytes.fromhex("000000000000000029039807d8ea82a2 0300000000000000b099490e6162636e57f121")
    assert get_column(local.read(fl.read_tfrecord(write_file("a", data))), "record") == [b"", b"abc"]


def test_global_shuffle_reads_records_between_index_entries(local, write_file):
    records = [b"%d" % n * 30_000 for n in range(300)]
    dataset = fl.read_tfrecord(write_file("a", encode_tfrecord(records)))
    assert get_column(local.read(dataset.shuffle()), "record") == [
        records[n] for n in get_column(local.read(fl.range(300).shuffle()))
    ]


@pytest.mark.parametrize("index", [None, False])
@pytest.mark.parametrize(
    ("corrupt_offset", "kept"), [(19 + 13, [b"one", b"six"]), (19 + 2, [b"one"]), (None, [b"one"])]
)
def test_corrupt_tfrecord_is_reported_or_skipped(local, write_file, index, corrupt_offset, kept):
    data = bytearray(encode_tfrecord([b"one", b"two", b"six"]))
    if corrupt_offset:
        data[corrupt_offset] ^= 1
    write_file("a", data if corrupt_offset else data[:30])
    with pytest.raises(fl.DataLossError, match="/a, offset 19: "):
        local.read(fl.read_tfrecord("a", index=index))
    assert get_column(local.read(fl.read_tfrecord("a", on_error="skip", max_error_rate=1)), "record") == kept


def test_public_tfrecords(local, tmp_path):
    shutil.copytree(require_shared_path("formats/tfrecord"), tmp_path / "t")
    for name in ("example.tfrecord", "test_regions.bed.tfrecord", "test_regions.bed.tfrecord.gz"):
        data = (tmp_path / "t" / name).read_bytes()
        records = get_column(local.read(fl.read_tfrecord(f"t/{name}")), "record")
        assert encode_tfrecord(records) == (gzip.decompress(data) if name.endswith("gz") else data)
    dataset = fl.read_tfrecord("t/example.tfrecord")
    expected = [parse_features(row["record"]) for row in local.read(dataset)]
    assert local.read(dataset.parse_example()) == [row | {"x_byte": row["x_byte"][0]} for row in expected]
