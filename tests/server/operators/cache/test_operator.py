import numpy as np
import pytest

import feedline as fl
from feedline_server.runtime.progress import list_running_tasks
from support.bigtable import fake  # noqa: F401
from support.caching import (
    count_calls,
    get_cache_directory,
    list_chunk_paths,
    log_calls,
    small_chunks,  # noqa: F401
    wait_for_fills,
    write_values,
)
from support.in_process import InProcessServer
from support.servers import wait_until
from support.values import flatten_batches, get_column, to_python

pytestmark = pytest.mark.usefixtures("small_chunks")

EVEN = fl.range(60).filter("value % 2 == 0")


@pytest.fixture
def gate(tmp_path):
    """`gate.hold(dataset, row)` stops the input at that row until `gate.open()`."""

    class Gate:
        def hold(self, dataset, row):
            return dataset.apply(
                "wait_at_row", {"at": row, "log": str(tmp_path / "waiting"), "gate": str(tmp_path / "gate")}
            )

        def wait_until_reached(self):
            wait_until((tmp_path / "waiting").exists)

        def open(self):
            (tmp_path / "gate").touch()

    yield (gate := Gate())
    gate.open()


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (
            fl.range(9).shuffle().map({"x": "value"}),
            r"differs in each epoch because of node 1 \(shuffle\).*freeze=True",
        ),
        (fl.range(9).apply("draw_row", {"below": 5}), r"because of node 1 \(apply\)"),
        (fl.range(9).repeat(), "has no end"),
        (fl.range(9).concatenate(fl.range(9).repeat().filter("value > 1")), "has no end"),
        (fl.mix([EVEN.repeat().filter("value > 1"), fl.range(9).repeat()], [1, 1]), "has no end"),
    ],
)
def test_input_that_cannot_be_cached_is_rejected(local, dataset, message):
    with pytest.raises(fl.InvalidArgumentError, match=message):
        local.validate(dataset.cache())


def test_bigtable_input_is_rejected(local, fake):  # noqa: F811
    with pytest.raises(fl.InvalidArgumentError, match="reads Bigtable"):
        local.validate(fl.bigtable_sample_keys(fake.create_table()).cache())


def test_frozen_input_gives_epoch_0_in_every_epoch(local):
    shuffled = fl.range(20).shuffle().apply("draw_row", {"below": 1000}).take(15)
    assert local.read(shuffled.cache(freeze=True).repeat(2), epoch=3) == 2 * local.read(shuffled)


def test_freeze_changes_no_fingerprint_if_input_is_fixed(local):
    assert local.validate(EVEN.cache(freeze=True)).fingerprint == local.validate(EVEN.cache()).fingerprint


def test_input_is_computed_once_for_all_epochs_datasets_and_servers(local, tmp_path):
    cached = log_calls(write_values(tmp_path, 3, 20), log := tmp_path / "log").filter("value % 3 > 0").cache()
    expected = [value for value in range(60) if value % 3]
    name = local.describe(cached.repeat(3)).name
    for job_elements in zip(*zip(*(local.stream(name) for _ in range(8)), strict=True), strict=True):
        assert get_column(job_elements) == 3 * expected
    assert flatten_batches(local.read(fl.range(1).concatenate(cached).batch(7))) == [0, *expected]
    other = InProcessServer(tmp_path, cache_store=str(get_cache_directory(local)), block_bytes=50, optimize=False)
    assert sorted(get_column(other.read(cached.shuffle(), epoch=2))) == expected
    assert count_calls(log) == dict.fromkeys(range(60), 1)


def test_changed_file_gets_another_cache(local, tmp_path):
    cached = write_values(tmp_path, 1, 3).select("value").cache()
    assert get_column(local.read(cached)) == [0, 1, 2]
    path = tmp_path / "values" / "000.jsonl"
    path.write_text(path.read_text().replace("2", "7"))
    assert get_column(local.read(cached)) == [0, 1, 7]


def test_rows_stream_during_fill_and_length_is_known_after_it(tmp_path, gate):
    local = InProcessServer(tmp_path, block_bytes=20)
    dataset = gate.hold(fl.range(100).unique(), 90).cache().batch(4)
    info = local.create("ds", dataset)
    assert (info.indexed, info.cardinality) == (True, fl.UNKNOWN)
    stream = local.stream("ds")
    assert flatten_batches([next(stream) for _ in range(10)]) == [*range(40)]
    state = stream.state_dict()
    gate.wait_until_reached()
    (task,) = (task for task in list_running_tasks() if task.dataset == "ds" and task.what == "filling node 3 (cache)")
    assert 40 <= task.done <= 90

    gate.open()
    assert flatten_batches(stream) == [*range(40, 100)]
    filled_info = local.create("ds", dataset)
    assert (filled_info.cardinality, filled_info.version, filled_info.fingerprint) == (25, 1, info.fingerprint)
    assert flatten_batches(local.stream("ds", state=state)) == [*range(40, 100)]


