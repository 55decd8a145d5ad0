"""A consumer for the SIGINT test. It asks for one signal at a time, and checks its position after each.

Usage: interrupted_consumer.py KIND SIGNAL_COUNT ADDRESS...
"""

import asyncio
import faulthandler
import json
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import feedline as fl

#: The batch size and the row count of each dataset. The column `id` holds each row's index.
SHAPES = {"small": (1, 20_000), "large": (4096, 40 * 4096), "texts": (512, 60 * 512), "short": (2, 6)}
RANDOM = random.Random(13)


def create_datasets(client):
    for name, (batch_size, row_count) in SHAPES.items():
        ids = np.arange(row_count)
        columns = {"large": {"payload": np.zeros((row_count, 4))}, "texts": {"text": ids.astype(str).tolist()}}
        client.create(name, fl.from_arrays({"id": ids, **columns.get(name, {})}).batch(batch_size))


def request_signal():
    os.write(1, b"\n")


class Consumer:
    """`source` is a stream or a Feed. Python runs no signal handler between a `for` and `received.append`."""

    def __init__(self, address, name):
        self.address, self.name = address, name
        self.received, self.checked_row_count = [], 0

    def check_position(self):
        _, row_count = SHAPES[self.name]
        for element in self.received:
            ids = element["id"].tolist()
            first = self.checked_row_count % row_count
            assert ids == list(range(first, first + len(ids))), "an element was lost or repeated"
            assert "text" not in element or list(element["text"]) == list(map(str, ids)), "columns are misaligned"
            self.checked_row_count += len(ids)
        self.received.clear()
        state = self.source.state_dict()
        assert state["epoch"] * row_count + state["row"] == self.checked_row_count, "state_dict() disagrees"


class SyncConsumer(Consumer):
    def __init__(self, address, name):
        super().__init__(address, name)
        self.client = fl.Client(address)
        self.source = self.client.stream(name, consumer="job", start=0)

    def read_until_interrupted(self):
        commit_rate = RANDOM.choice([0, 0, 0.5])
        request_signal()
        if RANDOM.random() < 0.1:
            self.source = self.client.stream(self.name, consumer="job", state=self.source.state_dict())
        while True:
            for element in self.source:
                self.received.append(element)
                if RANDOM.random() < commit_rate:
                    self.source.commit()
            state = self.source.state_dict()
            self.source = self.client.stream(self.name, consumer="job", state=state, epoch=state["epoch"] + 1)


class AsyncConsumer(Consumer):
    """Each interrupt ends an event loop. It is a cancellation, as under asyncio.run, or else a KeyboardInterrupt."""

    def __init__(self, address, name):
        super().__init__(address, name)
        self.client = fl.AsyncClient(address)
        self.source = self.client.stream(name, consumer="job", start=0)
        asyncio.run(self.source.__aenter__())

    def read_until_interrupted(self):
        asyncio.run(self.read_elements())

    async def read_elements(self):
        task, commit_rate = asyncio.current_task(), RANDOM.choice([0, 0, 0.5])

        def handle_signal(number, frame):
            codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
            if AsyncConsumer.read_elements.__code__ in codes and RANDOM.random() < 0.5:
                raise KeyboardInterrupt
            task.cancel()
            task.get_loop().call_soon_threadsafe(lambda: None)

        signal.signal(signal.SIGINT, handle_signal)
        request_signal()
        if RANDOM.random() < 0.1:
            self.source = self.client.stream(self.name, consumer="job", state=self.source.state_dict())
        while True:
            async for element in self.source:
                self.received.append(element)
                if RANDOM.random() < commit_rate:
                    await self.source.commit()
            state = self.source.state_dict()
            stream = self.client.stream(self.name, consumer="job", state=state, epoch=state["epoch"] + 1)
            self.source = await stream.__aenter__()


class FeedConsumer(Consumer):
    def __init__(self, address, name):
        from feedline.torch import Feed

        super().__init__(address, name)
        self.source = Feed(name, address)
        self.iterator = iter(self.source)

    def read_until_interrupted(self):
        choice = RANDOM.random()
        if choice < 0.1:
            self.source.load_state_dict(self.source.state_dict())
        if choice < 0.5:  # Otherwise the interrupted iterator continues.
            self.iterator = iter(self.source)
        # About one SIGINT in 10,000 never surfaces here as an exception. Then main checks the position and asks again.
        deadline = time.monotonic() + 20
        request_signal()
        while time.monotonic() < deadline:
            for element in self.iterator:
                self.received.append(element)
            self.iterator = iter(self.source)


def main(kind, signal_count, *addresses):
    counts = Counter()

    def handle_unraisable(unraisable):
        """Python discards an exception that a signal handler raises inside a finalizer."""
        if unraisable.exc_type is KeyboardInterrupt:
            counts["discarded by Python"] += 1
            request_signal()
        else:
            sys.__unraisablehook__(unraisable)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.unraisablehook = handle_unraisable
    consumer_class = {"Client": SyncConsumer, "AsyncClient": AsyncConsumer, "Feed": FeedConsumer}[kind]
    for address in addresses:
        for name in SHAPES:
            consumer = consumer_class(address, name)
            expected_count = counts["interrupts"] + int(signal_count) // len(SHAPES)
            while counts["interrupts"] < expected_count:
                faulthandler.dump_traceback_later(60, exit=True)  # A deadlock fails the test.
                try:
                    consumer.read_until_interrupted()
                    counts["never raised"] += 1
                except (KeyboardInterrupt, asyncio.CancelledError) as error:
                    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
                    counts["interrupts"] += 1
                    counts["inside feedline"] += any(file.is_relative_to(Path(fl.__file__).parent) for file in files)
                consumer.check_position()
            counts["rows"] += consumer.checked_row_count
    print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
