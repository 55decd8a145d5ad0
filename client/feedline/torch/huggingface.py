"""Rejects the uses of a Feed in which Accelerate or Trainer, without `feedline.hf`, would drop or repeat rows.

Each check depends only on values that are equal on all ranks, so all ranks raise, and none blocks in a collective call.
"""

import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any

from feedline.errors import FailedPreconditionError
from feedline.torch.callers import find_frames, has_length
from feedline.torch.shared_position import PassStart

_ACCELERATE_MODULE = "accelerate.data_loader"
_ITERATION_METHODS = ("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")
_SET_EPOCH_METHODS = ("DataLoaderShard.set_epoch", "DataLoaderDispatcher.set_epoch")


class PreparedLoader:
    """A result of `accelerator.prepare(DataLoader(...))`, which reads one batch ahead, at the start of a pass."""

    def __init__(self, frame: FrameType) -> None:
        loader = frame.f_locals["self"]
        self._loader_reference, self._iteration = weakref.ref(loader), loader.iteration
        is_dispatcher = frame.f_code.co_qualname.startswith("DataLoaderDispatcher")
        self._process_count = (
            loader.state.num_processes if is_dispatcher else getattr(loader.dataset, "num_processes", 1)
        )
        self._is_stateful = loader.use_stateful_dataloader
        #: Whether process 0 reads for others, whose Feeds never advance.
        self.is_dispatching = is_dispatcher and self._process_count > 1
        #: False if the program is only calling its set_epoch.
        self.is_iterating = frame.f_code.co_qualname in _ITERATION_METHODS
        self._belongs_to_trainer = _find_trainer_variables(loader) is not None

    @classmethod
    def find_caller(cls) -> PreparedLoader | None:
        frames = [
            frame
            for frame in find_frames(_ACCELERATE_MODULE)
            if frame.f_code.co_qualname in _ITERATION_METHODS + _SET_EPOCH_METHODS
        ]
        return cls(frames[-1]) if frames else None

    def check_sharding(self, world_size: int) -> None:
        if self._process_count > 1 and world_size > 1:
            raise FailedPreconditionError(
                f"this Feed gives each of {world_size} ranks its own elements, and Accelerate would shard those again "
                f"over {self._process_count} processes, so most rows would never be read. Use feedline.hf.prepare or "
                "feedline.hf.Trainer. Or create the Feed with rank=0, world_size=1, so that only Accelerate shards it"
            )
        if self.is_dispatching and self._is_stateful:
            raise FailedPreconditionError(
                "with use_stateful_dataloader=True, Accelerate's dispatching loader would save a position that is "
                "ahead of training. Use feedline.hf.prepare(accelerator, feed), on a Feed without rank= and world_size="
            )

    def check_position(self, is_reading: bool) -> None:
        """Raises unless the Feed's position is that of training. `is_reading`: whether its pass has not ended."""
        # With use_stateful_dataloader=True, Accelerate takes the state before reading ahead.
        if any(find_frames(_ACCELERATE_MODULE)):
            return
        if self._belongs_to_trainer:
            raise FailedPreconditionError(
                "Trainer reads ahead of the training step, so a state saved now would skip data. Use "
                "feedline.hf.Trainer, which saves the position after the trained batches in each checkpoint"
            )
        loader = self._loader_reference()
        if is_reading or self.is_dispatching or (loader is not None and not loader.end_of_dataloader):
            raise FailedPreconditionError(
                "Accelerate's loader reads ahead of the training loop, so a state saved now would skip data. Use "
                "feedline.hf.prepare(accelerator, feed) instead of accelerator.prepare(DataLoader(feed))"
            )

    def is_restart_of(self, previous: PreparedLoader | None) -> bool:
        """Whether `previous` is the same loader, whose pass did not complete."""
        if previous is None:
            return False
        return self._loader_reference() is previous._loader_reference() and self._iteration == previous._iteration


def check_trainer_resume(feed: Any, start: PassStart) -> None:
    """If a Trainer is resuming on `feed`, checks that it continues at the first row that it has not trained on."""
    if (variables := _find_trainer_variables(feed)) is None:
        return
    if variables["resume_from_checkpoint"] is None or variables["epoch"] != variables["epochs_trained"]:
        return
    if problem := _find_resume_problem(variables, start):
        step = variables["self"].state.global_step
        raise FailedPreconditionError(
            f"Trainer would resume at step {step} with the wrong rows: {problem}. feedline.hf.Trainer has no such limit"
        )


def _find_resume_problem(variables: Mapping[str, Any], start: PassStart) -> str | None:
    trainer, loader, epoch = variables["self"], variables["train_dataloader"], variables["epoch"]
    step, saved_epoch = trainer.state.global_step, trainer.state.epoch or 0
    steps_per_epoch, skips_batches = variables["num_update_steps_per_epoch"], getattr(loader, "skip_batches", 0) > 0
    if step % steps_per_epoch and not skips_batches and not start.is_loaded:
        return (
            "it does not skip the trained batches, so it repeats them. Set ignore_data_skip=False. To begin at the "
            "Feed's position on purpose, call feed.load_state_dict(feed.state_dict()) before train()"
        )
    if skips_batches and start.state["row"]:
        return (
            f"it skips the trained batches itself, and the Feed is already at row {start.state['row']}. "
            "Give it a new Feed, and load no state into that"
        )
    if start.is_loaded and not skips_batches:
        return None
    if start.state["epoch"] != epoch:
        return f"it is in epoch {epoch}, and the Feed in {start.state['epoch']}. Call feed.set_epoch({epoch}) first"
    if not has_length(loader) and saved_epoch > 1:
        return (
            "without a length, it cannot find a position after the first epoch. End the pipeline with repeat(), which "
            "makes the whole run one epoch, and start the run again"
        )
    if has_length(loader) and abs(saved_epoch * steps_per_epoch - step) >= 1:
        return (
            f"the checkpoint is at epoch {saved_epoch:.3f}, but this run would skip to {step / steps_per_epoch:.3f}. "
            "Keep the checkpoint's dataset, and its product of processes, batch size and gradient_accumulation_steps"
        )
    return None


def _find_trainer_variables(source: Any) -> Mapping[str, Any] | None:
    """The local variables of Trainer's epoch loop, if `source` is its training loader or that loader's dataset."""
    for frame in find_frames("transformers.trainer"):
        if frame.f_code.co_name == "_run_epoch":
            loader = frame.f_locals["train_dataloader"]
            dataset = getattr(loader, "dataset", None)
            if type(dataset).__name__ == "IterableDatasetShard":
                dataset = getattr(dataset, "dataset", None)
            return frame.f_locals if source is loader or source is dataset else None
    return None
