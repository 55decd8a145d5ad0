"""The same shuffled click log with and without a join or a sample, for two sizes of the item table."""

import functools
from typing import Any

import numpy as np

from harness import DATA_DIRECTORY, Workload
from libraries import fl

EVENT_COUNT, BATCH_SIZE = 2_000_000, 4096
ITEM_COUNTS = {"items_10k": 10_000, "items_1m": 1_000_000}


def write_tables(name: str) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if not (DATA_DIRECTORY / f"{name}_events.parquet").exists():
        rng, item_count = np.random.default_rng(0), ITEM_COUNTS[name]
        ids = rng.choice(10**12, item_count, replace=False)
        items = {"item": ids, "category": rng.integers(0, 10_000, item_count, np.int32)}
        items |= {feature: rng.random(item_count, np.float32) for feature in ("price", "rating", "age")}
        pq.write_table(pa.table(items), DATA_DIRECTORY / f"{name}.parquet")
        events = {"item": rng.choice(ids, EVENT_COUNT), "user": rng.integers(0, 10**7, EVENT_COUNT)}
        events |= {f"dense_{index}": rng.random(EVENT_COUNT, np.float32) for index in range(8)}
        pq.write_table(pa.table(events), DATA_DIRECTORY / f"{name}_events.parquet")


def build_dataset(name: str, setting: str) -> Any:
    events = fl.read_parquet(f"{name}_events.parquet")
    if setting == "weights":
        events = events.sample(weights="dense_0")
    elif setting == "balanced":
        events = events.sample(balance_by="item")
    else:
        events = events.shuffle()
    events = events.join(fl.read_parquet(f"{name}.parquet"), "item") if setting == "join" else events
    return events.repeat().batch(BATCH_SIZE)


for name in ITEM_COUNTS:
    workload = Workload(name, BATCH_SIZE, prepare=functools.partial(write_tables, name))
    for setting in ("", "join", "weights", "balanced"):
        workload.register("feedline", setting)(functools.partial(build_dataset, name, setting))
