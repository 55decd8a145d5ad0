"""`Feed` under Lightning."""

import importlib.util
import warnings
from itertools import islice

import pytest

import feedline as fl
from support.servers import require
from support.trainers.feeds import HAS_TORCH, WORKER_OPTIONS, get_values
from support.values import get_column

if HAS_TORCH:
    import torch
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    from feedline.torch import Feed

pytestmark = pytest.mark.usefixtures("require_torch")


def fit_with_lightning(
    train_loader, directory, checkpoint=None, validation_loader=None, save_steps=None, save_point=None, **options
):
    """Returns each batch with its epoch or stage. Checkpoints are saved every `save_steps` steps, or each epoch.

    `save_point` is a hook's name and a batch count, at which the checkpoint "point.ckpt" is saved too.
    """
    require("Lightning", importlib.util.find_spec("lightning"))
    import lightning

    class Recorder(lightning.LightningModule):
        def training_step(self, batch):
            received.append((self.current_epoch, batch["value"].tolist()))
            self.save_if_due("training_step")
            return self.weight.sum()

        def on_train_batch_end(self, *_):
            self.save_if_due("on_train_batch_end")

        def save_if_due(self, hook_name):
            if save_point == (hook_name, len(received)):
                self.trainer.save_checkpoint(directory / "point.ckpt")

        def validation_step(self, batch):
            received.append(("sanity" if self.trainer.sanity_checking else "validation", batch["value"].tolist()))

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], lr=0)

    received, model = [], Recorder()
    model.weight = torch.nn.Parameter(torch.zeros(1))
    checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
        directory, "{step}", save_top_k=-1, every_n_train_steps=save_steps
    )
    quiet_options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(accelerator="cpu", callbacks=[checkpoint_callback], **quiet_options, **options)
        trainer.fit(model, train_loader, validation_loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(directory / "final.ckpt")
    return received


@pytest.mark.parametrize(("save_steps", "step"), [(None, 10), (5, 15), (5, 20)])
def test_lightning_resumes_within_and_between_epochs(create_feed, epochs, tmp_path, save_steps, step):
    expected = [(epoch, batch) for epoch in range(3) for batch in epochs[epoch]]
    assert fit_with_lightning(create_feed(), tmp_path, save_steps=save_steps, max_epochs=3) == expected
    resumed = fit_with_lightning(create_feed(), tmp_path / "again", tmp_path / f"step={step}.ckpt", max_epochs=3)
    assert resumed == expected[step:]


@pytest.mark.parametrize("has_length", [True, False])
@pytest.mark.parametrize(
    ("hook_name", "batch_count", "trained_batch_count"),
    [("on_train_batch_end", 5, 3), ("on_train_batch_end", 6, 6), ("training_step", 6, 3), ("training_step", 8, 6)],
)
def test_lightning_resumes_after_last_optimizer_step(
    client, tmp_path, has_length, hook_name, batch_count, trained_batch_count
):
    def fit(directory, **options):
        return fit_with_lightning(
            Feed("ds", client.address), directory, max_epochs=2, accumulate_grad_batches=3, **options
        )

    rows = fl.range(32).shuffle()
    client.create("ds", (rows if has_length else rows.unique()).batch(4))
    expected = fit(tmp_path, save_point=(hook_name, batch_count))
    assert len(expected) == 16
    assert fit(tmp_path / "again", checkpoint=tmp_path / "point.ckpt") == expected[trained_batch_count:]
    assert torch.load(tmp_path / "again/final.ckpt")["global_step"] == 6


@pytest.mark.parametrize("workers", [None, *WORKER_OPTIONS[:3], WORKER_OPTIONS[4]], ids=str)
def test_lightning_validates_on_every_row_after_its_sanity_check(create_feed, epochs, tmp_path, workers):
    loader = create_feed() if workers is None else DataLoader(create_feed(), batch_size=None, **workers)
    received = fit_with_lightning(create_feed(), tmp_path, validation_loader=loader, max_epochs=1)
    assert [batch for stage, batch in received if stage == "validation"] == epochs[0]


@pytest.mark.parametrize("workers", WORKER_OPTIONS[:2], ids=str)
def test_lightning_resumes_only_a_loader_whose_position_it_saves(create_feed, epochs, tmp_path, workers):
    def run_loader(loader_class, checkpoint=None):
        loader = loader_class(create_feed(), batch_size=None, **workers)
        return fit_with_lightning(loader, tmp_path / loader_class.__name__, checkpoint, save_steps=15, max_epochs=2)

    run_loader(DataLoader)
    with pytest.raises(fl.FailedPreconditionError, match="has not restored this Feed"):
        run_loader(DataLoader, tmp_path / "DataLoader" / "step=15.ckpt")
    run_loader(StatefulDataLoader)
    resumed = run_loader(StatefulDataLoader, tmp_path / "StatefulDataLoader" / "step=15.ckpt")
    assert [batch for _, batch in resumed] == epochs[1][5:]


@pytest.mark.parametrize(
    ("options", "checkpoint_name", "batch_index", "batch_count"),
    [
        ({"max_steps": 12, "save_steps": 5}, "step=5", 5, 12),
        ({"max_steps": 6, "save_steps": 2, "accumulate_grad_batches": 3}, "step=4", 12, 18),
        ({"max_epochs": 3, "limit_train_batches": 4}, "step=4", 4, 12),
        ({"max_epochs": 3, "limit_train_batches": 4, "save_steps": 3}, "step=6", 6, 12),
    ],
    ids=["steps", "accumulation", "between epochs", "within an epoch"],
)
def test_lightning_resumes_endless_stream(client, tmp_path, options, checkpoint_name, batch_index, batch_count):
    def fit(feed, directory, checkpoint=None):
        return [batch for _, batch in fit_with_lightning(feed, directory, checkpoint, **options)]

    client.create("ds", fl.range(40).shuffle().repeat().batch(4))
    expected = get_column(islice(client.stream("ds"), batch_count + 1))
    assert fit(feed := Feed("ds", client.address), tmp_path) == expected[:-1]
    resumed = fit(Feed("ds", client.address), tmp_path / "again", tmp_path / f"{checkpoint_name}.ckpt")
    assert resumed == expected[batch_index:-1]
    # Lightning discards the batch that it has prefetched when it stops.
    [final_state] = torch.load(tmp_path / "final.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert final_state["row"] == 4 * batch_count
    assert get_values(islice(feed, 1)) == expected[-1:]


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize(("save_steps", "steps"), [(None, [4, 8]), (1, [2, 3, 4, 5])])
def test_lightning_resumes_dataset_of_unknown_length(client, tmp_path, save_steps, steps, validates):
    def fit(directory, checkpoint=None):
        feeds = Feed("ds", client.address), Feed("ds", client.address) if validates else None
        received = fit_with_lightning(feeds[0], directory, checkpoint, feeds[1], save_steps, max_epochs=3)
        return [(stage, batch) for stage, batch in received if isinstance(stage, int)]

    client.create("ds", fl.range(16).shuffle().unique().batch(4))
    expected = [(epoch, batch) for epoch in range(3) for batch in get_column(client.stream("ds", epoch=epoch))]
    assert fit(tmp_path) == expected
    for step in steps:
        assert fit(tmp_path / f"from-{step}", tmp_path / f"step={step}.ckpt") == expected[step:]


@pytest.mark.parametrize("workers", WORKER_OPTIONS[:2], ids=str)
def test_loader_state_is_rejected_if_lightning_reads_ahead(client, tmp_path, workers):
    client.create("ds", fl.range(40).unique().batch(4))
    loader = StatefulDataLoader(Feed("ds", client.address), batch_size=None, **workers)
    with pytest.raises(fl.FailedPreconditionError, match="Give Lightning the Feed itself"):
        fit_with_lightning(loader, tmp_path, save_steps=2, max_epochs=1)
