"""After Ctrl-C or a cancellation at any moment, `state_dict()` and continued reading agree, and nothing is lost."""

import asyncio
import contextlib
import dis
import importlib.util
import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from feedline._wire.buffers import BufferPool
from support import interrupted_consumer
from support.bigtable import make_row_keys, real  # noqa: F401
from support.servers import IS_LONG_RUN, Server, require

PACKAGE = str(Path(fl.__file__).parent)
BATCH_SIZE, BATCH_COUNT = 512, 12
#: The modules that both clients read through, other than the decoder.
STREAM_MODULES = "_stream/position_tracker.py", "_stream/fetcher.py", "_transport/call_thread.py"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shm")
    servers = {
        "tcp": Server(tmp_path_factory.mktemp("tcp"), "--block-bytes=64KiB", "--shm-dir="),
        "shared memory": Server(directory, "--block-bytes=64KiB", listen=f"unix:{directory}/s"),
    }
    ids = np.arange(BATCH_SIZE * BATCH_COUNT)
    rows = fl.from_arrays({"id": ids, "text": ids.astype(str).tolist(), "payload": np.zeros((len(ids), 8))})
    for server in servers.values():
        with server.client() as client:
            interrupted_consumer.create_datasets(client)
            client.create("traced", rows.batch(BATCH_SIZE))
    yield servers
    for server in servers.values():
        server.stop()


@pytest.fixture(params=["tcp", "shared memory"])
def address(request, servers):
    return servers[request.param].address


def import_feed():
    require("PyTorch", importlib.util.find_spec("torch"))
    return importlib.import_module("feedline.torch").Feed


@pytest.mark.timeout(900)
@pytest.mark.parametrize("consumer_type", ["Client", "AsyncClient", "Feed"])
def test_real_sigints_at_random_times_lose_no_element(servers, consumer_type):
    require("PyTorch", consumer_type != "Feed" or importlib.util.find_spec("torch"))
    signal_count, delays = 1000 if IS_LONG_RUN else 32, random.Random(13)
    command = [sys.executable, interrupted_consumer.__file__, consumer_type, str(signal_count)]
    with subprocess.Popen(
        [*command, *(server.address for server in servers.values())], stdout=subprocess.PIPE
    ) as process:
        try:
            while (line := process.stdout.readline()) == b"\n":
                time.sleep(delays.uniform(0, delays.choice([0.001, 0.01, 0.06])))
                process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
    counts = json.loads(line)
    print(f"\n{consumer_type}: {counts}")
    assert counts["interrupts"] == signal_count * len(servers)
    assert min(counts["inside feedline"], counts["rows"]) > 0


class Interrupter:
    """Raises KeyboardInterrupt once before each bytecode of the traced files, as a signal handler would."""

    def __init__(self, *prefixes):
        self._prefixes, self.visited = tuple(f"{PACKAGE}/{prefix}" for prefix in prefixes), set()
        assert all(Path(prefix).exists() for prefix in self._prefixes)

    @contextlib.contextmanager
    def trace_calls(self):
        sys.settrace(self._trace)
        try:
            yield
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)

    def _trace(self, frame, event, argument):
        code = frame.f_code
        # An exception in the loop's callback would leave pytest's event loop, not the read.
        if not code.co_filename.startswith(self._prefixes) or code.co_name == "resolve_future":
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and (code, frame.f_lasti) not in self.visited:
            self.visited.add((code, frame.f_lasti))
            # Python runs no signal handler at a return, and nothing could catch an exception there.
            if (
                code.co_name not in ("__next__", "__anext__")
                or dis.opname[code.co_code[frame.f_lasti]] != "RETURN_VALUE"
            ):
                raise KeyboardInterrupt
        return self._trace


def check_batches(batches, state):
    ids = [value for batch in batches for value in batch["id"].tolist()]
    assert ids == list(range(state["epoch"] * BATCH_SIZE * BATCH_COUNT + state["row"]))
    assert [text for batch in batches for text in batch["text"]] == list(map(str, ids))


