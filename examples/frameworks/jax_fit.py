"""Fine-tunes a tiny language model on packed conversations with JAX, and checkpoints with Orbax.

examples/finetune/make_data.py writes the conversations and the tokenizer. To use several processes, start each one with
COORDINATOR_ADDRESS, RANK and WORLD_SIZE. A checkpoint resumes on 1, 2, 3 or 6 devices with the same global batches.
"""

import argparse
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from jax.sharding import NamedSharding, PartitionSpec

import feedline as fl
from feedline.jax import Feed

GLOBAL_BATCH_SIZE, ACCUMULATION_STEPS, SAVE_STEPS = 6, 2, 4
PACK_LENGTH, VOCABULARY_SIZE, WIDTH = 256, 128, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint_directory", type=Path, help="the run resumes from the last checkpoint in it")
parser.add_argument("--server", default="127.0.0.1:7311")
parser.add_argument("--steps", type=int, default=100, help="the number of optimizer steps")
options = parser.parse_args()


def create_weights() -> dict[str, np.ndarray]:
    shapes = {"tokens": (VOCABULARY_SIZE, WIDTH), "positions": (PACK_LENGTH, WIDTH), "qkv": (WIDTH, 3 * WIDTH)}
    generator = np.random.default_rng(0)
    return {name: 0.1 * generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def compute_loss(weights: dict[str, jax.Array], batches: list[dict[str, jax.Array]]) -> jax.Array:
    """Returns the mean loss over the labeled tokens of all micro-batches."""
    loss_sum = label_count = 0
    for batch in batches:
        hidden = weights["tokens"][batch["tokens"]] + weights["positions"][batch["positions"]]
        query, key, value = jnp.split((hidden @ weights["qkv"])[:, :, None], 3, axis=-1)
        is_same_chat = batch["segment_ids"][:, None, :, None] == batch["segment_ids"][:, None, None, :]
        hidden += jax.nn.dot_product_attention(query, key, value, mask=is_same_chat, is_causal=True)[:, :, 0]
        log_probabilities = jax.nn.log_softmax(hidden[:, :-1] @ weights["tokens"].T)
        targets = jax.nn.one_hot(batch["labels"][:, 1:], VOCABULARY_SIZE)  # All zeros for the label -100.
        loss_sum, label_count = loss_sum - (targets * log_probabilities).sum(), label_count + targets.sum()
    return loss_sum / label_count


@jax.jit
def train_step(weights: dict[str, jax.Array], batches: list[dict[str, jax.Array]]) -> tuple:
    """Returns the new weights, the loss, and a checksum of the global batches that depends on the order of tokens."""
    loss, gradients = jax.value_and_grad(compute_loss)(weights, batches)
    tokens = jnp.stack([batch["tokens"] for batch in batches])
    checksum = (tokens * jnp.arange(1, tokens.size + 1).reshape(tokens.shape)).sum()
    return jax.tree.map(lambda weight, gradient: weight - 0.5 * gradient, weights, gradients), loss, checksum


if "WORLD_SIZE" in os.environ:
    world_size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    jax.distributed.initialize(
        os.environ["COORDINATOR_ADDRESS"], world_size, rank, cluster_detection_method="deactivate"
    )

chats = fl.read_jsonl("sums-train.jsonl").shuffle(window=1000, seed=1).tokenize_chat("sums-tokenizer")
packs = chats.pack(["tokens", "labels"], PACK_LENGTH, mode="best_fit", labels="labels")
with fl.Client(options.server) as client:
    client.create("sums-jax", packs.repeat().batch(GLOBAL_BATCH_SIZE))
feed = Feed("sums-jax", options.server)
replicated = NamedSharding(feed.sharding.mesh, PartitionSpec())
weights = jax.make_array_from_process_local_data(replicated, create_weights())

save_policy = ocp.training.save_decision_policies.FixedIntervalPolicy(SAVE_STEPS)
with ocp.training.Checkpointer(
    options.checkpoint_directory.absolute(), save_decision_policy=save_policy, cleanup_tmp_directories=True
) as checkpointer:
    last_step = checkpointer.latest.step if checkpointer.latest else 0
    if last_step:
        weights = checkpointer.load_checkpointables(last_step, {"weights": weights, "data": feed})["weights"]
    for step in range(last_step + 1, options.steps + 1):
        weights, loss, checksum = train_step(weights, [next(feed) for _ in range(ACCUMULATION_STEPS)])
        checkpointer.save_checkpointables_async(step, {"weights": weights, "data": feed})
        if jax.process_index() == 0:
            print(f"step {step}: loss {loss.item():.4f}, batch checksum {checksum.item()}", flush=True)
