"""A FileSet of many small files."""

import gc

import numpy as np
import pytest

import feedline as fl
from feedline.v1.store_pb2 import Pins
from feedline_server.common.settings import Settings
from feedline_server.fs import file_set
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.listing import find_files
from feedline_server.fs.local_file import LocalFile
from feedline_server.fs.pinning import are_files_current, pin_files


@pytest.fixture
def pin_root(tmp_path):
    (tmp_path / "root/deep").mkdir(parents=True)
    for index in range(300):
        (tmp_path / f"root/deep/{index:03}").write_bytes(b"%03d" % index)
    (tmp_path / "root/top").write_bytes(b"top")
    roots = DataRoots([str(tmp_path / "root")], Settings())
    return lambda: pin_files(Pins(), roots, find_files(roots, ["."], FileSelection()))


def read_all_files(files):
    file_indices = np.arange(len(files))[::-1]
    return (
        files.read_ranges(file_indices, np.zeros_like(file_indices), np.full(len(file_indices), 3))
        .concat_values()
        .tobytes()
    )


def test_versions_are_checked_after_files_are_closed(pin_root, tmp_path, monkeypatch):
    monkeypatch.setattr(file_set, "_MAX_OPEN_FILES", 8)
    pinned = pin_root()
    assert read_all_files(pinned) == b"".join(file.read_at(0, 3).tobytes() for file in [*pinned][::-1])
    assert sum(type(item) is LocalFile and str(tmp_path) in item.path for item in gc.get_objects()) <= 8
    (tmp_path / "root/deep/001").write_bytes(b"new")
    assert are_files_current(pinned)
    with pytest.raises(fl.FailedPreconditionError, match="001 has changed"):
        read_all_files(pinned)
    assert not are_files_current(pinned)


@pytest.mark.parametrize("name", ["deep", "deep/001"])
def test_link_is_followed_only_within_the_roots(pin_root, tmp_path, name):
    pinned, path = pin_root(), tmp_path / "root" / name
    expected = read_all_files(pin_root())
    path.symlink_to(path.rename(tmp_path / "root/.moved"))
    assert read_all_files(pin_root()) == expected
    path.unlink()
    path.symlink_to((tmp_path / "root/.moved").rename(tmp_path / "outside"))
    with pytest.raises(fl.PermissionDeniedError, match="outside the data roots"):
        read_all_files(pinned)
