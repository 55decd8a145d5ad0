"""`global_batch_size=`: every world size sees the same rows in each step."""

import itertools
import json
import subprocess

import numpy as np
import pytest

import feedline as fl
from feedline._stream.lengths import count_elements
from feedline._stream.receiver import Receiver, build_read_request
from feedline.v1 import service_pb2 as pb
from feedline_server.streaming.open_stream import open_stream
from support.in_process import InProcessServer
from support.servers import require_program
from support.values import flatten_batches, get_column

GLOBAL_BATCH_SIZE = 6


def compute_expected_steps(row_count, start_row, tail, drop_remainder):
    """Returns each step's rows of `range(row_count)` as (value, is_valid)."""
    rows = [(row, True) for row in range(start_row, row_count)]
    remainder = len(rows) % GLOBAL_BATCH_SIZE
    if drop_remainder or tail == "drop":
        rows = rows[: len(rows) - remainder]
    elif tail == "pad":
        rows += [(row % row_count, False) for row in range(-remainder % GLOBAL_BATCH_SIZE)]
    return [list(step) for step in itertools.batched(rows, GLOBAL_BATCH_SIZE, strict=False)]


def join_rows(batches):
    pairs = [
        zip(batch["value"].tolist(), batch.get("_valid", itertools.repeat(True)), strict=False) for batch in batches
    ]
    return list(itertools.chain(*pairs))


@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize("drop_remainder", [False, True])
@pytest.mark.parametrize("row_count", [1, 12, 13, 17])
def test_steps_states_and_lengths_agree_on_every_world_size(tmp_path, is_sequential, drop_remainder, row_count):
    local = InProcessServer(tmp_path, block_bytes=32 if row_count % 2 else 1024)
    rows = fl.range(row_count).unique() if is_sequential else fl.range(row_count)
    info = local.create("ds", rows.batch(4, drop_remainder=drop_remainder))
    states = [local.stream("ds", global_batch_size=1, start=row).state_dict() for row in (0, 4)]
    for state, tail, world_size in itertools.product(states, ("pad", "drop", "uneven"), (1, 2, 3, 6)):
        options = {"state": state, "tail": tail, "world_size": world_size, "global_batch_size": GLOBAL_BATCH_SIZE}
        streams = [local.stream("ds", rank=rank, **options) for rank in range(world_size)]
        ranks = [list(stream) for stream in streams]
        expected_steps = compute_expected_steps(row_count, state["row"], tail, drop_remainder)
        assert [join_rows(filter(None, step)) for step in itertools.zip_longest(*ranks)] == expected_steps
        assert all(("_valid" in batch) == (tail == "pad") for batch in itertools.chain(*ranks))
        end_row = state["row"] + len(expected_steps) * GLOBAL_BATCH_SIZE
        assert {stream.state_dict()["row"] for stream in streams} == {end_row}
        if not is_sequential and not state["row"]:
            lengths = [count_elements(info, rank, world_size, tail, GLOBAL_BATCH_SIZE) for rank in range(world_size)]
            assert lengths == [len(batches) for batches in ranks]


def test_schema_has_the_size_of_a_rank(local):
    local.create("ds", fl.from_arrays({"x": np.zeros((9, 5))}).batch(4, drop_remainder=True))
    stream = local.stream("ds", global_batch_size=6, world_size=2)  # drop_remainder makes tail= unnecessary.
    assert stream.schema["x"].shape == next(stream)["x"].shape == (3, 5)
    assert local.stream("ds").schema["x"].shape == (4, 5)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (fl.range(8), {"global_batch_size": 4}, r"end the pipeline with batch\(\)"),
        (fl.range(8).batch(2), {"global_batch_size": 4, "world_size": 3}, "multiple of world_size, which is 3"),
        (fl.range(8).batch(2), {"global_batch_size": 0}, "global_batch_size is 0"),
        (fl.range(8).batch(2), {"global_batch_size": -2}, "global_batch_size=-2"),
        (fl.range(8).batch(2), {"global_batch_size": 2**63}, r"between 1 and 2\^62"),
        (fl.range(8).batch(2), {"global_batch_size": 6, "world_size": 2}, "tail='pad'"),
    ],
)
def test_invalid_global_batch_size_is_refused(local, dataset, options, message):
    local.create("ds", dataset)
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.stream("ds", **options)


