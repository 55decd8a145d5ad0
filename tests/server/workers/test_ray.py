"""--executor ray://, against a real cluster. These run only where loopback is the only network interface."""

from itertools import islice

import psutil
import pytest

import feedline as fl
from support import functions
from support.cluster import RayCluster, kill_process_tree
from support.in_process import InProcessServer
from support.media import build_small_tokenizer, encode_image, load_photo
from support.servers import Server, wait_until
from support.values import get_column, to_python


@pytest.fixture(scope="module")
def cluster():
    cluster = RayCluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="module")
def served(cluster, tmp_path_factory):
    flags = [f"--executor={cluster.address}", f"--plugin={functions.__file__}"]
    server = Server(tmp_path_factory.mktemp("ray"), *flags, env=cluster.env)
    yield server
    server.stop()


@pytest.mark.parametrize("address", ["localhost:10001", "ray://host", "auto"])
def test_address_without_ray_scheme_and_port_is_refused(tmp_path, address):
    with pytest.raises(fl.InvalidArgumentError, match="must be ray://HOST:PORT"):
        InProcessServer(tmp_path, executor=address)


def build_tokenize(directory):
    build_small_tokenizer().save(str(directory / "tokenizer.json"))
    texts = [" ".join(["a", "é", "of", "text"][: index % 5] * index) for index in range(100)]
    return fl.from_arrays({"text": texts}).tokenize("tokenizer.json", end_token="<end>").pack("tokens", 64).batch(4)


def build_decode_image(directory):
    images = [encode_image(load_photo(name), "JPEG") for name in ("astronaut.png", "coffee.png", "camera.png")]
    ds = fl.from_arrays({"data": images}).repeat(20)
    return ds.decode_image("data", size=32, crop="random", flip=True, dtype="float32", mean=0.5, std=0.25).batch(4)


def build_row_function(directory):
    return fl.range(300).shuffle(window=64).apply("noise").batch(16)


def build_block_function(directory):
    return fl.range(300).apply("noise_blocks").batch(16)


@pytest.mark.parametrize("build", [build_row_function, build_block_function, build_tokenize, build_decode_image])
def test_stage_output_equals_local_output(read, served, build):
    ds = build(served.directory)
    local = InProcessServer(served.directory)
    expected = local.read(ds, epoch=2)
    local.dataset_manager.environment.close()
    stream = read(ds, epoch=2)
    first = [to_python(batch) for batch in islice(stream, 5)]
    assert first + [to_python(batch) for batch in read(ds, state=stream.state_dict())] == expected


def test_exception_names_node_and_row(read):
    with pytest.raises(
        fl.InvalidArgumentError, match=r"^node 1 \(apply\): row 77: function 'fail_row' raised KeyError"
    ):
        list(read(fl.range(100).apply("fail_row", {"at": 77})))


def test_row_that_kills_every_worker_fails_only_its_stream(read):
    other = read(fl.range(200).apply("record_call", {"seconds": 0.01}), "other")
    first = [next(other)]
    with pytest.raises(fl.FailedPreconditionError, match=r"node 1 \(apply\): row 0: Ray's workers died"):
        list(read(fl.range(1).apply("fail_row", {"at": 0, "failure": "hard_exit"})))
    assert get_column([*first, *other]) == list(range(200))


def test_stream_survives_loss_of_busy_worker(read, cluster, tmp_path):
    log, gate = tmp_path / "calls", tmp_path / "gate"
    stream = read(fl.range(100).apply("wait_at_row", {"at": 50, "log": str(log), "gate": str(gate)}))
    first = list(islice(stream, 1))
    wait_until(lambda: log.exists() and log.read_text(), 60)
    worker = psutil.Process(int(log.read_text()))
    assert cluster.process.pid in [parent.pid for parent in worker.parents()]
    worker.kill()
    gate.touch()
    assert get_column([*first, *stream]) == list(range(100))
    assert len(set(log.read_text().split())) == 2


def test_hung_task_is_cancelled_when_its_stream_closes(read, tmp_path):
    log = tmp_path / "calls"
    with read(fl.range(1).apply("wait_at_row", {"at": 0, "log": str(log), "gate": str(tmp_path / "gate")})):
        wait_until(lambda: log.exists() and log.read_text(), 60)
        assert get_column(read(fl.range(20), "other")) == list(range(20))
    wait_until(lambda: not psutil.pid_exists(int(log.read_text())), 60)


def test_server_connects_again_to_cluster_that_was_restarted(read, cluster):
    ds = fl.range(50).apply("noise")
    expected = [to_python(row) for row in read(ds)]
    kill_process_tree(cluster.process)
    cluster.start()
    assert [to_python(row) for row in read(ds)] == expected
