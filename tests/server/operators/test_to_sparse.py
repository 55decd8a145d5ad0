import tracemalloc

import numpy as np

import feedline as fl
from reference.transforms import compute_stable_hash
from support.values import to_python


def get_type_names(local, dataset):
    return {name: str(column_type) for name, column_type in local.describe(dataset).schema.items()}


def test_wide_sparse_column_is_never_densified(local, write_table):
    dataset = write_table(tags=[["a", "b", "a"], [], ["c"]], weights=[[0.5, 2.0, 1.0], [], [3.0]])
    dataset = (
        dataset.map({"tags": "hash(tags) % 10**9"})
        .to_sparse("tags", 10**9, values="weights")
        .batch(3)
        .unbatch()
        .batch(3)
    )
    assert get_type_names(local, dataset) == {"tags": "sparse float64[?,1000000000]"}
    tracemalloc.start()
    (batch,) = local.read(dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    indices = [[row, compute_stable_hash(tag) % 10**9] for row, tag in [(0, "a"), (0, "b"), (0, "a"), (2, "c")]]
    assert batch["tags"] == {"indices": indices, "values": [0.5, 2, 1, 3], "dense_shape": [3, 10**9]}
    assert peak < 20e6


def test_scalar_index_gives_one_hot_vector(local):
    (row,) = local.read_elements(fl.range(2, 3, dtype="uint8").to_sparse("value", 1000, output="hot"))
    assert (row["value"], to_python(row["hot"])) == (2, {"indices": [[2]], "values": [1], "dense_shape": [1000]})
    assert row["hot"].values.dtype == np.float32
