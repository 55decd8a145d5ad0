"""Recorded cursor states shorten a seek, and change no row."""

import asyncio
from itertools import islice

import pytest

import feedline as fl
from feedline._wire.state import position_to_state, state_to_position
from feedline.v1 import service_pb2 as pb
from feedline_server.execution import cursor
from feedline_server.runtime.task_context import get_context
from feedline_server.service.peek import peek_elements
from feedline_server.sources.range import Range
from feedline_server.streaming import cursor_cache, cursor_pages
from feedline_server.streaming.dataset_manager import DatasetManager
from reference import GraphGenerator
from reference.core_operators import can_batch, make_batches
from support.bigtable import make_row_keys, real  # noqa: F401
from support.in_process import InProcessServer
from support.servers import wait_until
from support.values import flatten_batches, get_column, to_python

# ruff: noqa: F811

INPUT_ROWS = 6000
DATASET = fl.range(INPUT_ROWS).filter("value % 3 == 0").batch(10)
#: A seek that begins at a recorded state reads no input row that is further than this before its target.
MAX_REPLAYED_ROWS = 600


@pytest.fixture(autouse=True)
def record_every_frame(monkeypatch):
    monkeypatch.setattr(cursor_cache, "RECORD_INTERVAL_SECONDS", 0)


@pytest.fixture
def get_first_input_row(monkeypatch):
    """Returns the first row that the latest stream has read from a `range` source. Earlier streams may still run."""
    first_rows, take = {}, Range.take

    def record_take(node, indices, epoch):
        first_rows.setdefault(get_context().group, int(indices[0]))
        return take(node, indices, epoch)

    monkeypatch.setattr(Range, "take", record_take)
    return lambda: [*first_rows.values()][-1]


@pytest.fixture
def local(tmp_path):
    server = InProcessServer(tmp_path, block_bytes=512)
    server.create("ds", DATASET)
    return server


def get_batch(index):
    return list(range(30 * index, 30 * index + 30, 3))


def restart(server):
    """Leaves only the store."""
    server.dataset_manager.cursor_cache.close()
    server.dataset_manager = DatasetManager(server.dataset_manager.environment, server.store)


def list_page_keys(server):
    server.dataset_manager.cursor_cache.write_pending_states()
    return [key for key in server.store.list_keys("data/") if "/cursors/" in key]


def count_replayed_rows(server, get_first_input_row, index, **options):
    """Reads element `index`, and returns how many input rows before it were read."""
    stream = server.stream("ds", **options or {"start": index})
    assert next(stream)["value"].tolist() == get_batch(index)
    return 30 * index - get_first_input_row()


def forge_state(state, cursor_state):
    position = state_to_position(state)
    position.cursor = state_to_position(cursor_state).cursor
    return position_to_state(position)


def get_state_after(server, element_count, name="ds", **options):
    stream = server.stream(name, **options)
    list(islice(stream, element_count))
    return stream.state_dict()


@pytest.mark.parametrize("restarts", [False, True])
def test_start_skip_and_peek_begin_at_nearest_state(local, get_first_input_row, restarts):
    state = get_state_after(local, 2)
    list(local.stream("ds"))
    if restarts:
        restart(local)

    for index in (199, 120, 61):
        assert count_replayed_rows(local, get_first_input_row, index) < MAX_REPLAYED_ROWS
        assert count_replayed_rows(local, get_first_input_row, index, state=state, skip=index - 2) < MAX_REPLAYED_ROWS
    response = asyncio.run(peek_elements(local.dataset_manager, pb.PeekRequest(name="ds", start=150, limit=1)))
    assert list(response.elements[0]["value"]) == get_batch(150)
    assert get_first_input_row() > 30 * 150 - MAX_REPLAYED_ROWS


def test_states_reach_store_while_server_runs(local, monkeypatch):
    monkeypatch.setattr(cursor_cache, "_WRITE_DELAY_SECONDS", 0.01)
    list(local.stream("ds"))
    wait_until(lambda: any("/cursors/" in key for key in local.store.list_keys("data/")))


def test_replay_is_not_repeated(local, get_first_input_row, monkeypatch):
    monkeypatch.setattr(cursor, "TIME_SLICE_SECONDS", 0)
    assert count_replayed_rows(local, get_first_input_row, 150) == 30 * 150
    assert count_replayed_rows(local, get_first_input_row, 150) < MAX_REPLAYED_ROWS


