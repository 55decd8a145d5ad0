"""Trains a click model on features that the server computes. It needs only the Feedline client and NumPy.

The ranks run in one process here. In a real job each is a separate process, and an all-gather replaces the list.
"""

import argparse
import json
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np

import feedline as fl

GLOBAL_BATCH_SIZE = 240
BUCKET_COUNT = 2**16
CROSS_COUNT = 10**9
LEARNING_RATE = 0.05


def build_pipeline(batch_size: int) -> fl.Dataset:
    return (
        fl.read_parquet("clicks")
        .filter("not is_bot and price > 0")
        .unique("event_id")
        .shuffle(seed=7, window=10_000)
        .repeat()
        .vocabulary("country", "countries.txt")
        .map(
            {
                "dense": "stack([log1p(price) - 3, (fill_null(age, 48) - 48) / 20])",
                "user": f"hash(user) % {BUCKET_COUNT}",
                "item": f"hash(item) % {BUCKET_COUNT}",
                "history": f"hash(history[-20:]) % {BUCKET_COUNT}",
                "crosses": f"hash(tags, country) % {CROSS_COUNT}",
                "label": "float32(clicked)",
            }
        )
        .to_sparse("crosses", CROSS_COUNT)
        .select("event_id", "dense", "user", "item", "country", "history", "crosses", "label")
        .batch(batch_size)
    )


def build_sparse_features(batch: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a batch as the rows, feature ids and values of a sparse matrix. Each column has a separate id range."""
    rows, history, crosses = np.arange(len(batch["label"])), batch["history"], batch["crosses"]
    lengths = np.diff(history.offsets)
    fields = [
        *((rows, np.full(len(rows), index), values) for index, values in enumerate(batch["dense"].T)),
        *((rows, batch[name], np.ones(len(rows))) for name in ("user", "item", "country")),
        (np.repeat(rows, lengths), history.values, 1 / np.repeat(lengths, lengths)),
        (*crosses.indices.T, crosses.values),
    ]
    fields = [(rows, ids + index * CROSS_COUNT, values) for index, (rows, ids, values) in enumerate(fields)]
    return tuple(map(np.concatenate, zip(*fields, strict=True)))


def compute_gradients(weights: dict[int, float], batch: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the feature id and logistic regression gradient of each entry, and the loss of each row."""
    rows, features, values = build_sparse_features(batch)
    terms = values * [weights.get(feature, 0.0) for feature in features.tolist()]
    logits = np.bincount(rows, terms)
    errors = 1 / (1 + np.exp(-logits)) - batch["label"]
    return features, errors[rows] * values, np.logaddexp(0, logits) - batch["label"] * logits


def update_weights(weights: dict[int, float], batches: list[dict]) -> float:
    """Updates the weights from every rank's batch, and returns the loss."""
    features, terms, losses = map(
        np.concatenate, zip(*(compute_gradients(weights, batch) for batch in batches), strict=True)
    )
    # Summing in sorted order makes the rounding independent of how the rows are divided among the ranks.
    order = np.lexsort((terms, features))
    unique_features, starts, counts = np.unique(features[order], return_index=True, return_counts=True)
    updates = LEARNING_RATE * np.add.reduceat(terms[order], starts) / np.sqrt(counts)
    for feature, update in zip(unique_features.tolist(), updates.tolist(), strict=True):
        weights[feature] = weights.get(feature, 0.0) - update
    return float(np.sort(losses).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="localhost:7311")
    parser.add_argument("--ranks", type=int, default=1, choices=[n for n in range(1, 17) if not GLOBAL_BATCH_SIZE % n])
    parser.add_argument("--steps", type=int, default=300, help="the step to stop after")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.json"))
    options = parser.parse_args()
    path, world_size = options.checkpoint, options.ranks

    saved = json.loads(path.read_text()) if path.exists() else {"step": 0, "weights": [], "data": None}
    weights, batch_size = dict(saved["weights"]), GLOBAL_BATCH_SIZE // world_size
    # A server's first start compiles kernels.
    with fl.Client(options.server, connect_timeout=120) as client, ExitStack() as stack:
        name = client.create(f"clicks-{batch_size}", build_pipeline(batch_size)).name
        streams = [
            stack.enter_context(client.stream(name, state=saved["data"], rank=rank, world_size=world_size))
            for rank in range(world_size)
        ]
        steps = islice(zip(*streams, strict=True), max(options.steps - saved["step"], 0))
        for step, batches in enumerate(steps, saved["step"] + 1):
            loss = update_weights(weights, batches)
            if step % 50 == 0 or step == options.steps:
                print(f"step {step}: loss {loss:.4f}")
                # The model and the stream's state are in one file, which is replaced atomically.
                checkpoint = {"step": step, "weights": sorted(weights.items()), "data": streams[0].state_dict()}
                path.with_suffix(".new").write_text(json.dumps(checkpoint))
                path.with_suffix(".new").replace(path)


if __name__ == "__main__":
    main()
