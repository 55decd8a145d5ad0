"""Many streams, and stalled ones. With LONG_TESTS=1 these run at full size and print their figures."""

import asyncio
import contextlib
import gc
import subprocess
import sys
import threading
import time
from itertools import islice

import grpc
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from grpc_health.v1 import health_pb2, health_pb2_grpc

import feedline as fl
from feedline.v1.service_pb2 import STREAM_STATE_HELD
from support import servers
from support.servers import IS_LONG_RUN, list_streams, wait_until
from support.transports import CLIENT_OPTIONS, SERVER_FLAGS, get_transports, on_every_transport

MIB = 1 << 20
#: These values need all 8 bytes, so compact frames are no smaller.
LARGE_VALUES = fl.range(2**40, 2**60)
#: The allocator retains freed memory, and the pools start threads on demand.
MAX_GROWTH = {"MiB": 100, "threads": 12, "descriptors": 2}


def measure_usage(process):
    return {"MiB": process.memory_info().rss // MIB, "threads": process.num_threads(), "descriptors": process.num_fds()}


@contextlib.contextmanager
def assert_no_leak(server):
    processes = {"server": server.process_info, "client": psutil.Process()}
    processes |= {f"worker {number}": worker for number, worker in server.get_workers().items()}
    initial_usages = {name: measure_usage(process) for name, process in processes.items()}
    yield

    def find_excess():
        return [
            (name, resource, initial_usages[name][resource], amount)
            for name, process in processes.items()
            for resource, amount in measure_usage(process).items()
            if amount > initial_usages[name][resource] + MAX_GROWTH[resource]
        ]

    with contextlib.suppress(AssertionError):
        wait_until(lambda: not find_excess())
    assert not find_excess()
    for name, process in processes.items():
        print(f"\n{name}: {initial_usages[name]} before, {measure_usage(process)} after")


@on_every_transport
def test_cancelled_streams_leak_nothing(start_server, transport):
    server = start_server("--threads=2", "--log-level=warning", *SERVER_FLAGS[transport])
    with server.client() as client:
        client.create("0", LARGE_VALUES.shuffle().batch(64))
        client.create("1", LARGE_VALUES.unique().shuffle(window=1000).batch(64))

        def open_and_cancel_streams(stream_count):
            for index in range(stream_count):
                stream = client.stream(str(index % 2), world_size=1 + index % 3, tail="drop")
                if index % 5:
                    next(stream)
                if index % 7:  # The others are only dropped.
                    stream.close()
            del stream
            wait_until(lambda: not list_streams(client))
            gc.collect()

        open_and_cancel_streams(1000 if IS_LONG_RUN else 35)
        with assert_no_leak(server):
            open_and_cancel_streams(10_000 if IS_LONG_RUN else 105)
    wait_until(lambda: "feedline-stream" not in [thread.name for thread in threading.enumerate()])
    assert server.log.read_text() == ""


async def test_abandoned_async_loop_closes_its_stream(server, client):
    client.create("ds", LARGE_VALUES)
    async with fl.AsyncClient(server.address) as async_client:
        async for _ in async_client.stream("ds"):
            assert list_streams(client)
            break
        await asyncio.to_thread(wait_until, lambda: not list_streams(client))


@on_every_transport
def test_stalled_reader_uses_bounded_memory(server, client, transport):
    def wait_until_backpressured(min_seconds):
        def is_backpressured():
            (status,) = [status for status in list_streams(client) if status.name == "stalled"]
            return status.state == STREAM_STATE_HELD and status.state_seconds > min_seconds

        wait_until(is_backpressured, min_seconds + 30)

    client.create("stalled", LARGE_VALUES.batch(1000))
    with server.client(**CLIENT_OPTIONS[transport]) as reader, reader.stream("stalled") as stream:
        list(islice(stream, 5000))
        wait_until_backpressured(0.5)
        with assert_no_leak(server):
            wait_until_backpressured(60 if IS_LONG_RUN else 1)
        assert get_transports(client)[-1] == transport
        # The flow-control window is at most 64 MiB, and the client holds a few frames.
        assert (list_streams(client)[-1].row - stream.state_dict()["row"]) * 8 < 96 * MIB
        assert next(islice(stream, 20_000, None))["value"][0] == 2**40 + 25_000_000


READERS_SCRIPT = """
import asyncio, sys
import feedline as fl

async def read_stream(client, name, batch_counts, index):
    async for _ in client.stream(name):
        batch_counts[index] += 1
        await asyncio.sleep(0)

async def main(address, stream_count, min_seconds):
    batch_counts = [0] * stream_count
    clients = [fl.AsyncClient(address) for _ in range(stream_count // 10)]
    tasks = [
        asyncio.create_task(read_stream(clients[index % len(clients)], str(index % 2), batch_counts, index))
        for index in range(stream_count)
    ]
    await asyncio.sleep(min_seconds)
    async with asyncio.timeout(240):
        while min(batch_counts) < 3:
            await asyncio.sleep(0.1)
    assert not any(task.done() for task in tasks)
    print(min(batch_counts), max(batch_counts))
    for client in clients:
        await client.close()
    await asyncio.gather(*tasks, return_exceptions=True)

asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
"""


@on_every_transport
def test_many_streams_progress_while_health_checks_are_served(start_server, transport):
    server = start_server(*SERVER_FLAGS[transport], *[] if IS_LONG_RUN else ["--block-bytes=256KiB"])
    with server.client() as client:
        client.create("0", LARGE_VALUES.shuffle().batch(8192))
        client.create("1", fl.range(2**40, 2**40 + 50_000).unique().shuffle(window=10_000).repeat().batch(8192))
    stream_count, min_seconds = (200, 20) if IS_LONG_RUN else (30, 0)
    command, latencies = [sys.executable, "-c", READERS_SCRIPT, server.address, str(stream_count), str(min_seconds)], []
    with grpc.insecure_channel(server.address) as channel, subprocess.Popen(command, stdout=subprocess.PIPE) as readers:
        check_health = health_pb2_grpc.HealthStub(channel).Check
        while readers.poll() is None:
            start_time = time.perf_counter()
            response = check_health(health_pb2.HealthCheckRequest(), timeout=60)
            latencies.append(time.perf_counter() - start_time)
            assert response.status == health_pb2.HealthCheckResponse.SERVING
            time.sleep(0.02)
        assert readers.returncode == 0
        min_batches, max_batches = map(int, readers.stdout.read().split())
    latencies.sort()
    median, p99, maximum = (1000 * latencies[int(quantile * (len(latencies) - 1))] for quantile in (0.5, 0.99, 1))
    print(f"\n{min_batches} to {max_batches} batches a stream; {len(latencies)} health checks, in ms: ", end="")
    print(f"median {median:.0f}, p99 {p99:.0f}, maximum {maximum:.0f}; server {measure_usage(server.process_info)}")


@on_every_transport
def test_closed_stream_releases_its_resources_without_garbage_collection(
    start_server, tmp_path_factory, monkeypatch, transport
):
    script = "import gc; from feedline_server.cli import main; gc.disable(); main()"
    monkeypatch.setattr(servers, "FEEDLINE_COMMAND", [sys.executable, "-c", script])
    cache_directory = tmp_path_factory.mktemp("cache")
    server = start_server("--max-memory=70MiB", f"--cache-dir={cache_directory}", *SERVER_FLAGS[transport])
    with server.client() as client:
        client.create("ds", LARGE_VALUES.filter("value > 0").shuffle(window=3_000_000).batch(10_000))

        def try_read():
            with contextlib.suppress(fl.ResourceExhaustedError), client.stream("ds") as stream:
                return len(list(islice(stream, 10))) == 10

        for _ in range(3):  # Two windows do not fit.
            wait_until(try_read)

        def has_cache_file():
            files = [
                file for process in server.list_processes() for file in process.memory_maps() + process.open_files()
            ]
            return any(str(cache_directory) in file.path for file in files)

        pq.write_table(pa.table({"value": np.arange(100_000)}), server.directory / "a.parquet")
        client.create("shuffled", fl.read_parquet("a.parquet").shuffle().repeat().batch(10_000))
        with client.stream("shuffled") as stream:
            next(stream)
            assert has_cache_file()
        client.delete("shuffled", force=True)
        wait_until(lambda: not has_cache_file())
