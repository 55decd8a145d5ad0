"""Trains a softmax classifier on the digits. If it is killed and restarted, its final weights are the same."""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import feedline as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--server", default="127.0.0.1:7311")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--pause", type=float, default=0.01, help="seconds to sleep per step, which leaves time to kill it")
options = parser.parse_args()


def save_checkpoint(weights: np.ndarray, state: dict) -> None:
    """Writes the weights and the stream's state to one file, which is replaced atomically."""
    temporary_path = options.checkpoint.with_suffix(".partial")
    temporary_path.write_text(json.dumps({"weights": weights.tolist(), "data": state}))
    temporary_path.replace(options.checkpoint)


def extract_features(batch: dict) -> np.ndarray:
    return np.pad(batch["pixels"], ((0, 0), (0, 1)), constant_values=1)


weights, state = np.zeros((65, 10)), None
if options.checkpoint.exists():
    saved = json.loads(options.checkpoint.read_text())
    weights, state = np.array(saved["weights"]), saved["data"]
    print(f"resuming in epoch {state['epoch']} at row {state['row']}", flush=True)

with fl.Client(options.server, connect_timeout=120) as client:  # A server's first start compiles kernels.
    splits = fl.read_parquet("digits").split({"train": 0.8, "test": 0.2})
    client.create("digits-train", splits["train"].shuffle(seed=1).batch(32))
    client.create("digits-test", splits["test"].batch(1000))

    for epoch in range(state["epoch"] if state else 0, options.epochs):
        with client.stream("digits-train", state=state, epoch=epoch) as stream:
            for step, batch in enumerate(stream, 1):
                features = extract_features(batch)
                exponentials = np.exp(features @ weights)
                error = exponentials / exponentials.sum(axis=1, keepdims=True) - np.eye(10)[batch["label"]]
                weights -= 0.5 * features.T @ error / len(features)
                if step % 10 == 0:
                    save_checkpoint(weights, stream.state_dict())
                time.sleep(options.pause)
            save_checkpoint(weights, stream.state_dict())
        print(f"epoch {epoch} done", flush=True)

    (test_batch,) = client.stream("digits-test")
    predictions = (extract_features(test_batch) @ weights).argmax(axis=1)
    print(f"test accuracy {np.mean(predictions == test_batch['label']):.3f}")
