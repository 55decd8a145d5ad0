"""Reading objects from an S3 server on loopback."""

import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from google.protobuf import json_format

import feedline as fl
from feedline_server.common.settings import Settings
from feedline_server.fs import object_file
from feedline_server.fs.data_roots import DataRoots
from feedline_server.fs.file import FileVersionTable
from feedline_server.fs.file_selection import FileSelection
from feedline_server.fs.listing import find_files
from feedline_server.fs.object_file import ObjectFile
from feedline_server.fs.range_cache import RangeCache
from reference import SOURCES, GraphGenerator
from support.in_process import InProcessServer
from support.s3 import quick_retries  # noqa: F401
from support.values import flatten_batches, get_column

RANGE_BYTES = 16 << 10
DATA = random.Random(0).randbytes(40 * RANGE_BYTES + 123)

pytestmark = pytest.mark.usefixtures("quick_retries")


def encode_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def remote(bucket, tmp_path):
    return InProcessServer(tmp_path, data_root=[bucket, str(tmp_path)])


@pytest.fixture
def open_object(s3, bucket, tmp_path, monkeypatch):
    """Opens an object of 41 small ranges, with an empty cache."""
    monkeypatch.setattr(object_file, "RANGE_BYTES", RANGE_BYTES)
    monkeypatch.setattr(object_file, "_MAX_GAP_BYTES", 100)
    s3.put(f"{bucket}/object", DATA)

    def open_object(capacity=1 << 30):
        roots = DataRoots([bucket], Settings(bucket_cache_bytes=capacity, cache_dir=str(tmp_path)))
        return ObjectFile(f"{bucket}/object", len(DATA), FileVersionTable(1), 0, roots, capacity >= len(DATA))

    return open_object


def get_request_sizes(s3):
    """Returns the sizes of the requested byte ranges."""
    bounds = [request.range.removeprefix("bytes=").split("-") for request in s3.requests if request.range]
    return [int(last) + 1 - int(first) for first, last in bounds]


@pytest.mark.parametrize("name", ["npy", "parquet", "sparse"])
def test_stream_of_local_files_resumes_on_their_copies_in_a_bucket(s3, bucket, remote, tmp_path, name):
    values, path = np.arange(400_000).reshape(-1, 200), tmp_path / f"data.{name}"
    with path.open("wb") as file:
        if name == "parquet":
            pq.write_table(pa.table({"value": values.tolist()}), file, row_group_size=500)
        else:
            np.save(file, values) if name == "npy" else scipy.sparse.save_npz(file, scipy.sparse.csr_array(values % 3))
    s3.put(f"{bucket}/x/{path.name}", path.read_bytes())
    read = getattr(fl, f"read_{name}")
    local_info = remote.create("here", read(path).shuffle().batch(100))
    remote_info = remote.create("there", read(f"{bucket}/x").shuffle().batch(100))
    assert local_info.fingerprint == remote_info.fingerprint
    stream = remote.stream("here")
    next(stream)
    assert get_column(remote.stream("there", state=stream.state_dict())) == get_column(stream)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", [kind for kind in sorted(SOURCES) if kind.startswith("read_")])
def test_every_file_source_reads_a_bucket(s3, bucket, remote, local, tmp_path, request, kind, seed):
    (directory := tmp_path / "files").mkdir()
    graph = GraphGenerator(f"{kind} {seed}", local, directory, request.getfixturevalue).generate_source(kind)
    for path in filter(Path.is_file, directory.rglob("*")):
        s3.put(f"{bucket}/{path.relative_to(directory)}", path.read_bytes())
    spec = json_format.MessageToJson(graph.ds.to_proto()).replace(str(directory), bucket)
    remote_dataset = json_format.Parse(spec, fl.Pipeline())
    assert remote.describe(remote_dataset).fingerprint == local.describe(graph.ds).fingerprint
    assert remote.read(remote_dataset) == [*graph.rows(0)]
    assert s3.requests


def test_listing_follows_continuation_tokens(s3, bucket):
    urls = [f"{bucket}/data/{index % 2}/{index:04}" for index in range(1001)]
    for url in urls:
        s3.put(url, b"data")
    assert find_files(DataRoots([bucket], Settings()), ["data"], FileSelection()).paths == sorted(urls)
    assert sum("continuation-token" in request.query for request in s3.requests) == 1


