"""Measures the cost of exact resume, and of tf.data's checkpoints: `make bench SCRIPT=resuming`."""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from threading import Barrier

import psutil

import feedline as fl
from contestants.feedline_tcp import Server, start_server
from harness import DATA_DIRECTORY, time_call
from run import run_script
from workloads import core

TOKENS = fl.read_npy("tokens.npy").shuffle()
UNIQUE = fl.read_npy("ids.npy").unique()


def print_row(title: str, feedline_result: str, tf_result: str = "", ratio: str = "") -> None:
    print(f"| {title} | {feedline_result} | {tf_result} | {ratio} |", flush=True)


def measure_checkpoints(client: fl.Client, server: Server) -> None:
    tf_results = run_script("tf_checkpoints.py", in_peers_environment=True)
    client.create("tokens", TOKENS.repeat().batch(32))
    with client.stream("tokens") as stream:
        list(islice(stream, 100))
        print_row(
            "`tokens` state", f"{len(json.dumps(stream.state_dict()))} B", f"{tf_results['tokens'][0] / 1e6:.0f} MB"
        )

    client.create("unique", UNIQUE.batch(1000))
    with client.stream("unique", consumer="job") as stream:
        list(islice(stream, 1000))
        save_seconds = time_call(stream.commit)
        key_count = 1_000_000 + sum(len(batch["value"]) for batch in stream)
    restore_seconds = statistics.median(
        time_call(lambda: next(client.stream("unique", consumer="job"))) for _ in range(5)
    )
    store_bytes = sum(path.stat().st_blocks * 512 for path in Path(server.store_directory).rglob("*"))
    tf_bytes, *tf_durations = tf_results["unique"]
    print_row("`unique`, bytes stored per key", f"{store_bytes / key_count:.1f}", f"{tf_bytes / 1e6:.0f}")
    for title, seconds, tf_seconds in zip(
        ("save", "restore"), (save_seconds, restore_seconds), tf_durations, strict=True
    ):
        print_row(
            f"`unique`, {title} after 1 M keys",
            f"{seconds * 1000:.1f} ms",
            f"{tf_seconds * 1000:.0f} ms",
            f"{tf_seconds / seconds:.0f}x",
        )


def measure_state_dict(client: fl.Client, server: Server) -> None:
    """Alternates short intervals with and without `state_dict()`, because the difference is below the timing noise."""
    for name, ds, step_count in (
        ("tokens", TOKENS.repeat().batch(32), 400),
        ("range", fl.range(10**12).batch(1024), 6400),
    ):
        client.create(name, ds)
        seconds = [0.0, 0.0]
        with client.stream(name) as stream:
            for interval in range(-8, 120):
                saves_state, start = interval % 4 in (1, 2), time.perf_counter()
                for _ in islice(stream, step_count):
                    if saves_state:
                        stream.state_dict()
                seconds[saves_state] += (time.perf_counter() - start) * (interval >= 0)
            microseconds_per_call = (
                time_call(lambda stream=stream: [stream.state_dict() and None for _ in range(10**5)]) * 10
            )
        print_row(
            f"`state_dict()` on every step of `{name}`",
            f"{1 - seconds[0] / seconds[1]:+.1%} ({microseconds_per_call:.2f} µs per call)",
        )


def measure_eight_ranks(client: fl.Client, server: Server) -> None:
    def measure_cpu_seconds(world_size: int) -> float:
        barrier = Barrier(world_size)

        def read_rank(rank: int) -> None:
            for step, _ in enumerate(client.stream("ranks", rank=rank, world_size=world_size, tail="drop")):
                if step % 50 == 0:  # Keeps the ranks in lockstep, as a trainer's all-reduce does.
                    barrier.wait()

        before = sum(psutil.Process(server.pid).cpu_times()[:2])
        with ThreadPoolExecutor(world_size) as pool:
            list(pool.map(read_rank, range(world_size)))
        return sum(psutil.Process(server.pid).cpu_times()[:2]) - before

    pipelines = {
        "indexed (`tokens`)": TOKENS.repeat(8).batch(32),
        "sequential (`unique`)": UNIQUE.repeat(8).batch(1024),
    }
    for title, ds in pipelines.items():
        client.create("ranks", ds, replace=True)
        measure_cpu_seconds(8)
        one_rank_seconds, eight_rank_seconds = map(
            statistics.median, zip(*((measure_cpu_seconds(1), measure_cpu_seconds(8)) for _ in range(3)), strict=True)
        )
        print_row(
            f"server CPU for 8 ranks and for 1, {title}",
            f"{eight_rank_seconds:.2f} s and {one_rank_seconds:.2f} s",
            "",
            f"{eight_rank_seconds / one_rank_seconds:.2f}x",
        )


def measure_large_shuffle(client: fl.Client, server: Server) -> None:
    before = psutil.Process(server.pid).memory_info().rss
    client.create("huge", fl.range(10**12).shuffle().batch(1000))
    first_batch_seconds = time_call(lambda: next(client.stream("huge")))
    state = client.stream("huge", start=5 * 10**8).state_dict()
    resume_seconds = time_call(lambda: next(client.stream("huge", state=state)))
    growth_mib = (psutil.Process(server.pid).memory_info().rss - before) / 2**20
    print_row(
        "shuffled range(10^12): first batch, resume halfway, memory growth",
        f"{first_batch_seconds * 1e3:.1f} ms, {resume_seconds * 1e3:.1f} ms, {growth_mib:+.0f} MiB",
    )


#: By the name that selects each on the command line.
MEASUREMENTS = {
    "checkpoints": measure_checkpoints,
    "state_on_every_step": measure_state_dict,
    "eight_ranks": measure_eight_ranks,
    "a_trillion_rows": measure_large_shuffle,
}


def main(selected_names: list[str]) -> None:
    DATA_DIRECTORY.mkdir(exist_ok=True)
    core.tokens_workload.prepare()
    core.unique_workload.prepare()
    print("| Measurement | Feedline | tf.data | Ratio |\n|---|--:|--:|--:|")
    for name in selected_names or MEASUREMENTS:
        with start_server() as server, fl.Client(server.address) as client:
            MEASUREMENTS[name](client, server)


if __name__ == "__main__":
    main(sys.argv[1:])
