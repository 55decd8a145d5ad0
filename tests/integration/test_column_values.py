"""Values of every dtype reach the client unchanged."""

import ml_dtypes
import numpy as np
import pytest

import feedline as fl
from feedline.schema import BINARY_DTYPES, DTYPES, to_numpy_dtype
from support.values import flatten_batches, get_column

INT64_LIMIT = 2**63


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype not in BINARY_DTYPES])
def test_numeric_columns_are_writable_aligned_and_keep_dtype(local, dtype):
    array = (np.arange(6000) % 100).astype(to_numpy_dtype(dtype)).reshape(2000, 3)
    dataset = fl.from_arrays({"odd": np.zeros(2000, np.int8), "value": array, "scalar": array[:, 0]})
    batches = local.read_elements(dataset.batch(701))
    assert np.array_equal(np.concatenate([batch["value"] for batch in batches]), array)
    for value in (batch["value"] for batch in batches):
        assert (value.dtype, value.flags.writeable, value.flags.aligned) == (array.dtype, True, True)
    assert type(local.read_elements(dataset.take(1))[0]["scalar"]) is array.dtype.type


@pytest.mark.parametrize("outlier", [-1, 255, 256, 65_535, 65_536, 2**32 - 1, 2**32, -INT64_LIMIT, INT64_LIMIT - 1])
def test_single_large_integer_survives_downcasting(local, outlier):
    array = np.ones(5000, np.int64)
    array[1237] = outlier
    assert flatten_batches(local.read_elements(fl.from_arrays({"value": array}).batch(5000))) == array.tolist()


def test_strings_and_large_integers_are_unchanged(local):
    columns = {"b": [b"a\0", b"", None], "s": ["é\0", None, ""], "u": [2**64 - 1, 2**53 + 1, 0]}
    (batch,) = local.read_elements(fl.from_arrays(columns).batch(3))
    assert {name: value.tolist() for name, value in batch.items()} == columns
    assert [value.dtype for value in batch.values()] == [object, object, np.uint64]
    bfloat16_values = np.array([1.5, -3], ml_dtypes.bfloat16)
    assert get_column(local.read(fl.from_arrays({"value": bfloat16_values}))) == [1.5, -3]
