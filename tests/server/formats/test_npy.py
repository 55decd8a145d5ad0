import shutil

import numpy as np
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.servers import require_shared_path
from support.values import flatten_batches, get_column

CUBE = np.arange(40 * 3 * 200).reshape(40, 3, 200)
ARRAYS = {
    "plain": CUBE.astype(np.float32),
    "big-endian": CUBE.astype(">i4"),
    "fortran": np.asfortranarray(CUBE),
    "bools": CUBE[:, 0, 0] % 3 == 0,
    "str": np.array([["é", ""], ["日本", "abc"]]),
    "bytes": np.array([b"a\0b", b""]),
    "no rows": np.zeros((0, 3)),
    "empty rows": np.zeros((3, 0)),
}


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("cache_bytes", [1, 1 << 20])
def test_rows_match_numpy(tmp_path, name, cache_bytes):
    np.save(tmp_path / "a.npy", array := ARRAYS[name])
    local = InProcessServer(tmp_path, array_cache_bytes=cache_bytes, block_bytes=4096)
    order = flatten_batches(local.read_elements(fl.range(len(array)).shuffle().batch(7)))
    assert flatten_batches(local.read_elements(fl.read_npy("a.npy").shuffle().batch(7))) == array[order].tolist()


def test_public_files_match_numpy(local, tmp_path):
    paths = sorted(require_shared_path("formats/npy").glob("*.npy"))
    assert paths
    for path in paths:
        rows = local.read(fl.read_npy(shutil.copy(path, tmp_path)))
        np.testing.assert_equal(get_column(rows), np.load(path).tolist())


def test_directory_glob_and_overlapping_list_are_read_in_sorted_order(local, tmp_path):
    (tmp_path / "data/deep").mkdir(parents=True)
    for index, name in enumerate(["a.npy", "b [1].npy", "deep/c.npy", ".hidden.npy"]):
        np.save(tmp_path / "data" / name, [index])
    for name in ("README.md", "_SUCCESS"):
        (tmp_path / "data" / name).touch()
    for paths in ("data", "data/**/*.npy", ["data/deep", "data/b [1].npy", tmp_path / "data/a.npy", "data/a.*"]):
        assert get_column(local.read(fl.read_npy(paths))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda path: np.save(path, np.array([{}])), fl.InvalidArgumentError, "never loaded"),
        (lambda path: np.save(path, 3), fl.InvalidArgumentError, "first dimension"),
        (lambda path: np.save(path, np.zeros(2, "i4,f4")), fl.InvalidArgumentError, "has dtype"),
        (lambda path: np.save(path, np.zeros(2, np.float32)), fl.InvalidArgumentError, "float32.*dtypes must be equal"),
        (lambda path: path.write_bytes(b"1,2,3\n" * 9), fl.DataLossError, "not a .npy file"),
        (lambda path: path.write_bytes(path.with_stem("a").read_bytes()[:-1]), fl.DataLossError, "truncated"),
    ],
)
def test_invalid_file_is_rejected_by_name(local, tmp_path, write, error, message):
    np.save(tmp_path / "a.npy", [1, 2])
    write(tmp_path / "b.npy")
    with pytest.raises(error, match=message) as error_info:
        local.describe(fl.read_npy("*.npy"))
    assert "b.npy" in str(error_info.value)
