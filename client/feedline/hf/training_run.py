"""One call of `Trainer.train` on a Feed: where it starts, and what its checkpoints contain."""

import contextlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from feedline._wire.info import INFINITE
from feedline._wire.state import State
from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline.hf.checkpoints import StartPoint, read_state
from feedline.hf.loaders import TrainingLoader
from feedline.torch.callers import has_length
from feedline.torch.shared_position import SharedField


class TrainingRun:
    """Moves the loader's Feed to the position in `checkpoint`, or else to `initial_state`, and then by `skip_steps`."""

    def __init__(
        self, loader: TrainingLoader, args: Any, checkpoint: Path | None, initial_state: State, skip_steps: int
    ) -> None:
        self.loader, self._args, feed = loader, args, loader.feed
        _check_arguments(loader, args)
        trainer_state, state, position = TrainerState(), initial_state, feed._position
        is_explicit = position.is_explicit
        if checkpoint is not None:
            trainer_state = TrainerState.load_from_json(checkpoint / TRAINER_STATE_NAME)
            if not (args.ignore_data_skip and is_explicit):
                state = read_state(checkpoint)
        elif feed._reader.consumer is not None and position.shared.get_start().is_loaded and not is_explicit:
            raise FailedPreconditionError(
                f"the Feed starts at a commit of consumer {feed._reader.consumer!r}, but Trainer starts at step 0, so "
                "the earlier rows would be omitted. Pass resume_from_checkpoint=, or use a new consumer name. To start "
                "there on purpose, call feed.load_state_dict(feed.state_dict()) before train()"
            )
        accumulation_steps = args.gradient_accumulation_steps
        feed.load_state_dict(state, skip=skip_steps * accumulation_steps * loader.world_size)
        if feed._is_end_of_epoch(feed.state_dict()):  # Trainer would stop at an epoch without batches.
            feed.set_epoch(feed.epoch + 1)
        position.shared[SharedField.POSITION_IS_EXPLICIT] = is_explicit  # These moves were not the program's choice.
        row, rows_per_step = feed.state_dict()["row"], loader.global_batch_size * accumulation_steps
        self._start = StartPoint.from_position(trainer_state.global_step, trainer_state.epoch or 0, row, rows_per_step)

    @contextlib.contextmanager
    def track_trained_batches(self) -> Generator[None]:
        """Makes the Feed's state exclude the batches of an unfinished optimizer step, also after an exception."""
        position = self.loader.feed._position
        position.count_untrained_batches = self.loader.count_untrained_batches
        try:
            yield
        finally:
            position.discard_batches(self.loader.count_untrained_batches())
            position.count_untrained_batches = None
            if self.loader.feed.batch_count:  # The position that the program chose must not override later checkpoints.
                position.shared[SharedField.POSITION_IS_EXPLICIT] = False

    def adjust_duration(self, epoch_count: int, max_steps: int, steps_per_epoch: int) -> tuple[int, int]:
        """Corrects Trainer's `num_train_epochs` and `max_steps`: it derives one from the other as for a new run."""
        if not has_length(self.loader):
            return epoch_count, max_steps
        if self._args.max_steps > 0:
            return self._start.count_epochs(max_steps, steps_per_epoch), max_steps
        return epoch_count, self._start.count_steps(max_steps, steps_per_epoch)

    def get_loop_start(self, epoch_count: int, max_steps: int, steps_per_epoch: int) -> tuple[int, int]:
        """Returns Trainer's first epoch, and the number of that epoch's batches that it regards as trained."""
        start, step_count = self._start, 0
        if start.global_step >= max_steps:
            return epoch_count, 0
        if has_length(self.loader):
            step_count = start.count_skipped_steps(steps_per_epoch)
        elif self.loader.feed.info.cardinality is INFINITE:
            step_count = start.global_step
        # With ignore_data_skip, Trainer restores the random number generators only at the start of an epoch.
        return start.epoch, 0 if self._args.ignore_data_skip else step_count * self._args.gradient_accumulation_steps


def _check_arguments(loader: TrainingLoader, args: Any) -> None:
    feed, batch_size = loader.feed, loader.global_batch_size // loader.world_size
    if feed._tail == "uneven" and loader.world_size > 1:
        raise InvalidArgumentError(
            "with tail='uneven', the ranks would wait for each other forever in the last step; choose 'drop' or 'pad'"
        )
    if args.auto_find_batch_size:
        raise InvalidArgumentError("auto_find_batch_size cannot change the batch size of a Feed; set it to False")
    allowed_sizes = batch_size, TrainingArguments.per_device_train_batch_size
    if feed.info.batch_size is not None and args.per_device_train_batch_size not in allowed_sizes:
        raise InvalidArgumentError(
            f"per_device_train_batch_size is {args.per_device_train_batch_size}, but the Feed gives each rank batches "
            f"of {batch_size}. Remove that argument, and set the size with batch() or Feed(global_batch_size=)"
        )
