"""Random clips of videos that are in one directory for each class."""

import numpy as np

import feedline as fl

DATASET = (
    fl.read_files("jobs/video", label="folder")
    .shuffle(seed=1)
    .repeat()
    .decode_video("data", output="clip", frame_count=4, clip="random", stride=6, size=16, crop="random", flip=True)
    .select("clip", "label")
    .batch(2)
)


def extract_examples(batch: dict) -> tuple[np.ndarray, np.ndarray]:
    """Predicts the class from the change in brightness."""
    brightness = batch["clip"].mean(axis=(2, 3, 4)) / 255
    return 2 * (brightness[:, -1] - brightness[:, 0]), batch["label"]
