"""Reads each format at two sizes, a factor of ten apart, and prints the time and the server's peak memory.

The cache of decoded rows is small, because it grows with the data until it reaches its limit.
"""

import re
import sys
import tempfile
import time
from pathlib import Path

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import DATA_DIRECTORY
from workloads import files

SOURCES = {
    "tfrecord": (files.click_workload, lambda path: fl.read_tfrecord(path).parse_example()),
    "parquet": (files.table_workload, fl.read_parquet),
    "csv": (files.csv_workload, fl.read_csv),
    "jsonl": (files.jsonl_workload, fl.read_jsonl),
    "tar": (files.tar_workload, fl.read_webdataset),
}


def write_scaled_copy(suffix: str, scale: int, directory: Path) -> None:
    """Writes one longer file if the format can be concatenated, and otherwise more files."""
    shard = Path(files.get_shard_paths(suffix)[0])
    data = shard.read_bytes()
    if suffix in ("parquet", "tar"):
        for index in range(scale):
            (directory / f"{index}.{suffix}").hardlink_to(shard)
    else:
        data_lines = data.partition(b"\n")[2] if suffix == "csv" else data
        (directory / shard.name).write_bytes(data + data_lines * (scale - 1))


def measure_format(suffix: str, scale: int) -> str:
    with (
        tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory,
        start_server("--memory-cache-bytes=32MiB") as server,
    ):
        write_scaled_copy(suffix, scale, Path(directory))
        with fl.Client(server.address) as client:
            client.create("warm", SOURCES[suffix][1](files.get_shard_paths(suffix)[0]))
            start = time.perf_counter()
            client.create("ds", SOURCES[suffix][1](directory).batch(256))
            row_count = sum(len(next(iter(batch.values()))) for batch in client.stream("ds"))
            seconds = time.perf_counter() - start
        peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
    return f"| {suffix} | {row_count:,} | {seconds:.2f} | {int(peak_kib) >> 10} |"


if __name__ == "__main__":
    DATA_DIRECTORY.mkdir(exist_ok=True)
    print("| format | rows | seconds to create and read | server's peak memory, MiB |\n|---|--:|--:|--:|")
    for suffix in sys.argv[1:] or SOURCES:
        SOURCES[suffix][0].prepare()
        for scale in (1, 10):
            print(measure_format(suffix, scale), flush=True)
