"""Trains a bigram model on text that the server tokenizes, packs and mixes. It needs only the client and NumPy.

The ranks run in one process here. In a real job each is a separate process, and the sum over them is an all-reduce.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import feedline as fl

GLOBAL_BATCH_SIZE, PACK_LENGTH, VOCABULARY_SIZE = 24, 256, 102


def build_pipeline() -> fl.Dataset:
    """Packs each corpus before the mix, so that the weights are shares of the tokens."""
    corpora = {
        name: fl.read_parquet(f"{name}.parquet")
        .shuffle(seed=1)
        .repeat()
        .tokenize("tokenizer.json", end_token="<|endoftext|>")
        .filter("len(tokens) > 16")
        .pack("tokens", PACK_LENGTH)
        for name in ("prose", "code")
    }
    return fl.mix(corpora, {"prose": 0.7, "code": 0.3}, seed=2)


def count_pairs(batch: dict) -> np.ndarray:
    """Counts the bigrams within documents. Sums of integers do not depend on the order of the ranks."""
    tokens, segments = batch["tokens"], batch["segment_ids"]
    is_same_segment = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
    pair_ids = (tokens[:, :-1] * VOCABULARY_SIZE + tokens[:, 1:])[is_same_segment]
    return np.bincount(pair_ids, minlength=VOCABULARY_SIZE**2).reshape(VOCABULARY_SIZE, VOCABULARY_SIZE)


def update_logits(logits: np.ndarray, pair_counts: np.ndarray) -> float:
    """Takes one gradient descent step, scaled by each token's count. Returns the loss before the step."""
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    token_counts = pair_counts.sum(1, keepdims=True)
    logits -= 3 * (token_counts * probabilities - pair_counts) / (token_counts + 10)
    return -(pair_counts * np.log(probabilities)).sum() / pair_counts.sum()


def train_model(client: fl.Client, checkpoint: Path, world_size: int, last_step: int) -> None:
    logits, completed_steps, state = np.zeros((VOCABULARY_SIZE, VOCABULARY_SIZE)), 0, None
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            logits, completed_steps, state = saved["logits"], int(saved["step"]), json.loads(saved["data"].item())

    name = f"text-{GLOBAL_BATCH_SIZE // world_size}"
    client.create(name, build_pipeline().batch(GLOBAL_BATCH_SIZE // world_size))
    # After a filter the cardinality is unknown, so the server requires `tail=`.
    streams = [
        client.stream(name, state=state, rank=rank, world_size=world_size, tail="drop") for rank in range(world_size)
    ]
    for step, *batches in zip(range(completed_steps + 1, last_step + 1), *streams, strict=False):
        loss = update_logits(logits, sum(map(count_pairs, batches)))
        if step % 50 == 0 or step == last_step:
            print(f"step {step}: loss {loss:.4f}")
            temporary_path = checkpoint.with_suffix(".draft.npz")
            np.savez(temporary_path, logits=logits, step=step, data=json.dumps(streams[0].state_dict()))
            temporary_path.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="an .npz file; training resumes from it if it exists")
    parser.add_argument("--server", default="localhost:7311")
    parser.add_argument("--ranks", type=int, default=1, choices=[1, 2, 3, 4, 6, 8])
    parser.add_argument("--steps", type=int, default=200, help="the step to stop after")
    options = parser.parse_args()
    with fl.Client(options.server, connect_timeout=120) as client:  # A server's first start compiles kernels.
        train_model(client, options.checkpoint, options.ranks, options.steps)
