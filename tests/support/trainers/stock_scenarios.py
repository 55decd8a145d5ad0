"""Uses of a Feed under Accelerate and Trainer without an adapter. Each rank saves the rows or the error of each.

Usage: stock_scenarios.py ADDRESS OUTPUT_DIRECTORY
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration, PartialState
from torch.utils.data import DataLoader, IterableDataset

import feedline as fl
from feedline.torch import Feed

ADDRESS, OUTPUT_DIRECTORY = sys.argv[1], Path(sys.argv[2])
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
UNSHARDED = {"rank": 0, "world_size": 1}
SCENARIOS = {}


def register(world_size, **variants):
    """Registers a scenario under its name, or once for each variant's keyword arguments."""

    def decorate(function):
        if world_size in (WORLD_SIZE, None):
            for suffix, options in (variants or {"": {}}).items():
                name = f"{function.__name__} {suffix}".strip()
                SCENARIOS[name] = lambda options=options: function(**options)
        return function

    return decorate


def collect_rows(batches):
    return [row for batch in batches for row in batch["value"].tolist()]


def prepare_loader(feed, workers=None, **configuration):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))
    options = {"num_workers": 1, "multiprocessing_context": workers} if workers else {}
    return accelerator.prepare(DataLoader(feed, batch_size=4, **options))


class Wrapper(IterableDataset):
    """It has no set_epoch, so Accelerate's first call to the Feed is __iter__ or __getstate__."""

    def __init__(self, feed):
        self.feed = feed

    def __iter__(self):
        return iter(self.feed)


DISPATCH = {"dispatched": {}, "sharded": {"dispatch_batches": False}}


@register(2, **DISPATCH, workers={"workers": "fork"})
def prepare_sharded_feed(**options):
    return collect_rows(prepare_loader(Feed("rows", ADDRESS), **options))


@register(2, local={}, spawned={"workers": "spawn"})
def prepare_wrapped_feed(**options):
    return collect_rows(prepare_loader(Wrapper(Feed("rows", ADDRESS)), **options))


@register(None, **DISPATCH)
def prepare_unsharded_feed(**options):
    loader = prepare_loader(Feed("rows", ADDRESS, **UNSHARDED), **options)
    return collect_rows(loader) + collect_rows(loader)


@register(None)
def prepare_bare_feed():
    feed = Accelerator(cpu=True).prepare(Feed("batches", ADDRESS))
    rows, resumed = collect_rows(islice(feed, 3)), Feed("batches", ADDRESS)
    resumed.load_state_dict(feed.state_dict())
    return rows + collect_rows(resumed) + collect_rows(resumed)


@register(None, **DISPATCH, workers={"workers": "fork"})
def save_within_epoch(**options):
    iterator = iter(prepare_loader(feed := Feed("rows", ADDRESS, **UNSHARDED), **options))
    next(iterator)
    return feed.state_dict()


@register(1)
def save_before_partial_batch():
    """The Feed's pass has ended by then."""
    iterator = iter(prepare_loader(feed := Feed("ten", ADDRESS)))
    list(islice(iterator, 2))
    return feed.state_dict()


@register(1, **DISPATCH)
def resume_between_epochs(**options):
    rows = collect_rows(prepare_loader(feed := Feed("rows", ADDRESS), **options))
    (resumed := Feed("rows", ADDRESS)).load_state_dict(feed.state_dict())
    loader = prepare_loader(resumed, **options)
    return rows + collect_rows(loader) + collect_rows(loader)


@register(None)
def resume_stateful_loader():
    first, second = (prepare_loader(Feed("rows", ADDRESS, **UNSHARDED), use_stateful_dataloader=True) for _ in range(2))
    rows = collect_rows(first) + collect_rows(islice(first, 3))
    second.load_state_dict(first.state_dict())
    return rows + collect_rows(second) + collect_rows(second)


@register(None, **DISPATCH, restarted={"restarts": True})
def loop_after_break(restarts=False, **options):
    loader = prepare_loader(feed := Feed("rows", ADDRESS, **UNSHARDED), **options)
    next(iter(loader))
    if restarts:
        feed.set_epoch(feed.epoch)
    return collect_rows(loader) + collect_rows(loader)


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.rows = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, value):
        self.rows += value.tolist()
        return {"loss": self.weight.sum()}


def train(feed, run="scratch", resume_step=None, on_step_end=None, **options):
    """A step has 8 rows, unless `options` change that."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Callback(TrainerCallback):
        def on_step_end(self, *_, **__):
            on_step_end and on_step_end()

    defaults = {"per_device_train_batch_size": 8 // WORLD_SIZE, "num_train_epochs": 2, "save_steps": 2}
    defaults |= {"ddp_backend": "gloo"} if WORLD_SIZE > 1 else {}
    output_directory = OUTPUT_DIRECTORY / ("scratch" if resume_step else run)
    arguments = TrainingArguments(output_directory, use_cpu=True, disable_tqdm=True, **defaults | options)
    trainer = Trainer(model := Recorder(), arguments, train_dataset=feed, callbacks=[Callback()])
    trainer.train(resume_step and str(OUTPUT_DIRECTORY / run / f"checkpoint-{resume_step}"))
    return model.rows


@register(2, dispatched={}, sharded={"accelerator_config": {"dispatch_batches": False}})
def train_sharded_feed(**options):
    return train(Feed("rows", ADDRESS), **options)


@register(None)
def train_unsharded_feed():
    return train(Feed("rows", ADDRESS, **UNSHARDED), "sized")


@register(None, plain={}, accumulating={"gradient_accumulation_steps": 2})
def save_in_callback(**options):
    return train(feed := Feed("rows", ADDRESS, **UNSHARDED), on_step_end=feed.state_dict, **options)


@register(
    None,
    within_epoch={"resume_step": 8},
    between_epochs={"resume_step": 6, "ignore_data_skip": True},
    without_skip={"resume_step": 8, "ignore_data_skip": True},
    other_batch_size={"resume_step": 4, "gradient_accumulation_steps": 2},
)
def resume_trainer(**options):
    return train(Feed("rows", ADDRESS, **UNSHARDED), "sized", **options)


@register(None, with_skip={}, without_skip={"ignore_data_skip": True})
def resume_trainer_and_feed(**options):
    feed, other = (Feed("rows", ADDRESS, **UNSHARDED) for _ in range(2))
    other.set_epoch(1)
    list(islice(other, 16))
    feed.load_state_dict(other.state_dict())
    return train(feed, "sized", 8, **options)


@register(1, first_run={}, first_epoch={"resume_step": 4}, later_epoch={"resume_step": 8})
def train_without_length(**options):
    return train(Feed("unsized", ADDRESS), "unsized", max_steps=12, **options)


def main():
    PartialState(cpu=True)
    results = {}
    for name, run_scenario in SCENARIOS.items():
        try:
            results[name] = run_scenario()
        except fl.FeedlineError as error:
            results[name] = str(error)
        PartialState().wait_for_everyone()
    (OUTPUT_DIRECTORY / f"{PartialState().process_index}.json").write_text(json.dumps(results))
    PartialState().destroy_process_group()


if __name__ == "__main__":
    main()
