"""`Feed` and `to_torch`, alone and under DataLoader and torch.distributed."""

import copy
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import ml_dtypes
import numpy as np
import pytest

import feedline as fl
from support.servers import IS_LONG_RUN
from support.trainers.feeds import HAS_TORCH, WORKER_OPTIONS, get_values
from support.values import get_column

if HAS_TORCH:
    import torch
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    from feedline.torch import Feed, to_torch

pytestmark = pytest.mark.usefixtures("require_torch")


def test_finished_pass_advances_epoch(create_feed, epochs):
    feed = create_feed()
    assert len(feed) == 10
    assert [get_values(feed), get_values(feed)] == epochs[:2]
    assert get_values(islice(feed, len(feed))) == epochs[2]  # A loop that counts never sees StopIteration.
    assert get_values(islice(feed, 3)) + get_values(feed) == epochs[3]
    feed.set_epoch(1)
    assert get_values(copy.deepcopy(feed)) == get_values(feed) == epochs[1]


@pytest.mark.parametrize("steps", [0, 3, 10])
def test_feed_state_resumes_feed_or_stream(create_feed, epochs, client, steps):
    first, second = create_feed(), create_feed()
    first.set_epoch(1)
    list(islice(first, steps))
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    with pytest.raises(fl.FailedPreconditionError, match="epoch 0 is over"):
        second.set_epoch(0)
    second.set_epoch(1)
    assert get_values(second) == get_column(client.stream("ds", state=state)) == epochs[1][steps:]
    assert get_values(second) == epochs[2]


@pytest.mark.parametrize(("tail", "lengths"), [("pad", [4, 4, 4]), ("drop", [3, 3, 3]), ("uneven", [4, 3, 3])])
def test_length_is_element_count_of_this_rank(create_feed, tail, lengths):
    feeds = [create_feed(rank=rank, world_size=3, tail=tail) for rank in range(3)]
    assert [len(feed) for feed in feeds] == [len(list(feed)) for feed in feeds] == lengths


def test_unknown_length_raises_type_error(client):
    client.create("ds", fl.range(4).unique())
    with pytest.raises(TypeError, match="unknown"):
        len(Feed("ds", client.address))
    assert get_values(list(Feed("ds", client.address))) == [0, 1, 2, 3]


SPAWNED_WORKER = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}


@pytest.mark.parametrize("workers", [*WORKER_OPTIONS[:4], SPAWNED_WORKER], ids=str)
def test_data_loader_gives_each_element_once_and_advances_epoch(create_feed, epochs, workers):
    loader = DataLoader(feed := create_feed(), batch_size=None, timeout=60 if workers else 0, **workers)
    assert [get_values(loader), get_values(loader)] == epochs[:2]
    feed.set_epoch(3)
    assert get_values(loader) == epochs[3]


@pytest.mark.parametrize("workers", WORKER_OPTIONS[:3], ids=str)
@pytest.mark.parametrize("steps", [3, 10, None])
def test_stateful_data_loader_resumes(create_feed, epochs, workers, steps):
    first, second = (StatefulDataLoader(create_feed(), batch_size=None, **workers) for _ in range(2))
    list(first)
    received = get_values(islice(first, steps))
    second.load_state_dict(first.state_dict())
    assert received + get_values(second) + get_values(second) == epochs[1] + epochs[2] + (
        epochs[3] if steps is None else []
    )


FORKING_PROGRAM = """
import asyncio, sys
from torch.utils.data import DataLoader
import feedline as fl
from feedline.torch import Feed

async def describe():
    async with fl.AsyncClient(sys.argv[1]) as other:
        await other.describe("ds")

asyncio.run(describe())
client = fl.Client(sys.argv[1])
idle_stream, busy_stream = client.stream("endless"), client.stream("numbers")
for index in range(int(sys.argv[2])):
    options = {"batch_size": None, "num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    assert len(list(DataLoader(Feed("ds", sys.argv[1]), **options))) == 10
    assert next(idle_stream)["value"] == index
    assert [next(busy_stream)["value"][0] for _ in range(50)] == [10**5 * (50 * index + step) for step in range(50)]

next(open_iterator := iter(Feed("numbers", sys.argv[1])))
print("exiting", file=sys.stderr, flush=True)
"""


