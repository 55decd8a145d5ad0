"""Trains on the digits with Lightning, which saves and loads the Feed's state automatically."""

import argparse
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline as fl
from feedline.torch import Feed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path, help="a file that ends in .ckpt")
parser.add_argument("--server", default="127.0.0.1:7311")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--pause", type=float, default=0.01, help="seconds to sleep per step, which leaves time to kill it")
options = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch: dict) -> torch.Tensor:
        time.sleep(options.pause)
        return torch.nn.functional.cross_entropy(self.layer(batch["pixels"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self) -> Feed:
        return Feed("digits-lightning", options.server, tail="drop")


with fl.Client(options.server) as client:
    client.create("digits-lightning", fl.read_parquet("digits").shuffle(seed=1).batch(32))
torch.manual_seed(0)
path = options.checkpoint
checkpoint_callback = ModelCheckpoint(path.parent, path.stem, every_n_train_steps=10, enable_version_counter=False)
trainer = lightning.Trainer(max_epochs=options.epochs, callbacks=[checkpoint_callback], logger=False, accelerator="cpu")
trainer.fit(Classifier(), ckpt_path=path if path.exists() else None)
trainer.save_checkpoint(path)
