"""Times two jobs on one process and on two workers: `make bench SCRIPT=scaling/workers`.

The servers stay open, and take turns. The clients only fetch batches, since they share the cores with the server.
"""

import argparse
import contextlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import feedline as fl
from contestants.feedline_tcp import start_server

BATCH_SIZE, JOB_COUNT = 256, 2
#: The number of servers, and their flags. The first is the baseline. A worker always has at least one thread.
SERVERS = {
    "1 process, 1 thread": (1, ["--workers=1", "--threads=1"]),
    "2 workers, 1 thread each": (1, ["--workers=2", "--threads=1"]),
    "ceiling: 2 servers, 1 thread each": (2, ["--workers=1", "--threads=1"]),
}
WARM_UP_SECONDS = 0.4
#: A batch that takes longer to fetch is the first of a frame that the client had to wait for.
MIN_WAIT_SECONDS = 0.001


def build_datasets() -> dict[str, fl.Dataset]:
    rng = np.random.default_rng(0)
    documents = [" ".join(f"Word{number}" for number in rng.zipf(1.3, 300) % 5000) for _ in range(2000)]
    texts = fl.from_arrays({"text": documents}).shuffle().repeat()
    histories = fl.from_arrays({"clicks": rng.integers(0, 1000, (5000, 128))}).shuffle().repeat()
    return {
        "documents of 2 KB": texts.apply("score_repetition").select("repetition").batch(BATCH_SIZE),
        "histories of int64[128]": histories.apply("select_recent_items").select("recent").batch(BATCH_SIZE),
    }


def measure_job(client: fl.Client, name: str, consumer: str, start_time: float, seconds: float) -> float:
    """Returns the rows per second between the arrivals of two frames, so that no frame counts partially."""
    arrivals, previous_time = [], start_time
    with client.stream(name, consumer=consumer) as stream:
        for batch_index, _ in enumerate(stream):
            now = time.perf_counter()
            if now > start_time + WARM_UP_SECONDS and now > previous_time + MIN_WAIT_SECONDS:
                arrivals.append((now, batch_index))
                if now > start_time + WARM_UP_SECONDS + seconds and len(arrivals) > 1:
                    break
            previous_time = now
    (first_time, first_index), (last_time, last_index) = arrivals[0], arrivals[-1]
    return BATCH_SIZE * (last_index - first_index) / (last_time - first_time)


def measure_jobs(clients: list[fl.Client], name: str, seconds: float) -> float:
    start_time = time.perf_counter()
    with ThreadPoolExecutor(len(clients)) as pool:
        futures = [
            pool.submit(measure_job, client, name, f"job-{index}", start_time, seconds)
            for index, client in enumerate(clients)
        ]
    time.sleep(0.2)  # The tasks of the closed streams finish.
    return sum(future.result() for future in futures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each server gets")
    parser.add_argument("--seconds", type=float, default=1.5, help="the timed part of a turn")
    options, datasets = parser.parse_args(), build_datasets()
    plugin_flag = f"--plugin={Path(__file__).with_name('row_functions.py')}"
    with contextlib.ExitStack() as cleanup:
        clients_by_server = {}
        for server_name, (server_count, flags) in SERVERS.items():
            addresses = [cleanup.enter_context(start_server(*flags, plugin_flag)).address for _ in range(server_count)]
            clients_by_server[server_name] = [
                cleanup.enter_context(fl.Client(addresses[job % server_count])) for job in range(JOB_COUNT)
            ]
        print(f"| Input | {' | '.join(SERVERS)} |\n|---|{'--:|' * len(SERVERS)}")
        for name, ds in datasets.items():
            for clients in clients_by_server.values():
                for client in clients:
                    client.create(name, ds)
            rounds = [
                [measure_jobs(clients, name, options.seconds) for clients in clients_by_server.values()]
                for _ in range(options.rounds)
            ]
            medians = [*map(statistics.median, zip(*rounds, strict=True))]
            print(
                f"| {name} | {' | '.join(f'{rate:,.0f} ({rate / medians[0]:.2f}x)' for rate in medians)} |", flush=True
            )


if __name__ == "__main__":
    main()
