"""Adjusts a worker's threads and caches to what the server's other workers use."""

import math
import threading
import time
from collections.abc import Sequence

from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.runtime.usage import Resource

_INTERVAL_SECONDS = 0.1


def compute_slot_limit(thread_count: int, worker_count: int, busy_count: int, other_busy_counts: Sequence[int]) -> int:
    """Returns how many of --threads a worker may use, given the slots that it and the others are using now.

    It always has an equal share among all workers. Beyond that it may take an equal share among the busy ones, or all
    unused slots. The limit at most doubles in one step, so that workers which start together do not each take them all.
    """
    busy_worker_count = 1 + sum(map(bool, other_busy_counts))
    available_count = max(math.ceil(thread_count / busy_worker_count), thread_count - sum(other_busy_counts))
    return max(math.ceil(thread_count / worker_count), min(2 * busy_count, available_count))


def start_balancing(environment: RuntimeEnvironment) -> None:
    """Starts a thread, since evicting a large file would block the event loop."""
    settings, usage, pool = environment.settings, environment.usage, environment.scheduler.compute

    def balance_periodically() -> None:
        while True:
            usage.publish_amount(Resource.COMPUTE_SLOTS, pool.count_busy_slots)
            busy_counts = pool.count_busy_slots(), usage.list_other_amounts(Resource.COMPUTE_SLOTS)
            pool.set_slot_limit(compute_slot_limit(settings.threads, settings.worker_count, *busy_counts))
            environment.memory_pool.reclaim_borrowed_memory()
            environment.disk_cache.evict_to_capacity()
            time.sleep(_INTERVAL_SECONDS)

    threading.Thread(target=balance_periodically, name="balancing", daemon=True).start()
