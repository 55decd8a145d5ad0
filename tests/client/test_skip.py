"""`stream(skip=)` begins a number of elements after the start position, exactly once."""

import asyncio
from contextlib import closing
from itertools import islice

import pytest

import feedline as fl
from feedline._stream.receiver import Receiver, build_read_request
from feedline.v1 import service_pb2 as pb
from support.proxy import Proxy
from support.values import get_column

DATASETS = {"indexed": fl.range(0, 200, 2).batch(5), "sequential": fl.range(200).filter("value % 2 == 0").batch(5)}
BATCHES = [list(range(start, start + 10, 2)) for start in range(0, 200, 10)]


@pytest.fixture(params=DATASETS)
def state(request, client):
    """Creates the dataset "ds", and returns its state after three elements."""
    client.create("ds", DATASETS[request.param])
    with client.stream("ds") as stream:
        list(islice(stream, 3))
        return stream.state_dict()


def test_skip_counts_from_state_start_or_beginning(client, state):
    assert get_column(client.stream("ds", state=state, skip=4)) == BATCHES[7:]
    assert get_column(client.stream("ds", state=state, skip=0)) == BATCHES[3:]
    assert get_column(client.stream("ds", start=2, skip=4)) == BATCHES[6:]
    assert get_column(client.stream("ds", skip=4)) == BATCHES[4:]
    assert get_column(client.stream("ds", state=state, skip=1000)) == []


def test_skip_counts_elements_of_all_ranks(client, state):
    options = {"state": state, "world_size": 2, "tail": "uneven"}
    assert get_column(client.stream("ds", skip=4, rank=1, **options)) == BATCHES[8::2]
    assert next(client.stream("ds", skip=4, global_batch_size=4, **options))["value"].tolist() == [46, 48]


def test_state_and_commit_include_skip(client, state):
    client.import_snapshot("ds", "job", state, label="before")
    with client.stream("ds", consumer="job", skip=4) as stream:
        assert stream.resumed_from == stream.state_dict()
        assert get_column(client.stream("ds", state=stream.state_dict())) == BATCHES[7:]
        assert client.export_snapshot("ds", "job") == state
        stream.commit()

    assert get_column(client.stream("ds", consumer="job")) == BATCHES[7:]
    assert get_column(client.stream("ds", consumer="job", label="before", skip=4)) == BATCHES[7:]


def test_epoch_loop_skips_only_in_epoch_of_state(client, state):
    epochs = [get_column(client.stream("ds", state=state, epoch=epoch, skip=4)) for epoch in range(2)]
    assert epochs == [BATCHES[7:], BATCHES]


def test_async_stream_has_no_state_until_skip_is_applied(server, state):
    async def read_elements():
        async with fl.AsyncClient(server.address) as client:
            stream = client.stream("ds", state=state, skip=4)
            with pytest.raises(fl.FailedPreconditionError, match="not open yet"):
                stream.state_dict()
            return [element async for element in stream]

    assert get_column(asyncio.run(read_elements())) == BATCHES[7:]


def test_reconnect_does_not_skip_again(server, client):
    row_count = 4_000_000  # More than the buffers between the server and the stream hold.
    client.create("long", fl.range(2**40, 2**40 + row_count).batch(50_000))
    with closing(Proxy(server.address)) as proxy, fl.Client(proxy.address) as proxied:
        stream = proxied.stream("long", skip=3)
        proxy.drop()
        first_values = [int(batch["value"][0]) - 2**40 for batch in stream]
    assert first_values == list(range(150_000, row_count, 50_000))


@pytest.mark.parametrize("skip", [-1, 1.5, 2**63])
def test_invalid_skip_is_rejected(client, skip):
    client.create("ds", DATASETS["indexed"])
    with pytest.raises(fl.InvalidArgumentError, match="skip"):
        client.stream("ds", skip=skip)


def test_server_that_ignores_skip_is_rejected():
    receiver = Receiver(build_read_request("ds", {"skip": 1}))
    with pytest.raises(fl.FailedPreconditionError, match="ignored skip"):
        receiver.receive_message(pb.ReadResponse(opened=pb.Opened(rows_per_step=1)).SerializeToString())
