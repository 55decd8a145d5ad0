"""The core operators produce the same elements as tf.data."""

import functools
import json

import numpy as np

import feedline as fl
from support.servers import require_shared_path
from support.values import get_column


def build_dataset(graph):
    kind, *arguments = graph
    if kind == "range":
        return fl.range(*arguments)
    if kind == "arrays":
        dtype, shape, values = arguments
        return fl.from_arrays({"value": np.array(values, object if dtype == "string" else dtype).reshape(shape)})
    if kind == "sparse":
        indices, values, shape = arguments
        return fl.from_sparse(indices, np.array(values, np.int64), shape)
    if kind == "concatenate":
        return functools.reduce(fl.Dataset.concatenate, map(build_dataset, arguments))
    if kind == "batch":
        return build_dataset(arguments[0]).batch(arguments[1], drop_remainder=arguments[2])
    return getattr(build_dataset(arguments[0]), kind)(*arguments[1:])


def test_operators_match_recorded_tfdata_output(local):
    cases = json.loads(require_shared_path("tfdata-cases.json").read_text())["cases"]
    assert cases
    for case in cases:
        info = local.describe(build_dataset(case["graph"]))
        shape = info.schema["value"].shape
        assert get_column(local.stream(info.name)) == case["elements"], case["graph"]
        assert (shape if shape is None else list(shape)) == case["shape"], case["graph"]
        accepted_cardinalities = [len(case["elements"]), *[fl.UNKNOWN] * (case["cardinality"] == "unknown")]
        assert info.cardinality in accepted_cardinalities, case["graph"]
