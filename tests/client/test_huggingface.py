"""Under Accelerate and Trainer without `feedline.hf`, on one and two ranks, a Feed gives the right rows or raises."""

import functools
import json

import pytest

import feedline as fl
from support.trainers.ranks import SCRIPT_DIRECTORY, require_trainers, run_ranks
from support.values import get_column

ROWS = fl.range(48).shuffle()
DATASETS = {"rows": ROWS, "batches": ROWS.batch(4), "unsized": ROWS.filter("value >= 0"), "ten": fl.range(10)}


@pytest.fixture(scope="module")
def rows(server):
    """The first three epochs of the dataset "rows"."""
    with server.client() as client:
        for name, dataset in DATASETS.items():
            client.create(name, dataset)
        yield [row for epoch in range(3) for row in get_column(client.stream("rows", epoch=epoch))]
        for name in DATASETS:
            client.delete(name, force=True)


@pytest.fixture(scope="module")
def get_results(server, rows, tmp_path_factory):
    """Each rank's result of a scenario. One launch runs them all, because importing the frameworks is slow."""

    @functools.cache
    def launch_ranks(world_size):
        output_directory = tmp_path_factory.mktemp("ranks")
        result = run_ranks([SCRIPT_DIRECTORY / "stock_scenarios.py", server.address, output_directory], world_size)
        return result, output_directory

    def get_results(world_size, scenario):
        require_trainers()
        result, output_directory = launch_ranks(world_size)
        result.check_success()
        return [json.loads((output_directory / f"{rank}.json").read_text())[scenario] for rank in range(world_size)]

    return get_results


@pytest.mark.parametrize(
    ("world_sizes", "scenario", "message"),
    [
        ([2], "prepare_sharded_feed dispatched", "rank=0, world_size=1"),
        ([2], "prepare_sharded_feed sharded", "rank=0, world_size=1"),
        ([2], "prepare_sharded_feed workers", "rank=0, world_size=1"),
        ([2], "prepare_wrapped_feed local", "rank=0, world_size=1"),
        ([2], "prepare_wrapped_feed spawned", "rank=0, world_size=1"),
        ([2], "train_sharded_feed dispatched", "rank=0, world_size=1"),
        ([2], "train_sharded_feed sharded", "rank=0, world_size=1"),
        ([1, 2], "save_within_epoch dispatched", "Accelerate's loader reads ahead"),
        ([1, 2], "save_within_epoch sharded", "Accelerate's loader reads ahead"),
        ([1, 2], "save_within_epoch workers", "Accelerate's loader reads ahead"),
        ([1], "save_before_partial_batch", "Accelerate's loader reads ahead"),
        ([2], "resume_stateful_loader", "use_stateful_dataloader=True"),
        ([1, 2], "loop_after_break dispatched", "feed.set_epoch(feed.epoch)"),
        ([1, 2], "loop_after_break sharded", "feed.set_epoch(feed.epoch)"),
        ([1, 2], "save_in_callback plain", "Trainer reads ahead"),
        ([1, 2], "save_in_callback accumulating", "Trainer reads ahead"),
        ([1, 2], "resume_trainer without_skip", "ignore_data_skip=False"),
        ([1, 2], "resume_trainer other_batch_size", "the checkpoint is at epoch 0.667"),
        ([1, 2], "resume_trainer_and_feed with_skip", "already at row 16"),
        ([1], "train_without_length later_epoch", "after the first epoch"),
    ],
)
def test_every_rank_rejects_use_that_would_drop_or_repeat_rows(get_results, world_sizes, scenario, message):
    for world_size in world_sizes:
        for result in get_results(world_size, scenario):
            assert isinstance(result, str)
            assert message in result


@pytest.mark.parametrize(
    ("world_sizes", "scenario", "start", "stop"),
    [
        ([1, 2], "prepare_unsharded_feed dispatched", 0, 96),
        ([1, 2], "prepare_unsharded_feed sharded", 0, 96),
        ([1, 2], "prepare_bare_feed", 0, 96),
        ([1, 2], "loop_after_break restarted", 0, 96),
        ([1], "resume_between_epochs dispatched", 0, 144),
        ([1], "resume_between_epochs sharded", 0, 144),
        ([1], "resume_stateful_loader", 0, 144),
        ([1, 2], "train_unsharded_feed", 0, 96),
        ([1, 2], "resume_trainer within_epoch", 64, 96),
        ([1, 2], "resume_trainer between_epochs", 48, 96),
        ([1, 2], "resume_trainer_and_feed without_skip", 64, 96),
        ([1], "train_without_length first_run", 0, 96),
        ([1], "train_without_length first_epoch", 32, 96),
    ],
)
def test_supported_use_gives_every_row_once_in_order(get_results, rows, world_sizes, scenario, start, stop):
    batches = [rows[index : index + 4] for index in range(start, stop, 4)]
    for world_size in world_sizes:
        expected = [[row for batch in batches[rank::world_size] for row in batch] for rank in range(world_size)]
        assert get_results(world_size, scenario) == expected
