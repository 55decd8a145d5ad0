"""Evaluation with `feedline.hf.Trainer` counts each row once."""

import numpy as np
import pytest
import torch
from rank_support import create_arguments, create_feed

import feedline as fl
import feedline.hf


class Doubler(torch.nn.Module):
    """The loss of a row is its value."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, value, labels):
        return {"loss": value.float().mean() + 0 * self.weight.sum(), "logits": 2 * value}


def build_rows(row_count):
    return fl.range(row_count).map({"label": "value + 100", "unused": "value"})


@pytest.mark.parametrize(
    ("ds", "feed_options", "row_count"),
    [
        (build_rows(1).batch(4), {}, 1),
        (build_rows(12).batch(4), {}, 12),
        (build_rows(17).batch(4), {"tail": "drop"}, 17),
        (build_rows(17).filter("value >= 0").batch(1), {"global_batch_size": 6}, 17),
    ],
    ids=["one row", "whole batches", "partial batch", "unknown length"],
)
def test_predict_returns_each_row_once_in_order(ds, feed_options, row_count):
    def compute_metrics(prediction):
        return {"count": len(prediction.predictions), "loss_count": len(prediction.losses)}

    arguments, feed = create_arguments(include_for_metrics=["loss"]), create_feed(ds, **feed_options)
    trainer = feedline.hf.Trainer(Doubler(), arguments, compute_metrics=compute_metrics)
    for _ in range(2):
        predictions, labels, metrics = trainer.predict(feed)
        assert (predictions.tolist(), labels.tolist()) == (
            [*range(0, 2 * row_count, 2)],
            [*range(100, 100 + row_count)],
        )
        assert (metrics["test_count"], metrics["test_loss_count"]) == (row_count, row_count)
        assert metrics["test_loss"] == pytest.approx(np.mean(range(row_count)))


def test_each_evaluation_during_training_covers_every_dataset():
    feeds = {"short": create_feed(build_rows(5).batch(2)), "long": create_feed(build_rows(11).shuffle().batch(2))}
    arguments = create_arguments(max_steps=2, eval_strategy="steps", eval_steps=1)
    feed = create_feed(build_rows(4).repeat().batch(1))
    trainer = feedline.hf.Trainer(Doubler(), arguments, train_dataset=feed, eval_dataset=feeds)
    trainer.train()
    losses = [
        entry[name] for entry in trainer.state.log_history for name in entry if name.endswith(("t_loss", "g_loss"))
    ]
    assert losses == pytest.approx([2, 5, 2, 5])
    assert trainer.args.average_tokens_across_devices


def test_batch_metrics_are_completed_in_last_step():
    def compute_metrics(prediction, compute_result):
        labels.extend(prediction.label_ids.tolist())
        return {"label_sum": sum(labels)} if compute_result else {}

    labels, feed = [], create_feed(build_rows(7).batch(2))
    arguments = create_arguments(batch_eval_metrics=True)
    trainer = feedline.hf.Trainer(Doubler(), arguments, eval_dataset=feed, compute_metrics=compute_metrics)
    assert trainer.evaluate()["eval_label_sum"] == sum(range(100, 107))


def test_endless_dataset_is_rejected():
    trainer = feedline.hf.Trainer(Doubler(), create_arguments())
    with pytest.raises(fl.InvalidArgumentError, match="is endless"):
        trainer.evaluate(create_feed(build_rows(4).repeat().batch(1)))
