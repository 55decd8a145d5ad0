"""The iterator of global batches."""

import contextlib
import zlib
from collections.abc import Awaitable, Generator, Mapping
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from feedline._passes import PassStep
from feedline._reader import DatasetReader
from feedline._stream.lengths import split_global_batch
from feedline._stream.receiver import StreamOptions
from feedline._stream.state_history import StateHistory
from feedline._transport.connection import DEFAULT_ADDRESS
from feedline._wire.info import INFINITE, SnapshotInfo
from feedline._wire.state import State
from feedline.errors import FailedPreconditionError, FeedlineError, InvalidArgumentError
from feedline.jax.checkpointable import Checkpointable
from feedline.jax.global_arrays import BatchLayout, create_default_sharding


class Feed:
    """A served dataset as an iterator of dicts of global arrays, and an Orbax v1 checkpointable.

    Every process creates one with the same arguments. Each `for` loop continues to the end of an epoch.

    Args:
        name: The name of a dataset that ends with `batch`.
        address: The server's "HOST:PORT" or "unix:PATH".
        sharding: The sharding of every column (default: rows over all devices, on the mesh axis "data").
        global_batch_size: The number of rows in a global array (default: the size of the dataset's final batch).
        tail: The policy for a partial last batch: "pad" or "drop". Required if there can be one.
        version: The version to read (default: the newest).
        consumer: The name to commit under. The Feed starts at its last commit.
        label: Starts at the consumer's commit with this label instead.
        migrate: Whether a state of an earlier version is migrated instead of rejected.
        client_options: The options of `feedline.Client`.
    """

    def __init__(
        self,
        name: str,
        address: str = DEFAULT_ADDRESS,
        *,
        sharding: NamedSharding | None = None,
        global_batch_size: int | None = None,
        tail: Literal["pad", "drop"] | None = None,
        version: int | None = None,
        consumer: str | None = None,
        label: str | None = None,
        migrate: bool = False,
        **client_options: Any,
    ) -> None:
        if tail not in (None, "pad", "drop"):
            raise InvalidArgumentError(f"tail={tail!r} is not allowed for global arrays; choose 'pad' or 'drop'")
        self._reader = DatasetReader(
            name, address, client_options, version=version, migrate=migrate, needs_row_count=True
        )
        self.info, self._tail = self._reader.info, tail
        if self.info.batch_size is None:
            raise InvalidArgumentError(f"the last node of {name!r} is not a batch; end the pipeline with batch()")
        size = self.info.batch_size if global_batch_size is None else global_batch_size
        self.global_batch_size = split_global_batch(size, world_size=1, has_final_batch=True)
        self.sharding = create_default_sharding() if sharding is None else sharding
        self._layout = layout = BatchLayout(self.sharding, size, self.info.schema)
        self._shard = StreamOptions(rank=layout.rank, world_size=layout.world_size, tail=tail, global_batch_size=size)
        # Processes can share a rank of the stream, but only one of them may commit.
        self._process_rank = layout.process_indices.index(jax.process_index())
        processes = StreamOptions(rank=self._process_rank, world_size=len(layout.process_indices))
        start = self._reader.open_consumer(consumer, label, processes) or self._reader.build_epoch_start_state(0)
        self._history = StateHistory(start)
        self._steps: Generator[PassStep] | None = None
        #: Whether the last batch of an epoch has been returned, and StopIteration has not been raised yet.
        self._is_pass_finished = False
        #: Whether the processes have compared their positions since the program last set one.
        self._is_position_verified = False
        #: Whether the position comes from a state or a commit, and no batch has been read since.
        self._is_position_loaded = consumer is not None
        #: The number of rows that on_error="skip" has dropped in the current or the last pass.
        self.skipped_row_count = 0

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return int(self.state_dict()["epoch"])

    @property
    def batch_count(self) -> int:
        """The number of batches returned since the Feed was created or last loaded a state."""
        return self._history.batch_count

    def set_epoch(self, epoch: int) -> None:
        """Moves to the start of `epoch`, unless the position is in that epoch already.

        Raises `FailedPreconditionError` if `epoch` precedes that of a state that was just loaded.
        """
        if epoch < self.epoch and self._is_position_loaded:
            raise FailedPreconditionError(
                f"epoch {epoch} is over: the loaded state is in epoch {self.epoch}. Start the loop at feed.epoch"
            )
        if epoch != self.epoch:
            self._history.replace_last_state(self._reader.build_epoch_start_state(epoch))
            self._reset_pass(is_loaded=False)

    def state_dict(self, trained_batch_count: int | None = None) -> State:
        """Returns the position after the last batch returned, or after the first `trained_batch_count` batches."""
        return self._history.get_state(self.batch_count if trained_batch_count is None else trained_batch_count)

    def load_state_dict(self, state: Mapping[str, Any], *, skip: int = 0) -> None:
        """Resumes from `state`, the `state_dict()` of any Feed or stream, or `skip` global batches after it."""
        whole_batches = StreamOptions(rank=0, world_size=1, global_batch_size=self.global_batch_size)
        self._history = StateHistory(self._reader.resolve_state(state, whole_batches, skip))
        self._reset_pass(is_loaded=True)

    def commit(self, label: str | None = None, *, trained_batch_count: int | None = None) -> SnapshotInfo:
        """Stores `state_dict(trained_batch_count)` under the consumer's name. Call it on the first process only."""
        return self._reader.commit_state(self.state_dict(trained_batch_count), label, self._process_rank)

    def get_checkpointable(self, trained_batch_count: int | None = None) -> Checkpointable:
        """Returns an Orbax checkpointable that saves `state_dict(trained_batch_count)`, and loads into this Feed."""
        return Checkpointable(lambda: self.state_dict(trained_batch_count), self.load_state_dict)

    async def save(self, directory: Any) -> Awaitable[None]:
        """Called by Orbax."""
        return await self.get_checkpointable().save(directory)

    async def load(self, directory: Any) -> Awaitable[None]:
        """Called by Orbax."""
        return await self.get_checkpointable().load(directory)

    def close(self) -> None:
        """Closes the stream. The position is kept, and another read opens a new stream there."""
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch. Raises TypeError if it is infinite or unknown."""
        return self._reader.count_elements(0, 1, self._tail, self.global_batch_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Self:
        self._is_pass_finished = False
        return self

    def __next__(self) -> dict[str, jax.Array]:
        """After any exception, Ctrl-C included, the position is unchanged and the next call reads the same batch."""
        if self._is_pass_finished:
            self._is_pass_finished = False
            raise StopIteration
        history, batch_count, state = self._history, self.batch_count, self.state_dict()
        try:
            self._steps = self._steps or self._open_pass(state)
            step = next(self._steps)
            self.skipped_row_count, self._is_position_loaded = step.skipped_row_count, False
            next_state = step.state
            if step.is_last:
                self.close()
                next_state = self._reader.build_epoch_start_state(state["epoch"] + 1)
            if step.element is not None:
                history.append_state(next_state)
                self._is_pass_finished = step.is_last
                return step.element
        except BaseException:  # No call may precede the rollback, or a second signal could prevent it.
            history.batch_count, self._is_pass_finished = batch_count, False
            self.close()
            raise
        history.replace_last_state(next_state)
        raise StopIteration

    def _reset_pass(self, is_loaded: bool) -> None:
        self.close()
        self._is_pass_finished, self._is_position_verified, self._is_position_loaded = False, False, is_loaded

    def _open_pass(self, state: State) -> Generator[PassStep]:
        if not self._is_position_verified:
            self._check_processes_agree(state)
            self._is_position_verified = True
        if self._tail is None:
            self._check_batches_are_whole(state["row"])
        return _prefetch_arrays(self._reader.read_steps(state, self._shard), self._layout)

    def _check_batches_are_whole(self, start_row: int) -> None:
        row_count = self.info.row_count
        if self.info.cardinality is INFINITE or self.info.drop_remainder:
            return
        if row_count is None or max(row_count - start_row, 0) % self.global_batch_size:
            raise InvalidArgumentError(
                f"{'an unknown number of' if row_count is None else row_count - start_row} rows are left for batches "
                f"of {self.global_batch_size}, so the last batch can be partial, but a global array has a fixed shape; "
                "choose tail='pad' (padding rows, marked in '_valid') or tail='drop'"
            )

    def _check_processes_agree(self, state: State) -> None:
        """A collective call, if the sharding spans all processes."""
        if not 1 < len(self._layout.process_indices) == jax.process_count():
            return
        summary = {
            "spec": (self.info.fingerprint[0], state["spec"]),
            "files": (self.info.fingerprint[1], state["data"]),
            "global batch size": self.global_batch_size,
            "tail": self._tail,
            "epoch": state["epoch"],
            "row": state["row"],
        }
        checksums = np.array([zlib.crc32(str(value).encode()) for value in summary.values()], np.uint32)
        differences = np.argwhere(multihost_utils.process_allgather(checksums) != checksums)
        for process_index, key_index in differences.tolist():
            key, value = list(summary.items())[key_index]
            raise FailedPreconditionError(
                f"the processes disagree on the {key} of {self.info.name!r}: this one has {value}, unlike process "
                f"{process_index}. Give all processes the same dataset, and load the same state on each"
            )


def _prefetch_arrays(steps: Generator[PassStep], layout: BatchLayout) -> Generator[PassStep]:
    """Yields each step with global arrays, once the copies of the next step have started, so that they overlap it."""
    pending: list[PassStep] = []
    with contextlib.closing(steps):
        try:
            for step in steps:
                pending.append(step._replace(element=step.element and layout.build_arrays(step.element)))
                if len(pending) > 1:
                    yield pending.pop(0)
        except FeedlineError:
            yield from pending
            raise
    yield from pending
