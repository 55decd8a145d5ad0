"""Real processes: the server, and external programs."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import feedline as fl
from feedline._transport import calls

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
#: `make test-long` runs the fault and soak tests at their full length.
IS_LONG_RUN = bool(os.environ.get("LONG_TESTS"))
FEEDLINE_COMMAND = [sys.executable, "-m", "feedline_server"]


def require(description, found):
    """A missing external program skips the test, except in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{description} is not installed")
    return found


def require_program(name):
    return require(name, shutil.which(name))


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)


def list_streams(client):
    return client.call(calls.build_call("ListStreams", lambda reply: list(reply.streams)))


def require_shared_path(path):
    """Other projects' data, which is kept beside the checkout if at all."""
    if not (SHARED / path).exists():
        pytest.skip(f"../shared/{path} is not there")
    return SHARED / path


class Server:
    """`feedline serve` with `directory` as its data root. It keeps its address and store across restarts."""

    def __init__(self, directory, *flags, listen="127.0.0.1:0", env=None):
        self.directory, self.flags, self.address, self.env = Path(directory), flags, listen, env or {}
        self.store = self.directory / ".store"
        self.log = self.directory / ".log"
        self.start()

    def start(self, **popen):
        location_flags = [f"--listen={self.address}", f"--store={self.store}", f"--data-root={self.directory}"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*FEEDLINE_COMMAND, "serve", *location_flags, f"--parent={os.getpid()}", *map(str, self.flags)],
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**os.environ, **self.env},
                **popen,
            )
        line = self.process.stdout.readline()
        assert line.startswith("Serving on "), self.log.read_text()
        self.address, self.ready_line = line.split()[2], line
        self.worker_count = len(self.get_workers())

    def stop(self, signal_number=signal.SIGKILL):
        self.process.send_signal(signal_number)
        self.process.stdout.close()
        return self.process.wait(30)

    def restart(self):
        self.stop()
        self.start()

    def client(self, **options):
        return fl.Client(self.address, **{"reconnect_timeout": 60, **options})

    def run_cli(self, *arguments, **options):
        environment = {**os.environ, "FEEDLINE_SERVER": self.address}
        return subprocess.run(
            [*FEEDLINE_COMMAND, *map(str, arguments)],
            capture_output=True,
            text=True,
            env=environment,
            timeout=60,
            **options,
        )

    @property
    def process_info(self):
        return psutil.Process(self.process.pid)

    def get_workers(self):
        """Returns the running worker processes by their number. It is empty if the server is a single process."""
        workers = {}
        for child in self.process_info.children():
            with suppress(psutil.Error, IndexError):  # It is exiting.
                if (name := child.cmdline()[-1]).startswith("worker-"):
                    workers[int(name.removeprefix("worker-"))] = child
        return workers

    def list_processes(self):
        return [self.process_info, *self.get_workers().values()]
