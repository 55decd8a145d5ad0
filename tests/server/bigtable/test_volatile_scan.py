"""Resuming on a table that changes: each row that exists throughout is read once, or the resume is rejected."""

import json
import random
from itertools import islice

import pytest

import feedline as fl
from support.bigtable import make_row_keys, real  # noqa: F401
from support.in_process import InProcessServer
from support.values import flatten_batches, get_column

# ruff: noqa: F811

GROUP = {"group": fl.Cell("f:q", "int64")}


def write_groups(emulator, table, groups):
    emulator.write(table, {key: {"f:q": group.to_bytes(8)} for key, group in groups.items()})


def read_and_save_state(local, dataset, count):
    """Returns the first `count` elements, and the state after them."""
    local.create("ds", dataset, replace=True)
    stream = local.stream("ds")
    return [*islice(stream, count)], json.loads(json.dumps(stream.state_dict()))


#: Each yields the scan's rows in batches. These never read a row again on resume.
EXACT_PIPELINES = {
    "scan": lambda dataset: dataset.batch(1),
    "batch": lambda dataset: dataset.batch(4),
    "filter": lambda dataset: dataset.filter("group != 1").batch(3),
    "unique": lambda dataset: dataset.unique("key").batch(3),
    "chained": lambda dataset: (
        dataset.take(0).concatenate(dataset).repeat(1).take(999).filter("group != 1").unique("key").batch(2)
    ),
}
VERIFIED_PIPELINES = {
    "window": lambda dataset: dataset.shuffle(window=5).batch(2),
    "unbatch": lambda dataset: dataset.batch(4).unbatch().batch(3),
    "zip": lambda dataset: fl.zip(dataset, fl.range(999)).batch(3),
    "unique of windows": lambda dataset: dataset.shuffle(window=4).unique("key").batch(3),
}


@pytest.mark.parametrize("name", [*EXACT_PIPELINES, *VERIFIED_PIPELINES])
@pytest.mark.parametrize("seed", range(2))
def test_resume_survives_inserts_and_deletes_around_the_position(tmp_path, real, name, seed):
    generator, table = random.Random(seed), real.create_table()
    local = InProcessServer(tmp_path, block_bytes=generator.choice([200, 1 << 20]))
    stable_keys, volatile_keys = make_row_keys(60)[::2], make_row_keys(60)[1::2]
    write_groups(
        real, table, dict.fromkeys(stable_keys, 0) | {key: generator.randrange(2) for key in volatile_keys[::2]}
    )
    first, state = read_and_save_state(
        local, (EXACT_PIPELINES | VERIFIED_PIPELINES)[name](fl.bigtable_scan(table, GROUP)), 1
    )
    delivered = flatten_batches(first, "key")
    while True:
        present = set(get_column(local.read(fl.bigtable_scan(table)), "key"))
        changed = set(generator.sample(volatile_keys, 6))
        real.delete(table, changed & present)
        write_groups(real, table, dict.fromkeys(changed - present, 0))
        stream = local.stream("ds", state=state)
        try:
            new_keys = flatten_batches(islice(stream, generator.randint(1, 3)), "key")
        except fl.FailedPreconditionError:
            assert name in VERIFIED_PIPELINES
            real.delete(table, changed - present)
            write_groups(real, table, dict.fromkeys(changed & present, 0))
            if name != "window":
                return
            continue
        delivered, state = delivered + new_keys, stream.state_dict()
        assert len(delivered) == len(set(delivered))
        if not new_keys:
            break
    assert set(stable_keys) <= set(delivered)


def test_as_of_scan_with_one_rank_survives_deletes(local, real):
    keys, table = make_row_keys(900), real.create_table(make_row_keys(900))
    first, state = read_and_save_state(local, fl.bigtable_scan(table, as_of=1000).batch(10), 50)
    real.delete(table, keys[490:510])
    assert flatten_batches([*first, *local.stream("ds", state=state)], "key") == keys[:500] + keys[510:]


@pytest.mark.parametrize("name", [*EXACT_PIPELINES, *VERIFIED_PIPELINES])
def test_as_of_state_resumes_on_any_world_size(tmp_path, real, name):
    local, state, delivered = InProcessServer(tmp_path, block_bytes=500), None, []
    write_groups(real, table := real.create_table(), {key: index % 3 for index, key in enumerate(make_row_keys(60))})
    local.create("ds", (EXACT_PIPELINES | VERIFIED_PIPELINES)[name](fl.bigtable_scan(table, GROUP, as_of=1000)))
    for size in (1, 2, 1, 3):
        streams = [local.stream("ds", state=state, rank=rank, world_size=size, tail="uneven") for rank in range(size)]
        delivered, state = delivered + [next(stream) for stream in streams], streams[0].state_dict()
    assert flatten_batches([*delivered, *local.stream("ds", state=state)], "key") == flatten_batches(
        local.stream("ds"), "key"
    )


def test_scan_resumes_after_its_last_key(local, real):
    table = real.create_table([b"b", b"d", b"f", b"h"])
    first, state = read_and_save_state(local, fl.bigtable_scan(table), 2)
    real.delete(table, [b"b", b"d", b"f"])
    write_groups(real, table, dict.fromkeys([b"a", b"c", b"d\0", b"z"], 0))
    assert get_column([*first, *local.stream("ds", state=state)], "key") == [b"b", b"d", b"d\0", b"h", b"z"]


