"""Feed(device="cuda") on a real GPU. Without one they are skipped, in CI too; test_device.py covers the logic."""

import time
from itertools import islice

import ml_dtypes
import numpy as np
import pytest

import feedline as fl

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

from feedline.torch import Feed, device_transfer, to_torch  # noqa: E402

#: About 10 ms of a GPU's clock.
DELAY_CYCLES = 20_000_000


@pytest.fixture
def expected(client, server):
    """The batches of the dataset "ds", which take 1 MiB each and all differ."""
    np.save(server.directory / "rows.npy", np.arange(2**23, dtype=np.int32).reshape(256, -1))
    client.create("ds", fl.read_npy("rows.npy").shuffle().batch(8))
    return torch.stack([torch.tensor(batch["value"]) for batch in client.stream("ds")])


@pytest.fixture
def feed(client, expected):
    return Feed("ds", client.address, device="cuda")


@pytest.mark.parametrize("delay", ["none", "host", "step", "copy", "step and copy"])
@pytest.mark.parametrize("uses_default_stream", [True, False])
def test_values_survive_delays(feed, expected, monkeypatch, delay, uses_default_stream):
    """Each batch is dropped as soon as its step is queued, so its memory is free while the step has yet to read it."""
    start_copy = device_transfer.CudaTransfer.start_copy

    def start_delayed_copy(transfer, array):
        torch.cuda._sleep(DELAY_CYCLES)
        return start_copy(transfer, array)

    if "copy" in delay:
        monkeypatch.setattr(device_transfer.CudaTransfer, "start_copy", start_delayed_copy)
    with torch.cuda.stream(None if uses_default_stream else torch.cuda.Stream()):
        results = torch.zeros_like(expected, device="cuda")
        for result, batch in zip(results, feed, strict=True):
            if delay == "host":
                time.sleep(0.01)
            if "step" in delay:
                torch.cuda._sleep(3 * DELAY_CYCLES)
            result.copy_(batch.pop("value"))
        assert torch.equal(results.cpu(), expected)


def test_retained_batches_are_not_overwritten(feed, expected):
    assert torch.equal(torch.stack([batch["value"] for batch in list(feed)]).cpu(), expected)


def test_state_and_break_count_only_returned_batches(client, feed, expected):
    first = [batch["value"] for batch in islice(feed, 5)]
    resumed = Feed("ds", client.address, device=0)
    resumed.load_state_dict(feed.state_dict())
    for rest in (resumed, feed):
        assert torch.equal(torch.stack(first + [batch["value"] for batch in rest]).cpu(), expected)


def test_copies_are_pinned_and_overlap_the_step(feed):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in feed:
            torch.cuda._sleep(DELAY_CYCLES)
        torch.cuda.synchronize()
    copies = [event for event in profile.events() if event.name.startswith("Memcpy HtoD")]
    steps = [event.time_range for event in profile.events() if "spin_kernel" in event.name]
    assert {copy.name for copy in copies} == {"Memcpy HtoD (Pinned -> Device)"}
    assert any(step.start < copy.time_range.start < step.end for copy in copies for step in steps)


def test_device_memory_is_bounded_under_slow_steps(feed):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_stats().get("active_bytes.all.current", 0)
    for _ in range(2):
        for _ in feed:
            torch.cuda._sleep(DELAY_CYCLES)
    assert torch.cuda.memory_stats()["active_bytes.all.peak"] <= initial_bytes + (10 << 20)


def test_every_layout_equals_its_host_form(client):
    columns = {
        "half": np.arange(12).reshape(6, 2).astype(ml_dtypes.bfloat16),
        "flag": np.arange(6) % 2 == 0,
        "ids": np.arange(12).reshape(6, 2),
        "text": list("abcdef"),
    }
    rows = fl.from_arrays(columns).enumerate().map({"ragged": "ids[:index % 3]"})
    client.create("ds", rows.to_sparse("ids", 12, output="sparse").batch(4))
    for batch, element in zip(Feed("ds", client.address, device="cuda"), client.stream("ds"), strict=True):
        host_batch = to_torch(element)
        assert batch.pop("text") == host_batch.pop("text")
        assert all(tensor.is_cuda for tensor in batch.values())
        for name, tensor in batch.items():
            for row, host_row in zip(tensor.unbind(), host_batch[name].unbind(), strict=True):
                torch.testing.assert_close(row.cpu(), host_row, rtol=0, atol=0)


def test_cuda_graph_can_be_captured_during_a_pass(feed, expected):
    graph, static_input = torch.cuda.CUDAGraph(), torch.zeros_like(expected[0], device="cuda")
    for index, batch in enumerate(feed):
        static_input.copy_(batch["value"])
        if index == 0:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                time.sleep(0.1)
                static_output = static_input + 1
        graph.replay()
        assert torch.equal(static_output.cpu(), expected[index] + 1)
