"""Times Feedline against ceilings and peers, in turns: `make bench SCRIPT=interleaved ARGS="[SUITE...]"`.

All contestants of a workload stay open. They run one at a time, in time slices. Each rate is the median over the
rounds, and so is each ratio.
"""

import argparse
import contextlib
import itertools
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import socket_ceiling
from contestants import CONTESTANTS, Contestant, import_contestant
from harness import DATA_DIRECTORY, Workload
from libraries import fl
from run import PEERS_PYTHON
from time_slices import ContestantProcess, count_batches
from workloads import ceiling_work

EPOCH_BATCHES = 150
#: For how long a "busy" trainer runs Python after each batch.
BUSY_SECONDS = 0.02
DENSE_PATHS = {"dense": DATA_DIRECTORY / "dense.npy", "dense_256": DATA_DIRECTORY / "dense_256.npy"}
SOCKET_CEILINGS = [f"ceiling: {method} x{count}" for method in socket_ceiling.METHODS for count in (1, 2)]
COPY_CEILINGS = ["ceiling: np.take", "ceiling: kernel"]
TF_SERVICES = ["tf_service//plain", "tf_service//untuned"]
TF_LOADERS = ["tf_local/gather/plain", "tf_local/slices/prefetch"]
IMAGE_PEERS = ["spdl/Pillow/", "spdl/torchvision/", "torch_loader//worker a core", "litdata//"]
IMAGE_CEILING = "plain_loop/ceiling: decode and resize/"
MEDIA_CONTESTANTS = ["shared", "torch_loader//worker a core", "spdl//", "plain_loop/ceiling: decoder/"]
#: The workloads and the contestants of each suite. A peer is named as CONTESTANT/SETTING/VARIANT.
SUITES = {
    "tcp": (list(DENSE_PATHS), ["bulk", "grpc", *SOCKET_CEILINGS, "ray_data//"]),
    "links": (list(DENSE_PATHS), ["bulk tls", "grpc tls", "bulk far", "grpc far"]),
    "busy": (["dense"], ["bulk busy", "grpc busy", "bulk tls busy", "grpc tls busy"]),
    "batches": (["batch_65536", "batch_65536_long"], ["bulk", "grpc", *TF_SERVICES]),
    "strings": (["long_strings", "longer_strings"], ["bulk", "grpc", *TF_SERVICES]),
    "epochs": (list(DENSE_PATHS), ["epochs", "shared", *COPY_CEILINGS, *TF_LOADERS]),
    "augment": (["augment", "augment_large"], ["shared", *IMAGE_PEERS, IMAGE_CEILING]),
    "aliased": (["augment", "augment_large"], ["shared aliased", "spdl/OpenCV/", IMAGE_CEILING]),
    "audio": (["audio_flac", "audio_mp3"], MEDIA_CONTESTANTS),
    "video": (["video_small", "video_large"], MEDIA_CONTESTANTS),
    "masks": (["masks_small", "masks_large"], MEDIA_CONTESTANTS),
    "lookups": (["items_10k", "items_1m"], ["shared", "shared join", "shared weights", "shared balanced"]),
}


def read_feedline(workload: Workload, words: list[str]) -> Iterator[Any]:
    """Yields batches from a server at 127.0.0.1. `words` are those of the contestant's name."""
    from contestants.feedline_far import start_server_relay
    from contestants.feedline_tcp import start_server
    from support.certificates import CertificateAuthority

    builders, options = workload.builders["feedline"], {"bulk": "bulk" in words}
    ds = builders.get(words[-1], builders[""])()
    if "epochs" in words:
        rows = fl.read_npy(DENSE_PATHS[workload.name]).shuffle().repeat()
        ds = rows.take(EPOCH_BATCHES * workload.batch_size).batch(workload.batch_size)
    flags = ["--shm-dir=/dev/shm"] if words[0] in ("shared", "epochs") else []
    with contextlib.ExitStack() as stack:
        if "tls" in words:
            authority = CertificateAuthority(Path(stack.enter_context(tempfile.TemporaryDirectory())), "benchmark")
            cert, key = authority.issue("server")
            flags += [f"--tls-cert={cert}", f"--tls-key={key}"]
            options["tls_ca"] = authority.file
        server = stack.enter_context(start_server(*flags))
        address = stack.enter_context(start_server_relay(server)) if "far" in words else server.address
        client = stack.enter_context(fl.Client(address, keepalive=30, **options))
        client.create("bench", ds)
        for epoch in itertools.count():
            with client.stream("bench", consumer="bench", epoch=epoch) as stream:
                if not epoch:
                    info = client.activity().streams[0]
                    assert info.transport == ("shared_memory" if "--shm-dir=/dev/shm" in flags else words[0])
                for batch in stream:
                    yield batch
                    if "busy" in words:
                        hold_gil(BUSY_SECONDS)


