"""Large values that a node computes once for all of its streams, such as the table of a join."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

from feedline_server.runtime.cache import Sized
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.reservation import Reservation
from feedline_server.runtime.single_flight import SingleFlight
from feedline_server.runtime.task_context import TaskGroup, get_context


@dataclass(eq=False)
class _Lease:
    value: Any
    memory: Reservation
    #: The streams and calls that retain it.
    groups: weakref.WeakSet[TaskGroup] = field(default_factory=weakref.WeakSet)


class SharedValues:
    """A value is charged to --max-memory while a stream uses it. Afterwards the array cache may keep it."""

    def __init__(self, environment: RuntimeEnvironment) -> None:
        self._memory_pool, self._cache = environment.memory_pool, environment.array_cache
        self._leases = weakref.WeakValueDictionary[Hashable, _Lease]()
        self._loads = SingleFlight()

    def get_or_load[V: Sized](self, key: Hashable, description: str, load: Callable[[Reservation], V]) -> V:
        """`load` must resize its reservation before it allocates. `description` names the value in errors."""

        def create_lease() -> _Lease:
            if (lease := self._leases.get(key)) is None:
                memory = self._memory_pool.reserve(description)
                if (value := self._cache.find(key)) is None:
                    value = load(memory)
                    if value.nbytes <= self._cache.capacity:
                        self._cache.put(key, value)
                memory.resize(value.nbytes)
                lease = self._leases[key] = _Lease(value, memory)
            return lease

        lease, group = self._leases.get(key) or self._loads.load(key, create_lease), get_context().group
        if group not in lease.groups:
            lease.groups.add(group)
            group.retain(lease)
        return cast(V, lease.value)
