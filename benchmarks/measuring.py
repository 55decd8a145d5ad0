"""Measures the throughput that per-node metrics cost: `make bench SCRIPT=measuring`.

Two runs of a server differ by more than that cost, so one server disables and enables its metrics every 0.1 s while it
serves one stream over TCP.
"""

import argparse
import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import feedline as fl

DISABLE_METRICS, ENABLE_METRICS = signal.SIGUSR1, signal.SIGUSR2


def build_chain(add_node: Callable[[fl.Dataset], fl.Dataset]) -> fl.Dataset:
    ds = fl.range(2**50)
    for _ in range(198):
        ds = add_node(ds)
    return ds.batch(1024)


DATASETS = {
    "range": fl.range(2**50).batch(1024),
    "tokens": fl.read_npy("tokens.npy").shuffle().repeat().batch(32),
    "200 nodes": build_chain(lambda ds: ds.map({"value": "value + 1"})),
    "200 idle nodes": build_chain(lambda ds: ds.select("value")),  # The worst case: the nodes do no work.
}


def run_server() -> None:
    """Runs `feedline serve` with signal handlers that switch its per-node metrics."""
    from feedline_server.cli import main as run_cli
    from feedline_server.runtime.metrics import StreamMetrics

    # Without a task timer, `measure_call` only calls its function.
    patch = mock.patch.object(StreamMetrics, "measure_task", staticmethod(contextlib.nullcontext))
    signal.signal(DISABLE_METRICS, lambda *_: patch.start())
    signal.signal(ENABLE_METRICS, lambda *_: patch.stop())
    run_cli()


@contextlib.contextmanager
def start_server(directory: str) -> Iterator[tuple[subprocess.Popen[str], fl.Client]]:
    flags = ["--workers=1", "--listen=127.0.0.1:0", f"--store={directory}/store", f"--data-root={directory}"]
    with subprocess.Popen([sys.executable, __file__, "serve", *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            with fl.Client(server.stdout.readline().split()[2]) as client:
                yield server, client
        finally:
            server.kill()


def measure_overhead(server: subprocess.Popen[str], stream: fl.Stream, pair_count: int) -> tuple[float, float]:
    """Returns the fraction of the throughput that is lost with metrics enabled, and its standard error."""

    def measure_rate(signal_number: signal.Signals, seconds: float = 0.1) -> float:
        server.send_signal(signal_number)
        start_time = time.perf_counter()
        batch_count = next(count for count, _ in enumerate(stream, 1) if time.perf_counter() > start_time + seconds)
        return batch_count / (time.perf_counter() - start_time)

    measure_rate(ENABLE_METRICS, 0.4)  # Lets frames reach their full size.
    rates = np.array([(measure_rate(DISABLE_METRICS), measure_rate(ENABLE_METRICS)) for _ in range(pair_count)])
    losses = (rates[:, 0] - rates[:, 1]) / rates[:, 0].mean()
    return losses.mean(), losses.std(ddof=1) / pair_count**0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=100, help="how many times the metrics are disabled and enabled")
    pair_count = parser.parse_args().turns
    print("| Pipeline | Throughput lost |\n|---|--:|")
    with tempfile.TemporaryDirectory() as directory, start_server(directory) as (server, client):
        np.save(Path(directory, "tokens.npy"), np.random.default_rng(0).integers(0, 50_000, (16_384, 2048), np.int32))
        for name, ds in DATASETS.items():
            client.create(name, ds)
            with client.stream(name) as stream:
                loss, standard_error = measure_overhead(server, stream, pair_count)
            print(f"| {name} | {loss:+.1%} ± {standard_error:.1%} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        run_server()
    else:
        main()
