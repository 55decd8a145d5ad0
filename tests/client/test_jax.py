"""`feedline.jax` with real JAX and Orbax, on four CPU devices in this process and on two processes."""

import importlib.util
import json
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import feedline as fl
from support.cluster import find_free_port
from support.servers import require
from support.values import get_column

if not importlib.util.find_spec("orbax"):
    pytestmark = pytest.mark.usefixtures("without_jax")
else:
    import jax
    import orbax.checkpoint.experimental.v1 as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    from feedline.jax import Feed
    from feedline.jax.global_arrays import BatchLayout, find_rank_batch_size

    jax.config.update("jax_num_cpu_devices", 4)

#: Reads "ds" with each arrangement of the devices of two processes, and prints what this process saw.
READ_ON_TWO_PROCESSES = """
import json, sys
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
import feedline as fl
from feedline.jax import Feed

address, coordinator_address, grids, process_index = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
options = {"coordinator_bind_address": coordinator_address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(coordinator_address, 2, int(process_index), **options)
devices, results = np.array(jax.devices()), {}
for name, grid in json.loads(grids).items():
    sharding = NamedSharding(Mesh(devices[np.array(grid)], ("data", "model")), PartitionSpec("data", "model"))
    feed = Feed("ds", address, sharding=sharding, global_batch_size=8, tail="pad", consumer=name)
    gather = jax.jit(lambda array: array, out_shardings=NamedSharding(sharding.mesh, PartitionSpec()))
    results[name] = [feed._layout.world_size, [gather(batch["x"]).tolist() for batch in feed]]
    try:
        results[name].append(feed.commit().epoch)
    except fl.FailedPreconditionError:
        results[name].append(None)
feed.set_epoch(5 + jax.process_index())
try:
    next(feed)
except fl.FailedPreconditionError as error:
    results["error"] = str(error)
print(json.dumps(results))
"""


@pytest.fixture
def without_jax():
    require("JAX with Orbax", False)


@pytest.fixture
def epochs(client):
    """The batches of 8 rows of the dataset "ds" in each epoch."""
    client.create("ds", fl.range(40).shuffle().batch(4))
    return [get_column(client.stream("ds", epoch=epoch, global_batch_size=8)) for epoch in range(3)]


@pytest.fixture
def create_feed(client, epochs):
    return lambda **options: Feed("ds", client.address, **{"global_batch_size": 8, **options})


def get_values(batches):
    return [batch["value"].tolist() for batch in batches]


def test_each_loop_reads_one_epoch(create_feed, epochs):
    feed = create_feed()
    assert len(feed) == 5
    assert get_values(feed) == epochs[0]
    assert get_values(islice(feed, len(feed))) == epochs[1]  # A loop that counts never sees StopIteration.
    assert get_values(islice(feed, 2)) + get_values(feed) == epochs[2]
    assert (feed.epoch, feed.batch_count) == (3, 15)
    feed.set_epoch(1)
    assert get_values([next(feed)]) == epochs[1][:1]


def test_columns_use_as_much_of_the_partition_spec_as_they_have_dimensions(client):
    images = np.arange(6 * 4 * 3, dtype=np.float32).reshape(6, 4, 3)
    client.create("images", fl.from_arrays({"image": images}).batch(4))
    mesh = Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("data", "model"))
    sharding = NamedSharding(mesh, PartitionSpec("data", "model"))
    _, last = Feed("images", client.address, sharding=sharding, tail="pad")
    assert last["image"].sharding == sharding
    assert last["_valid"].sharding == NamedSharding(mesh, PartitionSpec("data"))
    assert last["image"].tolist() == images[[4, 5, 0, 1]].tolist()
    assert last["_valid"].tolist() == [True, True, False, False]


@pytest.mark.parametrize("batch_count", [0, 2, 5])
def test_orbax_saves_the_position_at_the_call(create_feed, epochs, tmp_path, batch_count):
    feed, resumed = create_feed(), create_feed()
    list(islice(feed, batch_count))
    response = ocp.save_checkpointables_async(tmp_path / "checkpoint", {"data": feed})
    list(islice(feed, 2))
    response.result()
    ocp.load_checkpointables(tmp_path / "checkpoint", {"data": resumed})
    assert get_values(resumed) == (epochs[0][batch_count:] or epochs[1])


def test_checkpointable_counts_only_trained_batches(create_feed, epochs, tmp_path):
    feed, resumed = create_feed(), create_feed(global_batch_size=4)
    list(feed)
    next(feed)
    ocp.save_checkpointables(tmp_path / "checkpoint", {"data": feed.get_checkpointable(trained_batch_count=4)})
    ocp.load_checkpointables(tmp_path / "checkpoint", {"data": resumed})
    assert get_values(resumed) == [epochs[0][4][:4], epochs[0][4][4:]]


