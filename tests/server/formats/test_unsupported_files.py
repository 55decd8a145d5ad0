"""A valid file that a binary reader cannot read is unsupported: it is never reported as corrupt, and never skipped."""

import base64
import gzip
import io
import pickle
import shutil
import subprocess
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather
from pyarrow.parquet import encryption

import feedline as fl
from support import writers
from support.stored_plans import read_format_1
from support.tables import write_arrow
from support.values import get_column

TABLE = pa.table({"value": [1, 2], "secret": [3, 4]})
#: For each format: how to write a file, and its reader if it has one.
FORMATS = {
    "parquet": (lambda path: pq.write_table(TABLE, path), fl.read_parquet),
    "arrow": (lambda path: write_arrow(TABLE, path), fl.read_arrow),
    "npy": (lambda path: path.write_bytes(save_arrays([1, 2])), fl.read_npy),
    "tfrecord": (lambda path: path.write_bytes(writers.encode_tfrecord([b"a", b"b"])), fl.read_tfrecord),
    "tar": (lambda path: path.write_bytes(writers.encode_tar([("ORC.x", b"1"), ("b.x", b"2")])), fl.read_webdataset),
    "feather 1": (lambda path: feather.write_feather(TABLE, path, version=1), None),
    "csv": (lambda path: path.write_text("value,secret\n1,3\n"), None),
    "json": (lambda path: path.write_text('{"value": 1}'), None),
    "json.gz": (lambda path: path.write_bytes(gzip.compress(b'{"value": 1}\n' * 99)), None),
    "pickle": (lambda path: path.write_bytes(pickle.dumps([1, 2])), None),
    "git lfs": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), None),
}
READABLE = [name for name, (_, read) in FORMATS.items() if read]
pytestmark = pytest.mark.filterwarnings("ignore:.*Feather")


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key, master_key):
        return base64.b64encode(key)

    def unwrap_key(self, key, master_key):
        return base64.b64decode(key)


def save_arrays(*arrays):
    output = io.BytesIO()
    for array in arrays:
        np.save(output, array)
    return output.getvalue()


def write_encrypted(path, table=TABLE, **options):
    factory = encryption.CryptoFactory(lambda _: PlainKeys())
    configuration = encryption.EncryptionConfiguration(footer_key="footer", **options)
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), configuration)
    pq.write_table(table, path, encryption_properties=properties)


def assert_unsupported(local, read, paths, message="unsupported"):
    for options in ({}, {"on_error": "skip"}):
        with pytest.raises(fl.InvalidArgumentError, match=message) as caught:
            local.read(read(paths, **options))
        text = str(caught.value).replace(local.settings.data_root[0], "")
        assert "unsupported" in text
        assert "corrupt" not in text


@pytest.mark.parametrize("name", READABLE)
def test_file_of_another_format_is_unsupported(local, tmp_path, name):
    write, read = FORMATS[name]
    write(tmp_path / "good")
    for other in FORMATS.keys() - {name}:
        FORMATS[other][0](tmp_path / other)
        assert_unsupported(local, read, ["good", other], f"{other} has the unsupported file type")


