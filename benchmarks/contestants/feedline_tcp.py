"""Feedline over loopback TCP, with a consumer name, the server in another process, and shared memory off.

compare_commits.py runs this module against the packages of older commits, so it may use only the public API.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import feedline as fl
from harness import DATA_DIRECTORY, ThroughputTimer, Workload, time_batches


class Server(NamedTuple):
    address: str
    pid: int
    store_directory: str


@contextmanager
def start_server(*flags: str, listen: str = "127.0.0.1:0") -> Iterator[Server]:
    """Runs `feedline serve` with an empty store and with DATA_DIRECTORY as its data root.

    Only a unix: address gets shared memory, unless `flags` sets --shm-dir.
    """
    DATA_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as store_directory:
        common_flags = [
            "--grace=0",
            f"--listen={listen}",
            f"--store={store_directory}",
            f"--data-root={DATA_DIRECTORY}",
            *([] if listen.startswith("unix:") else ["--shm-dir="]),
        ]
        command = [sys.executable, "-m", "feedline_server", "serve", *common_flags, *flags]
        environment = {"FEEDLINE_WORKERS": "1", **os.environ}  # The default depends on the machine.
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                yield Server(process.stdout.readline().split()[2], process.pid, store_directory)
            finally:
                process.terminate()


def measure_throughput(workload: Workload, build: Callable[[], fl.Dataset], variant: str) -> dict[str, float]:
    with start_server() as server:
        return time_stream(workload, build(), server.address, variant)


def time_stream(workload: Workload, ds: fl.Dataset, address: str, variant: str) -> dict[str, float]:
    """Creates the dataset, and reads it with the client that `variant` names: "sync" or "async"."""
    with fl.Client(address) as client:
        client.create("bench", ds)
        if variant == "sync":
            return time_batches(workload, client.stream("bench", consumer="bench"))
    return asyncio.run(_time_async_stream(workload, address))


async def _time_async_stream(workload: Workload, address: str) -> dict[str, float]:
    timer = ThroughputTimer(workload)
    async with fl.AsyncClient(address) as client:
        async for _ in client.stream("bench", consumer="bench"):
            if not timer.record_batch():
                break
        return timer.get_result()
