"""tf.data service: a dispatcher and a worker in another process, over loopback TCP."""

import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from harness import Workload, time_batches
from latency_relay import start_relay

service = tf.data.experimental.service


@contextmanager
def start_service(compression: str | None, *flags: str) -> Iterator[Callable[[Any], Any]]:
    """Yields a function that distributes a dataset to the new service."""
    command = [sys.executable, "-m", "contestants.tf_service", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        try:
            target = server.stdout.readline().strip()
            distribute = service.distribute(service.ShardingPolicy.OFF, target, compression=compression)
            yield lambda ds: ds.prefetch(tf.data.AUTOTUNE).apply(distribute).prefetch(tf.data.AUTOTUNE)
        finally:
            server.kill()


def measure_throughput(workload: Workload, build: Callable[[], Any], variant: str) -> dict[str, float]:
    """The variant "untuned" has one thread per core in each parallel stage. The autotuner may choose far fewer."""
    options = tf.data.Options()
    options.autotune.enabled = variant != "untuned"
    with start_service("AUTO" if variant == "compressed" else None) as distribute:
        return time_batches(workload, distribute(build().with_options(options)))


if __name__ == "__main__":
    dispatcher = service.DispatchServer()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (start_relay if "--far" in sys.argv else nullcontext)(f"localhost:{port}") as address:
        config = {"dispatcher_address": dispatcher.target.split("://")[1], "worker_address": address, "port": port}
        worker = service.WorkerServer(service.WorkerConfig(**config))
        print(dispatcher.target, flush=True)
        sys.stdin.read()
