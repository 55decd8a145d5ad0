"""A Feed's rank, and the check that all ranks read the same data from the same position."""

import contextlib
import json
import multiprocessing.context
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as distributed

from feedline.errors import FailedPreconditionError, InvalidArgumentError

#: The values that must be equal on all ranks, by the name that an error message uses.
type Summary = dict[str, Any]

_STORE_TIMEOUT = timedelta(seconds=5)


class Ranks:
    def __init__(self, name: str, rank: int | None, world_size: int | None, group: Any) -> None:
        if (rank is None) != (world_size is None):
            raise InvalidArgumentError("give both rank and world_size, or neither to take them from torch.distributed")
        self._name, self._group = name, group
        self._explicit = None if rank is None or world_size is None else (rank, world_size)
        #: The data-parallel rank and world size that an adapter has derived from its framework.
        self._assigned: tuple[int, int] | None = None
        #: For workers: a connection to the process group's key-value store, and this Feed's key prefix in it.
        self._connect_store: Callable[[], Any] | None = None
        self._key_prefix = ""

    def assign(self, rank: int, world_size: int) -> None:
        """Sets the data-parallel rank, unless the Feed has a group. Raises if it was created with another rank."""
        if self._explicit not in (None, (rank, world_size)):
            raise InvalidArgumentError(
                f"the Feed of {self._name!r} has (rank, world_size) = {self._explicit}, but this process is "
                f"data-parallel rank {rank} of {world_size}, so rows would be repeated or omitted. Create the Feed "
                "without rank= and world_size="
            )
        if self._group is None:
            self._assigned = rank, world_size

    def get_rank_and_world_size(self) -> tuple[int, int]:
        if self._assigned is not None:
            return self._assigned
        if self._is_distributed():
            return distributed.get_rank(self._group), distributed.get_world_size(self._group)
        return self._explicit or (0, 1)

    def compare_collectively(self, summary: Summary) -> None:
        """A collective call, so every rank must make it at the same point. Workers cannot take part."""
        if not self._is_distributed():
            return
        gathered: list[Any] = [None] * distributed.get_world_size(self._group)
        distributed.all_gather_object(gathered, (summary, uuid.uuid4().hex), self._group)
        self._check_equal([(rank, rank_summary) for rank, (rank_summary, _) in enumerate(gathered)])
        self._connect_store, self._key_prefix = _get_store_factory(self._group), f"feedline/{gathered[0][1]}"

    def compare_through_store(self, summary: Summary, sequence_number: int) -> None:
        """For workers. Compares with the first rank that has used `sequence_number`, and waits for no other rank."""
        if self._connect_store is None:
            return
        local_entry = json.dumps([self.get_rank_and_world_size()[0], summary])
        with contextlib.suppress(distributed.DistError):  # The rank that hosts the store has already finished.
            first_entry = self._connect_store().compare_set(f"{self._key_prefix}/{sequence_number}", "", local_entry)
            self._check_equal([json.loads(first_entry), json.loads(local_entry)])

    def _check_equal(self, summaries: Sequence[tuple[int, Summary]]) -> None:
        first_rank, first = summaries[0]
        for rank, summary in summaries:
            for key in (key for key in first if summary[key] != first[key]):
                raise FailedPreconditionError(
                    f"the ranks disagree on the {key} of {self._name!r}: rank {first_rank} has {first[key]}, and rank "
                    f"{rank} has {summary[key]}. Give all ranks the same dataset, and load the same state on each"
                )

    def _is_distributed(self) -> bool:
        return self._explicit is None and distributed.is_available() and distributed.is_initialized()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has no process group, so it is told its rank. Any other copy must not share the keys."""
        state = self.__dict__.copy()
        if self._is_distributed():
            state.update(_explicit=self.get_rank_and_world_size(), _group=None)
        if multiprocessing.context.get_spawning_popen() is None:
            state.update(_connect_store=None)
        return state


def _get_store_factory(group: Any) -> Callable[[], Any] | None:
    """Returns a function that connects to the group's store. A worker needs a new connection, even after a fork."""
    store = (group or distributed.group.WORLD).get_group_store()
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    if isinstance(store, distributed.TCPStore):
        return partial(distributed.TCPStore, store.host, store.port, timeout=_STORE_TIMEOUT)
    return partial(distributed.FileStore, store.path) if isinstance(store, distributed.FileStore) else None
