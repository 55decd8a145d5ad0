"""The error for a position that does not fit the requested version."""

import re
import shutil

import numpy as np
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import get_column

DATASET = fl.read_npy("data/*.npy")


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "data").mkdir()
    for index, name in enumerate("abcd"):
        np.save(directory / f"{name}.npy", [2 * index, 2 * index + 1])
    return directory


@pytest.fixture
def state(local, directory):
    local.create("ds", DATASET)
    stream = local.stream("ds")
    next(stream)
    return stream.state_dict()


def test_error_names_added_removed_and_changed_files(local, directory, state):
    np.save(directory / "e.npy", [8])
    (directory / "a.npy").unlink()
    np.save(directory / "b.npy", [2, -3])
    np.save(directory / "c.npy", [4, 5, 6])
    (directory / "d.npy").touch()
    local.create("ds", DATASET, replace=True)
    changes = re.escape("(added: e.npy; removed: a.npy; changed: b.npy, c.npy)")
    with pytest.raises(fl.FailedPreconditionError, match=f"{changes}.*restore .* files and open it with version=1"):
        local.stream("ds", state=state)


def test_remedy_for_added_files_repeats_no_row(local, directory, state):
    for index in range(7):
        np.save(directory / f"new{index}.npy", [8 + index])
    local.create("ds", DATASET, replace=True)
    expected = r"new4\.npy and 2 more\)\. .*migrate=True.* with version=1\. .* version 2 with epoch=1 and start=0"
    with pytest.raises(fl.FailedPreconditionError, match=expected):
        local.stream("ds", state=state)
    assert get_column(local.stream("ds", state=state, migrate=True)) == list(range(1, 15))
    assert get_column(local.stream("ds", state=state, version=1)) == list(range(1, 8))
    assert get_column(local.stream("ds", epoch=1, start=0)) == list(range(15))


def test_copy_in_another_directory_is_compared_by_relative_name(local, tmp_path, directory, state):
    np.save(shutil.copytree(directory, tmp_path / "copy") / "b.npy", [2, -3])
    local.create("ds", fl.read_npy("copy/*.npy"), replace=True)
    with pytest.raises(fl.FailedPreconditionError, match=r"\(changed: b\.npy\)"):
        local.stream("ds", state=state)


def test_error_names_changed_node(local, state):
    local.create("ds", DATASET.take(3), replace=True)
    with pytest.raises(fl.FailedPreconditionError, match=r"the spec changed .*\(it has 2 nodes, not 1\).*version=1"):
        local.stream("ds", state=state)


def test_error_explains_that_another_store_cannot_list_files(tmp_path, directory, state):
    np.save(directory / "e.npy", [8])
    (other_server := InProcessServer(tmp_path)).create("ds", DATASET)
    with pytest.raises(fl.FailedPreconditionError, match=r"describe --pinned.*its earlier files") as caught:
        other_server.stream("ds", state=state)
    assert "start=0" not in str(caught.value)
