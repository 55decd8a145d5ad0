"""The rows of a rewritten file are never mixed with earlier ones. A touched or copied file resumes."""

import io
import os
import shutil
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from feedline_server.fs import checksums, pinning
from feedline_server.runtime.environment import RuntimeEnvironment
from feedline_server.streaming.dataset_manager import DatasetManager
from feedline_server.workers.factory import create_executors
from support.in_process import InProcessServer
from support.values import flatten_batches

ROW_COUNT = 50_000
#: No digest or sample covers this row of a file of ROW_COUNT int64 values.
UNSAMPLED_ROW = 3000


def restart_server(local):
    local.dataset_manager = DatasetManager(RuntimeEnvironment(local.settings, {}, create_executors), local.store)


def edit_row(path, row, keep_times=False):
    status, values = path.stat(), np.load(path)
    values[row] = -1
    np.save(path, values)
    if keep_times:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def read_first_batch(local, dataset):
    local.create("ds", dataset)
    stream = local.stream("ds")
    next(stream)
    return stream.state_dict()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/a.npy", np.arange(ROW_COUNT))
    return tmp_path / "data/a.npy"


@pytest.fixture
def sampled_checksums(monkeypatch):
    """Every source counts as too large for full checksums."""
    monkeypatch.setattr(checksums, "MAX_WHOLE_SOURCE_BYTES", 0)


DATASET = fl.read_npy("data").batch(100)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("keep_times", [False, True])
def test_resume_detects_one_changed_value(local, path, restarts, keep_times):
    state, original = read_first_batch(local, DATASET), path.read_bytes()
    edit_row(path, UNSAMPLED_ROW, keep_times)
    if restarts:
        restart_server(local)
    with pytest.raises(fl.FailedPreconditionError, match=r"a\.npy has changed since it was pinned"):
        local.stream("ds", state=state)
    path.write_bytes(original)
    assert flatten_batches(local.stream("ds", state=state)) == [*range(100, ROW_COUNT)]


def test_new_version_of_rewritten_files_refuses_earlier_states(local, tmp_path, path):
    state, original = read_first_batch(local, DATASET), path.read_bytes()
    edit_row(path, UNSAMPLED_ROW)
    with pytest.raises(fl.AlreadyExistsError, match=r"a\.npy has other contents"):
        local.create("ds", DATASET)
    assert [local.create("ds", DATASET, replace=True).version for _ in range(2)] == [2, 2]
    with pytest.raises(fl.FailedPreconditionError, match="does not fit version 2"):
        local.stream("ds", state=state)

    new_state, other_server = read_first_batch(local, DATASET), InProcessServer(tmp_path)
    other_server.create("ds", DATASET)
    assert -1 in flatten_batches(other_server.stream("ds", state=new_state))

    path.write_bytes(original)
    local.create("ds", DATASET, replace=True)
    assert flatten_batches(local.stream("ds", state=state)) == [*range(100, ROW_COUNT)]
    with pytest.raises(fl.FailedPreconditionError, match="does not fit version 3"):
        local.stream("ds", state=new_state)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_every_file_is_in_the_fingerprint_and_checked_on_resume(local, tmp_path, request, is_sampled):
    if is_sampled:
        request.getfixturevalue("sampled_checksums")
    (tmp_path / "data").mkdir()
    paths = [tmp_path / f"data/{index:03}.txt" for index in range(300)]
    for path in paths:
        path.write_bytes(b"old\n" * 2000)
    dataset = fl.read_files("data")
    local.create("ds", dataset)
    stream = local.stream("ds", start=299)
    fingerprints = {local.describe(dataset).fingerprint}
    for path in paths[1:12]:
        path.write_bytes(b"new\n" * 2000)
        fingerprints.add(local.describe(dataset).fingerprint)
        with pytest.raises(fl.FailedPreconditionError, match=r"\.txt has changed"):
            local.stream("ds", state=stream.state_dict())
    assert len(fingerprints) == 12


def test_touched_copied_or_relinked_file_resumes(local, tmp_path, path):
    state = read_first_batch(local, DATASET)
    running = local.stream("ds", state=state)
    os.utime(path, (1, 1))
    path.chmod(0o400)
    assert flatten_batches(islice(running, 2)) == [*range(100, 300)]
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    assert flatten_batches(running) == [*range(300, ROW_COUNT)]
    restart_server(local)
    assert local.create("ds", DATASET).version == 1
    assert flatten_batches(local.stream("ds", state=state)) == [*range(100, ROW_COUNT)]


