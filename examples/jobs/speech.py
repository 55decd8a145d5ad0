"""Recordings in four formats and at four sample rates, in batches of at most three seconds."""

import numpy as np

import feedline as fl

DATASET = (
    fl.read_parquet("jobs/speech/tones.parquet")
    .shuffle(seed=1)
    .probe_audio("audio")
    .bucket("audio_duration", max_duration=3)
    .repeat()
    .decode_audio("audio", sample_rate=16_000)
)


def extract_examples(batch: dict) -> tuple[np.ndarray, np.ndarray]:
    """Predicts the text from the rate of zero crossings."""
    crossing_counts = np.diff(batch["audio"] < 0).sum(axis=1)
    return 8 * crossing_counts / batch["audio_length"], batch["text"] == "high"