def test_resumed_stream_keeps_recording_after_restart(local, get_first_input_row):
    state = get_state_after(local, 20)
    restart(local)
    for key in list_page_keys(local):
        local.store.delete(key)

    list(local.stream("ds", state=state))

    assert count_replayed_rows(local, get_first_input_row, 180) < MAX_REPLAYED_ROWS


def test_migrated_stream_records_states_of_its_own_order(local, get_first_input_row):
    def build_mix(weight):
        inputs = {"low": fl.range(INPUT_ROWS), "high": fl.range(INPUT_ROWS, 2 * INPUT_ROWS)}
        return fl.mix(inputs, {"low": weight, "high": 1}).filter("value % 3 == 0").batch(10)

    local.create("ds", build_mix(1), replace=True)
    state = get_state_after(local, 50)
    local.create("ds", build_mix(3), replace=True)
    state = local.migrate_state("ds", state)
    migrated, unmigrated = get_column(local.stream("ds", state=state)), get_column(local.stream("ds"))

    assert next(local.stream("ds", state=state, skip=120))["value"].tolist() == migrated[120] != unmigrated[170]
    assert get_first_input_row() % INPUT_ROWS > 1200  # Each input had given 750 rows at the migration.
    assert next(local.stream("ds", start=170))["value"].tolist() == unmigrated[170]


def test_ranks_record_states_for_any_world_size_and_batch_size(local, get_first_input_row):
    local.create("ds", fl.range(INPUT_ROWS).filter("value % 3 == 0").batch(7), replace=True)
    list(zip(*(local.stream("ds", rank=rank, world_size=3, tail="drop") for rank in range(3)), strict=True))
    local.create("ds", DATASET, replace=True)
    assert count_replayed_rows(local, get_first_input_row, 170) < 2 * MAX_REPLAYED_ROWS


def test_epochs_and_versions_do_not_share_states(local):
    datasets = [fl.range(600).shuffle(seed=seed).filter("value % 3 == 0").batch(2) for seed in (1, 2)]
    for dataset in datasets:
        local.create("ds", dataset, replace=True)
        for epoch in (0, 1):
            last_elements = get_column(local.stream("ds", epoch=epoch, start=90))
            assert last_elements == get_column(local.stream("ds", epoch=epoch))[90:]


@pytest.mark.parametrize("origin", ["another dataset", "another epoch", "a later row"])
def test_cursor_from_client_reaches_no_other_stream(local, origin):
    shuffled = fl.range(INPUT_ROWS).shuffle().filter("value % 3 == 0").batch(10)
    expected = flatten_batches(local.read(shuffled))
    local.create("ds", shuffled, replace=True)
    local.create("other", fl.range(INPUT_ROWS).filter("value % 2 == 0").batch(10))
    state = local.stream("ds", start=60).state_dict()
    options = {"another dataset": {"name": "other"}, "another epoch": {"epoch": 1}, "a later row": {"start": 70}}
    forged = forge_state(state, get_state_after(local, 20 if origin == "a later row" else 50, **options[origin]))
    key_count = len(list_page_keys(local))

    if origin == "a later row":
        assert local.stream("ds", state=forged).state_dict() == forged
        record = local.dataset_manager.catalog.get_dataset("ds")
        plan = local.dataset_manager.get_plan(record, record.versions[-1])
        assert local.dataset_manager.cursor_cache.find_start(record, plan, state_to_position(forged)).recorder is None
    else:
        assert flatten_batches(local.stream("ds", state=forged)) != expected[600:]
    assert len(list_page_keys(local)) == key_count
    assert flatten_batches(local.stream("ds", start=150)) == expected[1500:]


def test_rank_with_forged_cursor_shares_no_scan_with_recording_rank(local):
    local.create("other", fl.range(INPUT_ROWS).filter("value % 2 == 0").batch(10))
    forged = forge_state(local.stream("ds", start=60).state_dict(), get_state_after(local, 50, "other"))
    forged_rank = local.stream("ds", state=forged, rank=1, world_size=2, tail="drop")
    next(forged_rank)

    elements = get_column(local.stream("ds", start=60, world_size=2, tail="drop"))

    assert elements == [get_batch(index) for index in range(60, 200, 2)]


