"""The behavior that is specific to the asyncio client: concurrent tasks, and forks."""

import asyncio
import os
import subprocess
import sys

import pytest

import feedline as fl
from support.servers import IS_LONG_RUN, wait_until

FORKING_PROGRAM = """
import asyncio, os, sys, time
import numpy as np
import feedline as fl

def fork_and_wait():
    if not (child := os.fork()):
        time.sleep(0.02)
        os._exit(0)
    return os.waitpid(child, 0)[1]

async def main():
    async with fl.AsyncClient(sys.argv[1]) as client:
        idle_stream, busy_stream = client.stream("endless"), client.stream("numbers")
        expected = np.arange(10**5) + 2**40
        for index in range(int(sys.argv[2])):
            assert (await anext(idle_stream))["value"] == index
            for _ in range(10):
                assert np.array_equal((await anext(busy_stream))["value"], expected)
                expected += 10**5
            describe_task = asyncio.create_task(client.describe("numbers"))
            await asyncio.sleep(0)
            assert (fork_and_wait() if index % 2 else await asyncio.to_thread(fork_and_wait)) == 0
            assert (await describe_task).name == "numbers"

asyncio.run(main())
"""


def test_fork_during_streams_and_calls_affects_neither_process(client):
    client.create("endless", fl.range(10**15).filter("value < 100"))
    client.create("numbers", fl.range(2**40, 2**50).batch(10**5))
    environment = {name: value for name, value in os.environ.items() if name != "GRPC_ENABLE_FORK_SUPPORT"}
    result = subprocess.run(
        [sys.executable, "-c", FORKING_PROGRAM, client.address, str(60 if IS_LONG_RUN else 16)],
        env=environment,
        timeout=200,
    )
    assert result.returncode == 0


async def test_tasks_sharing_stream_get_each_element_once(client):
    async def read_first_values(stream):
        values = []
        async for batch in stream:
            values.append(int(batch["value"][0]))
            await asyncio.sleep(0)
        return values

    client.create("ds", fl.range(10**7).batch(1000))
    async with fl.AsyncClient(client.address) as reader:
        stream = reader.stream("ds")
        values_by_task = await asyncio.wait_for(asyncio.gather(*(read_first_values(stream) for _ in range(3))), 30)
    assert sorted(value for values in values_by_task for value in values) == list(range(0, 10**7, 1000))
    assert stream.state_dict()["row"] == 10**7


async def test_close_wakes_every_waiting_task(client):
    client.create("ds", fl.range(10**15).filter("value < 1"))
    async with fl.AsyncClient(client.address) as reader, reader.stream("ds") as stream:
        await anext(stream)
        reads = [asyncio.ensure_future(anext(stream)) for _ in range(2)]
        await asyncio.sleep(0.01)
    for read in reads:
        with pytest.raises(fl.FailedPreconditionError, match="closed"):
            await asyncio.wait_for(read, 10)


async def test_stream_with_ready_frames_yields_to_other_tasks(client):
    client.create("ds", fl.range(2**40, 2**50).batch(10**6))
    async with fl.AsyncClient(client.address) as reader, reader.stream("ds") as stream:
        wait_until(lambda: stream._fetcher._events.qsize() == 2)
        other_task = asyncio.create_task(asyncio.sleep(0, "ran"))
        for _ in range(3):
            await anext(stream)
        assert other_task.result() == "ran"
