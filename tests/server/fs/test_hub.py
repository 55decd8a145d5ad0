"""hf:// paths, through huggingface_hub and a mock of the Hub on loopback."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.hub import REPOSITORY, MockHub
from support.servers import Server
from support.values import flatten_batches, get_column

URL = f"hf://datasets/{REPOSITORY}"


def encode_parquet(values):
    pq.write_table(pa.table({"value": values}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def hub():
    with MockHub() as hub:
        yield hub
        hub.shutdown()


@pytest.fixture(scope="module")
def server(hub, tmp_path_factory):
    directory = tmp_path_factory.mktemp("hub")
    variables = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": str(directory / "cache"), "HF_HOME": str(directory)}
    variables |= {
        "HF_TOKEN": "test",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "30",
    }
    server = Server(directory, f"--data-root={URL}/data", "--data-root=hf://datasets/other", env=variables)
    yield server
    server.stop()


def test_branch_is_pinned_and_each_byte_is_downloaded_about_once(hub, server, client):
    values = np.random.default_rng(0).integers(0, 2**62, (2, 200_000))
    files = {f"data/part {index}.parquet": encode_parquet(values[index]) for index in range(2)}
    commit = hub.push({**files, "data/README.md": b"# Notes"})
    client.create("ds", fl.read_parquet(f"{URL}@main/data").batch(100_000))
    assert hub.sent_bytes.total() < 300_000
    assert all(f"@{commit}/" in path for path in client.describe("ds", pinned=True).spec.nodes[0].read_parquet.paths)

    hub.push({"data/part 0.parquet": encode_parquet([1])})
    ranks = [flatten_batches(client.stream("ds", rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(ranks[0] + ranks[1]) == sorted(values.ravel())
    sent_bytes = hub.sent_bytes.total()
    assert sent_bytes < 1.07 * sum(map(len, files.values()))
    server.restart()
    assert flatten_batches(client.stream("ds")) == values.ravel().tolist()
    assert hub.sent_bytes.total() == sent_bytes


def test_globs_revisions_and_named_files_are_read(hub, client):
    old_commit = hub.push({"data/train-0.txt": b"a.bin\n", "data/test-0.txt": b"test\n", "data/a.bin": b"old"})
    hub.push({"data/train-0.txt": b"converted\n"}, "refs/convert/parquet")
    hub.push({"data/train-0.txt": b"newest\n"})
    for revision, expected in {"": "newest", f"@{old_commit}": "a.bin", "@refs/convert/parquet": "converted"}.items():
        client.create("ds", fl.read_text(f"{URL}{revision}/data/train-*"), replace=True)
        assert get_column(client.stream("ds"), "text") == [expected]
    directory = f"{URL}@{old_commit}/data"
    client.create("files", fl.read_text(f"{directory}/train-0.txt").load_files("text", directory=directory))
    assert get_column(client.stream("files"), "data") == [b"old"]


def test_state_is_refused_after_a_change_that_keeps_the_size(hub, client):
    hub.push({"data/a.txt": b"1\n2\n"})
    client.create("ds", ds := fl.read_text(f"{URL}/data"))
    next(stream := client.stream("ds"))
    hub.push({"data/a.txt": b"3\n4\n"})
    client.create("ds", ds, replace=True)
    for resume in (client.migrate_state, lambda name, state: client.stream(name, state=state)):
        with pytest.raises(fl.FailedPreconditionError):
            resume("ds", stream.state_dict())


@pytest.mark.parametrize(
    ("path", "error_type", "message"),
    [
        (f"{URL}/private", fl.PermissionDeniedError, "outside the data roots"),
        (f"{URL}@main/data/../private", fl.PermissionDeniedError, "outside the data roots"),
        ("hf://datasets/other/../acme/secret/data", fl.PermissionDeniedError, "outside the data roots"),
        ("hf://datasets/other/unknown/data", fl.NotFoundError, "HF_TOKEN"),
        (f"{URL}@unknown/data", fl.NotFoundError, "check its revision"),
        (f"{URL}/data/none", fl.NotFoundError, "no file matches"),
    ],
)
def test_invalid_url_is_explained(hub, client, path, error_type, message):
    hub.push({"data/a.txt": b"a\n", "private/a.txt": b"a\n"})
    with pytest.raises(error_type, match=message):
        client.create("ds", fl.read_text(path))
