"""Training with `feedline.hf.Trainer`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from rank_support import (
    ADDRESS,
    CLIENT,
    WORLD_SIZE,
    create_arguments,
    create_dataset,
    create_feed,
    merge_ranks,
    read_rows,
)

import feedline as fl
import feedline.hf
from feedline.torch import Feed

ROWS = fl.range(20).shuffle()
#: With 4 rows in a batch and 2 batches in a step, an epoch has 3 steps, and its last step has one batch.
SIZED, UNSIZED, ENDLESS = (ds.batch(1) for ds in (ROWS, ROWS.filter("value >= 0"), ROWS.repeat()))


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.batches, self.random_values = torch.nn.Parameter(torch.zeros(1)), [], []

    def forward(self, value):
        self.batches.append(value.tolist())
        self.random_values.append(torch.rand(1).item())
        return {"loss": (self.weight * value).sum()}


class CustomLossTrainer(feedline.hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs)["loss"]


def create_trainer(name, feed_options=None, callbacks=None, trainer_class=feedline.hf.Trainer, **options):
    feed = Feed(name, ADDRESS, **{"global_batch_size": 4, "tail": "drop"} | (feed_options or {}))
    arguments = create_arguments(**{"gradient_accumulation_steps": 2, "num_train_epochs": 2} | options)
    return trainer_class(Recorder(), arguments, train_dataset=feed, callbacks=callbacks)


def train(trainer, *args, **kwargs):
    """Returns the rows that it has trained on."""
    trainer.model.batches.clear()
    trainer.train(*args, **kwargs)
    trainer.accelerator.wait_for_everyone()
    return merge_ranks(trainer.model.batches)


def get_checkpoint(trainer, step):
    return Path(trainer.args.output_dir, f"checkpoint-{step}")


def create_checkpoint(name, step, feed_options=None, **options):
    trainer = create_trainer(name, feed_options, save_strategy="steps", save_steps=step, **options)
    train(trainer)
    return get_checkpoint(trainer, step)


@pytest.mark.parametrize(
    ("ds", "options", "step_rows"),
    [
        (SIZED, {}, [8, 16, 20, 28, 36, 40]),
        (SIZED, {"max_steps": 5}, [8, 16, 20, 28, 36]),
        (UNSIZED, {"max_steps": 5}, [8, 16, 20, 28, 36]),
        (ENDLESS, {"max_steps": 5}, [8, 16, 24, 32, 40]),
    ],
    ids=["epochs", "steps", "unsized", "endless"],
)
def test_resume_continues_rows_and_random_numbers(ds, options, step_rows):
    first = create_trainer(name := create_dataset(ds), save_strategy="steps", save_steps=1, **options)
    rows = read_rows(name, 2, step_rows[-1])
    assert train(first) == rows
    for step in (2, 3, 4, len(step_rows)):
        resumed, row = create_trainer(name, **options), step_rows[step - 1]
        assert train(resumed, get_checkpoint(first, step)) == rows[row:]
        assert resumed.model.random_values == first.model.random_values[row // 4 :]
        assert (resumed.state.global_step, resumed.model.weight) == (len(step_rows), first.model.weight)


@pytest.mark.parametrize("global_batch_size", [2, 10])
@pytest.mark.parametrize("options", [{}, {"ignore_data_skip": True}], ids=str)
def test_resume_with_other_batch_size_completes_every_epoch(global_batch_size, options):
    checkpoint = create_checkpoint(name := create_dataset(SIZED), 2)
    trainer = create_trainer(name, {"global_batch_size": global_batch_size, "tail": "pad"}, **options)
    rows, expected = train(trainer, checkpoint), read_rows(name, 2)[16:]
    # A rank without rows runs the model on padding.
    assert rows[:4] + rows[-20:] == expected
    assert trainer.state.global_step == trainer.state.max_steps


def test_skip_steps_omits_batches_and_still_reaches_max_steps():
    checkpoint = create_checkpoint(name := create_dataset(SIZED), 1, max_steps=3)
    trainer = create_trainer(name, max_steps=3)
    assert train(trainer, checkpoint, skip_steps=1) == read_rows(name, 2)[16:28]
    with pytest.raises(fl.InvalidArgumentError, match="each restart would skip again"):
        trainer.train(True, skip_steps=1)


def test_checkpoint_of_earlier_version_is_migrated_on_request():
    sources = {"low": fl.range(1000).repeat(), "high": fl.range(1000, 2000).repeat()}
    name = create_dataset(fl.mix(sources, {"low": 1, "high": 1}).batch(1))
    checkpoint, earlier_rows = create_checkpoint(name, 2, max_steps=2), read_rows(name, limit=16)
    create_dataset(fl.mix(sources, {"low": 1, "high": 3}).batch(1), name)
    with pytest.raises(fl.FailedPreconditionError, match="version"):
        create_trainer(name, max_steps=6).train(checkpoint)
    rows = earlier_rows + train(create_trainer(name, {"migrate": True}, max_steps=6), checkpoint)
    low_rows, high_rows = [row for row in rows if row < 1000], [row for row in rows if row >= 1000]
    assert low_rows + high_rows == [*range(len(low_rows)), *range(1000, 1048 - len(low_rows))]


def test_each_checkpoint_is_committed_for_consumer():
    checkpoint = create_checkpoint(name := create_dataset(ENDLESS), 2, {"consumer": "job"}, max_steps=4)
    assert [(commit.label, commit.row) for commit in CLIENT.snapshots(name)] == [
        ("checkpoint-2", 16),
        ("checkpoint-4", 32),
    ]
    trainer = create_trainer(name, {"consumer": "job"}, max_steps=3)
    with pytest.raises(fl.FailedPreconditionError, match="Trainer starts at step 0"):
        trainer.train()
    assert train(trainer, checkpoint) == read_rows(name, limit=24)[16:]


def test_state_excludes_batches_of_unfinished_step():
    class Callback(transformers.TrainerCallback):
        def record_row(self, *_, **__):
            rows.append(trainer.train_dataset.state_dict()["row"])
            if len(rows) == 5:
                raise KeyboardInterrupt

        on_substep_end = on_pre_optimizer_step = on_step_end = record_row

    rows, trainer = [], create_trainer(create_dataset(ENDLESS), callbacks=[Callback()], max_steps=4)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert rows == [0, 0, 8, 8, 8]
    assert trainer.train_dataset.state_dict()["row"] == 8


def test_inspecting_batch_or_training_again_starts_at_first_row():
    trainer = create_trainer(name := create_dataset(ENDLESS), max_steps=2)
    rows = read_rows(name, limit=16)
    assert merge_ranks([next(iter(trainer.get_train_dataloader()))["value"].tolist()]) == rows[:4]
    assert train(trainer) == train(trainer) == rows


@pytest.mark.parametrize("trainer_class", [feedline.hf.Trainer, CustomLossTrainer])
def test_padding_rows_add_no_gradient(trainer_class):
    options = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    name = create_dataset(fl.range(1, 6).batch(1))
    trainer = create_trainer(
        name, {"tail": "pad"}, None, trainer_class, gradient_accumulation_steps=1, num_train_epochs=1, **options
    )
    train(trainer)
    assert trainer.model.weight.item() == -15 / WORLD_SIZE


def test_checkpoint_needs_valid_state_or_explicit_position():
    checkpoint = create_checkpoint(name := create_dataset(ENDLESS), 1, max_steps=1)
    state = json.loads((path := checkpoint / "feedline_state.json").read_text())
    assert next(CLIENT.stream(name, state=state))["value"].tolist() == read_rows(name, limit=9)[8:]
    trainer = create_trainer(name, max_steps=2, ignore_data_skip=True)
    path.write_text(json.dumps(state)[:-20])
    trainer.accelerator.wait_for_everyone()
    with pytest.raises(fl.DataLossError, match=r"feedline_state\.json is corrupt"):
        trainer.train(checkpoint)
    trainer.accelerator.wait_for_everyone()
    path.unlink(missing_ok=True)
    with pytest.raises(fl.FailedPreconditionError, match="ignore_data_skip=True"):
        trainer.train(checkpoint)
    trainer.train_dataset.load_state_dict(state)
    assert train(trainer, checkpoint) == read_rows(name, limit=16)[8:]


@pytest.mark.parametrize(
    ("ds", "feed_options", "options", "message"),
    [
        (ROWS, {}, {}, "end the pipeline with batch"),
        (ROWS.batch(2), {}, {"per_device_train_batch_size": 3}, "batches of 2"),
        (ROWS.batch(2), {}, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (ROWS.batch(2), {"rank": 0, "world_size": 5}, {}, "without rank= and world_size="),
        (ROWS.rename({"value": "other"}).batch(2), {}, {}, "takes none of the columns"),
        *[(ROWS.batch(2), {"tail": "uneven"}, {}, "choose 'drop' or 'pad'")] * (WORLD_SIZE > 1),
    ],
)
def test_setting_that_cannot_apply_is_rejected(ds, feed_options, options, message):
    trainer = feedline.hf.Trainer(Recorder(), create_arguments(**options), None, create_feed(ds, **feed_options))
    with pytest.raises(fl.InvalidArgumentError, match=message):
        trainer.train()


def test_unused_collator_is_rejected():
    with pytest.raises(fl.InvalidArgumentError, match="data_collator would never be called"):
        feedline.hf.Trainer(Recorder(), create_arguments(), transformers.default_data_collator, create_feed(SIZED))


def test_ordinary_dataset_is_left_to_base_class():
    arguments = create_arguments(num_train_epochs=1, per_device_train_batch_size=2)
    trainer = feedline.hf.Trainer(Recorder(), arguments, train_dataset=[{"value": value} for value in range(8)])
    assert sorted(train(trainer)) == [*range(8)]


def test_same_trainer_resumes_from_its_checkpoint():
    options = {"max_steps": 3, "ignore_data_skip": True, "save_strategy": "steps", "save_steps": 2}
    trainer = create_trainer(create_dataset(ENDLESS), **options)
    assert train(trainer)[16:] == train(trainer, get_checkpoint(trainer, 2))


def test_explicit_position_applies_only_to_next_run():
    options = {"max_steps": 3, "ignore_data_skip": True, "save_strategy": "steps", "save_steps": 2}
    trainer = create_trainer(name := create_dataset(ENDLESS), **options)
    feed, rows = trainer.train_dataset, read_rows(name, limit=48)
    feed.set_epoch(0)
    assert train(trainer) == rows[:24]
    assert train(trainer, get_checkpoint(trainer, 2)) == rows[16:24]
    feed.load_state_dict(feed.state_dict())
    assert train(trainer) == rows[24:]


def test_resume_ignores_interrupted_save():
    trainer = create_trainer(create_dataset(ENDLESS), max_steps=3, save_strategy="steps", save_steps=1)
    assert feedline.hf.find_last_checkpoint(Path(trainer.args.output_dir, "missing")) is None
    rows = train(trainer)
    (get_checkpoint(trainer, 3) / "trainer_state.json").unlink(missing_ok=True)
    (get_checkpoint(trainer, 2) / "trainer_state.json").write_text('{"global_step"')
    trainer.accelerator.wait_for_everyone()
    assert feedline.hf.find_last_checkpoint(trainer.args.output_dir) == str(get_checkpoint(trainer, 1))
    assert train(trainer, True) == rows[8:]


def test_packed_batches_are_rejected_with_data_parallel():
    feed = create_feed(fl.from_arrays({"tokens": np.ones((4, 3), np.int32)}).batch(2, padding_free=True))
    (arguments := create_arguments())._n_gpu = 2
    trainer = feedline.hf.Trainer(Recorder(), arguments, train_dataset=feed)
    with pytest.raises(fl.InvalidArgumentError, match="DataParallel would split"):
        next(iter(trainer.get_train_dataloader()))
