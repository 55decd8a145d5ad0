"""Helpers for the tests of cache()."""

import json
from collections import Counter
from pathlib import Path

import pytest

import feedline as fl
from feedline_server.operators.cache import chunks, partitions
from feedline_server.operators.cache.store import CacheStore
from support.servers import wait_until


@pytest.fixture
def small_chunks(monkeypatch):
    """In this process, a chunk has a few rows, and a partition has 8 rows or one file."""
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300)
    monkeypatch.setattr(partitions, "MIN_PARTITION_ROWS", 8)
    monkeypatch.setattr(partitions, "MIN_PARTITION_BYTES", 1)


def write_values(directory, file_count, rows_per_file):
    """Writes JSON Lines files whose column `value` counts their rows, and returns their source."""
    (directory / "values").mkdir()
    for file_index in range(file_count):
        values = range(file_index * rows_per_file, (file_index + 1) * rows_per_file)
        lines = (json.dumps({"value": value, "text": "x" * (value % 7)}) + "\n" for value in values)
        (directory / "values" / f"{file_index:03}.jsonl").write_text("".join(lines))
    return fl.read_jsonl("values")


def log_calls(dataset, log, seconds=0.0):
    """Returns the column `value` of `dataset`, after a function that logs each row that it computes."""
    return dataset.apply("record_call", {"log": str(log), "seconds": seconds}).select("value")


def count_calls(log):
    """Returns how often each value has been computed."""
    return Counter(int(line.split()[0]) for line in log.read_text().splitlines()) if log.exists() else Counter()


def get_cache_directory(local):
    return Path(local.settings.cache_store or f"{local.settings.store}/cache")


def list_chunk_paths(local):
    return sorted(get_cache_directory(local).rglob("*.chunk"))


def wait_for_fills(local):
    """Waits until an in-process server has no fill that is running."""
    fillers = local.dataset_manager.environment.get_shared(CacheStore)._fillers
    wait_until(lambda: not any(filler.worker_count for filler in fillers.copy().values()))
