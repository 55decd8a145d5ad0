"""Resuming Trainer late in a run, against its replay of a streaming dataset.

`make bench SCRIPT=training/trainer_resume`.
Each time is from the call of `train(resume_from_checkpoint=...)` to the first forward pass. It needs .venv/trainers.
"""

import argparse
import json
import os
import pydoc_data.topics
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contestants.feedline_tcp import start_server
from harness import DATA_DIRECTORY
from training.chat import OVERLAY, generate_chat

sys.path.insert(0, str(OVERLAY))  # The server keeps the project's own environment.

import datasets
import torch
import transformers
from huggingface_hub import hf_hub_download

import feedline as fl
import feedline.hf
from feedline.torch import Feed

INPUT_DIRECTORY = DATA_DIRECTORY / "trainer_resume"
#: There is a file for each of the peer's workers. Both contestants repeat the files.
FILE_COUNT, CHATS_PER_FILE = 2, 10_000
#: Conversations in a step. It is the default of TrainingArguments.
BATCH_SIZE = 8
FILE_NAMES = [f"chats-{index}.jsonl" for index in range(FILE_COUNT)]


class FirstBatch(Exception):
    """Ends `train` at the first forward pass."""


class Model(torch.nn.Module):
    """It has one weight, so that loading the checkpoint takes the same short time for both contestants."""

    def __init__(self, stops: bool) -> None:
        super().__init__()
        self.weight, self.stops = torch.nn.Parameter(torch.zeros(1)), stops

    def forward(self, input_ids: torch.Tensor, **_: Any) -> dict[str, torch.Tensor]:
        if self.stops:
            raise FirstBatch(input_ids.flatten().tolist())
        return {"loss": self.weight.sum()}


def write_inputs() -> None:
    INPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_files_only=True)
        shutil.copyfile(path, INPUT_DIRECTORY / name)
    words = " ".join(pydoc_data.topics.topics.values()).split()
    for index, name in enumerate(FILE_NAMES):
        if not (path := INPUT_DIRECTORY / name).exists():
            generator = random.Random(index)
            chats = (generate_chat(generator, words, has_tools=False) for _ in range(CHATS_PER_FILE))
            path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def create_arguments(directory: Path, **options: Any) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(str(directory), use_cpu=True, disable_tqdm=True, **options)


def write_checkpoint(directory: Path, step: int) -> Path:
    """Trains for one step, and renumbers that checkpoint."""
    arguments = create_arguments(directory, max_steps=1, logging_strategy="no")
    trainer = transformers.Trainer(Model(stops=False), arguments, train_dataset=[{"input_ids": [0]}] * 100)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    state = transformers.TrainerState(epoch=0.5, global_step=step, train_batch_size=BATCH_SIZE)
    state.save_to_json(directory / "checkpoint-1" / "trainer_state.json")
    return directory / "checkpoint-1"


def time_resume(trainer: transformers.Trainer, checkpoint: Path) -> tuple[float, list[int]]:
    """Returns the seconds until the first forward pass, and its tokens."""
    start_time = time.perf_counter()
    try:
        trainer.train(str(checkpoint))
    except FirstBatch as first_batch:
        return time.perf_counter() - start_time, first_batch.args[0]
    raise AssertionError("the model was not called")


def time_peer(checkpoint: Path, step: int, worker_count: int) -> tuple[float, list[int]]:
    """It computes no loss mask and does not pack, both of which would slow its replay down."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(INPUT_DIRECTORY)
    chats = datasets.IterableDataset.from_json([str(INPUT_DIRECTORY / name) for name in FILE_NAMES])
    rows = chats.map(
        lambda batch: {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)},
        batched=True,
        remove_columns=["id", "messages"],
    )
    worker_options = {"dataloader_num_workers": worker_count, "dataloader_multiprocessing_context": "fork"}
    arguments = create_arguments(checkpoint.parent, max_steps=2 * step, **worker_options if worker_count else {})
    collator = transformers.DataCollatorWithFlattening()
    return time_resume(transformers.Trainer(Model(stops=True), arguments, collator, rows.repeat(None)), checkpoint)


def time_feedline(checkpoint: Path, step: int, run_count: int) -> Iterator[tuple[str, float, list[int]]]:
    chats = fl.read_jsonl([f"{INPUT_DIRECTORY.name}/{name}" for name in FILE_NAMES]).repeat()
    ds = chats.tokenize_chat(INPUT_DIRECTORY.name).batch(BATCH_SIZE, padding_free=True)

    def time_runs(address: str, count: int) -> list[tuple[float, list[int]]]:
        arguments = create_arguments(checkpoint.parent, max_steps=2 * step)
        feeds = (Feed("bench", address) for _ in range(count))
        return [
            time_resume(feedline.hf.Trainer(Model(stops=True), arguments, None, feed), checkpoint) for feed in feeds
        ]

    with start_server() as server, fl.Client(server.address) as client:
        client.create("bench", ds)
        with client.stream("bench", start=step - 1) as stream:
            next(stream)
            (checkpoint / "feedline_state.json").write_text(json.dumps(stream.state_dict()))
        results = {"Feedline, the job's server": time_runs(server.address, run_count), "Feedline, a new server": []}
    for _ in range(run_count):
        with start_server() as server, fl.Client(server.address) as client:
            client.create("bench", ds)
            results["Feedline, a new server"] += time_runs(server.address, 1)
    for name, runs in results.items():
        yield name, statistics.median(seconds for seconds, _ in runs), runs[0][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3, help="the number of Feedline's runs, of which the median counts")
    parser.add_argument("--workers", type=int, default=0, help=f"the peer's DataLoader workers, up to {FILE_COUNT}")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    write_inputs()
    with tempfile.TemporaryDirectory() as directory:
        checkpoint = write_checkpoint(Path(directory), options.step)
        peer_seconds, peer_tokens = time_peer(checkpoint, options.step, options.workers)
        print(f"| Resume at step {options.step:,} on {os.process_cpu_count()} cores | Seconds | Ratio |\n|---|--:|--:|")
        print(f"| Trainer, replaying a streaming dataset | {peer_seconds:.1f} | |", flush=True)
        for name, seconds, tokens in time_feedline(checkpoint, options.step, options.runs):
            assert options.workers or tokens == peer_tokens, "the contestants resume at different batches"
            print(f"| {name} | {seconds:.3f} | {peer_seconds / seconds:.0f}x |", flush=True)


if __name__ == "__main__":
    main()
