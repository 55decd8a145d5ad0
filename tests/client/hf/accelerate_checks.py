"""`feedline.hf.prepare`, and torch.distributed.checkpoint on the same ranks."""

from itertools import islice

import pytest
import torch.distributed.checkpoint as checkpoint
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from rank_support import ADDRESS, CLIENT, create_dataset, create_directory, merge_ranks, read_rows
from torch.utils.data import DataLoader

import feedline as fl
import feedline.hf
from feedline.torch import Feed

ROWS = fl.range(20).shuffle().batch(1)


def prepare_loader(name, accumulation_steps=1, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation_steps)
    return accelerator, feedline.hf.prepare(accelerator, Feed(name, ADDRESS, **{"global_batch_size": 4} | options))


def train(accelerator, batches):
    """Returns the rows, and for each batch whether it ends an optimizer step."""
    values, ends_step = [], []
    for batch in batches:
        with accelerator.accumulate():
            values.append(batch["value"].tolist())
            ends_step.append(accelerator.sync_gradients)
    return merge_ranks(values), ends_step


def test_each_pass_reads_one_epoch_and_ends_with_optimizer_step():
    accelerator, loader = prepare_loader(name := create_dataset(ROWS), 2)
    rows = read_rows(name, 2)
    for epoch in range(2):
        assert (loader.epoch, len(loader)) == (epoch, 5)
        assert train(accelerator, loader) == (rows[20 * epoch :][:20], [False, True, False, True, True])
    assert not accelerator.gradient_state.in_dataloader


@pytest.mark.parametrize(("batch_count", "trained_row_count"), [(1, 0), (2, 8), (3, 8), (5, 20)])
def test_load_state_continues_after_last_optimizer_step(batch_count, trained_row_count):
    (accelerator, loader), directory = prepare_loader(name := create_dataset(ROWS), 2), create_directory()
    train(accelerator, loader)
    train(accelerator, islice(loader, batch_count))
    accelerator.save_state(directory)
    accelerator.wait_for_everyone()

    accelerator, loader = prepare_loader(name, 2)
    accelerator.load_state(directory)
    rows, ends_step = train(accelerator, loader)
    assert rows == read_rows(name, 2)[20 + trained_row_count :]
    assert ends_step == [False, True, False, True, True][trained_row_count // 4 :]


def test_state_excludes_batches_accumulated_across_end_of_epoch():
    plugin = GradientAccumulationPlugin(num_steps=3, sync_with_dataloader=False)
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
    loader = feedline.hf.prepare(accelerator, Feed(create_dataset(ROWS), ADDRESS, global_batch_size=4))
    assert train(accelerator, loader)[1] == [False, False, True, False, False]
    assert (loader.state_dict()["epoch"], loader.state_dict()["row"]) == (0, 12)


@pytest.mark.parametrize("row_count", [1, 7, 8])
def test_gather_for_metrics_drops_padding_rows(row_count):
    accelerator, loader = prepare_loader(create_dataset(fl.range(row_count).batch(1)), tail="pad")
    rows = [row for batch in loader for row in accelerator.gather_for_metrics(batch["value"]).tolist()]
    assert rows == [*range(row_count)]


def test_every_rank_may_call_commit():
    accelerator, loader = prepare_loader(name := create_dataset(ROWS), 2, consumer="job")
    train(accelerator, islice(loader, 3))
    loader.commit("step-1")
    accelerator.wait_for_everyone()
    assert [(commit.label, commit.row) for commit in CLIENT.snapshots(name)] == [("step-1", 8)]
    assert train(*prepare_loader(name, consumer="job"))[0] == read_rows(name)[8:]


def test_data_loader_is_rejected():
    with pytest.raises(fl.InvalidArgumentError, match="feed is a DataLoader"):
        feedline.hf.prepare(Accelerator(cpu=True), DataLoader([1]))


def test_distributed_checkpoint_restores_every_rank():
    name, directory = create_dataset(fl.range(20).shuffle().filter("value >= 0").batch(1)), create_directory()
    first, second = (Feed(name, ADDRESS, global_batch_size=4, tail="drop") for _ in range(2))
    list(islice(first, 2))
    checkpoint.save({"data": first}, checkpoint_id=directory)
    checkpoint.load({"data": second}, checkpoint_id=directory)
    assert merge_ranks([batch["value"].tolist() for batch in second]) == read_rows(name)[8:]
