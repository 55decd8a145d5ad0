"""Times every source and operator through every interface, and ranks them: `make bench SCRIPT=sweep`.

A case's slowdown is its time divided by a baseline from the same run. The baseline is the slower of two: delivering the
case's bytes and Python objects through that interface, and a plain loop that does the same job, if it has one.
Each timing is short, so it measures the start of a stream, with cold caches. For the steady rate, pass --seconds 2.
"""

import argparse
import asyncio
import fnmatch
import itertools
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import BENCHMARK_DIRECTORY
from sweep_cases import CASES, Case, build_pipeline
from workloads import bigtable

TRANSPORTS, CLIENTS = ("grpc", "bulk", "shm"), ("async", "sync", "torch")
#: Streams whose only cost is delivering bytes, arrays or strings.
BYTES_BASELINE = Case(lambda: fl.from_arrays({"x": np.ones((256, 16_384), np.float32)}), 16)
ARRAYS_BASELINE = Case(lambda: fl.from_arrays({f"c{index}": np.ones(65_536, np.float32) for index in range(8)}), 2)
STRINGS_BASELINE = Case(lambda: fl.from_arrays({"x": np.array(["text"] * 65_536, object)}), 1024)


class BurstTimer:
    """Measures a rate from the end of one burst to the end of another, because batches arrive one frame at a time.

    Frames start small and grow, so timing begins `seconds / 4` after the first batch.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._open_time = seconds, time.perf_counter()
        self._count, self._start, self._stop = 0, 0.0, math.inf
        self.first_batch_seconds = self.rate = 0.0

    def record_batches(self, count: int = 1) -> bool:
        """Adds `count` to the rate's numerator. Returns whether to read another batch."""
        now = time.perf_counter() - self._open_time
        self.first_batch_seconds = self.first_batch_seconds or now
        if now <= self.first_batch_seconds + self._seconds / 4:
            self._start = now
            return True
        self._count += count
        if now > self._start + 0.8 * self._seconds:
            self._stop = min(self._stop, now + 0.2 * self._seconds)
            self.rate = max(self.rate, self._count / (now - self._start))
        return now < self._stop


def time_sync(address: str, timer: BurstTimer) -> None:
    with fl.Client(address) as client, client.stream("case") as stream:
        all(timer.record_batches() for _ in stream)


def time_async(address: str, timer: BurstTimer) -> None:
    async def read_stream() -> None:
        async with fl.AsyncClient(address) as client, client.stream("case") as stream:
            async for _ in stream:
                if not timer.record_batches():
                    break

    asyncio.run(read_stream())


def time_torch(address: str, timer: BurstTimer) -> None:
    from feedline.torch import Feed

    all(timer.record_batches() for _ in Feed("case", address))


TIMING_FUNCTIONS = {"sync": time_sync, "async": time_async, "torch": time_torch}


def iterate_leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from itertools.chain(*map(iterate_leaves, value.values()))
    elif isinstance(value, fl.Ragged):
        yield from (*iterate_leaves(value.values), value.offsets)
    elif isinstance(value, fl.Sparse):
        yield from (value.indices, value.values)
    else:
        yield from value.ravel() if getattr(value, "dtype", None) == np.dtype(object) else [value]


class Result(NamedTuple):
    #: This and the next field are measured on the first interface.
    create_seconds: float
    first_batch_seconds: float
    #: Batches per second, by interface.
    rates: dict[str, float]
    #: The numbers of bytes, arrays and strings in an average batch.
    batch_contents: np.ndarray


def measure_case(case: Case, addresses: dict[str, str], clients: list[str], seconds: float) -> Result:
    ds, rates, latencies, values = build_pipeline(case), {}, [], []
    for transport, address in addresses.items():
        with fl.Client(address) as client:
            start_time = time.perf_counter()
            client.create("case", ds)
            latencies.append(time.perf_counter() - start_time)
            for name in clients:
                TIMING_FUNCTIONS[name](address, timer := BurstTimer(seconds))
                rates[f"{transport} {name}"] = timer.rate
                latencies.append(timer.first_batch_seconds)
            if not values:
                with client.stream("case") as stream:
                    values = [leaf for batch in itertools.islice(stream, 4) for leaf in iterate_leaves(batch)]
            client.delete("case", force=True)
    text_lengths = [len(value) for value in values if isinstance(value, str | bytes)]
    size = sum(text_lengths) + sum(getattr(value, "nbytes", 0) for value in values)
    return Result(*latencies[:2], rates, np.array([size, len(values) - len(text_lengths), len(text_lengths)]) / 4)


