"""Migration together with cache(), offset indexes, global batches, skip=, recorded cursor states and later epochs."""

import gzip
import json
from datetime import datetime
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.formats.compression import EXTENDED_STREAM
from support.values import flatten_batches, get_column

OLD_VALUES, NEW_VALUES = range(1, 24), range(101, 112)
PIPELINES = {
    "offset index": lambda source: source.shuffle(),
    "window": lambda source: source.filter("value > 0").shuffle(window=30),
    "cache": lambda source: source.filter("value > 0").cache(),
    "shuffled cache": lambda source: source.filter("value > 0").cache().shuffle(),
    "cache and window": lambda source: source.cache().filter("value > 0").shuffle(window=30),
}


def write_values(path, values):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"value": value}) + "\n" for value in values))


def read_prefix(server, dataset, element_count):
    """Creates a version, and returns its first elements and the state after them."""
    server.create("ds", dataset, replace=True)
    stream = server.stream("ds")
    return [*islice(stream, element_count)], stream.state_dict()


@pytest.mark.parametrize("name", PIPELINES)
def test_added_file_with_ranks_skips_provenance_and_a_later_epoch(local, tmp_path, name):
    dataset = PIPELINES[name](fl.read_jsonl("data")).batch(2)
    write_values(tmp_path / "data/a.jsonl", OLD_VALUES)
    batches, state = read_prefix(local, dataset, 3)
    list(local.stream("ds"))  # Records cursor states of the old order.
    state_past_end = local.stream("ds", state=state, skip=100).state_dict()
    write_values(tmp_path / "data/b.jsonl", NEW_VALUES)
    local.create("ds", dataset, replace=True)
    state = local.migrate_state("ds", state)
    values = flatten_batches(local.stream("ds", state=state))

    assert sorted(flatten_batches(batches) + values[:17]) == [*OLD_VALUES]
    assert sorted(values[17:]) == [*NEW_VALUES]
    assert sorted(flatten_batches(local.stream("ds", state=state_past_end, migrate=True))) == [*NEW_VALUES]
    assert flatten_batches(local.stream("ds", state=state, skip=9)) == values[18:]
    options = {"state": state, "world_size": 2, "global_batch_size": 6, "tail": "uneven", "skip": 2}
    for rank in range(2):
        expected = [value for index, value in enumerate(values[6:]) if index // 3 % 2 == rank]
        assert flatten_batches(local.stream("ds", rank=rank, **options)) == expected
    first_values = {str(tmp_path / "data/a.jsonl"): OLD_VALUES[0], str(tmp_path / "data/b.jsonl"): NEW_VALUES[0]}
    origins = local.get_provenance("ds", 8, state)
    assert [first_values[origin.path] + origin.row_index for origin in origins] == values[16:18]
    assert [progress.row_count for progress in local.get_progress("ds", state).values()] == [6]
    next_epoch = flatten_batches(local.stream("ds", state=state, epoch=1))
    assert next_epoch == flatten_batches(local.stream("ds", epoch=1))


def test_cached_input_is_removed_and_returns(local):
    inputs = {"a": fl.range(40).filter("value % 2 == 0").cache().shuffle(), "b": fl.range(100, 130)}

    def build_mix(*names):
        selected = {name: inputs[name] for name in names}
        return fl.mix(selected, dict.fromkeys(names, 1), on_exhausted="continue").shuffle(window=4)

    rows, state = read_prefix(local, build_mix("a", "b"), 5)
    for dataset, row_count in [(inputs["b"].shuffle(window=4), 6), (build_mix("b", "a"), None)]:
        local.create("ds", dataset, replace=True)
        stream = local.stream("ds", state=state, migrate=True)
        rows += islice(stream, row_count)
        state = stream.state_dict()
    assert sorted(get_column(rows)) == [*range(0, 40, 2), *range(100, 130)]


@pytest.mark.parametrize(("old_names", "new_names"), [("ab", "aba"), ("aab", "aabc")])
def test_file_that_is_listed_twice_counts_twice(local, tmp_path, old_names, new_names):
    values_by_name = {"a": range(10), "b": range(10, 20), "c": range(20, 30)}
    for name, values in values_by_name.items():
        write_values(tmp_path / f"{name}.jsonl", values)
    old, new = (fl.read_jsonl([f"{name}.jsonl" for name in names]).shuffle() for names in (old_names, new_names))
    rows, state = read_prefix(local, old, 15)
    local.create("ds", new, replace=True)
    rows += local.stream("ds", state=state, migrate=True)
    assert sorted(get_column(rows)) == sorted(get_column(local.stream("ds")))


def test_added_file_that_changes_a_timestamp_unit_is_refused(local, tmp_path):
    def write_year(year):
        table = pa.table({"time": pa.array([datetime(year, 1, 1)] * 2, pa.timestamp("us"))})
        pq.write_table(table, tmp_path / f"{year}.parquet", use_deprecated_int96_timestamps=True, store_schema=False)

    write_year(2000)
    _, state = read_prefix(local, fl.read_parquet("*.parquet"), 1)
    write_year(9999)
    local.create("ds", fl.read_parquet("*.parquet"), replace=True)
    with pytest.raises(fl.FailedPreconditionError, match=r"'time' was timestamp\[ns\] and is now timestamp\[us\]"):
        local.migrate_state("ds", state)


def test_format_1_state_is_refused_if_the_new_version_reads_rows_that_it_skipped(local, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\nb") + bytes(99))  # Format 1 treated padding as corrupt.
    (tmp_path / "b.txt").write_text("c\nd\ne\n")
    dataset = fl.read_text(["a.txt.gz", "b.txt"], on_error="skip", max_error_rate=1.0)
    stored = local.build_plan(dataset).to_stored_plan()
    stored.ClearField("format")
    del stored.pins[0].inferred[EXTENDED_STREAM]
    description = local.build_plan(dataset, stored.pins).to_dataset_message()
    description.name = "ds"
    local.dataset_manager.catalog.add_version(description, stored, lambda record: True)
    stream = local.stream("ds")
    assert get_column(islice(stream, 2), "text") == ["a", "c"]
    local.create("ds", dataset, replace=True)
    with pytest.raises(fl.FailedPreconditionError, match="gzip padding, which the state's version reads differently"):
        local.migrate_state("ds", stream.state_dict())
