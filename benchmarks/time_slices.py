"""Runs contestants in turns, so that the machine's drift affects all of them equally."""

import contextlib
import mmap
import os
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from harness import BENCHMARK_DIRECTORY
from run import SUBPROCESS_VARIABLES

#: After a contestant is resumed, the time in which it may drain its buffers.
SETTLE_SECONDS = 0.1
#: The number of batches, and the time at which the last one arrived.
COUNTER_STRUCT = struct.Struct("qd")
#: A batch that follows a longer pause belongs to another frame or another task of the contestant.
MIN_PAUSE_SECONDS, MAX_PAUSE_POLLS = 0.005, 4


def count_batches(batches: Iterable[Any], counter_path: str) -> None:
    with open(counter_path, "r+b") as file:
        counter = mmap.mmap(file.fileno(), COUNTER_STRUCT.size)
    for batch_count, _ in enumerate(batches, 1):
        counter[:] = COUNTER_STRUCT.pack(batch_count, time.monotonic())


class ContestantProcess:
    """A process that calls `count_batches`, with its descendants. They are suspended between time slices."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack, has_files: bool) -> None:
        """The counter's path is appended to `command`. With `has_files`, the process gets time to remove them."""
        self._counter_path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "counter")
        self._counter_path.write_bytes(bytes(COUNTER_STRUCT.size))
        options = {"env": os.environ | SUBPROCESS_VARIABLES, "cwd": BENCHMARK_DIRECTORY, "stdout": subprocess.DEVNULL}
        self._process = stack.enter_context(psutil.Popen([*command, self._counter_path], **options))
        self._processes: list[psutil.Process] = []
        self._has_files, self.max_slot_bytes = has_files, 0
        stack.callback(self._kill)

    def suspend_if_started(self) -> bool:
        if has_started := self._read_counter()[0] > 0:
            self._apply(psutil.Process.suspend, refresh=True)
        return has_started

    def run_time_slice(self, seconds: float) -> float:
        """Returns the batches per second between the ends of two bursts, so that no burst counts partially."""
        self._apply(psutil.Process.resume)
        time.sleep(SETTLE_SECONDS)
        start_count, start_time = self._wait_for_burst()
        time.sleep(seconds)
        stop_count, stop_time = self._wait_for_burst()
        self._apply(psutil.Process.suspend, refresh=True)
        return (stop_count - start_count) / (stop_time - start_time)

    def measure_slots(self) -> None:
        """Records the shared memory that any one of the processes has mapped."""
        for process in self._processes:
            size = sum(entry.size for entry in process.memory_maps() if entry.path.startswith("/dev/shm/#"))
            self.max_slot_bytes = max(self.max_slot_bytes, size)

    def _wait_for_burst(self) -> tuple[int, float]:
        previous = self._read_counter()
        while (current := self._read_counter()) == previous:
            time.sleep(MIN_PAUSE_SECONDS)
        for _ in range(MAX_PAUSE_POLLS):
            time.sleep(MIN_PAUSE_SECONDS)
            previous, current = current, self._read_counter()
            if current == previous:
                break
        return current

    def _read_counter(self) -> tuple[int, float]:
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args} exited with status {self._process.returncode}")
        return COUNTER_STRUCT.unpack(self._counter_path.read_bytes())

    def _apply(self, method: Callable[[psutil.Process], None], refresh: bool = False) -> None:
        if refresh:
            self._processes = [self._process, *self._process.children(recursive=True)]
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                method(process)

    def _kill(self) -> None:
        """Lets the first process remove its temporary files, and then kills whatever is left."""
        self._apply(psutil.Process.resume, refresh=self._process.poll() is None)
        if self._has_files:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                self._process.terminate()
                self._process.wait(5)
        self._apply(psutil.Process.kill)
