"""States, commits, fencing, versions and epochs, through both clients."""

import asyncio
import json
import os
import shutil
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import flatten_batches, get_column

NUMBERS = fl.range(100).batch(10)


def get_first_values(batches):
    return [batch[0] for batch in get_column(batches)]


def commit_after(client, steps, label=None, **options):
    with client.stream("ds", consumer="job", **options) as stream:
        list(islice(stream, steps))
        stream.commit(label)
        return stream.state_dict()


@pytest.fixture
def numbers(client):
    client.create("ds", NUMBERS)
    return client


def test_only_a_commit_moves_a_consumer(numbers):
    with numbers.stream("ds", consumer="job") as stream:
        assert stream.resumed_from is None
        list(stream)
    state = commit_after(numbers, 3)
    stream = numbers.stream("ds", consumer="job")
    assert stream.resumed_from == state
    assert get_first_values(stream) == [30, 40, 50, 60, 70, 80, 90]
    assert get_first_values(islice(numbers.stream("ds", consumer="other"), 1)) == [0]


def test_state_overrides_label_which_overrides_the_last_commit(numbers):
    early = commit_after(numbers, 1)
    commit_after(numbers, 1, "two")
    commit_after(numbers, 1)

    def read_first_value(**options):
        return get_first_values(numbers.stream("ds", consumer="job", **options))[0]

    assert (
        read_first_value(),
        read_first_value(label="two"),
        read_first_value(label="two", state=early),
        read_first_value(start=7),
    ) == (30, 20, 10, 70)
    with pytest.raises(fl.NotFoundError, match=r"no commit labeled 'nine'.*'two'"):
        read_first_value(label="nine")


def test_stale_writer_is_fenced_once_a_later_one_has_committed(start_server):
    server = start_server()
    with server.client() as client:
        client.create("ds", NUMBERS)
        stale_stream = client.stream("ds", consumer="job")
        successor = client.stream("ds", consumer="job")
        next(stale_stream)
        stale_stream.commit()  # Opening a stream does not fence the others.
        list(islice(successor, 5))
        successor.commit()
        server.restart()
        assert get_first_values([next(stale_stream)]) == [10]
        with pytest.raises(fl.FencedError, match="consumer 'job'"):
            stale_stream.commit()
        assert client.export_snapshot("ds", "job")["row"] == 50
        client.import_snapshot("ds", "job", stale_stream.state_dict())
        with pytest.raises(fl.FencedError):
            successor.commit()


def test_delayed_commit_does_not_undo_a_later_one(numbers):
    stream = numbers.stream("ds", consumer="job")
    delayed = stream._build_commit_call(None, None)
    next(stream)
    stream.commit()
    numbers.call(delayed)
    assert [snapshot.row for snapshot in numbers.snapshots("ds")] == [10]


def test_commit_needs_a_consumer_and_rank_0(numbers):
    with pytest.raises(fl.FailedPreconditionError, match="consumer="):
        numbers.stream("ds").commit()
    with pytest.raises(fl.FailedPreconditionError, match="only rank 0"):
        numbers.stream("ds", consumer="job", rank=1, world_size=2).commit()


def test_history_is_limited_by_keep_snapshots(start_server):
    with start_server("--keep-snapshots=2").client() as client:
        client.create("ds", NUMBERS)
        for label in ("a", "b", "c", "b", None, None, None):
            commit_after(client, 1, label)
        retained = [(snapshot.label, snapshot.row) for snapshot in client.snapshots("ds")]
        assert retained == [("c", 30), ("b", 40), (None, 60), (None, 70)]
        assert (client.delete_snapshots("ds", "job", "c"), client.delete_snapshots("ds", "job")) == (1, 3)
        assert client.stream("ds", consumer="job").resumed_from is None


def test_state_after_an_earlier_batch_resumes_there(client):
    client.create("ds", fl.range(300_000).unique().shuffle(window=1000).batch(1000))
    stream = client.stream("ds", consumer="job")
    batches = list(stream)
    for step in (0, 150, 299):
        state = stream.state_dict(after=batches[step])
        assert flatten_batches(client.stream("ds", state=state)) == flatten_batches(batches[step + 1 :])
    assert stream.commit(after=batches[1]).row == 2000
    with pytest.raises(fl.InvalidArgumentError, match="not a copy"):
        stream.state_dict(after=dict(batches[0]))


def test_position_includes_its_epoch(client):
    client.create("ds", fl.range(100).shuffle().batch(10))
    state = commit_after(client, 4, epoch=2)
    for options in ({"state": state}, {"consumer": "job"}):
        rest = get_column(client.stream("ds", epoch=2))[4:]
        assert get_column(client.stream("ds", **options)) == get_column(client.stream("ds", epoch=2, **options)) == rest
        later = client.stream("ds", epoch=3, **options)
        assert (later.resumed_from, later.epoch, get_column(later)) == (
            None,
            3,
            get_column(client.stream("ds", epoch=3)),
        )
        with pytest.raises(fl.FailedPreconditionError, match="epoch 1 is over"):
            client.stream("ds", epoch=1, **options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"row": 31}, fl.DataLossError, "checksum.*start="),
        ({"epoch": 1}, fl.DataLossError, "checksum"),
        ({"cursor": "?"}, fl.DataLossError, "not Feedline's"),
        ({"row": "30"}, fl.DataLossError, "not Feedline's"),
        ({"format": 3, "spec": None}, fl.FailedPreconditionError, "format 3.*upgrade"),
    ],
)
def test_corrupt_or_newer_state_is_rejected(numbers, change, error, message):
    with pytest.raises(error, match=message):
        numbers.stream("ds", state=commit_after(numbers, 3) | change)


