import numpy as np
import pandas as pd
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import get_column

ITEMS = fl.from_arrays({"item": np.array([5, 3, 9], np.int32), "price": [0.5, 0.3, 0.9], "stock": [50, 30, 90]})


@pytest.mark.parametrize("on", [["a"], ["b"], ["a", "b"]])
def test_join_equals_left_merge_of_pandas(local, tmp_path, on):
    random = np.random.default_rng(0)
    events, items = (
        pd.DataFrame({"a": random.integers(-40, 40, count), "b": random.integers(0, 30, count).astype(str)})
        for count in (2000, 40)
    )
    items = items.drop_duplicates(on)[on].assign(score=lambda table: random.random(len(table)))
    events.to_parquet(tmp_path / "events.parquet", index=False)
    items.to_csv(tmp_path / "items.csv", index=False)
    table = fl.read_csv("items.csv", schema={"b": "string"} if "b" in on else None)
    ds = fl.read_parquet("events.parquet").join(table, on, on_missing="flag").batch(2000)
    (batch,), expected = local.read_elements(ds), events.merge(items, "left", on)
    assert local.describe(ds).indexed
    np.testing.assert_array_equal(batch["score"], expected["score"])
    assert batch["found"].tolist() == expected["score"].notna().tolist()


def test_list_of_keys_gives_lists_of_values(local):
    histories = fl.from_arrays({"history": [9, 5, 7]}).batch(2)
    rows = local.read(
        histories.join(ITEMS.select("item", "stock"), "history", other_on="item", prefix="past_", on_missing="flag")
    )
    assert [(row["past_stock"], row["past_found"]) for row in rows] == [([90, 50], [True, True]), ([0], [False])]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (ITEMS.skip(1), "row 0 has the key 5, which node"),
        (ITEMS.repeat(2), "rows 0 and 3 of .* both have the key 5"),
        (ITEMS.repeat(), "has no end"),
        (ITEMS.map({"item": "string(item)"}), "convert them to one type"),
        (ITEMS.map({"price": "random()"}), "differs in each epoch"),
        (ITEMS.rename({"price": "user"}), "both inputs have a column 'user'"),
    ],
)
def test_invalid_table_is_an_error(local, table, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.read(fl.from_arrays({"item": [5], "user": [1]}).join(table, "item"))


def test_table_counts_against_max_memory(tmp_path):
    with pytest.raises(fl.ResourceExhaustedError, match=r"its table .*--max-memory"):
        InProcessServer(tmp_path, max_memory=1 << 20).read(fl.range(3).join(fl.range(10**12), "value"))


def test_cached_table_and_split_by_joined_column(local):
    ds = fl.from_arrays({"item": [5, 3, 9] * 9}).join(ITEMS.filter("price > 0").cache(), "item")
    parts = [{*get_column(local.read(part), "stock")} for part in ds.split({"a": 0.5, "b": 0.5}, key="stock").values()]
    assert sorted([*parts[0], *parts[1]]) == [30, 50, 90]


def test_table_is_in_fingerprint_and_migration_accepts_only_new_keys(local):
    events = fl.from_arrays({"item": [5, 3, 5]})
    local.create("ds", events.join(ITEMS.take(2), "item"))
    next(stream := local.stream("ds"))
    local.create("ds", events.join(ITEMS, "item"), replace=True)
    with pytest.raises(fl.FailedPreconditionError):
        local.stream("ds", state=stream.state_dict())
    assert get_column(local.stream("ds", state=local.migrate_state("ds", stream.state_dict())), "stock") == [30, 50]
    local.create("ds", events.join(ITEMS.map({"stock": "stock + 1"}), "item"), replace=True)
    with pytest.raises(fl.FailedPreconditionError, match="its table changed"):
        local.migrate_state("ds", stream.state_dict())
