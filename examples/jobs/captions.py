"""Images and captions, from a manifest and from an img2dataset shard, in aspect-ratio buckets."""

import numpy as np

import feedline as fl

MANIFEST = fl.read_csv("jobs/captions/manifest.csv").load_files("file", output="image", directory="jobs/captions")
SHARDS = (
    fl.read_webdataset("jobs/captions/*.tar", allow_missing=True)
    .map({"image": "coalesce(jpg, png, webp)"})
    .parse_json("json", {"caption": "string", "similarity": "float64"})
)
COLUMNS = ["image", "caption", "similarity"]
DATASET = (
    MANIFEST.select(COLUMNS)
    .concatenate(SHARDS.select(COLUMNS))
    .shuffle(seed=1)
    .filter("similarity > 0.25")
    .probe_image("image", sizes=[(32, 32), (24, 40), (40, 24)])
    .bucket(size=4, by="image_size")
    .repeat()
    .decode_image("image", size="image_size", crop="center", dtype="float32")
)


def extract_examples(batch: dict) -> tuple[np.ndarray, np.ndarray]:
    """Predicts from the mean color whether the caption says red."""
    return batch["image"].mean(axis=(1, 2)), np.array(["red" in caption for caption in batch["caption"]])
