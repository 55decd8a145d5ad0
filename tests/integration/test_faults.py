"""Servers that are killed, connections that break, and files that change while a stream reads them."""

import asyncio
import gc
import os
import signal
from contextlib import closing
from itertools import islice

import grpc
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import feedline as fl
from feedline._transport import forks
from support.proxy import Proxy
from support.servers import list_streams, wait_until
from support.values import get_column

#: 160 MB, which is more than a connection's largest flow-control window.
LARGE_VALUES = fl.range(2**40, 2**40 + 20_000_000)
GRAPHS = {"indexed": LARGE_VALUES.shuffle(window=99).batch(10_000), "sequential": LARGE_VALUES.unique().batch(3000)}


def compute_checksums(batches):
    return [int(batch["value"][::7].sum()) for batch in batches]


def read_until_reconnected(client, stream):
    """Reads through the buffered frames, until the stream has reached the server again. Returns their checksums."""
    checksums = []
    while not list_streams(client):
        checksums += compute_checksums(islice(stream, 20))
    return checksums


def read_expected_checksums(client, batch_count):
    with client.stream("ds") as stream:
        return compute_checksums(islice(stream, batch_count))


@pytest.mark.parametrize("graph", GRAPHS)
def test_stream_continues_across_server_restarts(start_server, graph):
    server = start_server("--block-bytes=256KiB", "--grace=0.5", "--log-level=warning")
    with server.client() as client:
        client.create("ds", GRAPHS[graph])
        with client.stream("ds") as stream:
            checksums = compute_checksums(islice(stream, 4))
            for signal_number, exit_code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
                assert server.stop(signal_number) == exit_code
                server.start()
                checksums += read_until_reconnected(client, stream) + compute_checksums(islice(stream, 100))
        assert checksums == read_expected_checksums(client, len(checksums))
    assert server.log.read_text() == ""


async def test_async_stream_continues_and_commits_across_server_kill(start_server):
    server = start_server()
    async with fl.AsyncClient(server.address) as client:
        await client.create("ds", LARGE_VALUES.take(12_000_000).shuffle(window=99).batch(10_000))
        expected, checksums = compute_checksums([batch async for batch in client.stream("ds")]), []
        async with client.stream("ds", consumer="job") as stream:
            async for batch in stream:
                checksums += compute_checksums([batch])
                if len(checksums) == 5:
                    server.stop()
                    await asyncio.gather(stream.commit(), asyncio.to_thread(server.start))
        assert checksums == expected
        assert compute_checksums([await anext(client.stream("ds", consumer="job"))]) == [expected[5]]


@pytest.mark.parametrize("fault", ["drop", "freeze"])
def test_stream_resumes_after_broken_connection(server, client, fault):
    client.create("ds", GRAPHS["indexed"])
    with closing(Proxy(server.address)) as proxy, fl.Client(proxy.address, keepalive=0.5) as proxied_client:
        stream = proxied_client.stream("ds")
        checksums = compute_checksums(islice(stream, 10))
        getattr(proxy, fault)()
        assert checksums + compute_checksums(islice(stream, 1190)) == read_expected_checksums(client, 1200)


def test_reconnect_keeps_version_of_replaced_dataset(start_server):
    server = start_server()
    with server.client() as client:
        client.create("ds", LARGE_VALUES.batch(10_000))
        stream = client.stream("ds")
        client.create("ds", LARGE_VALUES.batch(5), replace=True)
        client.create("ds", fl.range(3), replace=True)
        server.restart()
        assert [len(batch["value"]) for batch in stream] == [10_000] * 2000


def test_unavailable_server_raises_and_preserves_position(start_server):
    server = start_server()
    with server.client(reconnect_timeout=0.3) as client:
        client.create("ds", LARGE_VALUES.batch(10_000))
        stream, batch_count = client.stream("ds"), 0
        server.stop()
        with pytest.raises(fl.UnavailableError, match=server.address):  # noqa: PT012
            for _ in stream:
                batch_count += 1
        assert stream.state_dict()["row"] == batch_count * 10_000


