"""What can be migrated, what is refused, and what a migrated state needs. test_resume.py checks random migrations."""

import json
import shutil
from itertools import islice
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._wire.state import position_to_state, state_to_position
from feedline.v1.store_pb2 import Samples
from feedline_server.sources.range import Range
from feedline_server.streaming import positions
from support.in_process import InProcessServer
from support.stored_plans import store_as_format_1
from support.values import flatten_batches, get_column

FIRST, SECOND, THIRD = (fl.range(start, start + 1000) for start in (0, 1000, 2000))


def mix(**weights):
    datasets = {"a": FIRST, "b": SECOND, "c": THIRD}
    return fl.mix({name: datasets[name] for name in weights}, weights)


def read_prefix(server, dataset, count, state=None):
    """Creates a version, and returns its next `count` values and the state after them. `state` is migrated to it."""
    server.create("ds", dataset, replace=True)
    stream = server.stream("ds", state=state, migrate=True)
    return get_column(islice(stream, count)), stream.state_dict()


def write_values(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"value": value}) + "\n" for value in values))
    else:
        pq.write_table(pa.table({"value": list(values)}), path)


def test_inputs_continue_at_their_offsets_and_a_removed_one_returns(local):
    first, state = read_prefix(local, mix(a=1, b=1), 10)
    second, state = read_prefix(local, mix(c=2, a=1), 9, state)
    third, state = read_prefix(local, mix(b=1, c=0), 3, state)
    assert sorted(first) == [0, 1, 2, 3, 4, 1000, 1001, 1002, 1003, 1004]
    assert sorted(second) == [5, 6, 7, *range(2000, 2006)]
    assert third == [1005, 1006, 1007]
    assert (state["format"], state["row"], state.keys()) == (2, 22, local.stream("ds").state_dict().keys())
    assert local.stream("ds", state=state, epoch=1).state_dict()["format"] == 1


def test_state_of_the_same_version_or_at_row_0_needs_no_history(local):
    _, start = read_prefix(local, FIRST, 0)
    _, state = read_prefix(local, FIRST, 3)
    assert local.migrate_state("ds", state) == state
    local.create("ds", SECOND.filter("value > 1500"), replace=True)
    assert local.migrate_state("ds", start) == local.stream("ds").state_dict()
    assert next(local.stream("ds", state=state, epoch=1, migrate=True))["value"] == 1501


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (FIRST.shuffle(), FIRST.shuffle(seed=1), r"node 1 \(shuffle\): its seed was unset and is now 1"),
        (FIRST, FIRST.filter("value > 1"), r"node 1 \(filter\): the state's version has node 0 \(range\)"),
        (
            mix(a=1, b=1),
            fl.mix({"a": FIRST, "b": THIRD}, {"a": 1, "b": 1}),
            r"\(range\): its start was 1000 and is now 2000; its stop was",
        ),
        (fl.mix([FIRST, SECOND], [1, 1]), fl.mix([FIRST.skip(1), SECOND], [1, 1]), r"\(skip\): the state's version"),
        (fl.mix([FIRST, SECOND], [1, 1]), fl.mix([FIRST, SECOND], [1, 1], seed=1), r"\(mix\): its seed changed"),
        (mix(a=1, b=1).shuffle(), mix(a=1, b=2).shuffle(), r"\(mix\): node 3 \(shuffle\) needs all of its rows"),
        (FIRST, fl.mix([SECOND, THIRD], [1, 1]), r"\(mix\): the state's version has node 0 \(range\)"),
    ],
)
def test_inexact_change_is_refused_and_the_remedy_works(local, old, new, message):
    expected, _ = read_prefix(local, old, 6)
    _, state = read_prefix(local, old, 3)
    local.create("ds", new, replace=True)
    with pytest.raises(fl.FailedPreconditionError, match=f"{message}.*continue with version=1"):
        local.migrate_state("ds", state)
    assert get_column(islice(local.stream("ds", state=state, version=1), 3)) == expected[3:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda directory: write_values(directory / "c.jsonl", [0.5]), "column 'value' was int64 and is now float64"),
        (lambda directory: (directory / "a.jsonl").unlink(), "a.jsonl"),
        (lambda directory: write_values(directory / "b.jsonl", [7, 8]), "b.jsonl"),
    ],
)
def test_only_files_with_the_same_columns_may_be_added(local, tmp_path, change, message):
    write_values(tmp_path / "data/a.jsonl", [1, 2])
    write_values(tmp_path / "data/b.jsonl", [3, 4])
    _, state = read_prefix(local, fl.read_jsonl("data"), 1)
    change(tmp_path / "data")
    local.create("ds", fl.read_jsonl("data"), replace=True)
    with pytest.raises(fl.FailedPreconditionError, match=message):
        local.migrate_state("ds", state)


