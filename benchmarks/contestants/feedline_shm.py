"""feedline_tcp with a unix socket, which enables shared memory."""

import tempfile
from collections.abc import Callable

import feedline as fl
from contestants.feedline_tcp import start_server, time_stream
from harness import Workload


def measure_throughput(workload: Workload, build: Callable[[], fl.Dataset], variant: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory, start_server(listen=f"unix:{directory}/socket") as server:
        return time_stream(workload, build(), server.address, variant)
