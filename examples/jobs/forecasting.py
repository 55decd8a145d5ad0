"""Sliding windows within the series of several sensors."""

import numpy as np

import feedline as fl

DATASET = (
    fl.read_parquet("jobs/events/readings.parquet")
    .window(4, by="sensor", order_by="time")
    .shuffle(seed=1)
    .repeat()
    .map({"history": "value[:-1]", "target": "value[-1]"})
    .batch(16)
)


def extract_examples(batch: dict) -> tuple[np.ndarray, np.ndarray]:
    """Predicts the next reading from the three before it."""
    return batch["history"], batch["target"]
