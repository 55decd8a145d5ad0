"""The adapter for Accelerate."""

import contextlib
import math
from collections.abc import Generator, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device

from feedline._wire.info import SnapshotInfo
from feedline._wire.state import State
from feedline._wire.values import Element
from feedline.errors import InvalidArgumentError
from feedline.torch import Feed

#: The dimensions of Accelerate's device mesh whose processes receive the same batch. They are its innermost.
_REPLICATED_DIMENSIONS = ("cp", "tp")


def prepare(accelerator: Any, feed: Feed) -> PreparedFeed:
    """Returns the loader to use instead of `accelerator.prepare(DataLoader(feed))`.

    It shards `feed` over the data-parallel processes, and `save_state` and `load_state` include its position.
    """
    if not isinstance(feed, Feed):
        raise InvalidArgumentError(
            f"feed is a {type(feed).__name__}; pass a feedline.torch.Feed, and anything else to accelerator.prepare"
        )
    loader = PreparedFeed(accelerator, feed)
    accelerator.register_for_checkpointing(loader)
    return loader


class PreparedFeed:
    """An iterable of a Feed's batches on the accelerator's device. Each pass reads one epoch."""

    def __init__(self, accelerator: Any, feed: Feed) -> None:
        self.feed, self._accelerator = feed, accelerator
        mesh = accelerator._prepare_device_mesh()
        dimension_names = () if mesh is None else mesh.mesh_dim_names
        self._replica_count = math.prod(mesh[name].size() for name in _REPLICATED_DIMENSIONS if name in dimension_names)
        assign_rank(feed, accelerator, self._replica_count)
        feed._position.count_untrained_batches = self._count_untrained_batches
        #: For `accumulate` and `gather_for_metrics`: whether the current batch is the last of its epoch, and if so
        #: the number of rows of all ranks that are not padding, or 0 to keep all rows.
        self.end_of_dataloader, self.remainder = False, 0

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or that the next pass reads."""
        return self.feed.epoch

    def set_epoch(self, epoch: int) -> None:
        """As `Feed.set_epoch`."""
        self.feed.set_epoch(epoch)

    def state_dict(self) -> State:
        """Returns the position after the last batch that an optimizer step has included."""
        return self.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, skip: int = 0) -> None:
        """As `Feed.load_state_dict`. The next batch begins a new round of gradient accumulation."""
        self.feed.load_state_dict(state, skip=skip)
        self._accelerator.step = 0

    def commit(self, label: str | None = None) -> SnapshotInfo | None:
        """As `Feed.commit` on the main process. Returns None on any other."""
        return self.feed.commit(label) if self._accelerator.is_main_process else None

    def __len__(self) -> int:
        return len(self.feed)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Generator[Element]:
        accelerator, position = self._accelerator, self.feed._position
        with activate_loader(accelerator, self):
            for batch in self.feed:
                self.end_of_dataloader = position.current_pass is not None and position.current_pass.is_finished
                self.remainder = self._count_remainder(batch) if self.end_of_dataloader else 0
                yield send_to_device(batch, accelerator.device) if accelerator.device_placement else batch

    def _count_remainder(self, batch: Element) -> int:
        if self.feed._tail != "pad" or self.feed.info.batch_size is None or self._replica_count > 1:
            return 0
        counts = torch.tensor([int(batch["_valid"].sum()), len(batch["_valid"])], device=self._accelerator.device)
        valid_row_count, row_count = self._accelerator.reduce(counts, "sum").tolist()
        return int(valid_row_count % row_count)

    def _count_untrained_batches(self) -> int:
        """A checkpoint does not contain the gradients that have accumulated since the last optimizer step."""
        accumulated_count: int = self._accelerator.step % self._accelerator.gradient_accumulation_steps
        position, steps_at_end_of_epoch = self.feed._position, self._accelerator.gradient_state.sync_with_dataloader
        return min(
            accumulated_count, position.pass_batch_count if steps_at_end_of_epoch else position.history.batch_count
        )


def assign_rank(feed: Feed, accelerator: Any, replica_count: int) -> None:
    """Shards `feed` so that each run of `replica_count` consecutive processes receives the same batches."""
    feed._ranks.assign(accelerator.process_index // replica_count, accelerator.num_processes // replica_count)


@contextlib.contextmanager
def activate_loader(accelerator: Any, loader: Any) -> Generator[None]:
    """Makes Accelerate read `end_of_dataloader` and `remainder` from `loader`."""
    accelerator.gradient_state._add_dataloader(loader)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(loader)