@pytest.mark.parametrize("name", READABLE)
def test_corrupt_file_is_still_skipped(local, tmp_path, name):
    write, read = FORMATS[name]
    write(tmp_path / "good")
    data = (tmp_path / "good").read_bytes()
    (tmp_path / "truncated").write_bytes(data[: min(len(data) // 3, 300)])
    with pytest.raises(fl.DataLossError):
        local.read(read(["good", "truncated"]))
    assert local.read(read(["good", "truncated"], on_error="skip", max_error_rate=1)) == local.read(read("good"))


@pytest.mark.parametrize("name", READABLE)
def test_format_1_dataset_still_skips_a_file_of_another_format(local, tmp_path, name):
    write, read = FORMATS[name]
    write(tmp_path / "good")
    FORMATS["csv"][0](tmp_path / "other")
    assert read_format_1(local, read(["good", "other"], on_error="skip")) == local.read(read("good"))


@pytest.mark.parametrize("plaintext_footer", [False, True])
@pytest.mark.parametrize("keys", [{"uniform_encryption": True}, {"column_keys": {"key": ["secret"]}}])
def test_encrypted_parquet_is_unsupported(local, tmp_path, plaintext_footer, keys):
    for table in (TABLE, pa.table(dict.fromkeys(TABLE.column_names, np.arange(50_000)))):  # Read whole, and streamed.
        write_encrypted(tmp_path / str(len(table)), table, plaintext_footer=plaintext_footer, **keys)
        assert_unsupported(local, fl.read_parquet, str(len(table)), "encrypted")


@pytest.mark.parametrize(("encrypted", "plain"), [("secret", "value"), ("value", "secret")])
def test_plain_columns_of_encrypted_parquet_are_read(local, tmp_path, encrypted, plain):
    write_encrypted(tmp_path / "t", plaintext_footer=True, column_keys={"key": [encrypted]})
    assert local.read(fl.read_parquet("t", [plain])) == TABLE.select([plain]).to_pylist()


def test_corrupt_level_histogram_does_not_abort_the_process(local, tmp_path):
    pq.write_table(TABLE, path := tmp_path / "t")
    # In the footer, the field becomes required while its histogram still counts two definition levels.
    path.write_bytes(path.read_bytes().replace(b"\x25\x02\x18\x06secret", b"\x25\x00\x18\x06secret"))
    with pytest.raises(fl.DataLossError, match="histogram"):
        local.describe(fl.read_parquet("t"))


def test_parquet_with_an_unsupported_codec(local, tmp_path):
    pq.write_table(TABLE, path := tmp_path / "t", compression="snappy")
    path.write_bytes(path.read_bytes().replace(b"value\x15\x02", b"value\x15\x06"))  # The footer's codec.
    assert_unsupported(local, fl.read_parquet, "t", "LZO")


@pytest.mark.parametrize(("method", "read"), [("write_parquet", fl.read_parquet), ("write_ipc", fl.read_arrow)])
def test_128_bit_integers_are_unsupported(local, tmp_path, method, read):
    pl = pytest.importorskip("polars")
    getattr(pl.DataFrame({"x": pl.Series([1], dtype=pl.Int128)}), method)(tmp_path / "t")
    assert_unsupported(local, read, "t", "more than 64 bits")


@pytest.mark.parametrize(
    "arrays",
    [
        [np.array([{}])],
        [np.zeros(1, [(f"field{index}", "f4") for index in range(999)])],
        [np.zeros(1, "datetime64[s]")],
        [np.array(["\ud800"])],
        [[1], [2]],
    ],
)
def test_unsupported_npy_files(local, tmp_path, arrays):
    (tmp_path / "t").write_bytes(save_arrays(*arrays))
    assert_unsupported(local, fl.read_npy, "t")


@pytest.mark.parametrize(("old", "new"), [(b"MMIDIDX\0\0\1", b"MMIDIDX\0\0\2"), (b"MMIDIDX", b"TNTIDX\0")])
def test_other_megatron_index_versions_are_unsupported(local, tmp_path, old, new):
    writers.write_megatron(tmp_path / "t", [[[1, 2]]])
    (tmp_path / "t.idx").write_bytes((tmp_path / "t.idx").read_bytes().replace(old, new))
    assert_unsupported(local, fl.read_megatron, "t")


def write_sparse_tar(directory, *flags):
    """A sample whose second member has so many holes that GNU's header cannot list them all."""
    if not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]):
        pytest.skip("needs GNU tar")
    (directory / "a.txt").write_text("caption")
    with (directory / "a.bin").open("wb") as file:
        for index in range(30):
            file.seek(index << 16)
            file.write(b"data")
    subprocess.run(["tar", "--sparse", *flags, "-cf", "t.tar", "a.txt", "a.bin"], cwd=directory, check=True)
    with tarfile.open(directory / "t.tar") as archive:
        if not archive.getmember("a.bin").issparse():
            pytest.skip("needs a file system with sparse files")


@pytest.mark.parametrize(
    "flags", [["--format=gnu"], *(["--format=pax", f"--sparse-version={version}"] for version in ("0.0", "0.1", "1.0"))]
)
def test_sparse_tar_member_is_unsupported(local, tmp_path, flags):
    write_sparse_tar(tmp_path, *flags)
    assert_unsupported(local, fl.read_webdataset, "t.tar", "the field 'bin' of sample 'a' is a link or a sparse file")


def test_format_1_dataset_keeps_a_sparse_member_as_stored(local, tmp_path):
    write_sparse_tar(tmp_path, "--format=pax")
    rows = read_format_1(local, fl.read_webdataset("t.tar", allow_missing=True))
    assert [data and data[:3] for data in get_column(rows, "bin")] == [None, b"31\n"]
