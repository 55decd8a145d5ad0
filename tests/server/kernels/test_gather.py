"""Gathering into outputs that are large enough for non-temporal stores."""

import numpy as np
import pytest

from feedline_server.kernels.gather import gather_rows


@pytest.mark.parametrize("row_bytes", [64, 1000, 1025, 8192, 128 << 10, 150_528, (1 << 20) + 1])
@pytest.mark.parametrize("out_offset", [0, 3])
def test_large_gather_equals_numpy_and_stays_within_output(row_bytes, out_offset):
    random = np.random.default_rng(row_bytes)
    source = random.integers(0, 256, (5, row_bytes), np.uint8)
    indices = random.integers(0, len(source), (8 << 20) // row_bytes + 1)
    memory = np.zeros(len(indices) * row_bytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + out_offset
    out = memory[start : start + len(indices) * row_bytes]

    gather_rows(source.ravel(), indices, np.empty(0, np.int64), row_bytes, out)

    assert np.array_equal(out, source[indices].ravel())
    assert not memory[:start].any()
    assert not memory[start + len(out) :].any()
