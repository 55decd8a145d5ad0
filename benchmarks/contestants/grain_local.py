"""Grain in the trainer's process, or with one worker process per core. `build` returns an IterDataset."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import Any

import grain
from absl import flags

from harness import Workload, time_batches


def measure_throughput(workload: Workload, build: Callable[[], Any], variant: str) -> dict[str, float]:
    flags.FLAGS.mark_as_parsed()
    ds = build()
    if variant == "processes":
        ds = ds.mp_prefetch(grain.MultiprocessingOptions(os.process_cpu_count(), per_worker_buffer_size=4))
    with closing(iter(ds)) as batches:
        return time_batches(workload, batches)