def hold_gil(seconds: float) -> None:
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        pass


def run_contestant(workload: Workload, name: str, counter_path: str) -> None:
    """Counts batches in the file at `counter_path`, until the process is killed."""
    if name in SOCKET_CEILINGS:
        _, method, count = name.split()
        path = DENSE_PATHS[workload.name]
        batches = socket_ceiling.receive_batches(path, workload.batch_size, method, int(count[1:]))
    elif name in COPY_CEILINGS:
        batches = ceiling_work.copy_batches(workload.name, DENSE_PATHS[workload.name], 64 << 20, "np.take" in name)
    elif get_peer(name):
        contestant, setting, variant = name.split("/")
        # Before the contestant's module imports it.
        harness.time_batches = lambda workload, batches: count_batches(batches, counter_path)
        build = workload.builders[CONTESTANTS[contestant].framework][setting]
        return import_contestant(contestant).measure_throughput(workload, build, variant)
    else:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        batches = read_feedline(workload, name.split())
    with contextlib.closing(batches):
        count_batches(batches, counter_path)


def get_peer(name: str) -> Contestant | None:
    return CONTESTANTS.get(name.partition("/")[0])


def start_contestant(workload: Workload, name: str, stack: contextlib.ExitStack) -> ContestantProcess:
    peer = get_peer(name)
    python = PEERS_PYTHON if peer and peer.in_peers_environment else sys.executable
    has_files = not (peer or name.startswith("ceiling"))
    return ContestantProcess([python, __file__, "--one", workload.name, name], stack, has_files)


def compare_contestants(workload: Workload, names: list[str], round_count: int, seconds: float) -> None:
    workload.prepare()
    with contextlib.ExitStack() as stack:
        starting = [*(contestants := {name: start_contestant(workload, name, stack) for name in names}).values()]
        while starting := [contestant for contestant in starting if not contestant.suspend_if_started()]:
            time.sleep(0.05)
        for name, contestant in contestants.items():
            contestant.run_time_slice(0.2 if "ceiling" in name else harness.WARM_UP_SECONDS)
        rates: dict[str, list[float]] = {name: [] for name in names}
        for _, (name, contestant) in itertools.product(range(round_count), contestants.items()):
            rates[name].append(contestant.run_time_slice(seconds) * workload.batch_size)
            if name.split()[0] in ("shared", "epochs"):
                contestant.measure_slots()
    for name, contestant in contestants.items():
        rate, slot_mebibytes = statistics.median(rates[name]), contestant.max_slot_bytes >> 20 or ""
        ratio = statistics.median(first / own for first, own in zip(rates[names[0]], rates[name], strict=True))
        print(f"| {workload.name} | {name} | {rate:,.0f} | {ratio:.2f}x | {slot_mebibytes} |", flush=True)


def main() -> None:
    workloads = harness.load_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, help="default: all")
    parser.add_argument("--workload", action="append", help="time only this workload")
    parser.add_argument("--only", action="append", help="time this contestant instead of the suite's")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a time slice")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return run_contestant(workloads[options.one[0]], *options.one[1:])
    DATA_DIRECTORY.mkdir(exist_ok=True)
    print("| Workload | Contestant | Rows/s | First ÷ contestant | Slots, MiB |\n|---|---|--:|--:|--:|")
    for workload_names, names in map(SUITES.get, options.suites or SUITES):
        for workload_name in options.workload or workload_names:
            compare_contestants(workloads[workload_name], options.only or names, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
