"""The maximum throughput of a workload's computation: direct library calls on every core, without a server."""

import itertools
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

import inputs
from harness import DATA_DIRECTORY, WORKLOADS, map_on_all_cores
from workloads import core, files, wide  # noqa: F401 (they define the workloads)
from workloads.vision import IMAGE_COUNT, IMAGE_SIZE


def tune_allocator_like_server() -> None:
    from feedline_server.runtime.process import tune_allocator

    tune_allocator(os.process_cpu_count())


def count_batches(name: str, row_counts: Iterable[int]) -> Iterator[None]:
    """Yields once for each full batch of workload `name` in the running total of `row_counts`."""
    remainder = 0
    for row_count in row_counts:
        batch_count, remainder = divmod(remainder + row_count, WORKLOADS[name].batch_size)
        yield from itertools.repeat(None, batch_count)


def allocate_shared_buffers(size: int) -> np.ndarray:
    """Returns two buffers per core, so that one can be written while the other is in use."""
    count = 2 * os.process_cpu_count()
    return np.frombuffer(mmap.mmap(-1, count * size, mmap.MAP_SHARED), np.uint8).reshape(count, size)


def gather_random_rows(path: Path | str, task_bytes: int, uses_numpy: bool = False) -> Iterator[np.ndarray]:
    """Yields arrays of random rows of the .npy file, gathered into shared memory by the server's kernel or by NumPy."""
    from feedline._wire.frames import allocate_aligned
    from feedline_server.kernels.gather import gather_rows

    rows = np.load(path, mmap_mode="r")
    row_bytes, source = rows[0].nbytes, allocate_aligned(rows.nbytes)
    source[:], row_count = rows.reshape(-1).view(np.uint8), task_bytes // row_bytes
    buffers = allocate_shared_buffers(row_count * row_bytes)

    def gather(task_index: int) -> np.ndarray:
        indices = np.random.default_rng(task_index).integers(0, len(rows), row_count)
        out = buffers[task_index % len(buffers)]
        if uses_numpy:
            source.reshape(-1, row_bytes).take(indices, 0, out.reshape(-1, row_bytes), mode="clip")
        else:
            gather_rows(source, indices, indices[:0], row_bytes, out)
        return out.reshape(row_count, row_bytes)

    return map_on_all_cores(gather)


def copy_batches(name: str, path: Path | str, task_bytes: int, uses_numpy: bool = False) -> Iterator[None]:
    return count_batches(name, map(len, gather_random_rows(path, task_bytes, uses_numpy)))


def decode_jpegs() -> Iterator[np.ndarray]:
    """Decodes in-memory files, and resizes them with OpenCV's default filter, which does not antialias."""
    import cv2

    tune_allocator_like_server()
    cv2.setNumThreads(1)
    contents = [np.fromfile(path, np.uint8) for path in DATA_DIRECTORY.glob("jpegs/*/*.jpg")]

    def decode(batch_index: int) -> np.ndarray:
        batch = np.empty((32, *IMAGE_SIZE, 3), np.uint8)
        for data, out in zip(contents[len(batch) * batch_index % IMAGE_COUNT :], batch, strict=False):
            cv2.resize(cv2.imdecode(data, cv2.IMREAD_COLOR_RGB), IMAGE_SIZE, out)
        return batch

    return map_on_all_cores(decode)


def shuffle_parquet() -> Iterator[None]:
    """Each core decodes one file, a window at a time, and permutes the window into shared memory."""
    tune_allocator_like_server()
    import pyarrow.parquet as pq

    paths = files.get_shard_paths("parquet")
    buffers = allocate_shared_buffers(files.WINDOW * 8 * len(files.COLUMN_TYPES))

    def decode(task_index: int) -> int:
        parquet = pq.ParquetFile(paths[task_index % len(paths)], pre_buffer=False)
        for window in parquet.iter_batches(files.WINDOW, use_threads=False):
            order = np.random.default_rng(task_index).permutation(len(window))
            free_space = buffers[task_index % len(buffers)]
            for values in (column.to_numpy() for column in window.columns):
                values.take(order, out=free_space[: values.nbytes].view(values.dtype), mode="wrap")
                free_space = free_space[values.nbytes :]
        return parquet.metadata.num_rows

    return count_batches("table", map_on_all_cores(decode))


def parse_csv() -> Iterator[None]:
    """Each core parses one file with Arrow, with the column types given."""
    tune_allocator_like_server()
    from pyarrow import csv

    paths, options = files.get_shard_paths("csv"), csv.ReadOptions(use_threads=False)
    types = csv.ConvertOptions(column_types=csv.read_csv(paths[0]).schema)
    tables = map_on_all_cores(
        lambda task_index: csv.read_csv(paths[task_index % len(paths)], options, convert_options=types)
    )
    return count_batches("csv", map(len, tables))


def create_strings() -> Iterator[np.ndarray]:
    """Converts in-memory bytes to arrays of str. This is the trainer's part of the work, and runs on one core."""
    lines = Path(inputs.prepare_paths("short", "txt")[0]).read_bytes().splitlines()
    batch_size = WORKLOADS["short_strings"].batch_size
    batches = [b"\n".join(lines[start : start + batch_size]) for start in range(0, len(lines), batch_size)]
    del lines
    return (np.fromiter(batch.decode().split("\n"), object, batch_size) for batch in itertools.cycle(batches))


for name, description, build in (
    ("dense", "one copy", lambda: copy_batches("dense", DATA_DIRECTORY / "dense.npy", 64 << 20)),
    ("tokens", "one copy", lambda: copy_batches("tokens", DATA_DIRECTORY / "tokens.npy", 64 << 20)),
    (
        "batch_65536",
        "one copy",
        lambda: copy_batches("batch_65536", inputs.prepare_paths("vectors", "npy")[0], 16 << 20),
    ),
    ("jpeg", "OpenCV alone", decode_jpegs),
    ("table", "Arrow and one copy", shuffle_parquet),
    ("csv", "Arrow alone", parse_csv),
    ("short_strings", "creating the strings", create_strings),
):
    WORKLOADS[name].register("plain", f"ceiling: {description}")(build)
