"""The adapter for transformers' Trainer and its subclasses."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from feedline._wire.info import INFINITE
from feedline._wire.state import State
from feedline.errors import InvalidArgumentError
from feedline.hf.checkpoints import find_last_checkpoint, write_state
from feedline.hf.evaluation import Evaluation, replace_attribute
from feedline.hf.loaders import FeedLoader, ReadOnlyLoader, TrainingLoader
from feedline.hf.model_inputs import InputConverter, PaddingInputs
from feedline.hf.prepared_feed import assign_rank
from feedline.hf.training_run import TrainingRun
from feedline.torch import Feed


class TrainerMixin(transformers.Trainer):  # type: ignore[misc]
    """Lets a subclass of `transformers.Trainer` take a `Feed` wherever it takes a dataset.

    List it first: `class MyTrainer(TrainerMixin, SFTTrainer)`. Each element of a Feed is one batch for the model. Each
    checkpoint contains the Feed's state, so `resume_from_checkpoint` replays nothing and works on any world size.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The base constructors get placeholders: TRL's accept only Hugging Face datasets, and read from them.
        self._feeds_by_placeholder: dict[int, Feed] = {}
        self._feed_run: TrainingRun | None = None
        #: The training Feed's state before the last call of `train`; and after it, its state and `is_explicit`.
        self._last_run_positions: tuple[State, tuple[State, bool]] | None = None
        hide_feeds = functools.partial(_map_datasets, self._create_placeholder)
        super().__init__(*map(hide_feeds, args), **{name: hide_feeds(value) for name, value in kwargs.items()})
        self.train_dataset: Any = _map_datasets(self._restore_feed, self.train_dataset)
        self.eval_dataset: Any = _map_datasets(self._restore_feed, self.eval_dataset)
        self._feeds_by_placeholder.clear()
        keeps_unused_columns, is_data_parallel = not self.args.remove_unused_columns, self.args.n_gpu > 1
        self._converter = InputConverter(self.model, self.label_names, keeps_unused_columns, is_data_parallel)
        self._check_collator(args[2] if len(args) > 2 else kwargs.get("data_collator"))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, skip_steps: int = 0, **kwargs: Any) -> Any:
        """As `transformers.Trainer.train`.

        Args:
            skip_steps: The number of optimizer steps whose batches are omitted, from the checkpoint's position on.
        """
        if skip_steps and (resume_from_checkpoint is True or not isinstance(self.train_dataset, Feed)):
            raise InvalidArgumentError(
                "skip_steps requires a Feed and the path of a checkpoint; "
                "with resume_from_checkpoint=True, each restart would skip again"
            )
        if resume_from_checkpoint is True:  # If there is none, the base class raises.
            directory = self.args.output_dir
            resume_from_checkpoint = find_last_checkpoint(directory) or get_last_checkpoint(directory) or True
        if not isinstance(feed := self.train_dataset, Feed) or resume_from_checkpoint is True:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        self._assign_rank(feed)
        initial_state, position, last_run = feed.state_dict(), feed._position, self._last_run_positions
        if last_run is not None and (initial_state, position.is_explicit) == last_run[1]:
            initial_state = last_run[0]  # Each run of a hyperparameter search reads the same rows.
        loader = TrainingLoader(feed, self._converter, lambda: self.state.global_step)
        checkpoint = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        self._feed_run = run = TrainingRun(loader, self.args, checkpoint, initial_state, skip_steps)
        # A subclass's compute_loss need not call this class, so the instance's method is wrapped.
        compute_loss = functools.partial(_compute_masked_loss, self.compute_loss)
        try:
            with run.track_trained_batches(), replace_attribute(self, "compute_loss", compute_loss):
                return super().train(checkpoint and os.fspath(checkpoint), *args, **kwargs)
        finally:
            self._feed_run, self._last_run_positions = None, (initial_state, (feed.state_dict(), position.is_explicit))

    def get_train_dataloader(self) -> Any:
        if self._feed_run is not None:
            return self._feed_run.loader
        if not isinstance(feed := self.train_dataset, Feed):
            return super().get_train_dataloader()
        self._assign_rank(feed)  # Inspecting a batch before training must not consume it.
        return ReadOnlyLoader(feed, self._converter, feed._tail, feed.state_dict(), self.accelerator)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._feed_run else super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if isinstance(feed := self.eval_dataset if dataset is None else dataset, Feed):
            return self._create_evaluation_loader(feed)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Feed):
            return self._create_evaluation_loader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        loop = functools.partial(
            super().evaluation_loop, dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs
        )
        if isinstance(dataloader, ReadOnlyLoader):
            return Evaluation(self, dataloader).run_loop(loop, f"{metric_key_prefix}_loss")
        return loop()

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, FeedLoader):
            return dataloader.feed.info.row_count or len(dataloader) * dataloader.global_batch_size
        return super().num_examples(dataloader)

    def get_total_train_batch_size(self, args: Any) -> Any:
        if self._feed_run is None:
            return super().get_total_train_batch_size(args)
        return self._feed_run.loader.global_batch_size * args.gradient_accumulation_steps

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epoch_count, steps_per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if self._feed_run is not None:
            epoch_count, max_steps = self._feed_run.adjust_duration(epoch_count, max_steps, steps_per_epoch)
        return epoch_count, steps_per_epoch, *others, max_steps

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, epoch_count: int, *args: Any) -> Any:
        start = super()._init_training_state(max_steps, steps_per_epoch, epoch_count, *args)
        return self._feed_run.get_loop_start(epoch_count, max_steps, steps_per_epoch) if self._feed_run else start

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        feed = self.train_dataset if isinstance(self.train_dataset, Feed) else None
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if feed is not None and self.args.should_save:  # It is written first, so every complete checkpoint has it.
            write_state(Path(self._get_output_dir(trial), name), feed.state_dict())
        super()._save_checkpoint(model, trial)
        if feed is not None and feed._reader.consumer is not None and self.is_world_process_zero():
            feed.commit(label=name)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL tokenizes and packs here. For a Feed, the server does."""
        if isinstance(dataset, Feed) or id(dataset) in self._feeds_by_placeholder:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _create_placeholder(self, value: Any) -> Any:
        if not isinstance(value, Feed):
            return value
        placeholder: Any = [{"input_ids": [0], "labels": [0]}]
        if hasattr(super(), "_prepare_dataset"):
            import datasets  # TRL requires it, and transformers does not.

            placeholder = datasets.Dataset.from_list(placeholder)
        self._feeds_by_placeholder[id(placeholder)] = value
        return placeholder

    def _restore_feed(self, value: Any) -> Any:
        return self._feeds_by_placeholder.get(id(value), value)

    def _check_collator(self, data_collator: Any) -> None:
        evaluated = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        datasets = [dataset for dataset in (self.train_dataset, *evaluated) if dataset is not None]
        if data_collator is not None and datasets and all(isinstance(dataset, Feed) for dataset in datasets):
            raise InvalidArgumentError(
                "data_collator would never be called, because the elements of a Feed are batches already; "
                "remove it, and pad or pack in the pipeline"
            )

    def _assign_rank(self, feed: Feed) -> None:
        if self.get_sp_size() > 1:
            raise InvalidArgumentError(
                "DeepSpeed's sequence parallelism regroups batches, so the Feed's position would be unknown; "
                "use context parallelism"
            )
        assign_rank(feed, self.accelerator, self.get_tp_size() * self.get_cp_size())

    def _create_evaluation_loader(self, feed: Feed) -> ReadOnlyLoader:
        if feed.info.cardinality is INFINITE:
            raise InvalidArgumentError(
                f"{feed.info.name!r} is endless, so its evaluation would not end; remove repeat(), or add take(count)"
            )
        self._assign_rank(feed)
        start = feed._reader.build_epoch_start_state(feed.epoch)
        return ReadOnlyLoader(feed, self._converter, "pad", start, self.accelerator)


class Trainer(TrainerMixin):
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may be Feeds."""


def _compute_masked_loss(compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the result of `compute_loss`, or a loss with zero gradients if `inputs` has only padding rows."""
    result = compute_loss(model, inputs, *args, **kwargs)
    return result.nan_to_num() * 0 if isinstance(inputs, PaddingInputs) and torch.is_tensor(result) else result


def _map_datasets(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to a dataset, or to each dataset of a plain dict."""
    if type(value) is dict:
        return {name: function(dataset) for name, dataset in value.items()}
    return function(value)
