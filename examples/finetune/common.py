"""The options, the data and the model of the three fine-tuning scripts."""

import argparse
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import feedline as fl
from feedline.torch import Feed

#: Packs in a micro-batch, over all ranks. 1, 2, 3 or 6 ranks can share it.
GLOBAL_BATCH_SIZE = 6
ACCUMULATION_STEPS = 2
SAVE_STEPS = 4
LEARNING_RATE = 3e-3


def parse_options(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output_directory", type=Path, help="the run resumes from the last checkpoint in it")
    parser.add_argument("--server", default="127.0.0.1:7311")
    parser.add_argument("--steps", type=int, default=100, help="the number of optimizer steps")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    return options


def create_feed(address: str) -> Feed:
    """Returns an endless stream of padding-free batches. `create` is idempotent, so every rank can call it."""
    packs = (
        fl.read_jsonl("sums-train.jsonl")
        .shuffle(window=1000, seed=1)
        .tokenize_chat("sums-tokenizer")
        .pack(["tokens", "labels"], 256, mode="best_fit")
    )
    with fl.Client(address) as client:
        client.create("sums", packs.repeat().batch(1, padding_free=True))
    return Feed("sums", address, global_batch_size=GLOBAL_BATCH_SIZE)


def create_model() -> LlamaForCausalLM:
    """Returns a tiny model with random weights. With a KV cache, its attention would cross document boundaries."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128, use_cache=False, **sizes))
