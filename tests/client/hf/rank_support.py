"""Helpers of the tests that run on each rank. Every rank calls them in the same order."""

import itertools
import os
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainingArguments

import feedline as fl
from feedline.torch import Feed

ADDRESS, DATA_ROOT = os.environ["SERVER_ADDRESS"], Path(os.environ["DATA_ROOT"])
WORLD_SIZE, RANK = PartialState(cpu=True).num_processes, PartialState().process_index
CLIENT = fl.Client(ADDRESS)
_indices = itertools.count()


def create_dataset(ds, name=None):
    name = name or f"dataset-{next(_indices)}"
    PartialState().wait_for_everyone()
    CLIENT.create(name, ds, replace=True)
    return name


def create_feed(ds, **options):
    return Feed(create_dataset(ds), ADDRESS, **options)


def create_directory():
    """Returns a new path that all ranks share."""
    return Path(os.environ["SHARED_DIRECTORY"], f"directory-{next(_indices)}")


def create_arguments(arguments_class=TrainingArguments, **options):
    defaults = {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    return arguments_class(str(create_directory()), **defaults | options)


def read_rows(name, epoch_count=1, limit=None):
    """Returns the column `value` in the global order."""
    batches = itertools.chain.from_iterable(CLIENT.stream(name, epoch=epoch) for epoch in range(epoch_count))
    return [*itertools.islice((row for batch in batches for row in batch["value"].tolist()), limit)]


def merge_ranks(batches):
    """Returns the rows of all ranks' batches in the global order."""
    return [row for step in zip(*gather_object([batches]), strict=True) for batch in step for row in batch]
