"""The maximum throughput of plain loopback TCP from Python, for shuffled rows of an array that is in memory.

A server process writes rows without framing or state, and the client receives whole batches into reused buffers.
"""

import itertools
import os
import queue
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from latency_relay import start_thread

METHODS = ("sendmsg", "sendfile")


def receive_batches(path: Path, batch_size: int, method: str, connection_count: int) -> Iterator[None]:
    """Starts the server, and yields once for each batch that arrives on any connection."""
    batch_bytes, arrivals = batch_size * np.load(path, mmap_mode="r")[0].nbytes, queue.SimpleQueue()

    def receive_forever(connection: socket.socket) -> None:
        for view in itertools.cycle([np.ones(batch_bytes, np.uint8).data for _ in range(3)]):
            while view:
                view = view[connection.recv_into(view, len(view), socket.MSG_WAITALL) :]
            arrivals.put(None)

    command = [sys.executable, __file__, str(path), str(batch_size), method]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address = "127.0.0.1", int(server.stdout.readline())
        for _ in range(connection_count):
            start_thread(receive_forever, socket.create_connection(address))
        while True:
            yield arrivals.get()


def serve_batches(path: str, batch_size: int, method: str) -> None:
    array = np.load(path)
    rows = array.reshape(len(array), -1).view(np.uint8)
    row_bytes = rows.shape[1]

    def send_forever(connection: socket.socket) -> None:
        generator = np.random.default_rng()
        while True:
            indices = generator.integers(0, len(rows), batch_size).tolist()
            if method == "sendmsg":
                connection.sendmsg([rows[index] for index in indices])
                continue
            for index in indices:
                offset, end = index * row_bytes, (index + 1) * row_bytes
                while offset < end:
                    offset += os.sendfile(connection.fileno(), file.fileno(), offset, end - offset)

    def accept_forever() -> None:
        while True:
            start_thread(send_forever, listener.accept()[0])

    with tempfile.TemporaryFile(dir="/dev/shm") as file, socket.create_server(("127.0.0.1", 0)) as listener:
        if method == "sendfile":
            rows.tofile(file)
            file.flush()
        start_thread(accept_forever)
        print(listener.getsockname()[1], flush=True)
        sys.stdin.read()  # Blocks until the client closes the pipe.


if __name__ == "__main__":
    serve_batches(sys.argv[1], int(sys.argv[2]), sys.argv[3])
