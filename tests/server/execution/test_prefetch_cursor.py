"""A scan's compute-intensive input is computed on other threads. The shared resume test covers its rows and states."""

import itertools

import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.servers import wait_until


def apply_record_call(ds, **arguments):
    return ds.apply("record_call", arguments)


@pytest.mark.parametrize(
    "source", [fl.range(10**9), fl.range(10**9).filter("value >= 0")], ids=["indexed", "sequential"]
)
def test_read_ahead_of_idle_reader_is_bounded(tmp_path, source):
    local, log = InProcessServer(tmp_path, threads=2, block_bytes=1024), tmp_path / "log"
    stream = local.stream(local.describe(apply_record_call(source, log=str(log)).filter("value >= 0")).name)
    assert [element["value"] for element in itertools.islice(stream, 500)] == [*range(500)]
    pool = local.dataset_manager.environment.scheduler.compute
    wait_until(lambda: not (pool._active or pool._ready or pool._resuming))
    rows = [int(line.split()[0]) for line in log.read_text().splitlines()]
    assert sorted(rows) == [*range(len(rows))]
    assert 500 <= len(rows) < 2000


def test_error_in_rows_that_were_only_read_ahead_is_not_raised(tmp_path):
    ds = fl.range(1000).apply("fail_row", {"at": 40}).filter("value >= 0")
    local = InProcessServer(tmp_path, threads=4)
    assert len(local.read(ds.take(10))) == 10
    with pytest.raises(fl.InvalidArgumentError, match="row 40"):
        local.read(ds)


def test_nested_scans_finish_on_one_thread(tmp_path):
    ds = apply_record_call(fl.range(300))
    for _ in range(6):
        ds = ds.filter("value >= 0")
    assert [row["value"] for row in InProcessServer(tmp_path, threads=1).read(ds)] == [*range(300)]
