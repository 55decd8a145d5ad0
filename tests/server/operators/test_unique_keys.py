"""How unique compares keys."""

import numpy as np
import pytest

import feedline as fl
from support.values import flatten_batches, get_column


def make_zeros(*shape, dtype="int32"):
    return fl.from_arrays({"value": np.zeros(shape, dtype)})


def test_unique_distinguishes_keys_with_equal_concatenation(local):
    a, b = ["ab", "a", "a", "", None, "ab", "a\0"], ["c", "bc", "bc", None, "", "c", "bc"]
    dataset = fl.from_arrays({"a": a, "b": b, "rider": np.arange(7.0)}).unique("a", "b")
    assert get_column(local.read(dataset), "rider") == [0, 1, 3, 4, 6]
    shapes = (
        make_zeros(1, 2, 3)
        .concatenate(make_zeros(1, 3, 2))
        .concatenate(make_zeros(1, 6))
        .concatenate(make_zeros(1, 2, 3))
    )
    assert len(local.read(shapes.unique())) == 3


@pytest.mark.parametrize("convert", [lambda ids: ids, lambda ids: ids.astype(str), lambda ids: np.c_[ids, ids % 3]])
def test_unique_is_exact_while_hash_set_grows(local, convert):
    ids = np.random.default_rng(0).integers(-60_000, 60_000, 200_000) << 40
    dataset = fl.from_arrays({"key": convert(ids), "value": ids}).unique("key").batch(4096)
    assert flatten_batches(local.read_elements(dataset)) == list(dict.fromkeys(ids.tolist()))
