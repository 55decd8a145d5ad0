"""Frames in shared memory."""

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import feedline as fl
from feedline._transport import idle_channels, shared_memory
from feedline.v1.service_pb2 import STREAM_STATE_HELD
from feedline_server import embedded
from support import servers
from support.servers import Server, list_streams, wait_until
from support.transports import get_transports
from support.values import to_python

pytestmark = pytest.mark.skipif(not shared_memory.IS_SUPPORTED, reason="shared memory needs Linux")

BATCH_SIZE = 16_384
#: Batches of 128 KiB, whose values identify their index.
COUNTING = fl.range(2**60).batch(BATCH_SIZE)


def is_batch(index, values):
    return np.array_equal(values, np.arange(index * BATCH_SIZE, (index + 1) * BATCH_SIZE))


def get_mappings(directory, pid="self"):
    """Returns the address ranges of a process's slots."""
    lines = [line for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if str(directory) in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def is_shared(array, directory):
    return any(array.ctypes.data in address_range for address_range in get_mappings(directory))


class Sidecar(Server):
    """A server on a unix socket, with a private directory for slots."""

    def __init__(self, directory, *flags, listen=None):
        self._shm_directory = tempfile.TemporaryDirectory(dir="/dev/shm")
        self.shm = Path(self._shm_directory.name)
        self.socket = f"{directory}/s"
        super().__init__(
            directory,
            f"--shm-dir={self.shm}",
            "--block-bytes=64KiB",
            "--threads=2",
            *flags,
            listen=listen or f"unix:{self.socket}",
        )

    def has_no_slots(self):
        descriptors = [file.path for file in self.process_info.open_files() if str(self.shm) in file.path]
        return not get_mappings(self.shm, self.process.pid) and not descriptors


@pytest.fixture
def start_sidecar(tmp_path_factory):
    started = []

    def start(*flags):
        started.append(server := Sidecar(tmp_path_factory.mktemp("s"), *flags))
        with server.client() as client:
            client.create("counting", COUNTING)
        return server

    yield start
    for server in started:
        server.stop()


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    server = Sidecar(tmp_path_factory.mktemp("sidecar"))
    with server.client() as client:
        client.create("counting", COUNTING)
    yield server
    server.stop()
    assert server.log.read_text() == ""


@pytest.fixture(scope="module")
def tcp_server(tmp_path_factory):
    server = Sidecar(tmp_path_factory.mktemp("tcp"), listen="localhost:0")
    server.address = server.address.replace("127.0.0.1", "localhost")
    with server.client() as client:
        client.create("counting", COUNTING)
        client.create("short", COUNTING.take(60))
    yield server
    server.stop()
    assert server.log.read_text() == ""


@pytest.fixture(autouse=True)
def close_idle_channels():
    """Otherwise a test could reuse the slots of the one before it."""
    idle_channels.take_channel("")
    idle_channels._idle_channels.clear()


@pytest.mark.parametrize(("is_enabled", "transport"), [(True, "shared_memory"), (False, "bulk")])
def test_tcp_client_on_same_host_uses_shared_memory_unless_disabled(tcp_server, is_enabled, transport):
    with tcp_server.client(shared_memory=is_enabled) as client, client.stream("counting") as stream:
        assert is_shared(next(stream)["value"], tcp_server.shm) == is_enabled
        assert get_transports(client)[-1] == transport


def test_client_does_not_use_abstract_socket_of_another_user(tcp_server, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with tcp_server.client() as client, client.stream("counting") as stream:
        assert not is_shared(next(stream)["value"], tcp_server.shm)
        assert get_transports(client)[-1] == "bulk"


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
def test_server_sends_no_slot_to_another_user(tcp_server, monkeypatch):
    def connect_as_another_user(self, *arguments):
        try:
            os.seteuid(65534)
        except OSError:
            users.append(0)
        try:
            connect(self, *arguments)
            users.append(os.geteuid())
        finally:
            os.seteuid(0)

    connect, users = shared_memory.ControlChannel.__init__, []
    monkeypatch.setattr(shared_memory.ControlChannel, "__init__", connect_as_another_user)
    monkeypatch.setattr(shared_memory, "is_same_user", lambda connection: True)
    shared_count = count_shared_batches(tcp_server, 5)
    if users != [65534]:
        pytest.skip("this user namespace has no other user")
    assert shared_count == 0


@pytest.mark.parametrize("dataset", ["short", "counting"], ids=["read to end", "closed"])
def test_next_stream_reuses_slots_and_overwrites_no_retained_batch(tcp_server, monkeypatch, dataset):
    monkeypatch.setattr(idle_channels, "_IDLE_SECONDS", 60)
    retained, inodes_by_epoch = [], []
    for epoch in range(8):
        with tcp_server.client() as client, client.stream(dataset) as stream:
            for index, batch in enumerate(islice(stream, 61)):
                assert is_batch(index, batch["value"])
                if index == 10 + 3 * epoch:
                    retained.append((index, batch["value"]))
            lines = Path("/proc/self/maps").read_text().splitlines()
            inodes_by_epoch.append({line.split()[4] for line in lines if str(tcp_server.shm) in line})
    assert all(is_batch(index, values) and is_shared(values, tcp_server.shm) for index, values in retained)
    # One common slot is that of the first retained batch.
    assert any(len(earlier & later) > index + 2 for index, (earlier, later) in enumerate(pairwise(inodes_by_epoch)))


def test_slot_number_of_batch_from_restarted_server_releases_no_new_slot(start_sidecar, monkeypatch):
    monkeypatch.setattr(idle_channels, "_IDLE_SECONDS", 60)
    server = start_sidecar()
    with server.client() as client:
        client.create("tiny", fl.range(3))
        with client.stream("counting") as stream:
            old_batches = list(islice(stream, 30))
        server.restart()
        assert len(list(client.stream("tiny"))) == 3
        with client.stream("counting", start=100) as stream:
            new_batches = list(islice(stream, 30))
            assert all(is_batch(index, batch["value"]) for index, batch in enumerate(old_batches))
            old_batches.clear()
            assert all(is_batch(index, batch["value"]) for index, batch in enumerate(islice(stream, 100), 130))
    assert all(is_batch(index, batch["value"]) for index, batch in enumerate(new_batches, 100))


def test_batches_arrive_in_reused_slots(sidecar):
    with sidecar.client() as client:
        addresses = set()
        for index, batch in enumerate(islice(client.stream("counting"), 1000)):
            values = batch["value"]
            assert is_batch(index, values)
            assert values.flags.writeable
            assert values.ctypes.data % 64 == 0
            assert index % 50 or is_shared(values, sidecar.shm)
            addresses.add(values.ctypes.data)
            values[:] = -1
    assert len(addresses) < 100
    del batch, values
    wait_until(lambda: sidecar.has_no_slots() and not get_mappings(sidecar.shm))


async def test_async_client_uses_shared_memory(sidecar):
    async with fl.AsyncClient(sidecar.address) as client, client.stream("counting") as stream:
        for index in range(300):
            values = (await anext(stream))["value"]
            assert is_batch(index, values)
        assert is_shared(values, sidecar.shm)


def test_embedded_server_uses_shared_memory(tmp_path):
    with embedded(data_root=tmp_path) as client:
        client.create("counting", COUNTING)
        values = next(client.stream("counting"))["value"]
    assert is_shared(values, "/dev/shm")
    assert is_batch(0, values)


def test_every_column_type_arrives_unchanged(sidecar, local, tmp_path):
    generator = np.random.default_rng(0)
    lists = [generator.integers(0, 99, size).tolist() for size in generator.integers(0, 200, 900)]
    table = pa.table({"list": lists, "text": [str(items) if items else None for items in lists]})
    images, matrix = (
        generator.random((2, 300, 4096), np.float32),
        scipy.sparse.random(900, 900, 0.1, "csr", rng=generator),
    )
    for directory in (sidecar.directory, tmp_path):
        np.save(directory / "a.npy", images[0]), np.save(directory / "b.npy", images[1])
        pq.write_table(table, directory / "t.parquet")
        scipy.sparse.save_npz(directory / "m.npz", matrix)
    graphs = [
        fl.read_npy("a.npy").shuffle().repeat(2).batch(8),
        fl.read_npy("*.npy").shuffle().batch(7),
        fl.zip(fl.read_npy("a.npy"), fl.range(300).map({"id": "value"}).select("id"))
        .unique("id")
        .shuffle(window=16)
        .batch(8),
        fl.read_parquet("t.parquet").shuffle().repeat(2).batch(128),
        fl.read_sparse("m.npz").repeat(2).batch(100),
        fl.range(20),
    ]
    with sidecar.client() as client:
        for ds in graphs:
            client.create("ds", ds, replace=True)
            assert [to_python(element) for element in client.stream("ds")] == local.read(ds)


@pytest.mark.parametrize("reference_type", ["batch", "view", "memoryview", "torch"])
def test_referenced_batch_is_not_overwritten(sidecar, reference_type):
    make_reference = {
        "batch": lambda values: values,
        "view": lambda values: values.reshape(2, -1).T[::-1][::-1].T.view(np.uint8).view(np.int64).reshape(-1),
        "memoryview": lambda values: values.data,
        "torch": lambda values: pytest.importorskip("torch").from_numpy(values).view(2, -1).view(-1),
    }[reference_type]
    with sidecar.client() as client:
        batches = enumerate(islice(client.stream("counting"), 600))
        retained = {index: make_reference(batch["value"]) for index, batch in batches if index % 40 == 0}
    gc.collect()
    assert all(is_batch(index, np.asarray(values)) for index, values in retained.items())
    assert all(is_shared(np.asarray(values), sidecar.shm) for values in retained.values())


def test_reader_that_retains_every_batch_falls_back_to_socket(sidecar):
    with sidecar.client() as client:
        stream = client.stream("counting")
        descriptors = psutil.Process().num_fds()
        retained = [batch["value"] for batch in islice(stream, 400)]
        assert all(is_batch(index, values) for index, values in enumerate(retained))
        assert is_shared(retained[0], sidecar.shm)
        assert not is_shared(retained[-1], sidecar.shm)
        assert psutil.Process().num_fds() < descriptors + 5
        retained.clear()
        wait_until(lambda: is_shared(next(islice(stream, 20, None))["value"], sidecar.shm))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("opens_new_stream", [False, True])
def test_forked_child_keeps_batch_that_parent_drops(sidecar, opens_new_stream):
    with sidecar.client() as client:
        stream = client.stream("counting")
        values = next(islice(stream, 20, None))["value"]
        assert is_shared(values, sidecar.shm)
        read_end, write_end = os.pipe()
        if (child := os.fork()) == 0:
            os.read(read_end, 1)
            os._exit(not is_batch(20, values))
        del values
        try:
            if opens_new_stream:
                stream.close()
                stream = client.stream("counting", start=21)
            assert all(is_batch(index, batch["value"]) for index, batch in enumerate(islice(stream, 300), 21))
        finally:
            os.write(write_end, b"!")
            os.close(read_end), os.close(write_end)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_retained_batches_outlive_server_and_leak_nothing(start_sidecar, signal_number):
    server, retained = start_sidecar("--grace=0.2"), {}
    with server.client() as client:
        for index, batch in enumerate(islice(client.stream("counting"), 600)):
            assert is_batch(index, batch["value"])
            if index % 30 == 0:
                retained[index] = batch["value"]
            if index == 200:
                server.stop(signal_number)
                assert not list(server.shm.iterdir())
                server.start()
    assert all(is_batch(index, values) and is_shared(values, server.shm) for index, values in retained.items())
    del batch, retained
    wait_until(lambda: server.has_no_slots() and not get_mappings(server.shm))
    assert server.log.read_text() == ""


RETAINING_CLIENT_SCRIPT = """
import itertools, sys
import feedline as fl
stream = fl.Client(sys.argv[1]).stream("counting")
retained = list(itertools.islice(stream, 20))
print(flush=True)
sys.stdin.read()
"""


def test_killed_client_leaks_no_slot(sidecar):
    command = [sys.executable, "-c", RETAINING_CLIENT_SCRIPT, sidecar.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        assert get_mappings(sidecar.shm, reader.pid)
        reader.kill()
    wait_until(sidecar.has_no_slots)
    assert not list(sidecar.shm.iterdir())


def test_stalled_reader_receives_few_slots(sidecar):
    with sidecar.client() as client:
        stream = client.stream("counting")
        sum(1 for _ in islice(stream, 100))
        wait_until(
            lambda: (status := list_streams(client)[-1]).state == STREAM_STATE_HELD and status.state_seconds > 0.2
        )
        assert list_streams(client)[-1].elements_sent <= 100 + 6 * 3  # A frame has 3 batches.


def test_slot_is_inaccessible_without_key(sidecar):
    """A slot has no path, and a control channel receives nothing until a call presents its key."""
    with sidecar.client() as client, socket.socket(socket.AF_UNIX) as other_socket:
        other_socket.connect(sidecar.socket + shared_memory.CONTROL_SOCKET_SUFFIX)
        other_socket.sendall(bytes(shared_memory.KEY_BYTES))
        assert is_shared(next(client.stream("counting"))["value"], sidecar.shm)
        assert not list(sidecar.shm.iterdir())
        with pytest.raises(BlockingIOError):
            other_socket.recv(1, socket.MSG_DONTWAIT)
    assert os.stat(sidecar.socket + shared_memory.CONTROL_SOCKET_SUFFIX).st_mode == os.stat(sidecar.socket).st_mode


def count_shared_batches(server, count, directory=None):
    """Reads and retains `count` batches, and returns how many of them are in shared memory."""
    with server.client() as client:
        retained = [batch["value"] for batch in islice(client.stream("counting"), count)]
    assert all(is_batch(index, values) for index, values in enumerate(retained))
    return sum(is_shared(values, directory or server.shm) for values in retained)


@pytest.mark.parametrize(
    ("flag", "max_shared_count"), [("--shm-dir=", 0), ("--shm-dir=/absent", 0), ("--shm-bytes=1MiB", 8)]
)
def test_socket_carries_frames_without_shared_memory(start_sidecar, flag, max_shared_count):
    server = start_sidecar(flag)
    assert bool(max_shared_count) <= count_shared_batches(server, 50) <= max_shared_count
    assert ("without shared memory" in server.log.read_text()) == ("absent" in flag)


def test_small_tmpfs_is_never_filled(start_sidecar, tmp_path, monkeypatch):
    mount_command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', str(tmp_path)]
    if subprocess.run([servers.require_program("unshare"), *mount_command[1:], "true"], capture_output=True).returncode:
        pytest.skip("this user may not create a mount namespace")
    monkeypatch.setattr(servers, "FEEDLINE_COMMAND", mount_command + servers.FEEDLINE_COMMAND)
    server = start_sidecar(f"--shm-dir={tmp_path}")
    assert 1 <= count_shared_batches(server, 50, tmp_path) <= 12
    wait_until(lambda: (usage := os.statvfs(f"/proc/{server.process.pid}/root{tmp_path}")).f_bfree == usage.f_blocks)


def test_client_without_control_socket_uses_grpc(sidecar, tmp_path):
    (tmp_path / "s").symlink_to(sidecar.socket)
    with fl.Client(f"unix:{tmp_path}/s") as client:
        values = next(client.stream("counting"))["value"]
    assert is_batch(0, values)
    assert not is_shared(values, sidecar.shm)


@pytest.mark.parametrize("is_async", [False, True])
async def test_client_that_cannot_map_slot_continues_over_grpc(sidecar, monkeypatch, is_async):
    def map_only_once(descriptor, size):
        monkeypatch.setattr(shared_memory, "map_slot", lambda descriptor, size: os.close(-1))
        return map_slot(descriptor, size)

    map_slot = shared_memory.map_slot
    monkeypatch.setattr(shared_memory, "map_slot", map_only_once)
    if is_async:
        async with fl.AsyncClient(sidecar.address) as client, client.stream("counting") as stream:
            retained = [(await anext(stream))["value"] for _ in range(30)]
    else:
        with sidecar.client() as client:
            retained = [batch["value"] for batch in islice(client.stream("counting"), 30)]
    assert all(is_batch(index, values) for index, values in enumerate(retained))
    assert [is_shared(values, sidecar.shm) for values in retained] == [True] + [False] * 29