def test_pinned_spec_has_the_same_fingerprint(s3, bucket, tmp_path):
    other = s3.bucket()
    remote = InProcessServer(tmp_path, data_root=[bucket, other])
    for url in (f"{bucket}/a[1].npy", f"{bucket}/d/b %.npy", f"{other}/c.npy"):
        s3.put(url, encode_npy(np.arange(2)))
    for name, paths in {"one": ["d"], "top": ["."], "both": [bucket, other]}.items():
        first = remote.create(name, fl.read_npy(paths))
        s3.put(f"{bucket}/d/{name}.npy", encode_npy(np.arange(2)))
        pinned = remote.dataset_manager.describe(name, 0, True).pipeline
        assert remote.describe(pinned).fingerprint == first.fingerprint


def test_source_with_local_and_remote_paths_is_rejected(s3, bucket, remote, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(2))
    s3.put(f"{bucket}/a.npy", encode_npy(np.arange(2)))
    with pytest.raises(fl.InvalidArgumentError, match="concatenate"):
        remote.describe(fl.read_npy(["a.npy", tmp_path / "a.npy"]))


@pytest.mark.parametrize("capacity", [1, 3 * RANGE_BYTES, 1 << 30])
def test_concurrent_random_ranges_have_the_expected_bytes(open_object, capacity):
    file = open_object(capacity)

    def read(seed):
        rng = random.Random(seed)
        starts = [rng.choice([rng.randrange(len(DATA)), RANGE_BYTES * rng.randrange(41)]) for _ in range(seed % 5)]
        ranges = [
            (start, min(rng.choice([0, 1, 50, RANGE_BYTES, 2 * RANGE_BYTES + 1]), len(DATA) - start))
            for start in starts
        ]
        ranges += [(sum(last), min(9, len(DATA) - sum(last))) for last in ranges[-1:]]
        data = file.read_ranges(*np.array(ranges, np.int64).reshape(-1, 2).T.copy())
        return data.tobytes() == b"".join(DATA[start : start + size] for start, size in ranges)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(read, range(40)))
    with pytest.raises(fl.FeedlineError, match="outside"):
        file.read_at(len(DATA) - 1, 2)


def test_ranges_are_fetched_concurrently_and_only_once(s3, open_object):
    barrier = threading.Barrier(8)
    s3.watch = lambda request: request.range and barrier.wait(20)
    with ThreadPoolExecutor(2) as pool:
        results = [*pool.map(lambda file: file.read_at(0, 8 * RANGE_BYTES).tobytes(), [open_object(), open_object()])]
    assert results == [DATA[: 8 * RANGE_BYTES]] * 2
    assert open_object().read_at(5, 7 * RANGE_BYTES).tobytes() == DATA[5 : 5 + 7 * RANGE_BYTES]
    assert get_request_sizes(s3) == [RANGE_BYTES] * 8


