"""Times this checkout against other commits: `make bench SCRIPT=compare_commits ARGS=COMMIT[,COMMIT...]`.

Each checkout runs this checkout's workload with its own server and client. All of them stay open, and SIGSTOP and
SIGCONT let one run at a time in short time slices, so that changes in the machine's speed affect them equally.
"""

import argparse
import inspect
import json
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import feedline as fl
from contestants import CONTESTANTS
from contestants.feedline_far import start_server_relay
from contestants.feedline_tcp import start_server
from harness import BENCHMARK_DIRECTORY, DATA_DIRECTORY, Workload, load_workloads

TIME_SLICE_SECONDS = 0.25
#: Commits before version 0.2 have no `force`.
DELETE_OPTIONS = {"force": True} if "force" in inspect.signature(fl.Client.delete).parameters else {}


def export_commit(commit: str) -> Path:
    """Extracts the commit's packages. The directory is kept, so that the commit's kernels are compiled once."""
    commit_hash = subprocess.check_output(["git", "rev-parse", commit], cwd=BENCHMARK_DIRECTORY, text=True).strip()
    directory = DATA_DIRECTORY / "commits" / commit_hash
    if not directory.exists():
        directory.mkdir(parents=True)
        archive = subprocess.check_output(
            ["git", "archive", commit_hash, "client", "server"], cwd=BENCHMARK_DIRECTORY.parent
        )
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory


def get_environment(checkout: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": f"{checkout}/client:{checkout}/server", "GRPC_VERBOSITY": "NONE"}


def run_in_checkout(checkout: Path, *arguments: str) -> dict[str, float]:
    command = [sys.executable, *arguments]
    output = subprocess.check_output(command, cwd=BENCHMARK_DIRECTORY, env=get_environment(checkout), text=True)
    return json.loads(output.splitlines()[-1])


def map_counter(directory: Path) -> memoryview:
    """Returns the batch count that a reader process shares with its parent, as an array of one integer."""
    with (directory / "batch_count").open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("q")


def read_batches(workload: Workload, contestant: str, setting: str, directory: Path) -> None:
    """Reads until it is interrupted. A finite dataset is deleted and created again after each pass."""
    counter, dataset = map_counter(directory), workload.builders[CONTESTANTS[contestant].framework][setting]()
    listen = f"unix:{directory}/socket" if contestant == "feedline_shm" else "127.0.0.1:0"
    with ExitStack() as stack:
        server = stack.enter_context(start_server(listen=listen))
        address = stack.enter_context(start_server_relay(server)) if contestant == "feedline_far" else server.address
        client = stack.enter_context(fl.Client(address))
        while True:
            client.create("bench", dataset)
            for _ in client.stream("bench", consumer="bench"):
                counter[0] += 1
            client.delete("bench", **DELETE_OPTIONS)


class Reader:
    """A process group that runs `read_batches` in one checkout."""

    def __init__(self, process: subprocess.Popen[bytes], counter: memoryview) -> None:
        self._process, self._counter = process, counter

    def wait_for_first_batch(self) -> None:
        while not self._counter[0]:
            self._require_running()
            time.sleep(0.02)
        os.killpg(self._process.pid, signal.SIGSTOP)

    def run_time_slice(self) -> float:
        """Returns the batches per second."""
        start_count, start_time = self._counter[0], time.perf_counter()
        os.killpg(self._process.pid, signal.SIGCONT)
        time.sleep(TIME_SLICE_SECONDS)
        os.killpg(self._process.pid, signal.SIGSTOP)
        self._require_running()
        return (self._counter[0] - start_count) / (time.perf_counter() - start_time)

    def _require_running(self) -> None:
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args} exited with status {self._process.returncode}")


@contextmanager
def start_reader(checkout: Path, *arguments: str) -> Iterator[Reader]:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "batch_count").write_bytes(bytes(8))
        command = [sys.executable, __file__, "--read", *arguments, directory]
        with subprocess.Popen(command, env=get_environment(checkout), process_group=0) as process:
            try:
                yield Reader(process, map_counter(Path(directory)))
            finally:
                process.terminate()
                os.killpg(process.pid, signal.SIGCONT)


def measure_rates(checkouts: list[Path], arguments: list[str], warm_up_seconds: float, seconds: float) -> list[float]:
    """Returns each checkout's batches per second. Both durations are per checkout."""
    with ExitStack() as stack:
        readers = []
        for checkout in checkouts:
            readers.append(stack.enter_context(start_reader(checkout, *arguments)))
            readers[-1].wait_for_first_batch()
        round_count = round(seconds / TIME_SLICE_SECONDS)
        rounds = [
            [reader.run_time_slice() for reader in readers]
            for _ in range(round(warm_up_seconds / TIME_SLICE_SECONDS) + round_count)
        ]
    return [sum(rates) / round_count for rates in zip(*rounds[-round_count:], strict=True)]


def main() -> None:
    workloads = load_workloads()
    if sys.argv[1:2] == ["--read"]:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        name, contestant, setting, directory = sys.argv[2:]
        read_batches(workloads[name], contestant, setting, Path(directory))
    transports = [name for name, contestant in CONTESTANTS.items() if not contestant.is_peer]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", type=lambda text: text.split(","))
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(workloads)}")
    parser.add_argument("--only", action="append", choices=transports, help="time only this transport")
    parser.add_argument("--warm-up-seconds", type=float, default=4)
    parser.add_argument("--seconds", type=float, default=6)
    options = parser.parse_args()
    checkouts = [BENCHMARK_DIRECTORY.parent, *map(export_commit, options.commits)]
    print("| Workload | Contestant | Batches/s |", *(f"÷ {commit} |" for commit in options.commits))
    print("|---|---|--:|" + "--:|" * len(options.commits))
    for name in options.workloads or workloads:
        workloads[name].prepare()
        for contestant in options.only or transports:
            for setting in workloads[name].builders.get(CONTESTANTS[contestant].framework, ()):
                arguments = [name, contestant, setting]
                rate, *baseline_rates = measure_rates(checkouts, arguments, options.warm_up_seconds, options.seconds)
                ratios = (f"{rate / baseline_rate:.3f} |" for baseline_rate in baseline_rates)
                print(f"| {name} | {contestant} | {rate:,.0f} |", *ratios, flush=True)


if __name__ == "__main__":
    main()