@pytest.mark.parametrize("damage", ["truncated", "flipped", "garbage", "foreign"])
def test_damaged_page_changes_no_row_and_is_replaced(local, get_first_input_row, damage):
    local.create("other", fl.range(INPUT_ROWS).filter("value % 2 == 0").batch(10))
    list(local.stream("other"))
    (other_key,) = list_page_keys(local)
    list(local.stream("ds"))
    (key,) = set(list_page_keys(local)) - {other_key}
    value, tag = local.store.get(key)
    damaged_values = {
        "truncated": value[:-5],
        "flipped": bytes(byte ^ (index % 40 == 7) for index, byte in enumerate(value)),
        "garbage": b"\xff" * 100,
        "foreign": local.store.get(other_key).value,
    }
    assert local.store.put(key, damaged_values[damage], tag)

    assert get_column(local.stream("ds", start=50)) == [get_batch(index) for index in range(50, 200)]
    restart(local)
    assert count_replayed_rows(local, get_first_input_row, 180) < MAX_REPLAYED_ROWS


def test_store_errors_change_no_row(local, monkeypatch):
    def fail(*arguments):
        raise fl.UnavailableError("the store is down")

    monkeypatch.setattr(cursor_pages.CursorPages, "_list_pages", fail)
    list(local.stream("ds"))
    assert list_page_keys(local) == []
    assert next(local.stream("ds", start=150))["value"].tolist() == get_batch(150)


def test_capacity_bounds_pages_and_keeps_states_spread(tmp_path, get_first_input_row, monkeypatch):
    for module in (cursor_cache, cursor_pages):
        monkeypatch.setattr(module, "PAGE_BYTES", 256)
    server = InProcessServer(tmp_path, block_bytes=256, cursor_cache_bytes=8 * 256)
    server.create("ds", DATASET)
    for epoch in (2, 1, 0):
        for index, _ in enumerate(server.stream("ds", epoch=epoch)):
            if index % 25 == 24:
                assert len(list_page_keys(server)) <= 8
    restart(server)

    assert all(count_replayed_rows(server, get_first_input_row, index) < INPUT_ROWS // 4 for index in (199, 140, 90))


def test_zero_capacity_records_nothing(tmp_path):
    server = InProcessServer(tmp_path, block_bytes=512, cursor_cache_bytes=0)
    assert get_column(server.read(DATASET, start=198)) == [get_batch(198), get_batch(199)]
    assert list_page_keys(server) == []


def test_deleted_dataset_keeps_no_states(local):
    list(local.stream("ds"))
    local.dataset_manager.delete("ds")
    assert list_page_keys(local) == []


def test_live_table_is_not_recorded_and_skips_current_rows(local, real):
    table, keys = real.create_table(), make_row_keys(20)
    real.write(table, {key: {"f:q": b"x"} for key in keys})
    local.create("table", fl.bigtable_scan(table))
    state = get_state_after(local, 5, "table")
    list(local.stream("table"))
    real.delete(table, [keys[0], keys[6]])

    assert list_page_keys(local) == []
    assert get_column(local.stream("table", start=10), "key") == keys[12:]
    assert get_column(local.stream("table", state=state, skip=3), "key") == keys[9:]


@pytest.mark.parametrize(
    "kind", ["batch", "bucket", "concatenate", "filter", "mix", "pack", "repeat", "take", "unbatch", "unique", "zip"]
)
def test_random_graph_starts_at_every_element_after_ranks_have_read_it(kind, tmp_path, request, monkeypatch):
    generator = GraphGenerator(f"seek {kind}", InProcessServer(tmp_path), tmp_path, request.getfixturevalue)
    graph, random = generator.generate_graph(kind), generator.random
    monkeypatch.setattr(cursor, "TIME_SLICE_SECONDS", random.choice([0, 10]))
    server = InProcessServer(tmp_path, block_bytes=random.choice([1, 20, 100]))
    size = random.randint(1, 3) if all(map(can_batch, generator.describe(graph).schema.values())) else 1
    server.create("ds", graph.ds.batch(size, drop_remainder=random.random() < 0.5))
    world_size, tail = random.randint(1, 3), random.choice(["pad", "drop", "uneven"])
    for rank in random.sample(range(world_size), world_size):
        list(server.stream("ds", rank=rank, world_size=world_size, tail=tail))
    server.create("ds", graph.ds.batch(1), replace=True)
    expected = list(make_batches(list(graph.rows(0)), 1))

    for start in random.sample(range(len(expected) + 2), min(len(expected) + 2, 12)):
        assert [*map(to_python, islice(server.stream("ds", start=start), 2))] == expected[start : start + 2]
