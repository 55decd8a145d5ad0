"""Megatron token files."""

import shutil

import numpy as np
import pytest

import feedline as fl
from support.servers import require_shared_path
from support.values import get_column
from support.writers import write_megatron


def test_megatron_by_document_and_by_window(local, tmp_path):
    write_megatron(tmp_path / "web.v1", [[[1, 2], [3]], [], [[4, 65_535, 6, 7]]])
    for path in ("web.v1", "web.v1.idx", "*.bin", "."):
        assert get_column(local.read(fl.read_megatron(path)), "tokens") == [[1, 2, 3], [], [4, 65_535, 6, 7]]
    assert get_column(local.read(fl.read_megatron("web.v1", length=3)), "tokens") == [[1, 2, 3], [4, 65_535, 6]]
    assert get_column(local.read(fl.read_megatron("web.v1", length=4, stride=3)), "tokens")[1] == [4, 65_535, 6, 7]
    (tmp_path / "web.v1.bin").write_bytes(bytes(12))
    with pytest.raises(fl.DataLossError, match=r"web\.v1\.bin ends at offset 12, but .* says at 14"):
        local.read(fl.read_megatron("web.v1"))
    (tmp_path / "web.v1.bin").unlink()
    with pytest.raises(fl.InvalidArgumentError, match="not one of a pair"):
        local.read(fl.read_megatron("web.v1.idx"))


def test_public_megatron_files(local, tmp_path):
    shutil.copytree(require_shared_path("formats/megatron"), tmp_path / "m")
    index = next(tmp_path.glob("m/*.idx"))
    count = int.from_bytes(index.read_bytes()[18:26], "little")
    lengths = np.fromfile(index, "<i4", count, offset=34)
    expected = np.split(np.fromfile(index.with_suffix(".bin"), "<i4"), lengths.cumsum()[:-1])
    assert get_column(local.read(fl.read_megatron("m")), "tokens") == [row.tolist() for row in expected]
