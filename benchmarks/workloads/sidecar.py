"""`tokens` and `dense` on one host: Feedline over shared memory, and the loaders that it would replace.

Each peer gathers a whole batch with one call, from arrays that are in memory or memory-mapped.
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from harness import DATA_DIRECTORY
from workloads.core import dense_workload, tokens_workload

BATCH_SIZE = 32


@functools.cache
def map_array(path: Path) -> np.ndarray:
    """Memory-maps the file, once in each worker process."""
    return np.asarray(np.load(path, mmap_mode="r"))


class RowGatherer:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __getitem__(self, indices: Any) -> np.ndarray:
        return map_array(self._path).take(indices, axis=0)


def build_grain_batches(path: Path) -> Any:
    import grain

    indices = grain.MapDataset.range(len(map_array(path))).shuffle(seed=0).repeat().batch(BATCH_SIZE)
    return indices.map(RowGatherer(path).__getitem__).to_iter_dataset(grain.ReadOptions(2, prefetch_buffer_size=8))


def build_loader_arguments(path: Path) -> dict[str, Any]:
    from torch.utils.data import BatchSampler, RandomSampler

    sampler = RandomSampler(range(len(map_array(path))), num_samples=2**40)
    return {"dataset": RowGatherer(path), "sampler": BatchSampler(sampler, BATCH_SIZE, True), "batch_size": None}


def build_loader_without_workers(path: Path) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(**build_loader_arguments(path))


def build_ray_blocks(path: Path, shuffle_buffer_size: int | None) -> Any:
    """Returns blocks of 64 MiB that are already in the object store, and the arguments of `iter_batches`."""
    import ray

    rows = np.load(path)
    ds = ray.data.from_numpy(np.array_split(rows, round(rows.nbytes / 2**26))).materialize()
    return ds.union(*[ds] * 7), {"local_shuffle_buffer_size": shuffle_buffer_size}


for workload, window in ((tokens_workload, 10_000), (dense_workload, 512)):
    path = DATA_DIRECTORY / f"{workload.name}.npy"
    workload.target_ratios |= {
        "ray_data": 3,
        "tf_local": 1.5,
        "grain_local": 1.5,
        "torch_loader": 1.5,
        "plain_loop": 1.5,
    }
    workload.best_settings["torch_loader"] = ("", "worker a core")
    workload.best_settings["grain_local"] = ("", "plain")
    workload.register("grain")(functools.partial(build_grain_batches, path))
    workload.register("torch")(functools.partial(build_loader_arguments, path))
    workload.register("plain", "PyTorch DataLoader without workers")(
        functools.partial(build_loader_without_workers, path)
    )
    workload.register("ray")(functools.partial(build_ray_blocks, path, window))
