"""PyTorch's DataLoader. `build` returns its keyword arguments, such as the dataset and the batch size."""

import os
from collections.abc import Callable
from typing import Any

import torch

from harness import Workload, time_batches


def measure_throughput(workload: Workload, build: Callable[[], dict[str, Any]], variant: str) -> dict[str, float]:
    """Uses one worker per core, or one more. Workers are forked, so they share the dataset's memory."""
    torch.set_num_threads(1)
    worker_count = os.process_cpu_count() + (variant == "spare worker")
    loader = torch.utils.data.DataLoader(**build(), num_workers=worker_count, multiprocessing_context="fork")
    return time_batches(workload, loader)
