"""The iterable dataset."""

import contextlib
import copy
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from feedline._passes import PassStep
from feedline._reader import DatasetReader
from feedline._stream.lengths import split_global_batch
from feedline._stream.receiver import StreamOptions, Tail
from feedline._transport.connection import DEFAULT_ADDRESS
from feedline._wire.info import INFINITE, SnapshotInfo
from feedline._wire.state import State
from feedline._wire.values import Element
from feedline.errors import FailedPreconditionError, InvalidArgumentError
from feedline.torch.callers import has_length
from feedline.torch.device import prefetch_to_device, resolve_device
from feedline.torch.huggingface import PreparedLoader, check_trainer_resume
from feedline.torch.lightning import LightningPass, inspect_lightning_pass
from feedline.torch.pass_iterator import PassIterator
from feedline.torch.position import FeedPosition, get_worker_id
from feedline.torch.ranks import Ranks
from feedline.torch.shared_position import PassStart, SharedField


class Feed(IterableDataset):  # type: ignore[misc]
    """A served dataset as an iterable of dicts of tensors. Each pass reads one epoch.

    Args:
        name: The name of the dataset.
        address: The server's "HOST:PORT" or "unix:PATH".
        tail: The policy for a last step that is incomplete for some rank: "pad", "drop" or "uneven".
        global_batch_size: The number of rows in a step, over all ranks. It replaces the size of the final batch.
        version: The version to read (default: the newest).
        migrate: Whether a state or a commit of an earlier version is migrated to this one, instead of rejected.
        consumer: The name to commit under. The Feed starts at its last commit.
        label: Starts at the consumer's commit with this label instead.
        rank: This process's rank. Unless it and `world_size` are both set, they come from torch.distributed.
        world_size: The number of ranks that share the elements.
        group: The process group to take the rank from (default: the world).
        device: The device to deliver tensors on. Copies to a GPU overlap the training step.
        pin_memory: Without `device`: whether to copy tensors to pinned memory, if CUDA is available.
        client_options: The options of `feedline.Client`.
    """

    def __init__(
        self,
        name: str,
        address: str = DEFAULT_ADDRESS,
        *,
        tail: Tail | None = None,
        global_batch_size: int | None = None,
        version: int | None = None,
        migrate: bool = False,
        consumer: str | None = None,
        label: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        **client_options: Any,
    ) -> None:
        self._ranks = Ranks(name, rank, world_size, group)
        self._tail, self._global_batch_size = tail, global_batch_size
        self._device, self._pin_memory = resolve_device(device), pin_memory and device is None
        self._reader = reader = DatasetReader(
            name, address, client_options, version=version, migrate=migrate, needs_row_count=bool(global_batch_size)
        )
        self.info = reader.info
        if global_batch_size is not None:  # The world size may not be final yet.
            split_global_batch(global_batch_size, 1, has_final_batch=self.info.batch_size is not None)
        commit = reader.open_consumer(consumer, label, self._get_shard() | {"global_batch_size": None})
        start = PassStart(commit or reader.build_epoch_start_state(0), is_loaded=commit is not None)
        self._position = FeedPosition(start, reader.build_epoch_start_state)
        self._next_pass_is_empty = False
        self._check_ranks()

    @property
    def epoch(self) -> int:
        """The epoch that is being read, or that the next pass reads."""
        return self._position.epoch

    @property
    def batch_count(self) -> int:
        """The number of elements that this process has read since the Feed was created or last loaded a state."""
        return self._position.history.batch_count

    @property
    def skipped_row_count(self) -> int:
        """The number of rows that on_error="skip" has dropped in the current or the last pass."""
        return self._position.shared[SharedField.SKIPPED_ROW_COUNT]

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass. If the position is already in that epoch, it is unchanged.

        If the position is unknown, because a loader read ahead of a loop that was exited early, the pass restarts.
        Raises `FailedPreconditionError` if `epoch` precedes that of a state that was just loaded.
        """
        self._position.set_epoch(epoch, self._find_prepared_loader())
        if self._position.current_pass is None:
            check_trainer_resume(self, self._position.shared.get_start())

    @property
    def sampler(self) -> Feed | None:
        """Lightning announces each epoch by calling `loader.sampler.set_epoch`. An endless stream just continues."""
        return None if self.info.cardinality is INFINITE else self

    #: Lightning reads this from an evaluation loader that has a `sampler`.
    batch_sampler = None

    def state_dict(self, trained_batch_count: int | None = None) -> State:
        """Returns the position after the trained batches. Any rank's state resumes all ranks, on any world size.

        Args:
            trained_batch_count: For a loop that reads ahead: how many of the `batch_count` batches it has trained on.
                By default that is all of them, except for those that Lightning or a `feedline.hf` adapter holds.

        Raises:
            FailedPreconditionError: A worker, a thread or a framework has read ahead by an unknown number of batches.
        """
        return {} if get_worker_id() else self._position.get_state(trained_batch_count)

    def load_state_dict(self, state: Mapping[str, Any], *, skip: int = 0) -> None:
        """Makes the next pass resume from `state`, the `state_dict()` of a Feed or of a stream.

        Args:
            skip: The number of elements of the global order to omit after `state`. A step has one for each rank.
        """
        if get_worker_id():
            return
        start = self._reader.resolve_state(state, self._get_shard(), skip)
        # StatefulDataLoader may replace this worker before it has found the pass to be over, so it is ended here.
        self._next_pass_is_empty = get_worker_id() == 0 and self._is_end_of_epoch(start)
        if self._next_pass_is_empty:
            start = self._reader.build_epoch_start_state(start["epoch"] + 1)
        self._position.load(start)
        if get_worker_id() is None:
            self._check_ranks()

    def commit(self, label: str | None = None, *, trained_batch_count: int | None = None) -> SnapshotInfo:
        """Stores `state_dict(trained_batch_count)` under the consumer's name. Returns the commit once it is durable.

        Raises:
            FailedPreconditionError: The Feed has no consumer, or its rank is not 0.
            FencedError: A Feed or a stream that was opened later has committed under the same consumer name.
        """
        rank, _ = self._ranks.get_rank_and_world_size()
        return self._reader.commit_state(self.state_dict(trained_batch_count), label, rank)

    def __len__(self) -> int:
        """Returns this rank's number of elements in a whole epoch. Raises TypeError if it is infinite or unknown."""
        return self._reader.count_elements(*self._ranks.get_rank_and_world_size(), self._tail, self._global_batch_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Element]:
        # The server does the computation, so only worker 0 reads, and no outputs need to be merged.
        if get_worker_id() or self._next_pass_is_empty:
            self._next_pass_is_empty = False
            return iter(())
        position, loader = self._position, self._find_prepared_loader()
        if get_worker_id() is not None:
            return self._create_worker_iterator()
        position.lightning = inspect_lightning_pass(self) or LightningPass()
        # Lightning's epoch number determines the position of a Feed with a length, but not that of any other.
        if position.lightning.unloaded_state and not position.is_explicit and not has_length(self):
            self.load_state_dict(position.lightning.unloaded_state)
        position.record_abandoned_pass()
        position.current_pass, position.prepared_loader = None, loader
        check_trainer_resume(self, position.shared.get_start())
        self._check_ranks()
        return PassIterator(position, self._read_steps, self._pin_memory and torch.cuda.is_available())

    def _create_worker_iterator(self) -> PassIterator:
        # A forked worker has its parent's stack. A spawned worker gets the same information from __getstate__.
        position = self._position
        position.lightning = inspect_lightning_pass(self) or position.lightning
        position.current_pass, iterator = None, PassIterator(position, self._read_steps, pin_memory=False)
        try:
            self._check_ranks()
        except FailedPreconditionError as error:  # Raised here, it would kill a persistent worker.
            iterator.start_error = error
        return iterator

    def _get_shard(self) -> StreamOptions:
        rank, world_size = self._ranks.get_rank_and_world_size()
        return StreamOptions(
            rank=rank, world_size=world_size, tail=self._tail, global_batch_size=self._global_batch_size
        )

    def _read_steps(self, state: State, tail: Tail | None = None) -> Generator[PassStep]:
        """Reads from `state` without moving the position. `tail` overrides the Feed's policy."""
        if self._device is not None and get_worker_id() is not None:
            raise InvalidArgumentError(
                f"device={str(self._device)!r} cannot be used in a DataLoader worker; loop over the Feed directly"
            )
        steps = self._reader.read_steps(state, self._get_shard() | {"tail": tail or self._tail})
        return steps if self._device is None else prefetch_to_device(steps, self._device)

    def _is_end_of_epoch(self, state: State) -> bool:
        if not state["row"] or self.info.cardinality is INFINITE:
            return False
        with contextlib.closing(self._read_steps(state)) as steps:
            return next(steps).element is None

    def _find_prepared_loader(self) -> PreparedLoader | None:
        """Returns the Accelerate loader that is calling this Feed. Raises if it would shard the Feed again."""
        if (loader := PreparedLoader.find_caller()) is not None:
            loader.check_sharding(self._ranks.get_rank_and_world_size()[1])
        return loader

    def _check_ranks(self) -> None:
        shared, state = self._position.shared, self._position.shared.get_start().state
        summary = {
            "spec": (self.info.fingerprint[0], state["spec"]),
            "files": (self.info.fingerprint[1], state["data"]),
            "batch size": self.info.batch_size,
            "global batch size": self._global_batch_size,
            "tail": self._tail,
            "epoch": state["epoch"],
            "row": state["row"],
        }
        if get_worker_id() is None:
            self._ranks.compare_collectively(summary)
        elif self._tail != "uneven":  # With "uneven", one rank's loader can be an epoch ahead of another's.
            if shared[SharedField.WORKER_START_CHECKSUM] != state["checksum"]:
                shared[SharedField.WORKER_START_CHECKSUM] = state["checksum"]
                shared[SharedField.WORKER_START_COUNT] += 1
            self._ranks.compare_through_store(summary, shared[SharedField.WORKER_START_COUNT])

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker cannot see this process's stack, so that is inspected here."""
        self._find_prepared_loader()
        position = copy.copy(self._position)
        position.lightning = inspect_lightning_pass(self) or LightningPass()
        return self.__dict__ | {"_position": position}
