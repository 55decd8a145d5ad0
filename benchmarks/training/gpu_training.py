"""Trains ResNet-50 on one GPU from JPEG files, and compares the rate with that on batches already on the GPU.

It needs a CUDA GPU, torchvision, scikit-image and the `server` and `vision` extras. It starts its own server.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

import feedline as fl
from feedline.torch import Feed
from feedline_server import embedded
from harness import DATA_DIRECTORY
from workloads.augment import AugmentedImages, augment_with_pillow, augment_with_torchvision
from workloads.vision import IMAGE_SIZE, MEAN, STD, write_photos

IMAGE_COUNT, WARM_UP_STEPS = 1024, 32
#: The width and height of the files, and the batch size.
SHAPES = {"500x375": (500, 375, 256), "1024x768": (1024, 768, 128)}

#: uint8 images as [batch, height, width, 3] and int64 labels, both on the GPU.
type Batches = Generator[tuple[torch.Tensor, torch.Tensor]]


class TrainingStep:
    """bfloat16 autocast, channels-last and fused SGD. Pixels are normalized on the GPU."""

    def __init__(self, is_compiled: bool) -> None:
        self._model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01, momentum=0.9, fused=True)
        self._mean, self._std = (255 * torch.tensor(values, device="cuda").view(3, 1, 1) for values in (MEAN, STD))
        self._forward = torch.compile(self._compute_loss, dynamic=False) if is_compiled else self._compute_loss

    def __call__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self._forward(images, labels).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _compute_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            logits = self._model((images.permute(0, 3, 1, 2) - self._mean) / self._std)
            return torch.nn.functional.cross_entropy(logits, labels)


def read_data_loader(dataset: Any, batch_size: int, worker_count: int) -> Batches:
    """The files are in memory, the batches are pinned, and each is copied on a side stream during the previous step."""
    indices = np.random.default_rng(0).integers(0, IMAGE_COUNT, 10**6).tolist()
    context = multiprocessing.get_context("fork")  # The workers share the files' bytes, and start at once.
    loader = torch.utils.data.DataLoader(
        dataset, batch_size, sampler=indices, num_workers=worker_count, pin_memory=True, multiprocessing_context=context
    )
    side_stream = torch.cuda.Stream()
    for host_batch in loader:
        with torch.cuda.stream(side_stream):
            images, labels = (tensor.to("cuda", non_blocking=True) for tensor in host_batch)
        torch.cuda.current_stream().wait_stream(side_stream)
        for tensor in (images, labels):
            tensor.record_stream(torch.cuda.current_stream())
        yield images, labels


def read_feed(name: str, address: str) -> Batches:
    for batch in Feed(name, address, device="cuda"):
        yield batch["data"], batch["label"]


def repeat_batches(batches: list[tuple[torch.Tensor, torch.Tensor]]) -> Batches:
    yield from itertools.cycle(batches)


def measure_rate(train_step: TrainingStep, read_batches: Callable[[], Batches], step_count: int) -> float:
    """Returns the images per second of `step_count` steps, after a warm-up."""

    def train(batches: Iterator[tuple[torch.Tensor, torch.Tensor]]) -> float:
        start_time, image_count = time.perf_counter(), 0
        for images, labels in batches:
            train_step(images, labels)
            image_count += len(images)
        torch.cuda.synchronize()
        return image_count / (time.perf_counter() - start_time)

    with closing(read_batches()) as batches:
        train(itertools.islice(batches, WARM_UP_STEPS))
        return train(itertools.islice(batches, step_count))


def tune_data_loader(train_step: TrainingStep, directory: Path, batch_size: int) -> tuple[str, Callable[[], Batches]]:
    """Returns the name and the reader of the decoder and worker count with the highest training rate."""
    core_count, readers, rates = len(os.sched_getaffinity(0)), {}, {}
    for decoder, augment in (("Pillow", augment_with_pillow), ("torchvision", augment_with_torchvision)):
        dataset = AugmentedImages(directory.name, augment)
        for worker_count in sorted({max(core_count * eighths // 8, 1) for eighths in (4, 6, 8)}):
            name = f"DataLoader ({decoder}, {worker_count} workers)"
            readers[name] = functools.partial(read_data_loader, dataset, batch_size, worker_count)
            rates[name] = measure_rate(train_step, readers[name], 48)
            print(f"  tuning: {name}: {rates[name]:,.0f} images/s", flush=True)
    best_name = max(rates, key=rates.__getitem__)
    return best_name, readers[best_name]


def compare_contestants(client: fl.Client, shape: str, options: argparse.Namespace) -> None:
    width, height, batch_size = SHAPES[shape]
    directory, train_step = DATA_DIRECTORY / f"jpegs_{shape}", TrainingStep(options.compile)
    write_photos(directory, (width, height), IMAGE_COUNT)
    files = fl.read_files(directory.name, label="folder").shuffle().repeat()
    images = files.decode_image("data", size=IMAGE_SIZE, crop="random", flip=True).select("data", "label")
    client.create(shape, images.batch(batch_size))
    resident_batches = list(itertools.islice(read_feed(shape, client.address), 8))
    readers = {
        "already on the GPU": functools.partial(repeat_batches, resident_batches),
        'Feed(device="cuda")': functools.partial(read_feed, shape, client.address),
    }
    measure_rate(train_step, readers["already on the GPU"], 1)  # Compiles, and selects the convolution algorithms.
    readers.update([tune_data_loader(train_step, directory, batch_size)])
    rounds = [
        [measure_rate(train_step, read_batches, options.steps) for read_batches in readers.values()]
        for _ in range(options.rounds)
    ]
    ceiling = statistics.median(rates[0] for rates in rounds)
    for name, rates in zip(readers, zip(*rounds, strict=True), strict=True):
        rate, rate_range = statistics.median(rates), f"{min(rates):,.0f} to {max(rates):,.0f}"
        print(
            f"| {shape}, batch {batch_size} | {name} | {rate:,.0f} ({rate_range}) | {rate / ceiling:.1%} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="repeatable (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="the number of interleaved runs of each contestant")
    parser.add_argument("--steps", type=int, default=96, help="the number of timed steps in a run")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, which makes the step faster")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    DATA_DIRECTORY.mkdir(exist_ok=True)
    print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}")
    print("| Files | Input | Images per second (range) | Of the rate on resident data |\n|---|---|--:|--:|")
    with embedded(data_root=DATA_DIRECTORY) as client:
        for shape in options.shape or SHAPES:
            compare_contestants(client, shape, options)


if __name__ == "__main__":
    main()
