"""Makes Trainer's evaluation loop count each row once, for any batch size and world size."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object, recursively_apply

from feedline.hf.loaders import ReadOnlyLoader


class _BatchLoss(NamedTuple):
    """The loop repeats a loss `eval_batch_size` times. This one has an entry for each of the batch's actual rows."""

    value: Any
    row_count: int

    def repeat(self, _: int) -> Any:
        return self.value.repeat(self.row_count)


class Evaluation:
    """One run of `trainer.evaluation_loop` over a loader with tail="pad"."""

    def __init__(self, trainer: Any, loader: ReadOnlyLoader) -> None:
        self._trainer, self._loader, self._accelerator = trainer, loader, trainer.accelerator
        self._predict, self._count_items = trainer.prediction_step, trainer._get_num_items_in_batch
        replica_count = self._accelerator.num_processes // loader.world_size
        #: Under tensor parallelism, only one of the processes that have the same batch contributes its rows.
        self._is_first_replica = self._accelerator.process_index % replica_count == 0
        self._loss_sum = self._weight_sum = 0.0
        self._row_count = 0

    def run_loop(self, evaluation_loop: Callable[[], Any], loss_name: str) -> Any:
        """Returns the loop's EvalLoopOutput. The metric `loss_name` is the mean over all label tokens, or all rows."""
        with (
            replace_attribute(self._trainer, "prediction_step", self._predict_batch),
            replace_attribute(self._trainer, "gather_function", self._gather_rows),
            # With these two, a batch's loss is its own mean, whatever the other ranks have.
            replace_attribute(self._trainer, "_get_num_items_in_batch", self._count_local_items),
            replace_attribute(self._trainer.args, "average_tokens_across_devices", False),
        ):
            output = evaluation_loop()
        rank_totals = gather_object([(self._loss_sum, self._weight_sum, self._row_count)])
        loss_sum, weight_sum, row_count = map(sum, zip(*rank_totals, strict=True))
        if weight_sum:
            output.metrics[loss_name] = loss_sum / weight_sum
        return output._replace(num_samples=row_count)

    def _count_local_items(self, batches: list[Any], device: Any) -> Any:
        item_count = self._count_items(batches, device)  # It is divided by the number of tensor-parallel processes.
        return None if item_count is None else item_count * self._trainer.get_tp_size()

    def _predict_batch(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        row_count, item_count = self._loader.row_count, self._count_local_items([inputs], self._trainer.args.device)
        loss, logits, labels = self._predict(model, inputs, *args, **kwargs)
        self._row_count += row_count * self._is_first_replica
        if loss is None:
            return None, logits, labels
        weight = row_count if item_count is None else float(item_count.sum())
        if row_count and weight:
            self._loss_sum += loss.item() * weight
            self._weight_sum += weight
        return _BatchLoss(loss, max(row_count, 1)), logits, labels

    def _gather_rows(self, tensors: Any) -> Any:
        return recursively_apply(self._gather_tensor_rows, tensors)

    def _gather_tensor_rows(self, tensor: Any) -> Any:
        """Concatenates the ranks' tensors, which may differ in length, except for those that are only padding."""
        accelerator, tensor = self._accelerator, torch.atleast_1d(tensor)
        length = len(tensor) if self._loader.row_count and self._is_first_replica else 0
        lengths = accelerator.gather(torch.tensor([length], device=accelerator.device)).tolist()
        parts = accelerator.gather(accelerator.pad_across_processes(tensor)).tensor_split(len(lengths))
        return torch.cat([part[:part_length] for part, part_length in zip(parts, lengths, strict=True)])


@contextlib.contextmanager
def replace_attribute(owner: Any, name: str, value: Any) -> Generator[None]:
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)
