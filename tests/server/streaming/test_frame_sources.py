"""Frames of resident rows, several of which come from one read."""

import numpy as np
import pytest

import feedline as fl
from support.in_process import InProcessServer


@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (2, 3)])
@pytest.mark.parametrize("is_computed", [False, True])
def test_resident_rows_keep_their_order_across_frames_and_inputs(tmp_path, rank, world_size, is_computed):
    array = np.arange(1001 * 256, dtype=np.int64).reshape(1001, 256)
    np.save(tmp_path / "rows.npy", np.asfortranarray(array))  # In this order, it is cached before the first read.
    rows = fl.read_npy("rows.npy")
    dataset = rows.concatenate(rows.map({"value": "value + 0"}) if is_computed else rows).concatenate(rows).batch(2)
    server = InProcessServer(tmp_path, block_bytes=16 << 10, threads=4)

    elements = server.read_elements(dataset, rank=rank, world_size=world_size, tail="uneven")

    all_rows = np.concatenate([array] * 3)
    expected = [all_rows[start : start + 2] for start in range(2 * rank, len(all_rows), 2 * world_size)]
    assert len(elements) == len(expected)
    assert all(np.array_equal(element["value"], batch) for element, batch in zip(elements, expected, strict=True))
