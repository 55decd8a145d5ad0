"""Trains on the digits with PyTorch DDP.

torchrun --standalone --nproc-per-node 2 examples/frameworks/torch_ddp.py CHECKPOINT
"""

import argparse
import time
from pathlib import Path

import torch
import torch.distributed as distributed

import feedline as fl
from feedline.torch import Feed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--server", default="127.0.0.1:7311")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--pause", type=float, default=0.01, help="seconds to sleep per step, which leaves time to kill it")
options = parser.parse_args()

distributed.init_process_group("gloo")
with fl.Client(options.server) as client:  # `create` is idempotent, so every rank can call it.
    client.create("digits-ddp", fl.read_parquet("digits").shuffle(seed=1).batch(16))
feed = Feed("digits-ddp", options.server, tail="pad")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
components = {"model": model, "optimizer": optimizer, "data": feed}
if options.checkpoint.exists():
    for name, state in torch.load(options.checkpoint).items():
        components[name].load_state_dict(state)
ddp_model = torch.nn.parallel.DistributedDataParallel(model)


def save_checkpoint() -> None:
    if distributed.get_rank() == 0:  # Rank 0's state resumes every rank.
        temporary_path = options.checkpoint.with_suffix(".partial")
        torch.save({name: component.state_dict() for name, component in components.items()}, temporary_path)
        temporary_path.replace(options.checkpoint)


while feed.epoch < options.epochs:
    for step, batch in enumerate(feed, 1):
        losses = torch.nn.functional.cross_entropy(ddp_model(batch["pixels"]), batch["label"], reduction="none")
        optimizer.zero_grad()
        (losses * batch["_valid"]).mean().backward()  # Masks the padding rows.
        optimizer.step()
        if step % 10 == 0:
            save_checkpoint()
        time.sleep(options.pause)
save_checkpoint()
distributed.destroy_process_group()