def test_batch_over_the_element_limit_is_refused_before_reading(local):
    local.create("ds", fl.range(8).repeat().batch(2))
    with pytest.raises(fl.FeedlineError, match="max-element-bytes"):
        local.stream("ds", global_batch_size=2**40)


def test_description_without_row_count_gets_it_from_the_plan(local):
    plan = local.build_plan(fl.range(9).batch(4, drop_remainder=True))
    description = plan.to_dataset_message()
    description.name = "ds"
    for field_name in ("row_count", "drop_remainder"):
        description.ClearField(field_name)
    local.dataset_manager.catalog.add_version(description, plan.to_stored_plan(), lambda record: True)
    described = local.dataset_manager.describe("ds", 0, pinned=False, with_plan=True)
    assert (described.row_count, described.drop_remainder) == (9, True)


def test_server_that_ignores_the_option_is_detected():
    receiver = Receiver(build_read_request("ds", {"global_batch_size": 4}))
    with pytest.raises(fl.FailedPreconditionError, match="upgrade"):
        receiver.receive_message(pb.ReadResponse(opened=pb.Opened(rows_per_step=4)).SerializeToString())


def test_reconnect_continues_on_a_version_with_any_batch_size(local):
    local.create("ds", fl.range(12).batch(5))
    stream = local.stream("ds", global_batch_size=4, world_size=2, rank=1)
    next(stream)
    local.create("ds", fl.range(99).batch(2), replace=True)
    reconnect = pb.ReadRequest.Reconnect(batch_size=stream._get_opened().batch_size)
    request = build_read_request(
        "ds", {"global_batch_size": 4, "world_size": 2, "rank": 1, "state": stream.state_dict()}
    )
    request.reconnect.CopyFrom(reconnect)
    opened, _ = open_stream(local.dataset_manager, local.shared_scans, request)
    assert (opened.version, opened.position.row, opened.batch_size) == (1, 4, 2)


async def test_commit_resumes_on_another_world_size_with_the_async_client(client):
    client.create("ds", fl.range(24).batch(1))
    options = {"consumer": "job", "global_batch_size": 6}
    ranks = [client.stream("ds", rank=rank, world_size=2, **options) for rank in range(2)]
    assert flatten_batches(map(next, ranks)) == list(range(6))
    assert ranks[0].commit().row == 6
    async with fl.AsyncClient(client.address) as async_client:
        stream = async_client.stream("ds", rank=2, world_size=3, **options)
        assert get_column([batch async for batch in stream]) == [[10, 11], [16, 17], [22, 23]]
    for rank in ranks:
        rank.close()


def test_head_shows_the_global_batch_of_a_step(client, server):
    client.create("ds", fl.range(24).batch(1))
    result = server.run_cli("head", "ds", "--global-batch-size=3", "--at=2", "-n1", "--json")
    assert json.loads(result.stdout) == [{"value": [6, 7, 8]}]


def test_grpcurl_sets_the_option(client):
    client.create("ds", fl.range(24).batch(1))
    request = json.dumps({"name": "ds", "global_batch_size": 6, "world_size": 2, "limit": 0})
    command = [require_program("grpcurl"), "-plaintext", "-d", request, client.address, "feedline.v1.Feedline/Read"]
    opened = json.JSONDecoder().raw_decode(subprocess.check_output(command, text=True))[0]["opened"]
    assert (opened["batch_size"], opened["rows_per_step"]) == ("3", "6")
