"""Trains a classifier on images that the server decodes and augments. It needs only the client and NumPy.

The ranks are tasks of one process here. In a real job each is a process, and the sum over them is an all-reduce.
"""

import argparse
import asyncio
import json
from pathlib import Path

import numpy as np

import feedline as fl

GLOBAL_BATCH_SIZE, CLASS_COUNT = 48, 4
#: Gradients are summed as integer multiples of this, so that rounding does not depend on the number of ranks.
GRADIENT_RESOLUTION = 2.0**-30

IMAGES = (
    fl.read_files("photos", label="folder")
    .shuffle(seed=1)
    .repeat()
    .decode_image(
        "data",
        output="image",
        size=64,
        crop="random",
        flip=True,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        channels_first=True,
    )
    .select("image", "label")
)


def compute_gradient(weights: np.ndarray, batch: dict) -> tuple[np.ndarray, int]:
    """Runs softmax regression on each channel's mean and standard deviation.

    Returns the gradient in multiples of GRADIENT_RESOLUTION, and the number of correct predictions.
    """
    images, labels = batch["image"], batch["label"]
    features = np.column_stack([images.mean((2, 3)), images.std((2, 3)), np.ones(len(images))])[:, :, None]
    exponentials = np.exp((features * weights).sum(1))
    errors = exponentials / exponentials.sum(1, keepdims=True) - np.eye(CLASS_COUNT)[labels]
    gradient = np.rint(features * errors[:, None] / GRADIENT_RESOLUTION).astype(np.int64).sum(0)
    return gradient, int((exponentials.argmax(1) == labels).sum())


async def train_model(checkpoint: Path, server: str, ranks: int, steps: int) -> None:
    model = {"weights": np.zeros((7, CLASS_COUNT)), "step": 0, "data": None}
    if checkpoint.exists():
        model = json.loads(checkpoint.read_text())
    weights, batch_size = np.array(model["weights"]), GLOBAL_BATCH_SIZE // ranks

    async with fl.AsyncClient(server, connect_timeout=120) as client:  # A server's first start compiles kernels.
        info = await client.create(f"photos-{batch_size}", IMAGES.batch(batch_size))
        streams = [client.stream(info.name, state=model["data"], rank=rank, world_size=ranks) for rank in range(ranks)]
        for step in range(model["step"] + 1, steps + 1):
            batches = await asyncio.gather(*map(anext, streams))
            gradient, correct_count = map(
                sum, zip(*(compute_gradient(weights, batch) for batch in batches), strict=True)
            )
            weights -= gradient * GRADIENT_RESOLUTION / GLOBAL_BATCH_SIZE
            if step % 25 == 0 or step == steps:
                print(f"step {step}: accuracy {correct_count / GLOBAL_BATCH_SIZE:.2f}")
                model = {"weights": weights.tolist(), "step": step, "data": streams[0].state_dict()}
                temporary_path = checkpoint.with_suffix(".partial")
                temporary_path.write_text(json.dumps(model))
                temporary_path.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a JSON file; training resumes from it if it exists")
    parser.add_argument("--server", default="localhost:7311")
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 2, 3, 4, 6, 8])
    parser.add_argument("--steps", type=int, default=100, help="the step to stop after")
    asyncio.run(train_model(**vars(parser.parse_args())))