@pytest.mark.parametrize("state", [{}, {"model": 1}, "text", 3])
def test_object_that_is_not_a_state_is_rejected(numbers, state):
    with pytest.raises(fl.DataLossError, match="not Feedline's"):
        numbers.stream("ds", state=state)


def test_create_is_idempotent_and_reports_differences(numbers):
    assert numbers.create("ds", NUMBERS).version == numbers.create("ds", NUMBERS, replace=True).version == 1
    differences = [
        (fl.range(101).batch(10), "stop: 100.*not.*stop: 101"),
        (fl.range(100).batch(5), "size 10, not 5"),
        (NUMBERS.repeat(), "2 nodes, not 3"),
    ]
    for dataset, message in differences:
        with pytest.raises(fl.AlreadyExistsError, match=message + ".*replace=True"):
            numbers.create("ds", dataset)


async def test_concurrent_creates_make_one_version(server, client):
    async with fl.AsyncClient(server.address) as async_client:
        infos = await asyncio.gather(*(async_client.create("ds", NUMBERS) for _ in range(16)))
    assert {info.version for info in infos} == {1}


def test_replaced_dataset_keeps_its_earlier_version(numbers):
    state = commit_after(numbers, 8)
    assert numbers.create("ds", fl.range(5).batch(10), replace=True).version == 2
    for options in ({"state": state}, {"consumer": "job"}):
        with pytest.raises(fl.FailedPreconditionError, match=r"the spec changed.*version=1"):
            numbers.stream("ds", **options)
        assert get_first_values(numbers.stream("ds", version=1, **options)) == [80, 90]
    assert numbers.describe("ds", version=1).cardinality == 10
    with pytest.raises(fl.NotFoundError, match="no version 3"):
        numbers.stream("ds", version=3)


def test_files_added_to_a_directory_are_not_read(start_server, tmp_path):
    (directory := tmp_path / "data").mkdir()
    np.save(directory / "b.npy", [3, 4])
    server = start_server()
    with server.client() as client:
        client.create("ds", fl.read_npy("data"))
        state = commit_after(client, 1)
        np.save(directory / "a.npy", [1, 2])
        server.restart()
        assert get_column(client.stream("ds", state=state)) == [4]
        with pytest.raises(fl.AlreadyExistsError, match=r"a\.npy is new"):
            client.create("ds", fl.read_npy("data"))
        client.create("grown", fl.read_npy("data"))
        with pytest.raises(fl.FailedPreconditionError, match=r"the files.* changed"):
            client.stream("grown", state=state)
        client.create("frozen", client.describe("ds", pinned=True).spec)
        assert get_column(client.stream("frozen", state=state)) == [4]


def test_fingerprint_ignores_what_does_not_affect_the_stream(local, tmp_path):
    (tmp_path / "here").mkdir()
    np.save(tmp_path / "here/a.npy", np.arange(9))
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    os.utime(tmp_path / "there/a.npy", (1, 1))
    named = fl.read_npy("there/*.npy").shuffle(reshuffle=True).batch(3).to_proto()
    named.nodes[0].id = "files"
    named.nodes[1].inputs.append("files")
    fingerprint = local.describe(fl.read_npy("here").shuffle().batch(2)).fingerprint
    assert local.describe(named).fingerprint == fingerprint
    for other in (
        fl.read_npy("here").shuffle(seed=1).batch(2),
        fl.read_npy("here").shuffle().batch(2, drop_remainder=True),
    ):
        spec, data = local.describe(other).fingerprint
        assert (spec != fingerprint[0], data) == (True, fingerprint[1])
    written = fl.Pipeline(nodes=[{"from_arrays": {"columns": [{"name": "x", "ints": [1, 2]}]}}])
    assert local.describe(written).fingerprint == local.describe(fl.from_arrays({"x": [1, 2]})).fingerprint


def test_state_is_small_plain_json(tmp_path):
    local = InProcessServer(tmp_path)
    local.create("ds", fl.range(10**6).unique().shuffle(window=50_000).repeat(3).batch(1024))
    stream = local.stream("ds")
    list(islice(stream, 1500))
    assert {type(value) for value in stream.state_dict().values()} == {int, str}
    assert len(json.dumps(stream.state_dict())) < 300


async def test_async_client_supports_every_call(server, client):
    async with fl.AsyncClient(server.address) as aio:
        assert (await aio.create("ds", NUMBERS)) == await aio.describe("ds")
        assert [info.name for info in await aio.list()] == ["ds"]
        assert await aio.peek("ds", start=9, limit=5) == [{"value": list(range(90, 100))}]
        async with aio.stream("ds", consumer="job") as stream:
            assert stream.state_dict()["row"] == 0
            await anext(stream)
            await stream.commit("one")
        with pytest.raises(fl.FailedPreconditionError, match="closed"):
            await anext(stream)
        await aio.import_snapshot("ds", "copy", await aio.export_snapshot("ds", "job", "one"))
        assert await aio.delete_snapshots("ds", "job") == 1
        assert [(snapshot.consumer, snapshot.row) for snapshot in await aio.snapshots("ds")] == [("copy", 10)]
        assert aio.stream("ds", state=stream.state_dict()).state_dict() == stream.state_dict()
        assert get_first_values([batch async for batch in aio.stream("ds", consumer="copy")])[0] == 10
        await aio.delete("ds", force=True)
        with pytest.raises(fl.NotFoundError, match="no dataset 'ds'"):
            await anext(aio.stream("ds"))
