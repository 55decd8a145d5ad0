"""Three replicas that share nothing but a bucket, behind one address."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import cycle, islice

import numpy as np
import pytest

import feedline as fl
from support.balancer import Balancer
from support.s3 import S3
from support.servers import IS_LONG_RUN, Server, list_streams, wait_until

WORLD_SIZE, BATCH_SIZE = 4, 8
#: Rows of 8 KiB, so that only a small part of a stream is ever in flight.
PAYLOADS = fl.from_arrays({"payload": np.random.default_rng(0).random((101, 1024))}).shuffle().repeat()
ROWS = fl.zip(fl.range(10**9), PAYLOADS)
GRAPHS = {
    "indexed": ROWS.shuffle().batch(BATCH_SIZE),
    "sequential": ROWS.map({"id": "value * 7 // 8"}).unique("id").shuffle(window=99).batch(BATCH_SIZE),
}


def are_batches_equal(batch, expected):
    return all(np.array_equal(batch[name], expected[name]) for name in expected)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    s3 = S3()
    flags = f"--store={s3.bucket()}/store", "--block-bytes=256KiB", "--grace=0.5", "--log-level=warning"
    directories = [tmp_path_factory.mktemp("replica") for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(lambda directory: Server(directory, *flags, env=s3.env), directories))
    with servers[0].client() as client:
        for name, ds in GRAPHS.items():
            client.create(name, ds)
    yield servers
    for server in servers:
        server.stop()
    assert [server.log.read_text() for server in servers] == [""] * 3


@pytest.mark.timeout(900)
def test_stopping_each_replica_loses_and_repeats_no_batch(replicas, local):
    """Two jobs of four ranks each, one for each graph, compared batch by batch with an in-process server."""
    balancer = Balancer([server.address for server in replicas])
    with ExitStack() as cleanup:
        cleanup.callback(balancer.close)

        def open_rank(name, rank):
            client = cleanup.enter_context(fl.Client(balancer.address, reconnect_timeout=60))
            return client.stream(name, consumer="job", rank=rank, world_size=WORLD_SIZE, tail="drop")

        jobs = {name: [open_rank(name, rank) for rank in range(WORLD_SIZE)] for name in GRAPHS}
        references = {name: local.stream(local.describe(ds).name) for name, ds in GRAPHS.items()}

        def read_steps(step_count):
            for name, ranks in jobs.items():
                for step in range(step_count):
                    for stream in ranks:
                        assert are_batches_equal(next(stream), next(references[name]))
                    if step % 20 == 0:
                        ranks[0].commit()

        def count_streams(server):
            with server.client() as client:
                return len(list_streams(client))

        moved_count = 0
        signal_numbers = cycle([signal.SIGTERM, signal.SIGKILL])
        for server, signal_number in zip(replicas * (10 if IS_LONG_RUN else 1), signal_numbers, strict=False):
            wait_until(lambda: read_steps(30) or sum(map(count_streams, replicas)) == 2 * WORLD_SIZE, 300)
            moved_count += count_streams(server)
            server.process.send_signal(signal_number)
            read_steps(20)
            assert server.process.wait(60) == (0 if signal_number == signal.SIGTERM else -signal_number)
            server.process.stdout.close()
            server.start()
        print(f"\n{moved_count} streams moved")
        assert moved_count >= 2 * WORLD_SIZE

        for name, ranks in jobs.items():
            ranks[0].commit()
            expected = next(references[name])
            for server in replicas:
                with server.client() as client:
                    assert are_batches_equal(next(client.stream(name, consumer="job")), expected)


def test_exactly_one_of_two_racing_writers_is_fenced(replicas):
    barrier = threading.Barrier(2, timeout=60)

    def open_and_commit(client, consumer, step_count):
        """Opens and commits concurrently with the other writer. Returns its state, or None if it is fenced."""
        barrier.wait()
        with client.stream("indexed", consumer=consumer, start=0) as stream:
            list(islice(stream, step_count))
            for _ in range(2):
                barrier.wait()
                try:
                    state = stream.commit() and stream.state_dict()
                except fl.FencedError:
                    state = None
        return state

    first, second, third = (server.client() for server in replicas)
    with first, second, third, ThreadPoolExecutor(2) as pool:
        for race in range(200 if IS_LONG_RUN else 10):
            consumer = f"race-{race}"
            (winner,) = filter(None, pool.map(open_and_commit, (first, second), [consumer] * 2, (1, 2)))
            assert third.export_snapshot("indexed", consumer) == winner


def test_reconnect_to_full_replica_retries_until_stream_closes(start_server):
    server = start_server("--max-streams=1", "--block-bytes=256KiB", "--log-level=info")
    with (
        closing(Balancer([server.address])) as balancer,
        fl.Client(balancer.address, reconnect_timeout=120) as client,
        server.client() as other_client,
        ThreadPoolExecutor(1) as pool,
    ):
        client.create("ds", fl.range(2**40, 2**60).batch(8192))
        stream = client.stream("ds")
        wait_until(lambda: stream._fetcher._events.qsize() == 2)  # It stops receiving, so it does not see the drop.
        balancer.drop()
        wait_until(lambda: not list_streams(other_client))
        with other_client.stream("ds"):
            batch = pool.submit(next, islice(stream, 1200, None))  # It is beyond the largest flow-control window.
            wait_until(lambda: re.search("call.failed.*Read.*UNAVAILABLE", server.log.read_text()), 120)
        assert batch.result()["value"][0] == 2**40 + 1200 * 8192