@pytest.mark.parametrize("key", [None, "value"])
def test_daily_partition_follows_the_current_pass_and_keeps_the_split(local, tmp_path, key):
    write_values(tmp_path / "events/day=9/part.parquet", range(40))
    splits = fl.read_parquet("events").filter("day > 0") if key else fl.read_parquet("events")
    train = splits.split({"train": 0.7, "test": 0.3}, key=key)["train"]
    dataset = train.shuffle(window=100 if key else None).repeat(2)
    old_rows = set(get_column(local.read(train)))
    values, state = read_prefix(local, dataset, 5)
    write_values(tmp_path / "events/day=10/part.parquet", range(100, 140))  # It sorts first.
    new_rows = set(get_column(local.read(train))) - old_rows
    values += read_prefix(local, dataset, None, state)[0]

    old_count, count = len(old_rows), len(old_rows | new_rows)
    assert (set(values[:old_count]), set(values[old_count:count])) == (old_rows, new_rows)
    assert values[count:] == get_column(local.stream("ds"))[count:]


def test_stream_that_has_ended_continues_into_new_files(local, tmp_path):
    dataset, state = fl.read_jsonl("log").batch(4), None
    for day in range(3):
        write_values(tmp_path / f"log/{day}.jsonl", expected := range(10 * day, 10 * day + 5))
        local.create("ds", dataset, replace=True)
        stream = local.stream("ds", state=state, migrate=True)
        assert flatten_batches(stream) == [*expected]
        state = stream.state_dict()


def test_cache_continues_into_files_that_sort_last(local, tmp_path):
    write_values(tmp_path / "data/b.jsonl", range(10))
    dataset = fl.read_jsonl("data").filter("value % 5 > 0").cache().shuffle().repeat(3)
    values, state = read_prefix(local, dataset, 11)
    write_values(tmp_path / "data/c.jsonl", range(10, 15))
    later_values, _ = read_prefix(local, dataset, None, state)
    old_rows, new_rows = [1, 2, 3, 4, 6, 7, 8, 9], [11, 12, 13, 14]
    passes = np.split(np.array(values + later_values), [8, 16, 20])
    assert [sorted(rows) for rows in passes] == [old_rows, old_rows, new_rows, old_rows + new_rows]

    write_values(tmp_path / "data/a.jsonl", [21])
    with pytest.raises(fl.FailedPreconditionError, match=r"\(cache\): .* added files must sort last"):
        read_prefix(local, dataset, 1, state)


def schedule_mix(schedule):
    return fl.mix([FIRST, SECOND], [1, 1], schedule=schedule).shuffle(window=10)


@pytest.mark.parametrize("schedule", [{20: [1, 0], 30: [1, 3]}, {20: [1, 0]}, {20: [1, 0], 500: [1, 1], 600: [1, 9]}])
def test_editing_the_future_of_a_schedule_keeps_states_valid(local, schedule):
    values, state = read_prefix(local, schedule_mix({20: [1, 0], 40: [0, 1]}), 25)
    info = local.create("ds", schedule_mix(schedule), replace=True)
    stream = local.stream("ds", state=state)
    assert values + get_column(islice(stream, 30)) == get_column(islice(local.stream("ds"), 55))
    assert (stream.state_dict()["format"], stream.state_dict()["spec"]) == (1, info.fingerprint[0])


def test_editing_a_schedule_within_the_current_window_needs_a_migration(local):
    expected, _ = read_prefix(local, schedule_mix({}), 30)
    _, state = read_prefix(local, schedule_mix({}), 25)
    local.create("ds", schedule_mix({28: [0, 1]}), replace=True)
    with pytest.raises(fl.FailedPreconditionError, match="migrate=True"):
        local.stream("ds", state=state)
    values = get_column(islice(local.stream("ds", state=state, migrate=True), 15))
    assert (values[:5], sorted(values[5:])) == (expected[25:], [*range(1015, 1025)])


def test_new_store_needs_an_old_version_only_while_rows_of_a_removed_input_are_held(local, tmp_path):
    write_values(tmp_path / "old/a.jsonl", range(5000, 5100))
    kept = {"a": FIRST, "b": SECOND}
    old, new = (
        fl.mix(inputs, dict.fromkeys(inputs, 1)).shuffle(window=12)
        for inputs in (kept | {"old": fl.read_jsonl("old")}, kept)
    )
    _, state = read_prefix(local, old, 1)
    _, holding_state = read_prefix(local, new, 0, state)
    _, later_state = read_prefix(local, new, 600, state)
    expected = get_column(islice(local.stream("ds", state=later_state), 20))

    shutil.rmtree(tmp_path / "old")
    (other_server := InProcessServer(tmp_path)).create("ds", new)
    assert get_column(islice(other_server.stream("ds", state=later_state), 20)) == expected
    with pytest.raises(fl.FailedPreconditionError, match="lacks the version of 'ds' that had it"):
        next(other_server.stream("ds", state=holding_state))