def test_create_starts_fill_without_waiting_even_for_global_shuffle(local, gate):
    local.create("ds", gate.hold(EVEN, 30).cache().shuffle(seed=1).repeat(2))
    gate.wait_until_reached()
    assert "indexed once cached" in local.dataset_manager.describe("ds", 0, False, with_plan=True).plan
    gate.open()
    assert get_column(local.stream("ds")) == get_column(local.read(fl.range(0, 60, 2).shuffle(seed=1).repeat(2)))
    assert "once cached" not in local.dataset_manager.describe("ds", 0, False, with_plan=True).plan


def test_state_resumes_between_filling_and_complete_caches(tmp_path, gate):
    """The nodes after the cache are sequential on one server, and indexed on the other."""

    def build(rows):
        return fl.mix([rows.repeat().shuffle(window=7), fl.range(5).repeat()], [3, 1]).filter("value != 4").take(90)

    complete, expected = InProcessServer(tmp_path), InProcessServer(tmp_path).read(build(EVEN))
    dataset = build(gate.hold(EVEN, 58).cache())
    filling = InProcessServer(tmp_path, block_bytes=20)
    filling.create("ds", dataset)
    filling_stream = filling.stream("ds")
    gate.open()
    complete.create("ds", dataset)
    wait_for_fills(complete)
    complete_stream = complete.stream("ds")
    for position in range(0, 90, 30):
        assert [to_python(element) for element in complete.stream("ds", state=filling_stream.state_dict())] == expected[
            position:
        ]
        (tmp_path / "gate").unlink()
        (empty := InProcessServer(tmp_path, block_bytes=20)).create("ds", dataset)
        resumed = empty.stream("ds", state=complete_stream.state_dict())
        gate.open()
        assert [to_python(element) for element in resumed] == expected[position:]
        for _ in range(30):
            assert to_python(next(filling_stream)) == to_python(next(complete_stream))


def test_cache_may_follow_global_shuffle_of_another_cache(local):
    def build(rows):
        return rows.shuffle(reshuffle=False).filter("value > 9")

    assert local.read(build(EVEN.cache()).cache().shuffle()) == local.read(
        fl.from_arrays({"value": np.array(get_column(local.read(build(fl.range(0, 60, 2)))))}).shuffle()
    )


def test_empty_cache_that_must_repeat_fails_as_without_cache(local):
    empty = EVEN.filter("value < 0").cache()
    assert local.read(empty.shuffle().repeat()) == []
    with pytest.raises(fl.InvalidArgumentError, match="a pass of it has no rows"):
        local.read(fl.mix([empty.repeat(), fl.range(3).repeat()], [1, 1]).take(5))


@pytest.mark.parametrize("options", [{}, {"key": "value"}, {"by": "position"}])
def test_split_sees_through_cache(local, tmp_path, options):
    rows = write_values(tmp_path, 3, 20).select("value").concatenate(fl.range(100, 130))
    expected = local.read(rows.split({"a": 0.5, "b": 0.5}, **options)["a"])
    part = rows.cache().split({"a": 0.5, "b": 0.5}, **options)["a"]
    assert local.read(part) == expected
    wait_for_fills(local)
    # Here the sources have other indices in the plan than in the dataset that filled the cache.
    assert local.read(fl.range(0).concatenate(part)) == expected


def test_split_of_indexed_cache_is_planned_without_fill(local, gate):
    rows = fl.range(20).concatenate(fl.range(50, 70))
    info = local.validate(gate.hold(rows, 0).cache().split({"a": 0.5, "b": 0.5})["a"])
    assert (info.indexed, info.cardinality) == (True, 20)
    assert list_chunk_paths(local) == []


def test_later_partition_is_computed_first_for_stream_that_starts_there(tmp_path, gate):
    local = InProcessServer(tmp_path, threads=1)
    local.create("ds", log_calls(gate.hold(fl.range(200), 0), log := tmp_path / "log", seconds=0.002).cache())
    gate.wait_until_reached()
    stream = local.stream("ds", start=195)
    gate.open()
    assert get_column(stream) == [*range(195, 200)]
    computed = [*count_calls(log)]
    assert 100 not in computed[: computed.index(195)]


def test_error_in_input_reaches_stream_after_earlier_rows(local):
    stream = local.stream(local.describe(fl.range(100).apply("fail_row", {"at": 70}).filter("value >= 0").cache()).name)
    assert [next(stream)["value"] for _ in range(64)] == [*range(64)]
    with pytest.raises(fl.InvalidArgumentError, match=r"node 1 \(apply\): row 70.*no such thing"):
        list(stream)
    with pytest.raises(fl.InvalidArgumentError, match="no such thing"):
        local.read(EVEN.apply("fail_row", {"at": 50}).cache().shuffle())


def test_skipped_rows_are_reported_and_limited_through_cache(local, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"value": {value}}}\n' for value in range(50)) + "oops\n" * 2)
    cached = fl.read_jsonl("rows.jsonl", on_error="skip").cache()
    other = InProcessServer(tmp_path, cache_store=str(get_cache_directory(local)))
    for server in (local, other):
        stream = server.stream(server.describe(cached).name)
        assert (len(list(stream)), stream.skipped_row_count) == (50, 2)
    with pytest.raises(fl.DataLossError, match="max_error_rate"):
        local.read(fl.read_jsonl("rows.jsonl", on_error="skip", max_error_rate=0).cache())
