"""Decoding JPEGs to a fixed size, and the files that other image workloads share."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from harness import DATA_DIRECTORY, Workload
from libraries import fl, tf, writers

IMAGE_COUNT, IMAGE_SIZE = 1024, (224, 224)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "ihc.png"]


def write_photos(directory: Path, size: tuple[int, int], image_count: int, quality: int = 95) -> list[Path]:
    """Writes the crops of scikit-image's photographs that are missing, to class directories. Returns all paths."""
    import skimage
    from PIL import Image

    photos = [Image.open(Path(skimage.data_dir, name)).convert("RGB") for name in PHOTOS]
    paths = [directory / f"{index % len(photos)}/{index}.jpg" for index in range(image_count)]
    corners = np.random.default_rng(0).integers(0, 60, (image_count, 2)).tolist()
    for path, photo, corner in zip(paths, itertools.cycle(photos), corners, strict=False):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            photo.resize(size, box=(*corner, *photo.size)).save(path, quality=quality)
    return paths


def write_jpegs() -> None:
    """Writes images of 500x375 and about 80 KB, as files and as one TFRecord file."""
    if not (DATA_DIRECTORY / "jpegs.tfrecord").exists():
        records = [path.read_bytes() for path in write_photos(DATA_DIRECTORY / "jpegs", (500, 375), IMAGE_COUNT)]
        (DATA_DIRECTORY / "jpegs.tfrecord").write_bytes(writers.encode_tfrecord(records))


def read_labeled_files(directory: str) -> list[tuple[bytes, int]]:
    return [(path.read_bytes(), int(path.parent.name)) for path in sorted(DATA_DIRECTORY.glob(f"{directory}/*/*.jpg"))]


def build_tf_resize(antialias: bool) -> Any:
    def decode(record: Any) -> Any:
        return tf.cast(tf.image.resize(tf.io.decode_jpeg(record, 3), IMAGE_SIZE, antialias=antialias), "uint8")

    records = tf.data.TFRecordDataset(str(DATA_DIRECTORY / "jpegs.tfrecord")).cache().repeat()
    return records.map(decode, num_parallel_calls=tf.data.AUTOTUNE).batch(32)


def build_resize(antialias: bool) -> Any:
    records = fl.read_tfrecord("jpegs.tfrecord").repeat()
    return records.decode_image("record", size=IMAGE_SIZE, antialias=antialias).batch(32)


for name, antialias in (("jpeg", False), ("jpeg_antialiased", True)):
    workload = Workload(name, 32, prepare=write_jpegs, target_ratios={"tf_service": 1.4, "tf_local": 2})
    workload.best_settings["tf_local"] = ("", "prefetch")
    workload.register("tf")(lambda antialias=antialias: build_tf_resize(antialias))
    workload.register("feedline")(lambda antialias=antialias: build_resize(antialias))
