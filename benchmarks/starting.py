"""Times the import, the server's start, `create` and the first batch: `make bench SCRIPT=starting`.

With --cold, the kernel cache is an empty directory, which the first start fills as a container image's build does.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import time_call
from sweep_cases import CASES, build_pipeline

INDEXED_CASES = [
    "range large",
    "npy batch 1",
    "parquet narrow",
    "arrow short",
    "tfrecord short",
    "tar long",
    "files many",
    "megatron windows",
    "parse_example narrow",
    "decode_image 16",
    "graph 200",
]
#: These load kernels that the indexed cases do not.
OTHER_CASES = ["csv tiny", "jsonl tiny", "vocabulary tiny", "pack 16", "bucket 1"]


def time_import() -> float:
    script = "import time; start = time.perf_counter(); import feedline; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def time_server_start() -> float:
    start = time.perf_counter()
    with start_server() as server, fl.Client(server.address) as client:
        client.list()
        return time.perf_counter() - start


def time_first_batches(client: fl.Client, name: str, ds: fl.Dataset) -> list[float]:
    """Returns the seconds for `create`, and for the first batch of each of two streams."""

    def read_first_batch() -> None:
        with client.stream(name) as stream:
            next(stream)

    durations = [time_call(lambda: client.create(name, ds))]
    for _ in range(2):
        durations.append(time_call(read_first_batch))
        time.sleep(0.1)  # Lets the server discard its read-ahead.
    return durations


def main() -> None:
    datasets = {name: build_pipeline(CASES[name]) for name in INDEXED_CASES + OTHER_CASES}
    with tempfile.TemporaryDirectory() as cache_directory:
        if "--cold" in sys.argv:
            os.environ["FEEDLINE_KERNEL_DIR"] = cache_directory
        print(f"| measurement | seconds | target |\n|---|--:|--:|\n| the first start | {time_server_start():.2f} | |")
        initial_kernels = {*Path(cache_directory).rglob("*.nbc")}
        for title, measure, target in (
            ("a later start", time_server_start, 1.5),
            ("`import feedline`", time_import, 0.3),
        ):
            print(f"| {title} | {statistics.median(measure() for _ in range(3)):.2f} | {target} |", flush=True)
        print("\n| case | create, ms | first batch, ms | of a second stream | target |\n|---|--:|--:|--:|--:|")
        with start_server() as server, fl.Client(server.address) as client:
            for name, ds in datasets.items():
                cells = " | ".join(f"{1e3 * seconds:,.0f}" for seconds in time_first_batches(client, name, ds))
                print(f"| {name} | {cells} | {50 if name in INDEXED_CASES else ''} |", flush=True)
        if initial_kernels:
            later_kernels = {*Path(cache_directory).rglob("*.nbc")} - initial_kernels
            print(f"\nKernels compiled in the first run: {len(initial_kernels)}; after it: {len(later_kernels)}.")


if __name__ == "__main__":
    main()