def time_loop(loop: Callable[[], Iterable[dict[str, Any]]], seconds: float) -> float:
    """Returns rows per second."""
    timer, passes = BurstTimer(seconds), (loop() for _ in itertools.count())
    all(timer.record_batches(len(next(iter(batch.values())))) for batches in passes for batch in batches)
    return timer.rate


def check_node_coverage() -> None:
    kinds = {node.WhichOneof("op") for case in CASES.values() for node in build_pipeline(case).to_proto().nodes}
    if missing := {field.name for field in fl.Pipeline().nodes.add().DESCRIPTOR.oneofs_by_name["op"].fields} - kinds:
        sys.exit(f"sweep_cases.py has no case with {', '.join(sorted(missing))}")


def run_sweep(names: list[str], addresses: dict[str, str], clients: list[str], seconds: float) -> None:
    baselines = [
        measure_case(case, addresses, clients, seconds) for case in (BYTES_BASELINE, ARRAYS_BASELINE, STRINGS_BASELINE)
    ]
    interfaces = [*baselines[0].rates]
    # The seconds per byte, per array and per string, for each interface.
    unit_costs = {
        key: 1
        / np.array([baseline.rates[key] * baseline.batch_contents[index] for index, baseline in enumerate(baselines)])
        for key in interfaces
    }
    print("| interface | GB/s | M arrays/s | M strings/s |\n|---|--:|--:|--:|")
    for key, cost in unit_costs.items():
        print(f"| {key} | " + " | ".join(f"{rate:.2f}" for rate in 1 / cost / [1e9, 1e6, 1e6]) + " |")
    lines = []
    for name in names:
        case, batch_size = CASES[name], CASES[name].batch_size or 1
        result = measure_case(case, addresses, clients, seconds)
        loop_rate = time_loop(case.plain_loop, seconds) if case.plain_loop else 0.0
        min_seconds = {
            key: max(cost @ result.batch_contents, loop_rate and batch_size / loop_rate)
            for key, cost in unit_costs.items()
        }
        slowdown = float(np.median([1 / (result.rates[key] * min_seconds[key]) for key in interfaces]))
        figures = [
            *(rate * batch_size for rate in result.rates.values()),
            max(result.rates.values()) * result.batch_contents[0] / 1e6,
        ]
        cells = [
            f"{figure:,.0f}" if figure else ""
            for figure in (*figures, loop_rate, 1e3 * result.create_seconds, 1e3 * result.first_batch_seconds)
        ]
        lines.append((slowdown, f"| {name} | {slowdown:.1f} | {' | '.join(cells)} |"))
        print(lines[-1][1], file=sys.stderr, flush=True)
    titles = [
        "slowdown",
        *(f"{key}, rows/s" for key in interfaces),
        "best MB/s",
        "plain loop",
        "create, ms",
        "first batch, ms",
    ]
    print(f"\n| case | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    print(*(line for _, line in sorted(lines, reverse=True)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="globs, such as 'csv *' or '* wide'; default: all")
    parser.add_argument("--transport", action="append", choices=TRANSPORTS)
    parser.add_argument("--client", action="append", choices=CLIENTS)
    parser.add_argument("--seconds", type=float, default=0.1, help="the duration of each timing")
    options = parser.parse_args()
    names = [name for name in CASES if any(fnmatch.fnmatch(name, glob) for glob in options.cases or ["*"])]
    if any("bigtable" in name for name in names):
        bigtable.start_emulator()
    if not options.cases:
        check_node_coverage()
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(BENCHMARK_DIRECTORY), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    with ExitStack() as stack:
        socket_address = f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/socket"
        server_options = {
            "grpc": (["--no-bulk"], "127.0.0.1:0"),
            "bulk": ([], "127.0.0.1:0"),
            "shm": ([], socket_address),
        }
        addresses = {
            transport: stack.enter_context(
                start_server("--plugin=sweep_cases", *server_options[transport][0], listen=server_options[transport][1])
            ).address
            for transport in options.transport or TRANSPORTS
        }
        run_sweep(names, addresses, options.client or [*CLIENTS], options.seconds)


if __name__ == "__main__":
    main()
