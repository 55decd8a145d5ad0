"""Streams that a client spreads over two bulk connections."""

from itertools import islice

import numpy as np
import psutil
import pytest

import feedline as fl
from feedline._transport import stripes
from support.servers import Server, wait_until
from support.transports import ServiceProxy, get_bulk_port, requires_linux
from support.values import to_python

pytestmark = requires_linux

COUNTING = fl.range(2**40, 2**60).batch(16_384)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("stripes"), "--shm-dir=", "--block-bytes=128KiB", "--max-streams=64")
    yield server
    server.stop()
    assert server.log.read_text() == ""


@pytest.fixture
def client(server, monkeypatch):
    monkeypatch.setattr(stripes, "MIN_UNTHROTTLED_BYTES", 100_000)
    with server.client() as client:
        client.create("counting", COUNTING, replace=True)
        wait_until(lambda: not list_stripes(client))
        yield client


def list_stripes(client):
    return sorted((info.stripe for info in client.activity().streams), key=str)


def assert_next_batches(stream, batch_count):
    for _ in range(batch_count):
        first_value = 2**40 + stream.state_dict()["row"]
        assert np.array_equal(next(stream)["value"], np.arange(first_value, first_value + 16_384))


@pytest.mark.parametrize("options", [{}, {"rank": 2, "world_size": 3, "tail": "pad"}, {"start": 7}])
@pytest.mark.parametrize("row_count", [300_000, 333_333, 400_001])
def test_stripes_deliver_same_elements_and_final_state(server, client, row_count, options):
    client.create("finite", fl.range(2**40, 2**40 + row_count).shuffle().batch(1000), replace=True)
    with server.client(bulk=False) as grpc_client:
        expected, actual = grpc_client.stream("finite", **options), client.stream("finite", **options)
        assert [*map(to_python, actual)] == [*map(to_python, expected)]
        assert actual.state_dict() == expected.state_dict()


def test_striped_stream_commits_resumes_and_releases_its_threads(server, client):
    proxy = ServiceProxy(server.address, get_bulk_port(server))
    with fl.Client(proxy.address) as proxied_client, proxied_client.stream("counting", consumer="job") as stream:
        for _ in range(2):
            wait_until(lambda: assert_next_batches(stream, 20) or list_stripes(client) == [0, 1])
            stream.commit()
            proxy.drop()
            assert_next_batches(stream, 600)
        stream.commit()
        assert client.stream("counting", consumer="job").state_dict() == stream.state_dict()
    proxy.close()
    bulk_port = get_bulk_port(server)
    wait_until(lambda: not any(entry.raddr[1:] == (bulk_port,) for entry in psutil.Process().net_connections()))


def test_sequential_stream_is_not_striped(client):
    client.create("filtered", fl.range(2**40, 2**60).filter("value > 0").batch(16_384))
    with client.stream("filtered") as stream:
        (opened,) = client.activity().streams
        assert_next_batches(stream, 100)
        assert [(info.id, info.stripe) for info in client.activity().streams] == [(opened.id, None)]


def test_stream_continues_on_one_connection_when_server_refuses_stripes(server, client):
    with server.client(bulk=False) as grpc_client:
        others = [grpc_client.stream("counting") for _ in range(3)]
        with client.stream("counting") as stream:
            assert len([*islice(stream, 5)]) == 5
            assert_next_batches(stream, 300)
            wait_until(lambda: list_stripes(client) == [None] * (len(others) + 1))
