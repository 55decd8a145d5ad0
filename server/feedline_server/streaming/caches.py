"""Connects stored datasets to the cache store. Its modules are imported on first use, because they have kernels."""

from feedline.v1.service_pb2 import Dataset
from feedline_server.operators.cache.operator import Cache
from feedline_server.planner.builder import Plan
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.task_context import TaskGroup
from feedline_server.store.base import StorePrefix


def is_length_pending(description: Dataset) -> bool:
    """Only a dataset with a cache can be indexed without a known cardinality."""
    return description.indexed and description.cardinality.unknown


def register_caches(
    environment: RuntimeEnvironment, dataset: str, plan: Plan, store_prefix: StorePrefix, is_newest_version: bool
) -> None:
    """Records the caches of one version. Those of the newest start to fill, and those that it replaces stop."""
    from feedline_server.operators.cache.store import CacheStore

    caches = [node for node in plan.nodes if isinstance(node, Cache)]
    for cache in caches:
        cache.store_prefix.value = store_prefix
    with TaskGroup(dataset).activate():
        environment.get_shared(CacheStore).add_dataset(
            dataset, {cache.layout: cache for cache in caches}, is_newest_version
        )


def release_caches(environment: RuntimeEnvironment, dataset: str) -> None:
    from feedline_server.operators.cache.store import CacheStore

    environment.get_shared(CacheStore).release_dataset(dataset)
