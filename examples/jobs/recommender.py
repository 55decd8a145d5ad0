"""Clicks from a Delta Lake table, with balanced classes, item features and random negatives."""

import numpy as np

import feedline as fl

ITEMS = fl.read_parquet("jobs/events/items.parquet").map({"year": r"int(regex_extract(title, r'\((\d{4})\)'))"})
DATASET = (
    fl.read_delta("jobs/events/clicks")
    .sample(balance_by="clicked")
    .repeat()
    .map({"negatives": "randint(200, size=4)"})
    .join(ITEMS.select("item", "quality", "year"), "item")
    .join(ITEMS.select("item", "quality"), "negatives", other_on="item", prefix="negative_")
    .batch(16)
)


def extract_examples(batch: dict) -> tuple[np.ndarray, np.ndarray]:
    """Predicts a click from the item's features, and from how it compares with random items."""
    advantage = batch["quality"] - batch["negative_quality"].mean(axis=1)
    return np.column_stack([batch["quality"], advantage, (batch["year"] - 2005) / 30]), batch["clicked"]
