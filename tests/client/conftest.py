"""The fixtures of the tests of `Feed`."""

import multiprocessing

import pytest

import feedline as fl
from support.servers import require
from support.trainers.feeds import HAS_TORCH
from support.values import get_column


@pytest.fixture
def require_torch():
    require("PyTorch with torchdata", HAS_TORCH)
    # Workers then share one import of torch. They still import Feedline and unpickle the Feed, as after a spawn.
    multiprocessing.set_forkserver_preload(["torch"])


@pytest.fixture
def epochs(client):
    """The batches of the dataset "ds" in each epoch."""
    client.create("ds", fl.range(40).shuffle().batch(4))
    return [get_column(client.stream("ds", epoch=epoch)) for epoch in range(4)]


@pytest.fixture
def create_feed(require_torch, client, epochs):
    from feedline.torch import Feed

    return lambda **options: Feed("ds", client.address, **options)
