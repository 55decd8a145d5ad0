"""Prefetching to a device, without a GPU: the copies are delayed for as long as CUDA would be allowed to delay them."""

import contextlib
import importlib.util
import threading
import weakref
from itertools import count, islice

import numpy as np
import pytest

import feedline as fl
from feedline._passes import PassStep
from support.servers import require, wait_until
from support.values import get_column

if not importlib.util.find_spec("torch"):
    pytestmark = pytest.mark.usefixtures("without_torch")
else:
    import torch

    from feedline.torch import Feed, device
    from feedline.torch.tensors import to_tensor


@pytest.fixture
def without_torch():
    require("PyTorch", False)


class DelayedTransfer:
    """A copy runs only when something waits for it, so a staging buffer that is reused too early corrupts a batch."""

    def __init__(self):
        self.allocations, self.started_count, self.finished_count = [], 0, 0
        self.step_events = []
        self._pending, self._lock, self._side_thread = [], threading.Lock(), None

    @contextlib.contextmanager
    def use_side_stream(self):
        self._side_thread = threading.current_thread()
        try:
            yield
        finally:
            self.finish_copies(self.started_count)

    def allocate_pinned(self, byte_count):
        memory = np.empty(byte_count, np.uint8)
        self.allocations.append(weakref.ref(memory))
        return memory

    def start_copy(self, array):
        destination = np.zeros_like(array)
        with self._lock:
            self._pending.append((weakref.ref(array.base), array.ctypes.data, destination))
            self.started_count += 1
        return to_tensor(destination)

    def finish_copies(self, copy_count):
        with self._lock:
            while self.finished_count < copy_count:
                memory_reference, address, destination = self._pending.pop(0)
                memory = memory_reference()
                assert memory is not None, "page-locked memory was freed during its copy"
                source = memory[address - memory.ctypes.data :][: destination.nbytes]
                destination[...] = source.view(destination.dtype).reshape(destination.shape)
                self.finished_count += 1

    def record_event(self):
        if threading.current_thread() is self._side_thread:
            return DelayedEvent(self, self.started_count)
        self.step_events.append(DelayedEvent(self, 0))
        return self.step_events[-1]

    def hand_over(self, tensors, copy_event):
        """Like a stream that waits for the event, it finishes no copy yet."""


class DelayedEvent:
    def __init__(self, transfer, copy_count):
        self._transfer, self._copy_count, self.has_fired = transfer, copy_count, False

    def synchronize(self):
        self._transfer.finish_copies(self._copy_count)
        self.has_fired = True


class StepSource:
    """Yields `elements` as steps whose state is their index, and then raises `error`, if any."""

    def __init__(self, elements, error=None):
        self.read_count, self.is_closed = 0, False
        self.steps = self._generate_steps(elements, error)

    def _generate_steps(self, elements, error):
        try:
            for index, element in enumerate(elements):
                self.read_count += 1
                yield PassStep(element, {"row": index + 1}, False, 0)
            if error is not None:
                raise error
        finally:
            self.is_closed = True


def make_element(index, size=100):
    return {"x": np.full(size, index, np.int32), "y": np.full((3, size), -index, np.float64)}


def assert_steps_equal(steps, elements):
    assert [step.state["row"] for step in steps] == list(range(1, len(elements) + 1))
    for step, element in zip(steps, elements, strict=True):
        for name, array in element.items():
            np.testing.assert_array_equal(step.element[name].numpy(), array, strict=True)


def test_buffers_are_reused_only_after_their_copies():
    transfer, elements = DelayedTransfer(), [make_element(index) for index in range(50)]
    assert_steps_equal(list(device.prefetch_steps(StepSource(elements).steps, transfer)), elements)
    assert len(transfer.allocations) <= 2 * device.PREFETCH_DEPTH  # Each buffer grows once for each array.
    assert not any(allocation() is not None for allocation in transfer.allocations)


def test_buffers_grow_while_copies_are_pending():
    sizes = [0, 1, 7, 5000, 3, 0, 70_000, 20, 70_001, 1]
    elements = [make_element(index, size) for index, size in enumerate(sizes)]
    assert_steps_equal(list(device.prefetch_steps(StepSource(elements).steps, DelayedTransfer())), elements)


