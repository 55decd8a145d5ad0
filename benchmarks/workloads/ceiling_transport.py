"""The maximum throughput of gRPC for Python over TCP.

A server sends raw bytes without framing, state or validation, and a client copies each message into a batch.
"""

import asyncio
import itertools
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import inputs
from harness import DATA_DIRECTORY, WORKLOADS
from workloads.ceiling_work import decode_jpegs, gather_random_rows

BATCH_BYTES = {"dense": 32 * 224 * 224 * 3 * 4, "jpeg": 32 * 224 * 224 * 3, "batch_65536": 65_536 * 64}


def generate_batches(name: str) -> Iterator[np.ndarray]:
    """Rows as large as those of `dense` need no gathering before they are sent, so they are sent in order."""
    if name == "dense":
        data = np.load(DATA_DIRECTORY / "dense.npy").ravel().view(np.uint8)
        return itertools.cycle(data[: len(data) - len(data) % BATCH_BYTES[name]].reshape(-1, BATCH_BYTES[name]))
    return (
        decode_jpegs()
        if name == "jpeg"
        else gather_random_rows(inputs.prepare_paths("vectors", "npy")[0], BATCH_BYTES[name])
    )


async def serve_batches(name: str, messages_per_batch: int) -> None:
    import grpc

    from feedline_server.runtime.process import tune_allocator

    tune_allocator()
    batches = generate_batches(name)

    async def send_batches(request: bytes, context: grpc.aio.ServicerContext) -> None:
        for _ in range(100_000):
            batch = next(batches) if name == "dense" else await asyncio.to_thread(next, batches)
            for message in batch.reshape(messages_per_batch, -1):
                await context.write(message.tobytes())

    server = grpc.aio.server()
    methods = {"Read": grpc.unary_stream_rpc_method_handler(send_batches)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)  # Blocks until the client closes the pipe.
    await server.stop(0)


def receive_batches(name: str, messages_per_batch: int) -> Iterator[np.ndarray]:
    """Starts the server and yields its batches. Uses the channel options and the buffer pool of Feedline's client."""
    import grpc

    from feedline._transport.connection import Connection
    from feedline._wire.buffers import BufferPool

    message_bytes, pool = BATCH_BYTES[name] // messages_per_batch, BufferPool()
    command = [sys.executable, "-m", "workloads.ceiling_transport", name, str(messages_per_batch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        address = f"127.0.0.1:{server.stdout.readline().strip()}"
        with grpc.insecure_channel(address, Connection().build_channel_options()) as channel:
            messages = channel.unary_stream("/Bare/Read")(b"")
            while True:
                batch = pool.allocate(message_bytes * messages_per_batch)
                for destination in batch.reshape(messages_per_batch, message_bytes):
                    destination[:] = np.frombuffer(next(messages), np.uint8)
                yield batch


for name, work_description, message_counts in (
    ("dense", "", (32, 16, 8)),
    ("jpeg", "OpenCV and ", (4, 2)),
    ("batch_65536", "one copy and ", (4, 2)),
):
    for messages_per_batch in message_counts:
        setting = f"ceiling: {work_description}bare gRPC, {BATCH_BYTES[name] // messages_per_batch >> 10} KiB messages"
        WORKLOADS[name].register("plain", setting)(
            lambda name=name, messages_per_batch=messages_per_batch: receive_batches(name, messages_per_batch)
        )

if __name__ == "__main__":
    asyncio.run(serve_batches(sys.argv[1], int(sys.argv[2])))
