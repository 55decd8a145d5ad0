"""The builder rejects arguments that a spec cannot represent."""

import numpy as np
import pytest

import feedline as fl

LISTS = fl.range(4).map({"t": "[1, 2, 3][:value]", "s": "str(value)"})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fl.range(2**63), "stop=9223372036854775808"),
        (lambda: fl.range(3).batch(2.5), "size=2.5"),
        (lambda: fl.range(3).concatenate([1]), "must be a Dataset"),
        (lambda: fl.from_arrays({"x": [[1], [1, 2]]}), "unequal length"),
        (lambda: fl.from_arrays({"x": ["a", 1]}), "holds int, str"),
        (lambda: fl.from_arrays({"x": [1, None]}), "holds NoneType, int"),
        (lambda: fl.from_arrays({"x": [-1, 2**63]}), "neither int64 nor uint64"),
        (lambda: fl.from_arrays({"x": 3}), "scalar"),
        (lambda: fl.from_arrays({"x": np.zeros(1, "datetime64[s]")}), "datetime64"),
    ],
)
def test_builder_rejects_invalid_values(build, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        build()


@pytest.mark.parametrize(
    "build",
    [
        lambda: LISTS.map(lambda row: row),
        lambda: LISTS.filter(lambda row: True),
        lambda: LISTS.batch(2, pad=True),
        lambda: LISTS.vocabulary("s", {"a", "b"}),
    ],
)
def test_builder_rejects_invalid_types(build):
    with pytest.raises(fl.InvalidArgumentError):
        build()


def test_columns_accept_list_and_fractions_require_names():
    for method in (fl.Dataset.select, fl.Dataset.unique, fl.Dataset.unbatch):
        assert method(fl.range(1), ["a", "b"]).to_proto() == method(fl.range(1), "a", "b").to_proto()
    with pytest.raises(fl.InvalidArgumentError, match="dict of fractions by name"):
        fl.range(9).split([0.8, 0.2])
