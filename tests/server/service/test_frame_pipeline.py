"""The pipeline returns frames and errors in order, however early its tasks finish."""

import itertools
from concurrent.futures import wait

import pytest

import feedline as fl
from feedline._stream.receiver import build_read_request
from feedline_server.execution.rank_group import RankGroupRegistry
from feedline_server.service.frame_pipeline import produce_frames
from feedline_server.streaming.open_stream import open_stream
from support.in_process import InProcessServer
from support.values import flatten_batches


@pytest.fixture
def local(tmp_path):
    return InProcessServer(tmp_path, block_bytes=1000)


def open_producer(local, dataset, **options):
    request = build_read_request(local.describe(dataset).name, options)
    return open_stream(local.dataset_manager, RankGroupRegistry(), request).producer


@pytest.mark.parametrize("finishes_early", [[1], [1, 0], [0, 0, 1, 1]], ids=str)
async def test_task_that_finishes_before_submit_returns_does_not_end_stream(local, monkeypatch, finishes_early):
    dataset = fl.range(30_000).filter("value % 3 == 0").batch(10)
    producer = open_producer(local, dataset, rank=1, world_size=2, tail="drop")
    pool, pattern = producer.environment.scheduler.compute, itertools.cycle(finishes_early)
    submit = pool.submit

    def submit_and_wait(*arguments):
        task = submit(*arguments)
        if next(pattern):
            wait([task])
        return task

    monkeypatch.setattr(pool, "submit", submit_and_wait)
    frames = [frame async for frame in produce_frames(producer) if frame.element_count]
    batches = [batch for frame in frames for batch in frame.decode_elements(producer.schema)]
    expected = [value for step in range(500) for value in range(60 * step + 30, 60 * step + 60, 3)]
    assert flatten_batches(batches) == expected


@pytest.mark.parametrize("rows", [fl.range(1000), fl.range(1000).unique()], ids=["indexed", "sequential"])
async def test_task_error_is_raised_after_earlier_frames(local, rows):
    producer, values = open_producer(local, rows.map({"value": "uint8(value)"})), []
    with pytest.raises(fl.InvalidArgumentError, match="256 does not fit uint8"):  # noqa: PT012
        async for frame in produce_frames(producer):
            values += [element["value"] for element in frame.decode_elements(producer.schema)]
    assert values
    assert values == list(range(len(values)))
