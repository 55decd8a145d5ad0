"""Expressions: a filter and a map over a table of numbers."""

from typing import Any

import numpy as np

from harness import DATA_DIRECTORY, Workload
from libraries import fl, tf

ROW_COUNT = 1_000_000


def write_table() -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (DATA_DIRECTORY / "mapfilter.parquet").exists():
        rng = np.random.default_rng(0)
        columns = {
            "x": rng.normal(3.5, 2, ROW_COUNT).astype(np.float32),
            "price": rng.lognormal(3, 1, ROW_COUNT).astype(np.float32),
            "item": rng.integers(0, 10**9, ROW_COUNT),
            "age": rng.integers(10, 80, ROW_COUNT).astype(np.int32),
        }
        np.savez(DATA_DIRECTORY / "mapfilter.npz", **columns)
        pq.write_table(pa.table(columns), DATA_DIRECTORY / "mapfilter.parquet")


workload = Workload("mapfilter", 1024, prepare=write_table, target_ratios={"tf_service": 5, "tf_local": 2})


@workload.register("feedline")
def build_feedline() -> Any:
    rows = fl.read_parquet("mapfilter.parquet").repeat().filter("age >= 18 and item % 3 != 0")
    columns = {"x": "(x - 3.5) / 2", "price": "clip(log1p(price), 0, 5)", "item": "item % 100000"}
    return rows.map(columns).batch(1024)


def compute_mask(row: dict[str, Any]) -> Any:
    return (row["age"] >= 18) & (row["item"] % 3 != 0)


def compute_columns(row: dict[str, Any]) -> dict[str, Any]:
    price = tf.clip_by_value(tf.math.log1p(row["price"]), 0, 5)
    return {"x": (row["x"] - 3.5) / 2, "price": price, "item": row["item"] % 100000, "age": row["age"]}


@workload.register("tf", "manually vectorized")
def build_tf() -> Any:
    """Masks whole blocks and rebatches them. tf.data's `filter` calls the predicate per row, which is much slower."""

    def filter_and_map(block: dict[str, Any]) -> dict[str, Any]:
        indices = tf.where(compute_mask(block))[:, 0]
        return compute_columns({name: tf.gather(column, indices) for name, column in block.items()})

    blocks = {name: column.reshape(-1, 50_000) for name, column in np.load(DATA_DIRECTORY / "mapfilter.npz").items()}
    ds = tf.data.Dataset.from_tensor_slices(blocks).repeat()
    return ds.map(filter_and_map, num_parallel_calls=tf.data.AUTOTUNE).rebatch(1024)
