import os

# Before any cloud library is imported: none of them may look for a metadata server.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", GRPC_VERBOSITY="ERROR")
# This process also hosts fake gRPC servers, which gRPC would try to restart in forked DataLoader workers.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
# The default depends on the machine. With FEEDLINE_WORKERS=2, every server process of the tests has two workers.
os.environ.setdefault("FEEDLINE_WORKERS", "1")

import pytest

from support.in_process import InProcessServer
from support.s3 import bucket, s3  # noqa: F401
from support.servers import IS_LONG_RUN, Server


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not IS_LONG_RUN:
        pytest.skip("runs in make test-long")


@pytest.fixture(autouse=True)
def skip_fsync(request, monkeypatch):
    """Syncing takes most of the time of creating a small dataset. Server processes and the store's tests still sync."""
    if request.path.parent.name != "store":
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def local(tmp_path):
    """An in-process server whose data root is tmp_path."""
    return InProcessServer(tmp_path)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server process for the tests that neither stop nor reconfigure it."""
    server = Server(tmp_path_factory.mktemp("served"))
    yield server
    server.stop()


@pytest.fixture
def client(server):
    """A client of `server`, whose datasets are deleted afterwards."""
    with server.client() as client:
        yield client
        for info in client.list():
            client.delete(info.name, force=True)


@pytest.fixture
def read(served):
    """Creates a Dataset on the module's own server, its fixture `served`, and opens a stream."""

    def read(ds, name="ds", **options):
        client.create(name, ds, replace=True)
        return client.stream(name, **options)

    with served.client() as client:
        yield read


@pytest.fixture
def start_server(tmp_path):
    """Starts server processes that are stopped after the test. The default data root is tmp_path."""
    started = []

    def start(*flags, directory=tmp_path, **options):
        started.append(Server(directory, *flags, **options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture(scope="session")
def emulator():
    from support.bigtable import Emulator

    emulator = Emulator()
    yield emulator
    emulator.stop()


@pytest.fixture(scope="session")
def fake_bigtable():
    from support.bigtable import FakeBigtable

    fake = FakeBigtable()
    yield fake
    fake.stop()
