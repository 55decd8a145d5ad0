"""Fine-tunes a tiny model on raw conversations with Hugging Face's Trainer."""

import torch
from common import ACCUMULATION_STEPS, LEARNING_RATE, SAVE_STEPS, create_feed, create_model, parse_options
from transformers import TrainingArguments

import feedline.hf

options = parse_options(__doc__)
arguments = TrainingArguments(
    options.output_directory,
    max_steps=options.steps,
    gradient_accumulation_steps=ACCUMULATION_STEPS,
    learning_rate=LEARNING_RATE,
    logging_steps=SAVE_STEPS,
    save_steps=SAVE_STEPS,
    save_total_limit=2,
    use_cpu=not torch.cuda.is_available(),
)
trainer = feedline.hf.Trainer(create_model(), arguments, train_dataset=create_feed(options.server))
trainer.train(resume_from_checkpoint=feedline.hf.find_last_checkpoint(options.output_directory))
trainer.save_model(str(options.output_directory / "final"))
trainer.accelerator.end_training()
