"""Fits a linear model to one of the jobs in this directory. It needs only the client and NumPy.

The ranks are streams of one process here. In a real job each is a process, and the sum over them is an all-reduce.
"""

import argparse
import json
import runpy
from itertools import islice
from pathlib import Path

import numpy as np

import feedline as fl

JOBS = ("captions", "segmentation", "speech", "video", "recommender", "forecasting")
#: A step has the same batches on any number of ranks.
BATCHES_PER_STEP = 12
#: Gradients are summed as integer multiples of this, so that rounding does not depend on the number of ranks.
GRADIENT_RESOLUTION = 2.0**-30
LEARNING_RATE = 0.4


def train_model(job: str, checkpoint: Path, server: str, ranks: int, steps: int) -> None:
    definition = runpy.run_path(str(Path(__file__).with_name(f"{job}.py")))
    model = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"weights": 0, "step": 0, "data": None}
    weights = np.array(model["weights"])
    with fl.Client(server, connect_timeout=120) as client:  # A server's first start compiles kernels.
        client.create(job, definition["DATASET"])
        streams = [client.stream(job, state=model["data"], rank=rank, world_size=ranks) for rank in range(ranks)]
        for step in range(model["step"] + 1, steps + 1):
            gradient, losses = 0, []
            for batch in (batch for stream in streams for batch in islice(stream, BATCHES_PER_STEP // ranks)):
                features, targets = definition["extract_examples"](batch)
                features = np.column_stack([features, np.ones(len(features))])
                errors = (features * weights).sum(axis=1) - targets
                gradient += np.rint((features * errors[:, None]).mean(axis=0) / GRADIENT_RESOLUTION).astype(np.int64)
                losses.append(np.mean(errors**2))
            weights = weights - LEARNING_RATE * GRADIENT_RESOLUTION * gradient / BATCHES_PER_STEP
            if step % 5 == 0 or step == steps:
                temporary_path = checkpoint.with_suffix(".partial")
                model = {"weights": weights.tolist(), "step": step, "data": streams[0].state_dict()}
                temporary_path.write_text(json.dumps(model))
                temporary_path.replace(checkpoint)
                print(f"step {step}: loss {np.mean(losses):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("checkpoint", type=Path, help="a JSON file; training resumes from it if it exists")
    parser.add_argument("--server", default="localhost:7311")
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 2, 3, 4, 6])
    parser.add_argument("--steps", type=int, default=20, help="the step to stop after")
    train_model(**vars(parser.parse_args()))
