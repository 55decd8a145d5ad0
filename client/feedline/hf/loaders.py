"""The loaders that Trainer iterates over instead of a prepared DataLoader."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

from feedline._stream.receiver import Tail
from feedline._wire.state import State
from feedline.errors import InvalidArgumentError
from feedline.hf.model_inputs import InputConverter
from feedline.hf.prepared_feed import activate_loader
from feedline.torch import Feed, to_torch


class FeedLoader:
    """The model inputs of a Feed's batches. It has no `set_epoch`, because the Feed's position decides the epoch."""

    def __init__(self, feed: Feed, converter: InputConverter, tail: Tail | None) -> None:
        self.feed, self._converter, self._tail = feed, converter, tail
        self._rank, self.world_size = feed._ranks.get_rank_and_world_size()
        shapes = [column.shape for column in feed.info.schema.values()]
        if feed.info.batch_size is None and all(shape is not None and len(shape) < 2 for shape in shapes):
            raise InvalidArgumentError(
                f"the elements of {feed.info.name!r} are single rows, but the model receives each element as a batch; "
                "end the pipeline with batch(size)"
            )
        #: The number of rows that all ranks receive in one iteration.
        self.global_batch_size = feed._global_batch_size or (feed.info.batch_size or 1) * self.world_size

    def __len__(self) -> int:
        return self.feed._reader.count_elements(self._rank, self.world_size, self._tail, self.feed._global_batch_size)


class TrainingLoader(FeedLoader):
    """Advances the Feed. Trainer fetches all batches of an optimizer step first, so it tracks which are untrained."""

    def __init__(self, feed: Feed, converter: InputConverter, get_global_step: Callable[[], int]) -> None:
        super().__init__(feed, converter, feed._tail)
        self._get_global_step = get_global_step
        #: The optimizer step that has fetched last, and the Feed's batch count before it.
        self._fetching_step: int | None = None
        self._first_batch_index = 0

    def count_untrained_batches(self) -> int:
        return self.feed.batch_count - self._first_batch_index if self._get_global_step() == self._fetching_step else 0

    def __iter__(self) -> Generator[dict[str, Any]]:
        iterator, position = iter(self.feed), self.feed._position
        while True:
            if (global_step := self._get_global_step()) != self._fetching_step:
                self._fetching_step, self._first_batch_index = global_step, self.feed.batch_count
            if (batch := next(iterator, None)) is None:
                return
            is_last = position.current_pass is not None and position.current_pass.is_finished
            yield self._converter.convert_batch(batch, is_last).inputs


class ReadOnlyLoader(FeedLoader):
    """Reads from `start` to the end of its epoch in every pass, and leaves the Feed's position unchanged."""

    #: For Accelerate: `gather_for_metrics` has no rows to drop.
    remainder = 0

    def __init__(
        self, feed: Feed, converter: InputConverter, tail: Tail | None, start: State, accelerator: Any
    ) -> None:
        super().__init__(feed, converter, tail)
        self._start, self._accelerator = start, accelerator
        self.end_of_dataloader = False
        #: With tail="pad": the number of rows in the current batch that are not padding.
        self.row_count = 0

    def __iter__(self) -> Generator[dict[str, Any]]:
        steps = self.feed._read_steps(self._start, self._tail)
        with contextlib.closing(steps), activate_loader(self._accelerator, self):
            for step in steps:
                if step.element is not None:
                    inputs, row_count = self._converter.convert_batch(to_torch(step.element), step.is_last)
                    self.end_of_dataloader, self.row_count = step.is_last, row_count or 0
                    yield inputs
