"""tf.data service through a relay that adds latency.

It fetches one element per round trip, so each variant is a number of elements to batch into one.
"""

from collections.abc import Callable
from typing import Any

from contestants.tf_service import start_service
from harness import Workload, time_batches


def measure_throughput(workload: Workload, build: Callable[[], Any], variant: str) -> dict[str, float]:
    with start_service(None, "--far") as distribute:
        ds = distribute(build()) if variant == "1" else distribute(build().batch(int(variant))).unbatch()
        return time_batches(workload, ds)