def test_program_with_open_streams_forks_workers_and_exits_cleanly(epochs, client):
    client.create("endless", fl.range(10**15).filter("value < 100"))
    client.create("numbers", fl.range(10**12).batch(10**5))
    environment = {name: value for name, value in os.environ.items() if name != "GRPC_ENABLE_FORK_SUPPORT"}
    command = [sys.executable, "-c", FORKING_PROGRAM, client.address, "6" if IS_LONG_RUN else "3"]
    result = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, timeout=200)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (0, "exiting"), result.stderr


def test_worker_error_is_raised_in_training_loop(create_feed):
    with pytest.raises(fl.InvalidArgumentError, match="tail='pad'"):
        list(DataLoader(create_feed(rank=0, world_size=3), batch_size=None, num_workers=1))


def test_state_dict_raises_if_worker_or_thread_reads_ahead(create_feed):
    next(iter(DataLoader(feed := create_feed(), batch_size=None, num_workers=1)))
    with pytest.raises(fl.FailedPreconditionError, match="StatefulDataLoader"):
        feed.state_dict()
    with ThreadPoolExecutor(1) as prefetcher:
        prefetcher.submit(next, iter(feed := create_feed())).result()
        with pytest.raises(fl.FailedPreconditionError, match="Another thread"):
            feed.state_dict()


@pytest.mark.parametrize("workers", WORKER_OPTIONS[1:3], ids=str)
def test_pass_after_break_with_workers_raises_until_epoch_is_set(create_feed, epochs, workers):
    loader = DataLoader(feed := create_feed(), batch_size=None, timeout=60, **workers)
    assert get_values(islice(loader, 3)) == epochs[0][:3]
    for source in (loader, feed):
        with pytest.raises(fl.FailedPreconditionError, match=r"left early.*set_epoch"):
            list(source)
    feed.set_epoch(feed.epoch)
    assert [get_values(loader), get_values(loader)] == epochs[:2]


@pytest.mark.parametrize("workers", WORKER_OPTIONS[:2], ids=str)
@pytest.mark.parametrize("good_row_count", [0, 50])
def test_skipped_row_count_covers_last_pass(server, client, workers, good_row_count):
    (server.directory / "corrupt.jsonl").write_text('{"value": 1}\n' * good_row_count + '{"value": \n' * 2)
    client.create("ds", fl.read_jsonl("corrupt.jsonl", schema={"value": "int64"}, on_error="skip", max_error_rate=1))
    loader = DataLoader(feed := Feed("ds", client.address), batch_size=None, **workers)
    for _ in range(2):
        assert (len(get_values(loader)), feed.skipped_row_count) == (good_row_count, 2)


def test_failed_iterator_does_not_end_epoch(create_feed):
    iterator = iter(feed := create_feed(rank=0, world_size=3))
    for _ in range(2):
        with pytest.raises(fl.InvalidArgumentError, match="tail='pad'"):
            next(iterator)
    assert feed.epoch == 0


def test_to_torch_shares_memory_with_element():
    dense, bfloats = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1.5, -2], ml_dtypes.bfloat16)
    sparse = fl.Sparse(np.array([[0, 1], [1, 10**9 - 1]]), np.array([3.0, 4.0]), (2, 10**9))
    ragged = fl.Ragged(np.arange(5), np.array([0, 2, 2, 5]))
    texts = np.array(["a", None], object)
    converted = to_torch({"d": dense, "h": bfloats, "s": sparse, "r": ragged, "t": texts, "n": np.uint8(7), "b": b"x"})
    shared = [
        (converted["d"], dense),
        (converted["h"], bfloats),
        (converted["s"]._indices(), sparse.indices),
        (converted["s"]._values(), sparse.values),
        (converted["r"].values(), ragged.values),
        (converted["r"].offsets(), ragged.offsets),
    ]
    assert [tensor.data_ptr() for tensor, _ in shared] == [array.ctypes.data for _, array in shared]
    assert converted["h"].tolist() == [1.5, -2]
    assert (converted["s"].shape, converted["s"][1, 10**9 - 1]) == ((2, 10**9), 4)
    assert [row.tolist() for row in converted["r"].unbind()] == [[0, 1], [], [2, 3, 4]]
    assert (converted["t"], converted["n"].dtype, converted["n"].item(), converted["b"]) == (
        ["a", None],
        torch.uint8,
        7,
        b"x",
    )


