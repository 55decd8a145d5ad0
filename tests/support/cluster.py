"""A real Ray cluster on loopback: one node with two workers."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import psutil

from support.servers import require, wait_until

RAY = [sys.executable, "-m", "ray.scripts.scripts"]


def require_no_network():
    """Ray asks cloud metadata addresses at start-up whatever its settings, so it must have no way out."""
    is_isolated = [name for _, name in socket.if_nameindex()] == ["lo"]
    require("a network namespace with only loopback, which Ray's tests need,", is_isolated)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_process_tree(process):
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


class RayCluster:
    def __init__(self):
        require_no_network()
        require("ray", find_spec("ray"))
        self.directory = Path(tempfile.mkdtemp(prefix="ray"))  # Short, because sockets go under it.
        self._port, self._client_port = find_free_port(), find_free_port()
        self.address = f"ray://127.0.0.1:{self._client_port}"
        self.env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        self.process = None

    def start(self):
        command = [
            *RAY,
            *("start", "--head", "--block", "--num-cpus=2", "--include-dashboard=false", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", f"--port={self._port}", f"--ray-client-server-port={self._client_port}"),
            *("--object-store-memory=100000000", f"--temp-dir={self.directory}"),
        ]
        environment = os.environ | self.env | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        wait_until(lambda: self.process.poll() is not None or is_port_open(self._client_port), 120)
        assert self.process.poll() is None, (self.directory / "log").read_text()

    def stop(self):
        if self.process:
            kill_process_tree(self.process)
        shutil.rmtree(self.directory, ignore_errors=True)
