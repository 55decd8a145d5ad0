"""The cache store may be damaged, full or shared. None of that changes a row."""

import os
import random
import shutil
import time
from pathlib import Path

import pytest

import feedline as fl
from feedline_server.operators.cache import chunks, directory_storage, space
from feedline_server.operators.cache.directory_storage import DirectoryStorage
from reference import GraphGenerator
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
from support.values import get_column, to_python

pytestmark = pytest.mark.usefixtures("small_chunks")


def damage_file(path, generator, other_paths):
    data = bytearray(path.read_bytes())
    match generator.choice(["flip", "flip", "truncate", "zero", "replace", "delete"]):
        case "flip" if data:
            data[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        case "truncate":
            del data[generator.randrange(len(data) + 1) :]
        case "zero":
            data = bytes(len(data))
        case "replace" if (other_path := generator.choice(other_paths)).exists():
            data = other_path.read_bytes()
        case _:
            return path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("seed", range(int(os.environ.get("CACHE_SEEDS", "1"))))
@pytest.mark.parametrize(
    "kind", ["batch", "cache", "filter", "mix", "pack", "shuffle", "split", "to_sparse", "unbatch", "unique"]
)
def test_random_graph_has_same_rows_after_any_damage(kind, seed, local, tmp_path, request):
    generator = GraphGenerator(f"cache {kind} {seed}", local, tmp_path, request.getfixturevalue)
    choice = generator.random.choice
    graph = generator.apply("cache", generator.generate_graph(kind))
    graph = generator.apply(choice(["shuffle", "shuffle", "unique", "skip"]), graph) or graph
    expected, directory = list(graph.rows(1)), tmp_path / ".cache"
    server = None
    for _ in range(4):
        if server is None or generator.random.random() < 0.6:
            settings = {
                "block_bytes": choice([1, 100, 1 << 20]),
                "threads": choice([1, 3]),
                "optimize": choice([True, False]),
            }
            server = InProcessServer(tmp_path, cache_store=str(directory), **settings)
            server.create("ds", graph.ds)
        start = choice([0, generator.random.randrange(len(expected) + 1)])
        assert [to_python(element) for element in server.stream("ds", epoch=1, start=start)] == expected[start:]
        wait_for_fills(server)
        paths = [*sorted(directory.rglob("*.chunk")), *sorted(directory.glob("*/manifest"))]
        for path in generator.random.sample(paths, choice([1, len(paths) // 2, len(paths)]) if paths else 0):
            damage_file(path, generator.random, paths)


def test_flip_of_any_byte_is_detected_or_harmless(local):
    local.create("ds", fl.range(3).map({"other": "value + 1"}).cache())
    expected = [to_python(element) for element in local.stream("ds")]
    wait_for_fills(local)
    (path,) = list_chunk_paths(local)
    storage, key, original = DirectoryStorage(str(get_cache_directory(local))), path.parents[2].name, path.read_bytes()
    for offset in range(len(original)):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 0x41]) + original[offset + 1 :])
        assert not chunks.is_chunk_intact(storage, key, chunks.ChunkId(0, 0))
        if offset % 5 == 0:
            assert [to_python(element) for element in local.stream("ds")] == expected
            wait_for_fills(local)


def test_only_rows_near_damaged_chunk_are_computed_again(tmp_path):
    local = InProcessServer(tmp_path, block_bytes=40, threads=1)
    rows = log_calls(fl.range(300), log := tmp_path / "log").filter("value >= 0").skip(0)
    local.create("ds", rows.cache())
    assert get_column(local.stream("ds")) == [*range(300)]
    wait_for_fills(local)
    log.unlink()
    next(path for path in list_chunk_paths(local) if path.name == "20.chunk").unlink()
    assert get_column(local.stream("ds")) == [*range(300)]
    wait_for_fills(local)
    assert 100 < min(count_calls(log)) < max(count_calls(log)) < 250


def test_store_that_corrupts_every_write_is_reported(local, monkeypatch):
    write = DirectoryStorage.write
    monkeypatch.setattr(
        DirectoryStorage,
        "write",
        lambda self, name, data: write(self, name, data and data[:20] + bytes(20) + data[40:]),
    )
    with pytest.raises(fl.DataLossError, match=r"0\.chunk is missing or corrupt each time.*--cache-store"):
        local.read(fl.range(4).cache())


def test_input_that_gives_other_rows_when_computed_again_is_reported(local, tmp_path):
    (tmp_path / "limit").write_text("6")
    local.create(
        "ds", fl.range(6).apply("read_number", {"path": str(tmp_path / "limit")}).filter("value < number").cache()
    )
    assert get_column(local.stream("ds")) == [*range(6)]
    wait_for_fills(local)
    (tmp_path / "limit").write_text("5")
    list_chunk_paths(local)[-1].unlink()
    with pytest.raises(fl.DataLossError, match=r"gave other rows.*deterministic"):
        list(local.stream("ds"))


def test_delete_removes_entries_that_no_other_dataset_has(local):
    shared, directory = fl.range(20).cache(), get_cache_directory(local)
    local.create("first", shared.concatenate(fl.range(5).cache()))
    local.create("second", shared.shuffle())
    wait_for_fills(local)
    (directory / "notes").mkdir()
    wait_until(lambda: len([*directory.glob("*/manifest")]) == 2)
    local.dataset_manager.delete("first")
    assert len([*directory.glob("*.cache")]) == 1
    assert sorted(get_column(local.stream("second"))) == [*range(20)]
    local.dataset_manager.delete("second")
    wait_until(lambda: not [*directory.rglob("*.chunk")])
    assert (directory / "notes").exists()


@pytest.mark.parametrize("action", ["delete", "replace"])
def test_fill_lets_other_streams_run_and_stops_when_no_dataset_needs_it(local, tmp_path, action):
    local.create("ds", log_calls(fl.range(10**6), log := tmp_path / "log", seconds=0.001).cache())
    wait_until(log.exists)
    assert get_column(local.read(fl.range(50).filter("value > 9"))) == [*range(10, 50)]
    local.dataset_manager.delete("ds") if action == "delete" else local.create("ds", fl.range(3), replace=True)
    wait_for_fills(local)
    if action == "delete":
        wait_until(lambda: not list_chunk_paths(local))


def test_least_recently_used_cache_is_evicted_and_keeps_its_length(tmp_path):
    local = InProcessServer(tmp_path, cache_store_bytes=7000)
    datasets = {
        name: fl.range(start, start + 40).unique().cache() for name, start in [("a", 0), ("b", 100), ("c", 200)]
    }
    sizes = []
    for name, dataset in datasets.items():
        local.create(name, dataset)
        wait_for_fills(local)
        sizes.append(sum(path.stat().st_size for path in list_chunk_paths(local)))
        time.sleep(0.02)  # Modification times have a limited resolution.
    assert sizes[0] < sizes[1] <= 7000 < sizes[1] + sizes[0]
    assert sizes[2] <= 7000
    restarted = InProcessServer(tmp_path, cache_store=str(get_cache_directory(local)))
    assert restarted.create("a", datasets["a"]).cardinality == 40
    assert get_column(local.stream("a")) == [*range(40)]


def test_cache_in_use_is_not_evicted_for_another(tmp_path, monkeypatch):
    local = InProcessServer(tmp_path, cache_store_bytes=5000)
    replica = InProcessServer(tmp_path, cache_store=str(get_cache_directory(local)), cache_store_bytes=5000)
    stream = local.stream(local.describe(fl.range(40).cache().repeat()).name)
    assert [next(stream)["value"] for _ in range(40)] == [*range(40)]
    wait_until(lambda: any(get_cache_directory(local).glob("*/data/readers/*")))
    paths = list_chunk_paths(local)
    for server in (local, replica):
        with pytest.raises(
            fl.ResourceExhaustedError, match=r"\(cache\): the caches that are in use.*--cache-store-bytes"
        ):
            server.read(fl.range(100, 140).cache())
    assert all(map(Path.exists, paths))

    monkeypatch.setattr(space, "MARKER_INTERVAL_SECONDS", 0)
    assert len(replica.read(fl.range(100, 140).cache())) == 40


def test_input_that_cannot_fit_is_rejected_at_once(local):
    with pytest.raises(fl.ResourceExhaustedError, match=r"1,000,000,000,000 rows take at least .*--cache-store-bytes"):
        local.validate(fl.range(10**12).cache())


def test_full_disk_fails_stream_until_there_is_room(local, monkeypatch):
    usage = shutil.disk_usage("/")

    def get_usage(directory):
        is_full = Path(directory) == get_cache_directory(local) and len(list_chunk_paths(local)) >= 3
        return usage._replace(free=1 << 20) if is_full else usage

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", get_usage)
        local.create("ds", fl.range(50).unique().cache())
        stream = local.stream("ds")
        assert [next(stream)["value"] for _ in range(12)] == [*range(12)]
        with pytest.raises(fl.ResourceExhaustedError, match=r"cannot write to the cache store .*free some space"):
            next(stream)
    assert get_column(local.stream("ds", state=stream.state_dict())) == [*range(12, 50)]


def test_unusable_store_is_reported_to_stream(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fl.FailedPreconditionError, match=r"cannot use the cache store .*--cache-store"):
        InProcessServer(tmp_path, cache_store=str(tmp_path / "file" / "cache")).read(fl.range(5).cache())


def test_lease_of_stopped_process_is_taken_over(tmp_path, monkeypatch):
    storage = DirectoryStorage(str(tmp_path))
    lease = storage.acquire_lease("a/0")
    assert storage.acquire_lease("a/0") is None
    monkeypatch.setattr(directory_storage, "LEASE_TIMEOUT_SECONDS", -1)
    storage.acquire_lease("a/0").release()
    lease.release()


@pytest.mark.parametrize("store_kind", ["directory", "bucket"])
@pytest.mark.parametrize("input_kind", ["indexed", "files", "indivisible"])
def test_replicas_share_fill(tmp_path, request, store_kind, input_kind):
    location = request.getfixturevalue("bucket") if store_kind == "bucket" else str(tmp_path / ".cache")
    rows = fl.range(24) if input_kind == "indexed" else write_values(tmp_path, 3, 8)
    rows = rows.apply("wait_at_row", {"at": 0, "log": str(tmp_path / "waiting"), "gate": str(tmp_path / "gate")})
    rows = log_calls(rows, log := tmp_path / "log")
    replicas = [InProcessServer(tmp_path, cache_store=location, threads=1) for _ in range(2)]
    for replica in replicas:
        replica.create("ds", (rows.unique() if input_kind == "indivisible" else rows).cache())
        wait_until((tmp_path / "waiting").exists)
    if input_kind != "indivisible":  # The first replica is still in the first partition.
        wait_until(lambda: sorted(count_calls(log)) == [*range(8, 24)])
    (tmp_path / "gate").touch()
    for rank, replica in enumerate(replicas):
        assert get_column(replica.stream("ds", rank=rank, world_size=2, tail="drop")) == [*range(rank, 24, 2)]
    assert count_calls(log) == dict.fromkeys(range(24), 1)


@pytest.mark.parametrize("bucket_cache_bytes", [1, 1 << 30])
def test_damaged_objects_in_bucket_are_replaced(tmp_path, s3, bucket, bucket_cache_bytes):
    def start_replica():
        replica = InProcessServer(tmp_path, cache_store=f"{bucket}/cache", bucket_cache_bytes=bucket_cache_bytes)
        replica.create("ds", fl.range(16).unique().cache().shuffle())
        return replica

    expected = get_column((first := start_replica()).stream("ds"))
    wait_for_fills(first)
    paths = sorted({request.path for request in s3.requests if request.method == "PUT" and ".chunk" in request.path})
    s3.delete(f"s3:/{paths[0]}")
    s3.put(f"s3:/{paths[1]}", b"short")
    s3.put(f"s3:/{paths[2]}", random.Random(0).randbytes(400))
    second = start_replica()
    assert get_column(second.stream("ds")) == expected
    wait_for_fills(second)
    second.dataset_manager.delete("ds")
    assert not any(s3.exists(f"s3:/{path}") for path in paths)
