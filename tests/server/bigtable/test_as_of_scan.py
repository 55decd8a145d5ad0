"""Several ranks on a table with `as_of` and deletes: each surviving row is read once, or the read is rejected."""

import random
from itertools import islice

import pytest

import feedline as fl
from feedline_server.execution.rank_group import RankGroupRegistry
from support.bigtable import make_row_keys, real  # noqa: F401
from support.in_process import InProcessServer
from support.values import flatten_batches

# ruff: noqa: F811

KEYS = make_row_keys(120)
COLUMNS = {"v": fl.Cell("f:q", "float64")}


def create_scan(table):
    return fl.bigtable_scan(table, COLUMNS, as_of=1000)


def create_lookup(table, on_missing_row):
    return fl.from_arrays({"key": KEYS}).bigtable_lookup(table, COLUMNS, as_of=1000, on_missing_row=on_missing_row)


PIPELINES = {
    "scan": create_scan,
    "filter": lambda table: create_scan(table).filter("v == 1"),
    "window": lambda table: create_scan(table).shuffle(window=7),
    "unique": lambda table: create_scan(table).unique("key"),
    "skipping lookup": lambda table: create_lookup(table, "skip"),
    "filtered lookup": lambda table: create_lookup(table, "null").filter("v == 1"),
}


@pytest.fixture
def table(real):
    real.write(name := real.create_table(), {key: {"f:q": bytes.fromhex("3ff0000000000000")} for key in KEYS})
    return name


def create_server(tmp_path, dataset, block_bytes=1000):
    local = InProcessServer(tmp_path, block_bytes=block_bytes)
    local.create("ds", dataset.batch(3))
    return local


def open_ranks(local, world_size, **options):
    return [
        local.stream("ds", rank=rank, world_size=world_size, tail="uneven", **options) for rank in range(world_size)
    ]


def read_keys(streams, step_count=None):
    return [key for stream in streams for key in flatten_batches(islice(stream, step_count), "key")]


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("deleted_keys", [KEYS[1:2], KEYS[-9:]], ids=["first rows", "last rows"])
def test_rank_that_starts_after_a_delete_is_rejected(tmp_path, real, table, name, deleted_keys):
    local = create_server(tmp_path, PIPELINES[name](table))
    options = {"world_size": 2, "tail": "uneven"}
    assert len(read_keys([local.stream("ds", rank=0, **options)])) == 60
    real.delete(table, deleted_keys)
    local.shared_scans = RankGroupRegistry()  # As on another replica.
    with pytest.raises(fl.FailedPreconditionError, match="as_of= cannot hide deletes"):
        read_keys([local.stream("ds", rank=1, **options)])
    assert sorted(read_keys(open_ranks(local, 2, epoch=1))) == sorted({*KEYS} - {*deleted_keys})


@pytest.mark.parametrize("name", PIPELINES)
def test_replicas_with_different_block_sizes_agree_on_an_unchanged_table(tmp_path, table, name):
    first, keys = create_server(tmp_path, PIPELINES[name](table)), []
    for rank, block_bytes in enumerate([700, 1 << 20, 100]):
        replica = InProcessServer(tmp_path, block_bytes=block_bytes)
        replica.dataset_manager = type(first.dataset_manager)(replica.dataset_manager.environment, first.store)
        keys += read_keys([replica.stream("ds", rank=rank, world_size=3, tail="uneven")])
    assert sorted(keys) == KEYS


@pytest.mark.parametrize("name", PIPELINES)
def test_resume_after_a_delete_loses_no_surviving_row(tmp_path, real, table, name):
    generator, dataset, outcomes = random.Random(name), PIPELINES[name](table), set()
    for trial in range(8):
        local = create_server(tmp_path, dataset)
        streams = open_ranks(local, first_world_size := generator.choice([1, 2, 2, 3]))
        keys = read_keys(streams, generator.randint(3, 10))
        state = streams[generator.randrange(first_world_size)].state_dict()
        deleted_key = KEYS[len(keys) - generator.randint(1, 8)] if trial % 4 else KEYS[-1]
        real.delete(table, [deleted_key])
        local.shared_scans = RankGroupRegistry()
        try:
            server = local if trial % 2 else create_server(tmp_path, dataset)
            keys += read_keys(open_ranks(server, generator.randint(1, 3), state=state))
            assert sorted(key for key in keys if key != deleted_key) == [key for key in KEYS if key != deleted_key]
            outcomes.add("resumed")
        except fl.FailedPreconditionError:
            outcomes.add("rejected")
        real.write(table, {deleted_key: {"f:q": bytes.fromhex("3ff0000000000000")}})
    assert outcomes == {"resumed", "rejected"}


def test_state_covers_the_other_ranks_rows_of_its_step(tmp_path, real, table):
    """Each block is one row, so rank 0 need not read those of rank 1 for its own element."""
    local = create_server(tmp_path, create_scan(table).take(999), block_bytes=1)
    stream = local.stream("ds", rank=0, world_size=2, tail="drop")
    assert read_keys([stream], 2) == KEYS[:3] + KEYS[6:9]
    real.delete(table, KEYS[9:11])
    resumed = create_server(tmp_path, create_scan(table).take(999)).stream("ds", state=stream.state_dict())
    assert read_keys([resumed], 1) == KEYS[12:15]


@pytest.mark.parametrize("name", PIPELINES)
def test_shard_of_a_table_is_rejected(local, name):
    with pytest.raises(fl.InvalidArgumentError, match="divides a table's rows by index"):
        local.describe(PIPELINES[name]("projects/p/instances/i/tables/t").shard(2, 0))
