"""Measures rows per second of server CPU time, for docs/sizing.md: `python benchmarks/sizing.py [WORKLOAD...]`."""

import argparse
import asyncio
import tempfile
import time

import psutil

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import TIMED_SECONDS, ThroughputTimer, Workload, load_workloads


def get_cpu_seconds(pid: int) -> tuple[float, float]:
    """Returns the CPU time of the server including its worker processes, and that of its event loop's thread."""
    server = psutil.Process(pid)
    total = sum(sum(process.cpu_times()[:2]) for process in (server, *server.children(recursive=True)))
    return total, next(thread.user_time + thread.system_time for thread in server.threads() if thread.id == pid)


def measure_rows_per_cpu_second(workload: Workload, listen: str) -> list[float]:
    """Returns the rows per CPU second of the whole server and of its event loop, after the first batch."""
    with start_server(listen=listen) as server, fl.Client(server.address) as client:
        client.create("bench", next(iter(workload.builders["feedline"].values()))())
        stream, timer, batch_count = client.stream("bench"), ThroughputTimer(workload), 0
        next(stream)
        timer.record_batch()
        before = get_cpu_seconds(server.pid)
        for _ in stream:
            batch_count += 1
            if not timer.record_batch():
                break
        row_count = workload.rows_per_pass or batch_count * workload.batch_size
        return [
            row_count / max(end - start, 0.01) for end, start in zip(get_cpu_seconds(server.pid), before, strict=True)
        ]


async def measure_many_ranks(workload: Workload, world_size: int) -> str:
    """Reads all ranks of one job in lockstep, each with its own connection. Returns a table row."""
    with start_server() as server:
        clients = [fl.AsyncClient(server.address, connect_timeout=120, keepalive=120) for _ in range(world_size)]
        await clients[0].create("bench", workload.builders["feedline"][""]())
        idle_rss = psutil.Process(server.pid).memory_info().rss
        streams = [client.stream("bench", rank=rank, world_size=world_size) for rank, client in enumerate(clients)]

        async def run_steps(count: int) -> None:
            for _ in range(count):
                await asyncio.gather(*map(anext, streams))

        await run_steps(200)  # Lets frame sizes and buffers reach their steady state.
        before, step_count, deadline = get_cpu_seconds(server.pid)[0], 0, time.monotonic() + TIMED_SECONDS
        while time.monotonic() < deadline:
            await run_steps(64)
            step_count += 64
        rate = step_count * world_size * workload.batch_size / (get_cpu_seconds(server.pid)[0] - before)
        mib_per_rank = (psutil.Process(server.pid).memory_info().rss - idle_rss) / world_size / 2**20
        for client in clients:
            await client.close()
    return f"| {workload.name} | {world_size} | {rate:,.0f} | {mib_per_rank:.0f} |"


def main() -> None:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["range", "sparse", "tokens", "dense"])
    parser.add_argument("--ranks", type=int, action="append", help="instead, read each workload with this many ranks")
    options = parser.parse_args()
    if options.ranks:
        print("| workload | ranks | rows per CPU second | server MiB per rank |\n|---|--:|--:|--:|")
    else:
        print("| workload | TCP | TCP, event loop | shared memory | shared memory, event loop |\n|---|--:|--:|--:|--:|")
    for workload in map(workloads.__getitem__, options.workloads):
        workload.prepare()
        for ranks in options.ranks or ():
            print(asyncio.run(measure_many_ranks(workload, ranks)), flush=True)
        if not options.ranks:
            with tempfile.TemporaryDirectory() as directory:
                rates = measure_rows_per_cpu_second(workload, "127.0.0.1:0") + measure_rows_per_cpu_second(
                    workload, f"unix:{directory}/socket"
                )
            print(f"| {workload.name} | {' | '.join(f'{rate:,.0f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
