"""Progress reports of long tasks."""

import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline_server.runtime import progress
from support.servers import wait_until
from support.writers import encode_tfrecord


@pytest.fixture
def get_ended_tasks(monkeypatch, caplog):
    """Logs every task as if it were long. Returns a function that gives the final progress of each."""
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    caplog.set_level(logging.INFO, progress.log.name)

    def get_ended_tasks():
        events = [record.fields for record in caplog.records if record.message == "task ended"]
        return {event["what"]: (event["done"], event.get("total"), event["unit"]) for event in events}

    return get_ended_tasks


def test_pinning_index_builds_and_cache_fills_report_progress(local, tmp_path, get_ended_tasks):
    for index in range(3):
        (tmp_path / f"{index}.tfrecord").write_bytes(encode_tfrecord([b"a", b"b"]))
    local.describe(fl.read_tfrecord("*.tfrecord"))
    assert get_ended_tasks().items() >= {"pinning": (3, 3, "files"), "building the index": (3, 3, "files")}.items()
    pq.write_table(pa.table({"x": range(50)}), tmp_path / "a.parquet", row_group_size=10)
    assert len(local.read(fl.read_parquet("a.parquet").shuffle())) == 50
    assert get_ended_tasks()["filling the disk cache for a global shuffle"] == (5, 5, "chunks")


def test_replay_is_reported_until_it_reaches_its_row(local, get_ended_tasks):
    name = local.describe(fl.range(2**60).filter("value % 2 == 0")).name
    assert next(local.stream(name)) == {"value": 0}
    assert get_ended_tasks() == {}
    assert next(local.stream(name, start=10**6)) == {"value": 2 * 10**6}
    assert get_ended_tasks() == {"replaying node 1 (filter)": (10**6, 10**6, "rows")}


def test_replay_is_listed_until_its_stream_closes(client):
    def list_replays():
        return [task for task in client.activity().tasks if task.total == 2**50 and task.done > 0]

    client.create("ds", fl.range(2**60).filter("value % 2 == 0"))
    with client.stream("ds", start=2**50):
        wait_until(list_replays)
    wait_until(lambda: not list_replays())
