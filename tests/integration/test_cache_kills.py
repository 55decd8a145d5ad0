"""A server process is killed while it fills a cache. What it leaves is correct, and the next server continues it."""

import random
import time

import numpy as np
import pytest

import feedline as fl
from feedline_server.operators.cache import bucket_storage, chunks
from support import functions
from support.caching import log_calls, wait_for_fills
from support.in_process import InProcessServer
from support.servers import IS_LONG_RUN, wait_until
from support.values import flatten_batches

ROW_COUNT = 8192 if IS_LONG_RUN else 1024


@pytest.mark.parametrize("store_kind", ["directory", "bucket"])
def test_kill_during_fill_leaves_no_wrong_chunk(store_kind, tmp_path, start_server, request, monkeypatch):
    s3 = request.getfixturevalue("s3") if store_kind == "bucket" else None
    location = f"{s3.bucket()}/cache" if s3 else str(tmp_path / ".cache")
    monkeypatch.setattr(bucket_storage, "LEASE_TIMEOUT_SECONDS", -60)
    np.save(tmp_path / "wide.npy", wide := np.random.default_rng(0).random((ROW_COUNT, 256), np.float32))
    values = log_calls(fl.range(ROW_COUNT), tmp_path / "log", seconds=0.001)
    rows = fl.zip(values, fl.read_npy("wide.npy").rename({"value": "wide"}))
    # The gate stays closed for the server process, so that its fill cannot end before it is killed.
    rows = rows.apply(
        "wait_at_row", {"at": ROW_COUNT - 1, "log": str(tmp_path / "waiting"), "gate": str(tmp_path / "gate")}
    )
    dataset = rows.filter("value % 5 > 0").cache().batch(64)
    inspector = InProcessServer(tmp_path, cache_store=location)
    entry = inspector.build_plan(dataset).nodes[-2].get_filler().entry

    def list_chunk_ids():
        names = (stored.name for stored in entry.storage.list_objects(chunks.get_data_directory(entry.key)))
        return [
            chunks.ChunkId(*map(int, name.removesuffix(".chunk").split("/")))
            for name in names
            if name.endswith(".chunk")
        ]

    flags = f"--cache-store={location}", f"--plugin={functions.__file__}", "--block-bytes=64KiB"
    server = start_server(*flags, env=s3 and s3.env)
    generator, chunk_count = random.Random(0), 0
    for kill_index in range(10 if IS_LONG_RUN else 1):
        if kill_index:
            server.start()
        with server.client() as client:
            client.create("ds", dataset)
            wait_until(lambda: (0, 0) in list_chunk_ids())
            wait_until(lambda: len(list_chunk_ids()) >= min(chunk_count + 3, 20))  # noqa: B023
            assert [task.what for task in client.activity().tasks if "cache" in task.what] == ["filling node 8 (cache)"]
        time.sleep(generator.uniform(0, 0.2))
        server.stop()
        chunk_count = len(chunk_ids := list_chunk_ids())
        assert all(chunks.is_chunk_intact(entry.storage, entry.key, chunk_id) for chunk_id in chunk_ids)

    stored_chunks = {stored for stored in entry.storage.list_objects(entry.key) if stored.name.endswith(".chunk")}
    (tmp_path / "gate").touch()
    inspector.create("ds", dataset)
    batches, expected = list(inspector.stream("ds")), [value for value in range(ROW_COUNT) if value % 5]
    assert flatten_batches(batches) == expected
    assert np.array_equal(np.concatenate([batch["wide"] for batch in batches]), wide[expected])
    wait_for_fills(inspector)
    assert stored_chunks <= {*entry.storage.list_objects(entry.key)}  # None has been written again.
    assert not [stored for stored in entry.storage.list_objects(entry.key) if stored.name.endswith(".tmp")]
