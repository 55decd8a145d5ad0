"""Fine-tunes a tiny model on raw conversations with Accelerate."""

import torch
from accelerate import Accelerator
from common import ACCUMULATION_STEPS, LEARNING_RATE, SAVE_STEPS, create_feed, create_model, parse_options

import feedline.hf

options = parse_options(__doc__)
accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION_STEPS, cpu=not torch.cuda.is_available())
model = create_model()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), LEARNING_RATE))
loader = feedline.hf.prepare(accelerator, create_feed(options.server))

step = max((int(path.name.removeprefix("step-")) for path in options.output_directory.glob("step-*")), default=0)
if step:
    accelerator.load_state(options.output_directory / f"step-{step}")  # It includes the position of the loader.


def save_checkpoint() -> None:
    accelerator.save_state(temporary_directory := options.output_directory / "partial")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        temporary_directory.rename(options.output_directory / f"step-{step}")


batches = iter(loader)
while step < options.steps:
    with accelerator.accumulate(model):
        accelerator.backward(loss := model(**next(batches)).loss)
        optimizer.step()
        optimizer.zero_grad()
    step += accelerator.sync_gradients
    if accelerator.sync_gradients and step % SAVE_STEPS == 0:
        accelerator.print(f"step {step}: loss {loss.item():.3f}")
        save_checkpoint()
accelerator.save_model(model, options.output_directory / "final")
accelerator.end_training()