@pytest.mark.parametrize("reads_to_end", [False, True])
def test_finished_stream_leaves_no_call_to_free_at_exit(client, reads_to_end):
    """Freeing it at exit would hang if one of gRPC's threads had been stopped while it held the call's lock."""
    client.create("ds", fl.range(10 if reads_to_end else 10**15).filter("value < 10"), replace=True)
    forks._active_calls.clear()
    gc.disable()
    try:
        with client.stream("ds") as stream:
            assert len(list(islice(stream, 10 + reads_to_end))) == 10
            assert reads_to_end or forks._active_calls
        wait_until(lambda: not forks._active_calls)
    finally:
        gc.enable()


def test_element_of_64_mb_arrives_intact(server, client):
    array = np.random.default_rng(0).integers(0, 256, (2, 64 << 20), np.uint8)
    np.save(server.directory / "large.npy", array)
    client.create("large", fl.read_npy("large.npy"))
    assert all(
        np.array_equal(element["value"], row) for element, row in zip(client.stream("large"), array, strict=True)
    )
    # A default channel rejects messages over 4 MiB.
    with grpc.insecure_channel(server.address) as channel:
        messages = channel.unary_stream("/feedline.v1.Feedline/Read")(b"\n\x05large")
        assert sum(map(len, messages)) > array.nbytes


async def test_endless_filter_returns_its_matches_and_can_be_cancelled(start_server):
    server = start_server("--threads=1")
    async with fl.AsyncClient(server.address) as client:
        await client.create("endless", fl.range(10**15).filter("value < 5"))
        await client.create("other", fl.range(3))
        streams = [client.stream("endless") for _ in range(4)]
        for stream in streams:
            assert get_column([await anext(stream) for _ in range(5)]) == [0, 1, 2, 3, 4]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(streams[0]), 0.2)
        assert get_column([element async for element in client.stream("other")]) == [0, 1, 2]
        assert get_column(await client.peek("endless", limit=9)) == [0, 1, 2, 3, 4]

    def is_idle():
        return server.process_info.cpu_percent(0.3) < 5

    wait_until(is_idle)


def write_npy(path, offset):
    np.save(path, np.full((3000, 512), 2**40 + offset))


def write_small_npy(path, offset):
    np.save(path, np.full((100_000, 2), 2**40 + offset))


def write_parquet(path, offset):
    pq.write_table(pa.table({"value": np.full(500_000, 2**40 + offset)}), path, row_group_size=50_000)


def write_sparse(path, offset):
    scipy.sparse.save_npz(path, scipy.sparse.csr_array(np.full((1000, 200), 2**40 + offset)), compressed=False)


def overwrite_file(path, write):
    """Keeps the inode and the size."""
    write(new_path := path.with_stem("other"), 1)
    with path.open("r+b") as file:
        file.write(new_path.read_bytes())


def replace_file(path, write):
    write(new_path := path.with_stem("other"), 1)
    new_path.replace(path)


CHANGES = {
    "truncated": lambda path, write: os.truncate(path, 200),
    "overwritten": overwrite_file,
    "renamed over": replace_file,
    "deleted": lambda path, write: path.unlink(),
}
FILES = {
    "npy": (".npy", write_npy, lambda path: fl.read_npy(path).shuffle()),
    "npy in memory": (".npy", write_small_npy, fl.read_npy),
    "parquet": (".parquet", write_parquet, fl.read_parquet),
    "parquet shuffled": (".parquet", write_parquet, lambda path: fl.read_parquet(path).shuffle()),
    "sparse": (".npz", write_sparse, fl.read_sparse),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("source", FILES)
def test_changed_file_fails_only_its_stream(server, client, source, change):
    suffix, write, read = FILES[source]
    write(path := server.directory / f"changing{suffix}", 0)
    client.create("ds", read(path).repeat().batch(1000))
    stream = client.stream("ds")
    next(stream)
    CHANGES[change](path, write)
    with pytest.raises(fl.FailedPreconditionError, match=path.name):  # noqa: PT012
        for batch in islice(stream, 100_000):
            value = batch["value"]
            assert ((value.values if source == "sparse" else value) == 2**40).all()
    with pytest.raises(fl.FailedPreconditionError, match=f"{path.name}.*replace=True"):
        client.stream("ds")

    write(path, 0)
    assert next(client.stream("ds", state=stream.state_dict()))
