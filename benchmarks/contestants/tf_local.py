"""tf.data in the trainer's process."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from harness import Workload, time_batches


def measure_throughput(workload: Workload, build: Callable[[], Any], variant: str) -> dict[str, float]:
    ds = build()
    return time_batches(workload, ds.prefetch(tf.data.AUTOTUNE) if variant == "prefetch" else ds)
