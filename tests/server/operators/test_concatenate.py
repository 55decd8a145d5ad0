import numpy as np
import pytest

import feedline as fl
from support.values import flatten_batches


def make_zeros(*shape, dtype="int32"):
    return fl.from_arrays({"value": np.zeros(shape, dtype)})


@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [((2, 2), (2, 3), (2, None)), ((2,), (3,), (None,)), ((2,), (2, 1), None), ((), (1,), None), ((4,), (4,), (4,))],
)
def test_concatenate_has_most_specific_shape(local, first, second, shape):
    dataset = make_zeros(1, *first).concatenate(make_zeros(1, *second))
    assert local.describe(dataset).schema["value"].shape == shape
    assert [element["value"].shape for element in local.read_elements(dataset)] == [first, second]


def test_concatenate_matches_columns_by_name(local):
    dataset = fl.from_arrays({"a": [1], "b": ["x"]}).concatenate(fl.from_arrays({"b": ["y"], "a": [2]}))
    assert local.read(dataset) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]


def test_concatenate_reports_cardinality_and_external_state(local):
    finite, unknown, infinite = fl.range(3), fl.range(3).unique(), fl.range(3).repeat()
    pairs = [(finite, finite), (finite, unknown), (unknown, infinite), (infinite, finite)]
    infos = [local.describe(first.concatenate(second)) for first, second in pairs]
    assert [info.cardinality for info in infos] == [6, fl.UNKNOWN, fl.INFINITE, fl.INFINITE]
    assert [(info.indexed, info.external_state) for info in infos[:2]] == [(True, False), (False, False)]
    keys = fl.bigtable_sample_keys("projects/p/instances/i/tables/t").select("key")
    assert local.describe(fl.from_arrays({"key": [b""]}).concatenate(keys)).external_state


def test_deep_concatenation_resumes(client):
    dataset = fl.range(1).unique()
    for index in range(1, 900):
        dataset = dataset.concatenate(fl.range(index, index + 1))
    client.create("deep", dataset.batch(100))
    stream = client.stream("deep")
    assert flatten_batches([next(stream)]) + flatten_batches(client.stream("deep", state=stream.state_dict())) == list(
        range(900)
    )
