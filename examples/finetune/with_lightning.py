"""Fine-tunes a tiny model on raw conversations with Lightning."""

import os

import lightning
import torch
from common import ACCUMULATION_STEPS, LEARNING_RATE, SAVE_STEPS, create_feed, create_model, parse_options
from lightning.pytorch.callbacks import ModelCheckpoint

options = parse_options(__doc__)


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = create_model()

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), LEARNING_RATE)


path = options.output_directory / "latest.ckpt"
trainer = lightning.Trainer(
    max_steps=options.steps,
    accumulate_grad_batches=ACCUMULATION_STEPS,
    callbacks=[ModelCheckpoint(path.parent, path.stem, every_n_train_steps=SAVE_STEPS, enable_version_counter=False)],
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    logger=False,
)
trainer.fit(module := LanguageModel(), create_feed(options.server), ckpt_path=path if path.exists() else None)
module.model.save_pretrained(options.output_directory / "final")