def test_slow_consumer_bounds_read_ahead_and_closing_finishes_copies():
    transfer, source = DelayedTransfer(), StepSource(map(make_element, count()))
    steps, returned = device.prefetch_steps(source.steps, transfer), []
    for returned_count in range(1, 6):
        returned.append(next(steps))
        wait_until(lambda: source.read_count == returned_count + device.PREFETCH_DEPTH)  # noqa: B023
    steps.close()
    wait_until(lambda: source.is_closed)
    assert source.read_count == 5 + device.PREFETCH_DEPTH
    assert transfer.finished_count == transfer.started_count
    assert_steps_equal(returned, [make_element(index) for index in range(5)])


def test_trainer_cannot_queue_unbounded_steps():
    transfer = DelayedTransfer()
    for _ in device.prefetch_steps(StepSource(map(make_element, range(20))).steps, transfer):
        assert sum(not event.has_fired for event in transfer.step_events) < device.MAX_QUEUED_STEPS
    assert len(transfer.step_events) == 20


def test_error_follows_the_elements_before_it():
    source = StepSource(map(make_element, range(3)), fl.DataLossError("corrupt"))
    steps = device.prefetch_steps(source.steps, DelayedTransfer())
    assert len(list(islice(steps, 3))) == 3
    with pytest.raises(fl.DataLossError, match="corrupt"):
        next(steps)


def test_closing_does_not_wait_for_a_blocked_read(monkeypatch):
    monkeypatch.setattr(device, "_CLOSE_TIMEOUT_SECONDS", 0.01)
    is_blocked, is_reachable = threading.Event(), threading.Event()

    def generate_elements():
        yield make_element(0)
        is_blocked.set()
        is_reachable.wait()
        yield from map(make_element, count(1))

    source = StepSource(generate_elements())
    steps = device.prefetch_steps(source.steps, DelayedTransfer())
    next(steps)
    is_blocked.wait()
    steps.close()
    is_reachable.set()
    wait_until(lambda: source.is_closed)
    assert source.read_count == 2


def test_feed_state_counts_only_returned_batches(client, monkeypatch):
    transfer = DelayedTransfer()
    monkeypatch.setattr(device, "_copy_synchronously", lambda steps, _: device.prefetch_steps(steps, transfer))
    client.create("ds", fl.range(40).shuffle().batch(4))
    feed = Feed("ds", client.address, device="cpu")
    iterator = iter(feed)
    batches = list(islice(iterator, 3))
    wait_until(lambda: transfer.started_count == 3 + device.PREFETCH_DEPTH)
    state = feed.state_dict()
    assert state["row"] == 12
    resumed = Feed("ds", client.address, device="cpu")
    resumed.load_state_dict(state)
    del iterator
    batches += resumed
    assert [batch["value"].tolist() for batch in batches] == get_column(client.stream("ds"))


def test_tensors_reach_a_device_without_streams(client):
    client.create("ds", fl.from_arrays({"x": np.eye(4), "text": list("abcd")}).batch(2))
    batch = next(iter(Feed("ds", client.address, device="meta")))
    assert (batch["x"].device.type, batch["x"].shape, batch["text"]) == ("meta", (2, 4), ["a", "b"])


@pytest.mark.parametrize("name", ["gpu", "cuda:99", 1.5])
def test_invalid_device_is_refused(client, name):
    client.create("ds", fl.range(4))
    with pytest.raises(fl.InvalidArgumentError, match="device="):
        Feed("ds", client.address, device=name)


def test_sparse_ragged_and_scalar_values_are_staged():
    element = {
        "sparse": fl.Sparse(np.array([[0, 1], [1, 2]]), np.array([5.0, 6.0]), (2, 3)),
        "ragged": fl.Ragged(np.arange(5), np.array([0, 2, 5])),
        "strided": np.arange(12).reshape(3, 4).T,
        "scalar": np.float32(2.5),
    }
    (step,) = device.prefetch_steps(StepSource([element]).steps, DelayedTransfer())
    assert step.element["sparse"].to_dense().tolist() == [[0, 5, 0], [0, 0, 6]]
    assert [row.tolist() for row in step.element["ragged"].unbind()] == [[0, 1], [2, 3, 4]]
    assert step.element["strided"].tolist() == element["strided"].tolist()
    assert torch.equal(step.element["scalar"], torch.tensor(2.5))
