"""A loopback TCP relay, in a separate process, that delays every byte to simulate network latency."""

import contextlib
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator

ROUND_TRIP_SECONDS = 0.02
#: The chunks of up to 1 MiB that one direction of a connection holds. More would hide the receiver's backpressure.
MAX_QUEUED_CHUNKS = 128


@contextlib.contextmanager
def start_relay(address: str, same_ports: Collection[int] = ()) -> Iterator[str]:
    """Yields an address that forwards to the loopback `address` with ROUND_TRIP_SECONDS of added latency.

    With `same_ports`, which include that of `address`, each is forwarded from the same port of 127.0.0.2.
    """
    command = [sys.executable, __file__, address.rpartition(":")[2], *map(str, same_ports)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as relay:
        yield relay.stdout.readline().strip()


def start_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def receive_chunks(source: socket.socket, chunks: queue.SimpleQueue, free_buffers: queue.SimpleQueue) -> None:
    size = 1
    while size:
        while chunks.qsize() >= MAX_QUEUED_CHUNKS:
            time.sleep(0.001)
        buffer, size = memoryview(bytearray(1 << 20)) if free_buffers.empty() else free_buffers.get(), 0
        with contextlib.suppress(OSError):
            size = source.recv_into(buffer)
        chunks.put((time.monotonic() + ROUND_TRIP_SECONDS / 2, buffer, size))


def send_chunks(sink: socket.socket, chunks: queue.SimpleQueue, free_buffers: queue.SimpleQueue) -> None:
    with contextlib.suppress(OSError):
        for send_time, buffer, size in iter(chunks.get, None):
            if (delay := send_time - time.monotonic()) > 0:
                time.sleep(delay)
            if not size:
                return sink.shutdown(socket.SHUT_WR)
            sink.sendall(buffer[:size])
            free_buffers.put(buffer)


def accept_connections(listener: socket.socket, server_port: int) -> None:
    while True:
        client, _ = listener.accept()
        with contextlib.suppress(ConnectionRefusedError):
            server = socket.create_connection(("127.0.0.1", server_port))
            for source, sink in ((client, server), (server, client)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                queues = queue.SimpleQueue(), queue.SimpleQueue()
                start_thread(receive_chunks, source, *queues)
                start_thread(send_chunks, sink, *queues)


if __name__ == "__main__":
    main_port, *same_ports = map(int, sys.argv[1:])
    listeners = {port: socket.create_server(("127.0.0.2", port)) for port in same_ports}
    listeners = listeners or {main_port: socket.create_server(("127.0.0.1", 0))}
    for port, listener in listeners.items():
        start_thread(accept_connections, listener, port)
    print(*listeners[main_port].getsockname(), sep=":", flush=True)
    sys.stdin.read()  # Blocks until the parent process closes the pipe.
