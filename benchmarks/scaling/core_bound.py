"""Projects how many cores one server process can use: `make bench SCRIPT=scaling/core_bound`. It needs py-spy.

The bound is the server's busy cores, divided by the fraction of the time in which one of its threads holds the GIL.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import load_workloads
from jobs.caching import END_TOKEN, prepare_files
from workloads.language import PACK_LENGTH, write_documents

SAMPLES_PER_SECOND, WARM_UP_SECONDS = 250, 2
WORKLOADS = ["text", "text_code", "table", "click", "augment", "augment_large"]


def build_dataset(name: str) -> fl.Dataset:
    if name in ("text", "text_code"):
        write_documents()
        texts = fl.read_jsonl(prepare_files("prose" if name == "text" else "code", 96)).repeat()
        return texts.tokenize("gpt2.json", end_token=END_TOKEN).pack("tokens", PACK_LENGTH).batch(8)
    workload = load_workloads()[name]
    workload.prepare()
    return workload.builders["feedline"][""]()


def sample_server(stream: fl.Stream, pid: int, seconds: int, profile_path: Path) -> tuple[float, float]:
    """Reads `stream` while py-spy samples the server. Returns the busy cores and the GIL's fraction of the time."""
    command = ["py-spy", "record", "--gil", "--nonblocking", "--format=raw", f"--output={profile_path}"]
    command += [f"--pid={pid}", f"--rate={SAMPLES_PER_SECOND}", f"--duration={seconds}"]
    server = psutil.Process(pid)
    start_time, start_cpu_seconds = time.perf_counter(), sum(server.cpu_times()[:2])
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as sampler:
        while sampler.poll() is None:
            next(stream)
        error_count = int(sampler.stdout.read().split("Errors:")[1].split()[0])
    busy_cores = (sum(server.cpu_times()[:2]) - start_cpu_seconds) / (time.perf_counter() - start_time)
    # A stack that changes while it is read is an error, and only the thread with the GIL can change its stack.
    sample_count = error_count + sum(int(line.rpartition(" ")[2]) for line in profile_path.read_text().splitlines())
    return busy_cores, sample_count / (SAMPLES_PER_SECOND * seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {', '.join(WORKLOADS)}")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=3, help="the length of a run")
    parser.add_argument("--profiles", type=Path, help="a directory in which to keep the stacks that held the GIL")
    options = parser.parse_args()
    print("| Workload | Busy cores | GIL held | Bound, cores |\n|---|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(listen=f"unix:{directory}/socket") as server,
        fl.Client(server.address) as client,
    ):
        for name in options.workloads or WORKLOADS:
            client.create(name, build_dataset(name))
            profile_path = (options.profiles or Path(directory)) / f"{name}.txt"
            with client.stream(name) as stream:
                next(stream)
                deadline = time.perf_counter() + WARM_UP_SECONDS
                while time.perf_counter() < deadline:
                    next(stream)
                runs = [sample_server(stream, server.pid, options.seconds, profile_path) for _ in range(options.runs)]
            busy_cores, gil_fraction = map(statistics.median, zip(*runs, strict=True))
            print(f"| {name} | {busy_cores:.2f} | {gil_fraction:.1%} | {busy_cores / gil_fraction:.0f} |", flush=True)


if __name__ == "__main__":
    main()