def test_unique_keeps_its_keys_without_reading_its_input_again(tmp_path, monkeypatch):
    server = InProcessServer(tmp_path, block_bytes=400)
    _, state = read_prefix(server, fl.range(3000).unique(), 2000)
    list(server.stream("ds"))  # At its end, a stream has written all its keys.
    values_read, take = [], Range.take

    def record_take(node, indices, epoch):
        values_read.extend(node.spec.start + indices)
        return take(node, indices, epoch)

    monkeypatch.setattr(Range, "take", record_take)
    dataset = fl.mix([fl.range(3000), fl.range(1990, 2010)], [0, 1]).unique()
    assert read_prefix(server, dataset, None, state)[0] == [*range(2000, 2010)]
    assert min(values_read) > 1500


@pytest.mark.long
def test_state_of_10_sources_stays_under_4_kib_after_100_migrations(tmp_path):
    server, random, state, inputs = InProcessServer(tmp_path, block_bytes=200), Random(0), None, {}
    for index in range(10):
        write_values(tmp_path / f"{index}.jsonl", [[index] * 3] * 50)
        inputs[f"source {index}"] = fl.read_jsonl(f"{index}.jsonl").repeat()
    for _ in range(101):
        dataset = fl.mix(inputs, {name: random.randint(1, 30) for name in inputs}).pack("value", 4)
        _, state = read_prefix(server, dataset, 2, state)
        assert len(json.dumps(state)) < 4096
    assert (state["row"], server.dataset_manager.describe("ds", 0, False).version) == (202, 101)
    assert Samples.FromString(state_to_position(state).samples).history  # The store holds no part of it.


def test_large_history_is_kept_in_the_store(local, tmp_path, monkeypatch):
    _, state = read_prefix(local, mix(a=1, b=1), 10)
    expected, _ = read_prefix(local, mix(a=1, b=3), 8, state)
    monkeypatch.setattr(positions, "MAX_INLINE_HISTORY_BYTES", 10)
    state = local.migrate_state("ds", state)
    replica = InProcessServer(tmp_path, store=local.settings.store)
    assert get_column(islice(replica.stream("ds", state=state), 8)) == expected
    with pytest.raises(fl.FailedPreconditionError, match="its history is in the store"):
        read_prefix(InProcessServer(tmp_path), mix(a=1, b=3), 1, state)


@pytest.mark.parametrize("fields", [{"format": 1}, {"samples": b""}, {"samples": b"\x12\x03abc"}])
def test_position_without_its_history_is_rejected(local, fields):
    _, state = read_prefix(local, mix(a=1, b=1), 10)
    position = state_to_position(read_prefix(local, mix(a=1, b=3), 1, state)[1])
    for name, value in fields.items():
        setattr(position, name, value)
    with pytest.raises(fl.DataLossError):
        local.stream("ds", state=position_to_state(position))


def test_renamed_input_that_has_gained_files_continues(local, tmp_path):
    write_values(tmp_path / "data/a.jsonl", range(5000, 5003))
    _, state = read_prefix(local, fl.mix({"a": FIRST, "old": fl.read_jsonl("data")}, {"a": 1, "old": 1}), 4)
    write_values(tmp_path / "data/b.jsonl", [5003])
    renamed = fl.mix({"a": FIRST, "new": fl.read_jsonl("data")}, {"a": 0, "new": 1})
    assert read_prefix(local, renamed, None, state)[0] == [5002, 5003]


def test_format_1_dataset_migrates_with_the_options_that_the_error_names(local, tmp_path):
    write_values(tmp_path / "data/a.jsonl", range(5000, 5010))
    store_as_format_1(local, "ds", fl.mix([FIRST, fl.read_jsonl("data")], [1, 1]))
    stream = local.stream("ds")
    list(islice(stream, 4))

    def read_new_version(**options):
        dataset = fl.mix({"a": FIRST, "b": fl.read_jsonl("data", **options)}, {"a": 0, "b": 1})
        return read_prefix(local, dataset, 2, stream.state_dict())[0]

    with pytest.raises(fl.FailedPreconditionError, match="pass nan_as_null=False, replace_surrogates=False"):
        read_new_version()
    assert read_new_version(nan_as_null=False, replace_surrogates=False) == [5002, 5003]