def test_sequential_reads_trigger_prefetching(s3, open_object):
    stream, was_requested = open_object(32 * RANGE_BYTES).open_stream(), threading.Event()
    s3.watch = lambda request: request.range.startswith(f"bytes={12 * RANGE_BYTES}-") and was_requested.set()
    data = b"".join(stream.read(RANGE_BYTES // 8) for _ in range(80))
    assert was_requested.wait(20)
    assert data + stream.read() == DATA
    assert sum(get_request_sizes(s3)) < 1.1 * len(DATA)


def test_scattered_reads_bypass_a_cache_that_is_too_small(s3, open_object):
    open_object(4 * RANGE_BYTES).read_ranges(np.arange(10)[::-1] * 4 * RANGE_BYTES, np.full(10, 200))
    assert get_request_sizes(s3) == [200] * 10


def test_range_cache_keeps_the_newest_entries_within_its_capacity(tmp_path):
    cache, rng = RangeCache(str(tmp_path), 200_000), random.Random(0)
    entries = [np.full(rng.randrange(1, 50_000), index, np.uint8) for index in range(200)]
    for index, entry in enumerate(entries):
        cache.put(index, entry)
        buffers = [np.empty_like(key) for key in entries[: index + 1]]
        cached_keys = [key for key, out in enumerate(buffers) if cache.read_into(key, 0, out)]
        assert all((buffers[key] == key).all() for key in cached_keys)
        assert cached_keys[-2:] == [*range(index + 1)][-2:]
        assert cache.nbytes <= 200_000
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize("status", [500, 503, 429, None])
def test_transient_errors_are_retried(s3, bucket, remote, status):
    s3.put(f"{bucket}/data/a.npy", encode_npy(np.arange(300_000)))
    if status:
        s3.fail(status, times=3, method="HEAD")
        s3.fail(status, times=3, method="GET")
    s3.fail(status, times=3, method="GET", path="a.npy")
    remote.create("ds", fl.read_npy("data").batch(100_000))
    s3.fail(status, times=3, method="GET")
    assert flatten_batches(remote.stream("ds")) == [*range(300_000)]


@pytest.mark.parametrize(("status", "error_type"), [(503, fl.UnavailableError), (403, fl.PermissionDeniedError)])
def test_persistent_errors_name_the_object_and_are_not_cached(s3, open_object, status, error_type):
    file = open_object()
    s3.fail(status, times=1000, method="GET")
    with pytest.raises(error_type, match=r"cannot read s3://\w+/object"):
        file.read_at(0, 10)
    s3.reset()
    assert file.read_at(0, 10).tobytes() == DATA[:10]


@pytest.mark.parametrize("new_contents", [DATA[::-1], DATA[:10], None], ids=["other bytes", "shorter", "gone"])
@pytest.mark.parametrize("ignored", [[], ["If-Match"]])
def test_bytes_of_two_versions_are_never_mixed(s3, open_object, monkeypatch, new_contents, ignored):
    file, s3.ignored = open_object(), ignored
    file.read_at(0, 10)
    s3.put(file.path, new_contents) if new_contents else s3.delete(file.path)
    assert file.read_at(0, 10).tobytes() == DATA[:10]
    with pytest.raises(fl.FailedPreconditionError, match="replace=True"):
        file.read_at(30 * RANGE_BYTES, 10)
    with pytest.raises(fl.FailedPreconditionError):
        file.read_at(0, 10)


def test_change_to_a_cached_object_is_detected_after_the_ttl(s3, open_object, monkeypatch):
    file = open_object()
    file.read_at(0, 10)
    s3.put(file.path, DATA[::-1])
    monkeypatch.setattr(object_file, "ETAG_TTL_SECONDS", 0)
    with pytest.raises(fl.FailedPreconditionError, match="changed while"):
        file.read_at(0, 10)
    assert open_object().read_at(0, 10).tobytes() == DATA[::-1][:10]


def test_changed_object_fails_new_streams_until_it_is_restored(s3, bucket, remote):
    s3.put(f"{bucket}/a.npy", encode_npy(np.arange(3)))
    remote.create("ds", fl.read_npy("a.npy"))
    assert get_column(remote.stream("ds")) == [0, 1, 2]
    s3.put(f"{bucket}/a.npy", encode_npy(np.arange(3) + 1))
    with pytest.raises(fl.FailedPreconditionError, match="has changed since it was pinned"):
        remote.stream("ds")
    s3.put(f"{bucket}/a.npy", encode_npy(np.arange(3)))
    assert get_column(remote.stream("ds")) == [0, 1, 2]


def test_missing_bucket_is_named(s3, tmp_path):
    with pytest.raises(fl.NotFoundError, match="s3://absent"):
        InProcessServer(tmp_path, data_root=["s3://absent"]).describe(fl.read_npy("data"))


def test_stream_from_a_bucket_survives_a_server_restart(s3, bucket, start_server):
    s3.put(f"{bucket}/a.npy", encode_npy(np.arange(2_000_000).reshape(-1, 1000)))
    server = start_server(f"--data-root={bucket}", "--bucket-cache-bytes=4MiB", env=s3.env)
    with server.client() as client:
        client.create("ds", fl.read_npy(f"{bucket}/a.npy").batch(100))
        stream = client.stream("ds")
        first = [*islice(stream, 2)]
        server.restart()
        assert (np.concatenate([batch["value"] for batch in [*first, *stream]]).ravel() == np.arange(2_000_000)).all()


def test_google_cloud_storage_is_read_through_its_xml_api(s3, bucket, tmp_path, monkeypatch):
    """For listing and reading, that API is S3's."""
    monkeypatch.setenv("GOOGLE_BASE_URL", s3.endpoint)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    s3.put(f"{bucket}/data/a.npy", encode_npy(np.arange(3)), public=True)
    remote = InProcessServer(tmp_path, data_root=[bucket.replace("s3:", "gs:")])
    assert get_column(remote.read(fl.read_npy("data"))) == [0, 1, 2]


def test_azure_url_names_a_container(s3, bucket, tmp_path, monkeypatch):
    """A named blob is read with the same requests as an S3 object. Azure's listings are not S3's."""
    settings = {"STORAGE_ENDPOINT": s3.endpoint, "STORAGE_ACCOUNT_NAME": "a", "SKIP_SIGNATURE": "true"}
    for name, value in {**settings, "ALLOW_HTTP": "true"}.items():
        monkeypatch.setenv(f"AZURE_{name}", value)
    s3.put(f"{bucket}/data/a.npy", encode_npy(np.arange(3)), public=True)
    remote = InProcessServer(tmp_path, data_root=[bucket.replace("s3:", "az:")])
    assert get_column(remote.read(fl.read_npy("data/a.npy"))) == [0, 1, 2]