def test_sparse_and_jagged_batches_pass_through_workers(client):
    client.create("sparse", fl.from_sparse([[0, 1], [1, 2]], [5, 6], [2, 3]).batch(2))
    client.create("jagged", fl.range(5).batch(2).batch(3))
    sparse, jagged = (
        next(iter(DataLoader(Feed(name, client.address), batch_size=None, num_workers=1, timeout=60)))["value"]
        for name in ("sparse", "jagged")
    )
    assert sparse.to_dense().tolist() == [[0, 5, 0], [0, 0, 6]]
    assert [row.tolist() for row in jagged.unbind()] == [[0, 1], [2, 3], [4]]


def test_memory_is_pinned_if_cuda_is_available(create_feed):
    assert next(iter(create_feed(pin_memory=True)))["value"].is_pinned() == torch.cuda.is_available()


RANK_PROGRAM = """
import json, multiprocessing, os, sys
from itertools import islice
import torch.distributed as distributed
from torchdata.stateful_dataloader import StatefulDataLoader
import feedline as fl
from feedline.torch import Feed

address, store_path, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
multiprocessing.set_forkserver_preload(["torch", "torchdata.stateful_dataloader"])

def read_values(batches):
    try:
        return [batch["value"].tolist() for batch in batches]
    except fl.FailedPreconditionError as error:
        return str(error)

def resume_in_workers(start_method):
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": start_method}
    loader = StatefulDataLoader(Feed("ds", address), **options)
    states, results = [loader.state_dict() for _ in islice(loader, 3)], []
    for index in (1, 1 + rank):
        loader = StatefulDataLoader(Feed("ds", address), **options)
        loader.load_state_dict(states[index])
        results.append(read_values(loader))
        distributed.barrier()
    return results

feed = Feed("ds", address)
distributed.init_process_group("gloo", init_method="file://" + store_path, rank=rank, world_size=2)
results = {"batches": read_values(feed)}
feed.set_epoch(5 + rank)
results["different epochs"] = read_values(feed)
try:
    Feed(["ds", "other"][rank], address)
except fl.FailedPreconditionError as error:
    results["different specs"] = str(error)
results["file store, fork"] = resume_in_workers("fork")

store = None if rank else distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
distributed.broadcast_object_list(ports := [store and store.port])
distributed.destroy_process_group()
store = store or distributed.TCPStore("127.0.0.1", ports[0])
distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
results["TCP store, forkserver"] = resume_in_workers("forkserver")
print(json.dumps(results))
distributed.destroy_process_group()
"""


def test_ranks_come_from_torch_distributed_and_must_agree(client, epochs, tmp_path):
    """One launch runs every scenario, because importing torch is slow."""
    client.create("other", fl.range(41).shuffle().batch(4))
    command = [sys.executable, "-c", RANK_PROGRAM, client.address, tmp_path / "store"]
    processes = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE) for rank in range(2)]
    try:
        results = [json.loads(process.communicate(timeout=200)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    for rank, result in enumerate(results):
        assert result["batches"] == epochs[0][rank::2]
        assert "disagree on the epoch of 'ds': rank 0 has 5, and rank 1 has 6" in result["different epochs"]
        assert "disagree on the spec" in result["different specs"]
    for scenario in ("file store, fork", "TCP store, forkserver"):
        with_equal_states, with_different_states = zip(*(result[scenario] for result in results), strict=True)
        assert with_equal_states == (epochs[0][4::2], epochs[0][5::2])
        assert sum("disagree on the row of 'ds'" in result for result in with_different_states) == 1
