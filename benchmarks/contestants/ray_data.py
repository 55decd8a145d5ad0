"""Ray Data on this host, read through streaming_split as a Ray Train worker reads it.

Ray queries cloud metadata addresses regardless of its settings, so run this in a loopback-only network namespace.
"""

import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from harness import Workload, time_batches


def measure_throughput(
    workload: Workload, build: Callable[[], tuple[Any, dict[str, Any]]], variant: str
) -> dict[str, float]:
    """`build` returns a dataset and the keyword arguments of `iter_batches`."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray must run in a network namespace that has only loopback")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        ds, options = build()
        (shard,) = ds.streaming_split(1)

        def iterate_batches() -> Any:
            while True:
                yield from shard.iter_batches(batch_size=workload.batch_size, prefetch_batches=4, **options)

        return time_batches(workload, iterate_batches())
    finally:
        time.sleep(3)  # Lets prefetching stop. A thread that calls Ray after the shutdown terminates the process.
        ray.shutdown()