@pytest.mark.filterwarnings("ignore:Exception ignored while closing generator")
@pytest.mark.parametrize("traces_decoding", [False, True])
def test_stream_survives_interrupt_at_every_bytecode(address, traces_decoding):
    """Without the decoder, whose bytecodes are many, the read of each element is interrupted at every one."""
    interrupter = Interrupter("") if traces_decoding else Interrupter("client.py", *STREAM_MODULES)
    batches, counts = [], Counter()
    with fl.Client(address) as client:
        stream = client.stream("traced")
        while not counts["end"]:
            count = len(batches)
            with interrupter.trace_calls():
                if (batch := next(stream, None)) is None:
                    counts["end"] += 1
                else:
                    batches.append(batch)
            counts["attempts"] += 1
            assert stream.state_dict()["row"] == BATCH_SIZE * len(batches)
            if len(batches) > count and not traces_decoding:
                interrupter.visited.clear()
        check_batches(batches, stream.state_dict())
        rows = [stream.state_dict(after=batch)["row"] for batch in batches]
    assert rows == [BATCH_SIZE * (index + 1) for index in range(BATCH_COUNT)]
    assert counts["attempts"] > 50 * BATCH_COUNT


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_async_stream_survives_interrupt_at_every_bytecode(address):
    interrupter, batches, has_ended = Interrupter("aio.py", *STREAM_MODULES), [], False
    async with fl.AsyncClient(address) as client:
        stream = client.stream("traced")
        while not has_ended:
            with interrupter.trace_calls():
                async for batch in stream:
                    batches.append(batch)
                has_ended = True
            assert not batches or stream.state_dict()["row"] == BATCH_SIZE * len(batches)
    check_batches(batches, stream.state_dict())
    assert len(batches) == BATCH_COUNT


def test_interrupted_read_of_live_table_keeps_cursor_of_each_element(start_server, real):  # noqa: F811
    real.write(table := real.create_table(), {key: {"f:q": b"value"} for key in make_row_keys(6)})
    interrupter, elements = Interrupter("client.py", "_stream/position_tracker.py"), []
    with start_server("--allow-bigtable=*").client() as client:
        client.create("live", fl.bigtable_scan(table))
        reference, stream = client.stream("live"), client.stream("live")
        for expected in reference:
            interrupter.visited.clear()
            elements.clear()
            while not elements:
                with interrupter.trace_calls():
                    elements.append(next(stream))
            assert (elements, stream.state_dict()) == ([expected], reference.state_dict())
    assert stream.state_dict()["row"] == 6


def test_open_and_commit_survive_interrupt_at_every_bytecode(servers):
    interrupter, stream, snapshot = Interrupter("client.py", *STREAM_MODULES), None, None
    with servers["tcp"].client() as client:
        while stream is None:
            with interrupter.trace_calls():
                stream = client.stream("traced", consumer="traced")
        batches = [next(stream)]
        interrupter.visited.clear()
        while snapshot is None:
            with interrupter.trace_calls():
                snapshot = stream.commit()
        check_batches(batches + list(stream), stream.state_dict())
        assert client.stream("traced", consumer="traced").resumed_from["row"] == BATCH_SIZE


@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_feed_survives_interrupt_at_every_bytecode(servers, keeps_iterator):
    feed = import_feed()("short", servers["tcp"].address)
    interrupter, ids, iterator = (
        Interrupter(
            "torch/feed.py",
            "torch/position.py",
            "torch/pass_iterator.py",
            "torch/tensors.py",
            "_stream/state_history.py",
        ),
        [],
        iter(feed),
    )
    while feed.epoch < 2:
        with interrupter.trace_calls():
            for batch in iterator if keeps_iterator else feed:
                ids += batch["id"].tolist()
            iterator = iter(feed) if keeps_iterator else None
        state = feed.state_dict()
        assert 6 * state["epoch"] + state["row"] == len(ids)
    assert ids == 2 * list(range(6))


def test_interrupt_in_last_step_advances_epoch_once(servers):
    feed = import_feed()("short", servers["tcp"].address)
    with contextlib.suppress(KeyboardInterrupt):
        for index, _ in enumerate(feed):
            assert feed.epoch == 0
            if index == 2:
                raise KeyboardInterrupt
    assert feed.epoch == 1


async def test_timeouts_in_open_read_and_commit_lose_no_element(address):
    batches, timeouts = [], random.Random(13)
    async with fl.AsyncClient(address) as client:
        stream = client.stream("traced", consumer="timeouts")
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await stream.commit()
        while len(batches) < BATCH_COUNT:
            with contextlib.suppress(TimeoutError):
                batches.append(await asyncio.wait_for(anext(stream), timeouts.uniform(0, 0.001)))
                await asyncio.wait_for(stream.commit(), timeouts.uniform(0, 0.001))
        await stream.commit()
        check_batches(batches, await client.export_snapshot("traced", "timeouts"))


def test_frame_release_runs_no_bytecode(address):
    """Python would discard a KeyboardInterrupt that was raised there."""
    pool, calls = BufferPool(), []
    with fl.Client(address) as client, client.stream("large") as stream:
        retained = [pool.allocate(1 << 20), pool.allocate(1 << 20), *islice(stream, 10)]
        arrays = [batch["payload"] for batch in islice(stream, 10)]
        del retained[2:]
        list(islice(stream, 10))
        sys.setprofile(lambda frame, event, argument: event == "call" and calls.append(frame.f_code))
        del retained, arrays
        sys.setprofile(None)
    assert calls == []
