"""Images with masks and boxes, under one random crop and flip."""

import numpy as np

import feedline as fl

DATASET = (
    fl.read_parquet("jobs/segmentation/shapes.parquet")
    .shuffle(seed=1)
    .repeat()
    .decode_image(
        "image",
        masks="mask",
        boxes="boxes",
        box_format="xywh",
        size=32,
        crop="random",
        scale=(0.4, 1),
        flip=True,
        brightness=0.2,
        hue=0.02,
        on_error="flag",
    )
    .batch(4)
)


def extract_examples(batch: dict) -> tuple[np.ndarray, np.ndarray]:
    """Predicts each pixel's class from its color."""
    is_valid = batch["image_valid"]
    return batch["image"][is_valid].reshape(-1, 3) / 255, batch["mask"][is_valid].ravel()
