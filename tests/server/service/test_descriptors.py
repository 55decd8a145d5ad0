"""A server with few file descriptors degrades new streams, and never fails the running ones."""

import sys
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from support import servers
from support.servers import list_streams, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

#: The values are too large to be downcast, so few frames fill a stream's flow-control window.
FIRST_VALUE, BATCH_SIZE = 2**40, 32_768


@pytest.fixture
def start_limited_server(start_server, tmp_path_factory, monkeypatch):
    def start(max_descriptors):
        directory = tmp_path_factory.mktemp("s")  # A socket's path must be short.
        for index in range(20):
            (directory / f"{index:02}.txt").write_text(f"{index}\n" * 100)
        command = ["sh", "-c", f'ulimit -n {max_descriptors} && exec "$@"', "sh", *servers.FEEDLINE_COMMAND]
        monkeypatch.setattr(servers, "FEEDLINE_COMMAND", command)
        flags = "--block-bytes=16KiB", "--threads=4", "--memory-cache-bytes=1", "--log-level=warning"
        server = start_server(*flags, directory=directory, listen=f"unix:{directory}/s")
        with server.client() as client:
            client.create("numbers", fl.range(FIRST_VALUE, 2**60).batch(BATCH_SIZE))
            client.create("files", fl.read_text("*.txt").repeat().batch(100))
        return server

    return start


def assert_reads_files(stream, pass_count):
    for index, batch in enumerate(islice(stream, 20 * pass_count)):
        assert set(batch["text"]) == {str(index % 20)}


def assert_next_batches(stream, batch_count):
    for _ in range(batch_count):
        first_value = FIRST_VALUE + stream.state_dict()["row"]
        assert np.array_equal(next(stream)["value"], np.arange(first_value, first_value + BATCH_SIZE))


@pytest.mark.long
def test_160_unix_streams_fit_1024_descriptors(start_limited_server):
    server = start_limited_server(1024)
    with server.client() as client:
        file_stream, streams = client.stream("files"), []
        with ExitStack() as cleanup:
            for _ in range(160):
                streams.append(cleanup.enter_context(server.client()).stream("numbers"))
                assert_next_batches(streams[-1], 2)
            statuses = [status for status in list_streams(client) if status.name == "numbers"]
            assert len(statuses) == 160
            assert any(status.shared_memory for status in statuses)
            assert server.process_info.num_fds() < 768

            assert_reads_files(file_stream, 20)
            assert_reads_files(client.stream("files"), 1)
            client.create("new", fl.read_text("0*.txt"))
            for stream in streams:
                assert_next_batches(stream, 6)
            assert {status.id for status in statuses} <= {status.id for status in list_streams(client)}
        wait_until(lambda: server.process_info.num_fds() < 100)
        with client.stream("numbers") as stream:
            assert_next_batches(stream, 2)
            wait_until(lambda: list_streams(client)[-1].shared_memory)
    assert server.log.read_text() == ""


def test_new_stream_is_rejected_before_descriptors_run_out(start_limited_server):
    server, streams = start_limited_server(128), []
    with server.client() as client:
        file_stream = client.stream("files")
        with ExitStack() as cleanup:
            with pytest.raises(fl.ResourceExhaustedError, match=r"128 file descriptors.*ulimit -n"):  # noqa: PT012
                for _ in range(128):
                    streams.append(cleanup.enter_context(server.client()).stream("numbers"))
                    assert_next_batches(streams[-1], 1)
            assert_reads_files(file_stream, 20)
            assert_next_batches(streams[0], 10)
            assert_next_batches(streams[-1], 10)
        wait_until(lambda: server.process_info.num_fds() < 64)
        assert_reads_files(client.stream("files"), 1)
    assert server.log.read_text() == ""
