"""Eviction, pinning and the budget of the disk cache."""

import errno
from collections import Counter

import numpy as np
import pytest
import yaml

import feedline as fl
from feedline.schema import ColumnType
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn
from feedline_server.common.settings import Settings
from feedline_server.runtime.disk_cache import DiskCache
from feedline_server.runtime.scheduler import TaskPool
from feedline_server.runtime.task_context import TaskGroup
from support.kube import DEPLOY

SCHEMA = {"value": ColumnType("int64")}
#: 800 bytes, a tenth of the cache.
BLOCK = Block(100, {"value": NumericColumn(np.arange(100))})


@pytest.fixture
def cache(tmp_path):
    return DiskCache(Settings(disk_cache_bytes=8000, cache_dir=str(tmp_path)), TaskPool("test", 1))


@pytest.fixture
def fill_counts():
    return Counter()


@pytest.fixture
def get_rows(cache, fill_counts):
    def get_rows(key, block_count=6):
        return cache.get_or_fill(key, lambda: fill_counts.update([key]) or [BLOCK] * block_count, SCHEMA)

    return get_rows


def test_fill_evicts_unpinned_entries(cache, get_rows, fill_counts):
    assert [get_rows(key).row_count for key in "aaba"] == [600] * 4
    assert (fill_counts, cache.nbytes) == ({"a": 2, "b": 1}, 4800)


def test_pinned_entries_stay_up_to_twice_the_capacity(cache, get_rows, fill_counts):
    pins = [cache.pin(key) for key in "abcd"]
    for key in "abcabc":
        get_rows(key)
    assert fill_counts == {"a": 1, "b": 1, "c": 1}
    with pytest.raises(fl.ResourceExhaustedError, match=r"other streams.*--disk-cache-bytes"):
        get_rows("d")
    assert cache.nbytes == 3 * 4800
    pins.clear()
    assert cache.nbytes == 4800


def test_entry_over_capacity_is_refused(cache, get_rows):
    with pytest.raises(fl.ResourceExhaustedError, match=r"window=.*--disk-cache-bytes"):
        get_rows("a", block_count=11)
    assert cache.nbytes == 0


def test_entry_of_deleted_dataset_is_evicted_with_its_last_pin(cache, get_rows):
    with TaskGroup("ds").activate():
        pin = cache.pin("a")
        get_rows("a")
    cache.release_dataset("ds")
    assert cache.nbytes == 4800
    del pin
    assert cache.nbytes == 0


def test_task_that_outlives_its_deleted_dataset_leaves_no_entry(cache, get_rows):
    with (group := TaskGroup("ds")).activate():
        get_rows("a")
        group.cancel()
        cache.release_dataset("ds")
        assert get_rows("a").row_count == 600
    assert cache.nbytes == 0


def test_fill_on_full_disk_is_retried_while_entries_can_be_evicted(cache, get_rows):
    attempts = []

    def fail_with_full_disk():
        attempts.append(cache.nbytes)
        raise OSError(errno.ENOSPC, "No space left on device")

    get_rows("a")
    with pytest.raises(fl.ResourceExhaustedError, match=r"No space left on device.*--cache-dir"):
        cache.get_or_fill("b", fail_with_full_disk, SCHEMA)
    assert attempts == [4800, 0]


def test_reservation_evicts_entries_and_is_bounded(cache, get_rows):
    get_rows("a")
    (reservation := cache.reserve("a record batch")).resize(17_000)
    assert cache.nbytes == 0
    with pytest.raises(fl.ResourceExhaustedError, match="a record batch would bring disk use"):
        reservation.resize(17_001)


@pytest.mark.parametrize("manifest", ["service/deployment.yaml", "sidecar/job.yaml"])
def test_caches_fit_the_ephemeral_storage_of_the_pod(manifest):
    *_, workload = yaml.safe_load_all((DEPLOY / manifest).read_text())
    pod = workload["spec"]["template"]["spec"]
    (server,) = pod.get("initContainers", pod["containers"])
    flags = dict(argument.split("=", 1) for argument in server["args"] if "=" in argument)
    (mount,) = [mount for mount in server["volumeMounts"] if mount["mountPath"] == flags["--cache-dir"]]
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == mount["name"]]
    disk_gib, bucket_gib = (int(flags[f"--{name}-cache-bytes"].removesuffix("GiB")) for name in ("disk", "bucket"))
    sizes = [server["resources"][kind]["ephemeral-storage"] for kind in ("requests", "limits")]
    for size in [*sizes, volume["emptyDir"]["sizeLimit"]]:
        assert 2.125 * disk_gib + bucket_gib < int(size.removesuffix("Gi"))