@pytest.mark.parametrize("change", ["delete", "insert", "value"])
def test_only_a_change_inside_the_open_window_fails_the_resume(local, real, change):
    keys, table = make_row_keys(30), real.create_table()
    write_groups(real, table, dict.fromkeys(keys, 0))
    dataset = fl.bigtable_scan(table, GROUP).shuffle(window=10)
    (first, state), (_, boundary_state) = (
        read_and_save_state(local, dataset, 13),
        read_and_save_state(local, dataset, 20),
    )
    real.delete(table, [keys[3], keys[25]])
    assert sorted(get_column([*first, *local.stream("ds", state=state)], "key")) == keys[:25] + keys[26:]
    if change == "delete":
        real.delete(table, [keys[19]])
    else:
        write_groups(real, table, {keys[15] + b"+" * (change == "insert"): 1})
    with pytest.raises(fl.FailedPreconditionError, match=r"\(shuffle\): resuming means reading its rows 10 to 19"):
        next(local.stream("ds", state=state))
    assert sorted(get_column(local.stream("ds", state=boundary_state), "key")) == keys[20:25] + keys[26:]


def test_state_saved_during_a_resume_is_verified(local, real):
    table = real.create_table(make_row_keys(10))
    _, state = read_and_save_state(local, fl.bigtable_scan(table).shuffle(window=10), 2)
    stream = local.stream("ds", state=state)
    initial_state = stream.state_dict()
    next(stream)
    real.delete(table, make_row_keys(1))
    for saved_state in (initial_state, stream.state_dict()):
        with pytest.raises(fl.FailedPreconditionError):
            next(local.stream("ds", state=saved_state))


@pytest.fixture
def groups(real):
    """A table in which rows n and n + 500 have the group n."""
    write_groups(
        real, table := real.create_table(), {key: index % 500 for index, key in enumerate(make_row_keys(1000))}
    )
    return table, fl.bigtable_scan(table, GROUP).unique("group").batch(50)


def test_unique_keeps_the_keys_of_deleted_rows(local, real, groups):
    table, dataset = groups
    _, state = read_and_save_state(local, dataset, 7)
    assert len(json.dumps(state)) < 4096
    real.delete(table, make_row_keys(400))
    assert flatten_batches(local.stream("ds", state=state), "group") == [*range(400, 500), *range(350, 400)]


def test_unique_without_its_key_log_replays_and_verifies(local, real, groups, tmp_path):
    (table, dataset), other = groups, InProcessServer(tmp_path)
    _, state = read_and_save_state(local, dataset, 7)
    other.create("ds", dataset)
    stream = other.stream("ds", state=state)
    assert flatten_batches([next(stream)], "group") == [*range(350, 400)]
    real.delete(table, make_row_keys(1))
    assert flatten_batches(other.stream("ds", state=stream.state_dict()), "group") == [*range(400, 500)]
    with pytest.raises(fl.FailedPreconditionError, match=r"\(unique\).*first 350 keys"):
        next(other.stream("ds", state=state))


def test_runs_that_saw_different_rows_never_share_keys(local, real, groups):
    table, dataset = groups
    _, fork = read_and_save_state(local, dataset, 1)
    early = local.stream("ds", state=fork)
    assert flatten_batches(islice(early, 6), "group") == [*range(50, 350)]
    real.delete(table, make_row_keys(100)[50:])
    for late in (local.stream("ds", state=fork), local.stream("ds", start=1)):
        assert flatten_batches(islice(late, 6), "group") == [*range(100, 400)]
        assert flatten_batches(local.stream("ds", state=late.state_dict()), "group") == [
            *range(400, 500),
            *range(50, 100),
        ]
    assert flatten_batches(local.stream("ds", state=early.state_dict()), "group") == [*range(350, 500)]


def test_ranks_require_as_of_if_the_table_selects_the_rows(local, real):
    table, keys = real.create_table(make_row_keys(4)), fl.from_arrays({"key": make_row_keys(4)})
    ranks = {"rank": 1, "world_size": 2, "tail": "uneven"}
    assert get_column(local.read(keys.bigtable_lookup(table, {"v": "f:q"}), **ranks), "key") == make_row_keys(4)[1::2]
    for create_dataset in (
        lambda as_of: fl.bigtable_scan(table, as_of=as_of),
        lambda as_of: keys.bigtable_lookup(table, {"v": "f:q"}, as_of=as_of, on_missing_row="skip"),
        lambda as_of: keys.bigtable_lookup(table, {"v": "f:q"}, as_of=as_of).unique(),
    ):
        assert get_column(local.read(create_dataset(1000), **ranks), "key") == make_row_keys(4)[1::2]
        with pytest.raises(fl.InvalidArgumentError, match="as_of="):
            local.read(create_dataset(None), **ranks)


def test_scan_survives_a_restart_while_the_table_changes(start_server, real):
    keys, server = make_row_keys(400), start_server("--allow-bigtable=*")
    write_groups(real, table := real.create_table(), dict.fromkeys(keys, 0))
    real.write(table, {key: {"g:big": bytes(100_000)} for key in keys})
    with server.client() as client:
        client.create("ds", fl.bigtable_scan(table, {"big": "g:big"}))
        stream = client.stream("ds")
        first = get_column(islice(stream, 10), "key")
        server.stop()
        real.delete(table, [*keys[:5], keys[-1]])
        write_groups(real, table, {b"a": 0, b"z": 0})
        server.start()
        assert first + get_column(stream, "key") == [*keys[:-1], b"z"]