@pytest.mark.usefixtures("sampled_checksums")
def test_new_inode_with_the_same_times_does_not_end_a_stream(tmp_path, path):
    """As on a bucket mount, where inode numbers are not stable."""
    local = InProcessServer(tmp_path, block_bytes=800, array_cache_bytes=1)
    local.create("ds", DATASET)
    values = []
    for index, batch in enumerate(local.stream("ds")):
        values += batch["value"].tolist()
        if index % 100 == 0:
            os.replace(shutil.copy2(path, tmp_path / "copy"), path)
    assert values == [*range(ROW_COUNT)]


@pytest.mark.usefixtures("sampled_checksums")
def test_large_source_with_a_new_modification_time_is_refused_until_repinned(local, tmp_path, path):
    state = read_first_batch(local, DATASET)
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)
    os.utime(path, (1, 1))
    with pytest.raises(fl.FailedPreconditionError, match=r"only touched or copied.*repin"):
        local.stream("ds", state=state)
    with pytest.raises(fl.AlreadyExistsError, match="repin"):
        local.create("ds", DATASET)
    local.dataset_manager.repin("ds", 0)
    assert flatten_batches(local.stream("ds", state=state)) == [*range(100, ROW_COUNT)]
    local.create("ds", fl.read_npy("copy").batch(100))
    assert flatten_batches(local.stream("ds", state=state)) == [*range(100, ROW_COUNT)]


@pytest.mark.usefixtures("sampled_checksums")
def test_unsampled_rewrite_of_a_large_source_is_refused(local, path):
    state = read_first_batch(local, DATASET)
    edit_row(path, UNSAMPLED_ROW)
    restart_server(local)
    with pytest.raises(fl.FailedPreconditionError, match="modification time"):
        local.stream("ds", state=state)
    local.create("ds", DATASET, replace=True)
    with pytest.raises(fl.FailedPreconditionError, match="does not fit version 2"):
        local.stream("ds", state=state)


def test_repin_refuses_a_known_change(server, client):
    np.save(path := server.directory / "repinned.npy", np.arange(ROW_COUNT))
    client.create("ds", fl.read_npy(path.name))
    os.utime(path, (1, 1))
    assert server.run_cli("repin", "ds").stdout == "Repinned ds, version 1\n"
    edit_row(path, UNSAMPLED_ROW)
    with pytest.raises(fl.FailedPreconditionError, match="other contents"):
        client.repin("ds")


def test_key_log_of_the_old_contents_is_not_reused(tmp_path, path):
    local, dataset = InProcessServer(tmp_path, block_bytes=8000), fl.read_npy("data").unique().batch(1000)
    local.create("ds", dataset)
    assert len(flatten_batches(local.stream("ds"))) == ROW_COUNT
    values = np.arange(ROW_COUNT)
    values[2000:6000] = values[-4000:]
    np.save(path, values)
    local.create("ds", dataset, replace=True)
    assert flatten_batches(local.stream("ds", start=30)) == [*dict.fromkeys(values.tolist())][30_000:]


def test_rewritten_object_is_refused_after_a_restart(s3, bucket, tmp_path):
    def put(values):
        np.save(buffer := io.BytesIO(), values)
        s3.put(f"{bucket}/data/a.npy", buffer.getvalue())

    put(values := np.arange(ROW_COUNT))
    state = read_first_batch(local := InProcessServer(tmp_path, data_root=[bucket]), DATASET)
    values[UNSAMPLED_ROW] = -1
    put(values)
    restart_server(local)
    with pytest.raises(fl.FailedPreconditionError, match="has changed since it was pinned"):
        local.stream("ds", state=state)


def test_many_objects_are_pinned_by_etag_without_a_request_for_each(s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "MAX_CHECKSUMMED_OBJECTS", 8)
    monkeypatch.setattr(pinning, "_DIGESTED_FILE_COUNT", 4)
    for index in range(20):
        s3.put(f"{bucket}/data/{index:03}", b"old" * (index != 7))
    local, dataset = InProcessServer(tmp_path, data_root=[bucket]), fl.read_files("data")
    fingerprint = local.create("ds", dataset).fingerprint
    assert not any(request.path.endswith("/002") for request in s3.requests)
    state = local.stream("ds", start=18).state_dict()
    s3.put(f"{bucket}/data/002", b"new")
    assert local.describe(dataset).fingerprint != fingerprint
    with pytest.raises(fl.FailedPreconditionError, match="002 has changed its modification time or ETag"):
        local.stream("ds", state=state)
    local.dataset_manager.repin("ds", 0)
    assert len([*local.stream("ds", state=state)]) == 2
