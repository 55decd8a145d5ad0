"""The random crops and flips of image classification. The peers hold the files in memory."""

import functools
import io
import math
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from harness import DATA_DIRECTORY, Workload, map_on_all_cores, map_with_spdl
from libraries import fl
from workloads.vision import IMAGE_SIZE, MEAN, STD, read_labeled_files, write_jpegs, write_photos

BATCH_SIZE = 32


def sample_crop(width: int, height: int) -> tuple[int, int, int, int]:
    """Returns the left, top, right and bottom edges."""
    while True:
        area, aspect_ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        crop_width, crop_height = round(math.sqrt(area * aspect_ratio)), round(math.sqrt(area / aspect_ratio))
        if crop_width <= width and crop_height <= height:
            left, top = random.randint(0, width - crop_width), random.randint(0, height - crop_height)
            return left, top, left + crop_width, top + crop_height


def augment_with_pillow(data: bytes) -> np.ndarray:
    """The crop and the resize are one call."""
    from PIL import Image

    image = Image.open(io.BytesIO(data))
    image = image.resize(IMAGE_SIZE, Image.Resampling.BILINEAR, box=sample_crop(*image.size))
    return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image)


def augment_with_torchvision(data: bytes) -> np.ndarray:
    """torchvision's own decoder, and its vectorized resize of uint8 pixels."""
    import torch
    import torchvision
    from torchvision.transforms.v2 import functional

    torch.set_num_threads(1)
    image = torchvision.io.decode_jpeg(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    left, top, right, bottom = sample_crop(image.shape[2], image.shape[1])
    image = functional.resize(image[:, top:bottom, left:right], list(IMAGE_SIZE), antialias=True)
    return (image.flip(2) if random.random() < 0.5 else image).permute(1, 2, 0).numpy()


def augment_with_opencv(data: bytes) -> np.ndarray:
    """OpenCV's default filter does not antialias."""
    import cv2

    cv2.setNumThreads(1)
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    left, top, right, bottom = sample_crop(*image.shape[1::-1])
    image = cv2.resize(image[top:bottom, left:right], IMAGE_SIZE)
    return cv2.flip(image, 1) if random.random() < 0.5 else image


def decode_and_resize(data: bytes) -> np.ndarray:
    """The least work that any contestant does: the fastest decoder, and a resize that does not antialias."""
    import cv2
    import simplejpeg

    cv2.setNumThreads(1)
    image = simplejpeg.decode_jpeg(data)
    left, top, right, bottom = sample_crop(*image.shape[1::-1])
    return cv2.resize(image[top:bottom, left:right], IMAGE_SIZE)


class AugmentedImages:
    """The equivalent of torchvision's ImageFolder and transforms."""

    def __init__(self, directory: str, augment: Callable[[bytes], np.ndarray], normalized: bool = False) -> None:
        import torch

        self._files, self._augment, self._normalized = read_labeled_files(directory), augment, normalized
        self._mean, self._std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import torch

        data, label = self._files[index % len(self._files)]
        pixels = torch.from_numpy(self._augment(data))
        if self._normalized:
            pixels = pixels.permute(2, 0, 1).contiguous().float().sub_(self._mean).div_(self._std)
        return pixels, label


def build_loader_arguments(*arguments: Any) -> dict[str, Any]:
    indices = np.random.default_rng(0).integers(0, 2**31, 10**6).tolist()
    return {"dataset": AugmentedImages(*arguments), "sampler": indices, "batch_size": BATCH_SIZE}


def map_batches(map_tasks: Callable[..., Iterator[Any]], directory: str, augment: Callable[[bytes], Any]) -> Any:
    files = read_labeled_files(directory)

    def load_batch(_: int) -> tuple[np.ndarray, np.ndarray]:
        contents, labels = zip(*random.choices(files, k=BATCH_SIZE), strict=True)
        return np.stack([*map(augment, contents)]), np.array(labels)

    return map_tasks(load_batch)


def measure_ceiling(directory: str) -> Any:
    from workloads.ceiling_work import tune_allocator_like_server

    tune_allocator_like_server()
    return map_batches(map_on_all_cores, directory, decode_and_resize)


def augment_sample(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    return augment_with_torchvision(sample["data"]), sample["label"]


def read_litdata(directory: str) -> Iterator[Any]:
    """Its chunks hold the files' bytes, eight times over so that its workers rarely wait for the end of an epoch."""
    import litdata
    from litdata.streaming import Cache

    if not (chunk_directory := DATA_DIRECTORY / f"{directory}.litdata").exists():
        chunk_directory.mkdir()
        cache = Cache(str(chunk_directory), chunk_bytes="64MB")
        for index, (data, label) in enumerate(8 * read_labeled_files(directory)):
            cache[index] = {"data": data, "label": label}
        cache.done()
        cache.merge()
    dataset = litdata.StreamingDataset(str(chunk_directory), shuffle=True, transform=augment_sample)
    options = {"num_workers": os.process_cpu_count(), "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, **options)
    while True:
        yield from loader


def build_augment(directory: str, **options: Any) -> Any:
    files = fl.read_files(directory, label="folder").shuffle().repeat()
    images = files.decode_image("data", size=IMAGE_SIZE, crop="random", flip=True, **options)
    return images.select("data", "label").batch(BATCH_SIZE)


def write_large_jpegs() -> None:
    write_photos(DATA_DIRECTORY / "large_jpegs", (1024, 768), 256, quality=85)


INPUTS = {"augment": ("jpegs", write_jpegs), "augment_large": ("large_jpegs", write_large_jpegs)}
for name, (directory, prepare) in INPUTS.items():
    workload = Workload(name, BATCH_SIZE, prepare=prepare, target_ratios={"torch_loader": 2, "spdl": 2, "litdata": 2})
    workload.register("feedline")(functools.partial(build_augment, directory))
    workload.register("feedline", "aliased")(functools.partial(build_augment, directory, antialias=False))
    workload.register("torch")(functools.partial(build_loader_arguments, directory, augment_with_torchvision))
    workload.register("litdata")(functools.partial(read_litdata, directory))
    workload.register("plain", "ceiling: decode and resize")(functools.partial(measure_ceiling, directory))
    for setting, augment in (
        ("Pillow", augment_with_pillow),
        ("torchvision", augment_with_torchvision),
        ("OpenCV", augment_with_opencv),
    ):
        workload.register("spdl", setting)(functools.partial(map_batches, map_with_spdl, directory, augment))

workload = Workload("augment_float", BATCH_SIZE, prepare=write_jpegs, target_ratios={"torch_loader": 2})
workload.register("feedline")(lambda: build_augment("jpegs", mean=MEAN, std=STD, channels_first=True))
workload.register("torch")(lambda: build_loader_arguments("jpegs", augment_with_torchvision, True))