@pytest.mark.parametrize("text", ["", "{", "[]", "{}"])
def test_corrupt_checkpoint_is_refused(create_feed, tmp_path, text):
    ocp.save_checkpointables(tmp_path / "checkpoint", {"data": create_feed()})
    (tmp_path / "checkpoint/data/feedline_state.json").write_text(text)
    with pytest.raises(fl.DataLossError, match="corrupt"):
        ocp.load_checkpointables(tmp_path / "checkpoint", {"data": create_feed()})


def test_commit_resumes_and_skip_counts_global_batches(create_feed, epochs):
    feed = create_feed(consumer="job")
    list(islice(feed, 3))
    feed.commit("step-2", trained_batch_count=2)
    assert get_values(create_feed(consumer="job")) == epochs[0][2:]
    feed.load_state_dict(feed.state_dict(1), skip=3)
    assert get_values(feed) == epochs[0][4:]


def test_loaded_state_refuses_an_earlier_epoch(create_feed):
    feed = create_feed()
    feed.set_epoch(2)
    feed.load_state_dict(feed.state_dict())
    with pytest.raises(fl.FailedPreconditionError, match="epoch 1 is over"):
        feed.set_epoch(1)


def test_interrupted_read_loses_no_batch(create_feed, epochs, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    feed = create_feed()
    first = next(feed)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(BatchLayout, "build_arrays", raise_interrupt)
        next(feed)
    assert get_values([first, *feed]) == epochs[0]


def test_integer_that_jax_would_wrap_fails_at_its_batch(client):
    client.create("ids", fl.range(2**31 - 8, 2**31 + 4).batch(4))
    feed = Feed("ids", client.address)
    assert get_values(islice(feed, 2))[-1][-1] == 2**31 - 1
    with pytest.raises(fl.InvalidArgumentError, match=r"'value' has the value 2147483648.*jax_enable_x64"):
        next(feed)
    with jax.enable_x64():
        assert get_values(feed) == [list(range(2**31, 2**31 + 4))]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (fl.range(8), {}, r"end the pipeline with batch"),
        (fl.range(9).batch(4), {}, "9 rows are left.*tail='pad'"),
        (fl.range(8).unique().batch(4), {}, "an unknown number of rows"),
        (fl.range(8).batch(4), {"tail": "uneven"}, "tail='uneven' is not allowed"),
        (fl.range(8).batch(4), {"global_batch_size": 0}, "global_batch_size is 0"),
        (fl.range(12).batch(6), {}, "cannot split a global batch of 6 rows"),
        (fl.range(8).batch(4), {"sharding": "data"}, "must be a jax.sharding.NamedSharding"),
        (fl.from_arrays({"text": list("abcd")}).batch(4), {}, "'text'.*select"),
        (fl.from_sparse([[0, 0]], [1.0], (4, 2)).batch(4), {}, "'value'.*dense"),
    ],
)
def test_batch_that_cannot_be_a_global_array_is_refused(client, dataset, options, message):
    client.create("refused", dataset)
    sharding = NamedSharding(Mesh(np.array(jax.devices("cpu")), ("data",)), PartitionSpec("data"))
    with pytest.raises(fl.InvalidArgumentError, match=message):
        next(Feed("refused", client.address, **{"sharding": sharding, **options}))


@pytest.mark.parametrize(
    ("bounds", "expected_size"),
    [([(0, 12)], 12), ([(0, 4), (4, 8), (8, 12)], 4), ([(0, 3), (3, 6), (6, 12)], 6), ([(0, 5), (5, 12)], 12)],
)
def test_rank_contains_all_rows_of_a_process(bounds, expected_size):
    assert find_rank_batch_size(12, [range(*pair) for pair in bounds]) == expected_size


def test_every_mesh_over_two_processes_gives_the_same_global_arrays(client):
    client.create("ds", fl.from_arrays({"x": np.arange(40).reshape(20, 2)}).shuffle().batch(1))
    expected_batches = get_column(client.stream("ds", global_batch_size=8, tail="pad"), "x")
    grids = {
        "by process": [[0, 1], [2, 3]],
        "reversed": [[3], [2], [1], [0]],
        "interleaved": [[0], [2], [1], [3]],
        "model parallel": [[0, 2], [1, 3]],
    }
    arguments = [client.address, f"127.0.0.1:{find_free_port()}", json.dumps(grids)]
    command = [sys.executable, "-c", READ_ON_TWO_PROCESSES, *arguments]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    processes = [subprocess.Popen([*command, index], env=environment, stdout=subprocess.PIPE) for index in "01"]
    try:
        results = [json.loads(process.communicate(timeout=200)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for result, committed_epoch in zip(results, (1, None), strict=True):
        assert "disagree on the epoch" in result.pop("error")
        assert list(result.values()) == [[world_size, expected_batches, committed_epoch] for world_size in (2, 2, 1, 1)]
