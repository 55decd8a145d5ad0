"""Times `create` and the first pass of readers whose cost is mostly there: `make bench SCRIPT=first_pass`.

Each figure is the median of interleaved runs. Every run creates its dataset again, and the server's caches start empty.
`ARGS="shuffle --scale 0.1"` selects measurements and shrinks their inputs. `shuffle` needs the frameworks extra.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
import inputs
import plain
from contestants.feedline_tcp import start_server
from harness import DATA_DIRECTORY, time_call
from workloads.language import read_documents, write_documents

RUN_COUNT = 3
BATCH_SIZE = 256

#: Returns the seconds of preparation, such as `create`, and those of one pass.
type Contestant = Callable[[], tuple[float, float]]


def time_pass(batches: Callable[[], Iterable[object]]) -> float:
    return time_call(lambda: deque(batches(), 0))


def time_feedline(client: fl.Client, ds: fl.Dataset) -> tuple[float, float]:
    create_seconds = time_call(lambda: client.create("bench", ds.batch(BATCH_SIZE)))
    pass_seconds = time_pass(lambda: client.stream("bench"))
    client.delete("bench", force=True)  # It evicts the dataset's cache entries.
    return create_seconds, pass_seconds


def compare_contestants(title: str, contestants: dict[str, Contestant]) -> None:
    runs = [[contestant() for contestant in contestants.values()] for _ in range(RUN_COUNT)]
    for name, results in zip(contestants, zip(*runs, strict=True), strict=True):
        preparation_seconds, pass_seconds = map(statistics.median, zip(*results, strict=True))
        print(f"| {title} | {name} | {preparation_seconds:.2f} | {pass_seconds:.2f} |", flush=True)


def encode_lines(shape: str) -> bytes:
    """Returns some megabytes of JSON Lines: documents of about 2 KB, or records of about 100 bytes."""
    if shape == "documents":
        write_documents()
        rows = ({"id": index, "text": text} for index, text in enumerate(read_documents("text")))
    else:
        words = inputs.generate_words(rng := np.random.default_rng(0), 50_000, 20, 80).to_pylist()
        rows = ({"id": index, "score": round(rng.random(), 6), "text": text} for index, text in enumerate(words))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_lines(directory: Path, shape: str, total_bytes: float, codec: str | None = None) -> str:
    """Writes four files that repeat the same lines, and returns a title with their uncompressed size."""
    lines = encode_lines(shape)
    repeat_count = max(round(total_bytes / 4 / len(lines)), 1)
    contents = pa.compress(lines, codec, asbytes=True) if codec else lines
    for index in range(4):
        path = directory / f"{index}.jsonl{'.zst' if codec else ''}"
        path.write_bytes(contents * repeat_count)
    return f"{4 * repeat_count * len(lines) / 1e6:,.0f} MB of JSON Lines {shape}{f', {codec}' if codec else ''}"


def time_hugging_face(directory: Path, process_count: int | None) -> tuple[float, float]:
    """A global shuffle needs the files converted to Arrow. Its Arrow format is the fastest way to get batches."""
    import datasets

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as cache_directory:
        paths, start_time = sorted(map(str, directory.iterdir())), time.perf_counter()
        rows = datasets.Dataset.from_json(paths, cache_dir=cache_directory, num_proc=process_count)
        seconds = time.perf_counter() - start_time
        return seconds, time_pass(lambda: rows.shuffle(0, keep_in_memory=True).with_format("arrow").iter(BATCH_SIZE))


def measure_shuffle(client: fl.Client, directory: Path, scale: float) -> None:
    for shape, total_bytes in (("documents", 256e6), ("records", 40e6)):
        compare_contestants(
            write_lines(directory, shape, scale * total_bytes),
            {
                "Feedline, shuffled": lambda: time_feedline(client, fl.read_jsonl(directory).shuffle()),
                "Feedline, in order": lambda: time_feedline(client, fl.read_jsonl(directory)),
                "Hugging Face datasets, shuffled": lambda: time_hugging_face(directory, None),
                "the same with `num_proc`": lambda: time_hugging_face(directory, os.process_cpu_count()),
            },
        )


def measure_zstd(client: fl.Client, directory: Path, scale: float) -> None:
    for shape, total_bytes in (("documents", 1e9), ("records", 250e6)):
        compare_contestants(
            write_lines(directory, shape, scale * total_bytes, "zstd"),
            {"Feedline": lambda: time_feedline(client, fl.read_jsonl(directory))},
        )


def measure_small_parquet(client: fl.Client, directory: Path, scale: float) -> None:
    rng = np.random.default_rng(0)
    shapes = {
        "20 strings": (10_000, lambda: {"text": inputs.generate_words(rng, 20, 50, 150)}),
        "200 rows of 8 numbers": (2_000, lambda: {f"c{index}": rng.random(200) for index in range(8)}),
    }
    for shape, (file_count, generate_columns) in shapes.items():
        (subdirectory := directory / shape).mkdir()
        paths = [str(subdirectory / f"{index:05}.parquet") for index in range(int(scale * file_count))]
        for path in paths:
            pq.write_table(pa.table(generate_columns()), path)
        compare_contestants(
            f"{len(paths):,} Parquet files of {shape}",
            {
                "Feedline": lambda path=subdirectory: time_feedline(client, fl.read_parquet(path)),
                "plain loop": lambda paths=paths: (0, time_pass(lambda: plain.read_tables(paths, BATCH_SIZE))),
            },
        )


MEASUREMENTS = {"shuffle": measure_shuffle, "zstd": measure_zstd, "parquet": measure_small_parquet}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*MEASUREMENTS])
    parser.add_argument("--scale", type=float, default=1.0)
    arguments = parser.parse_args()
    print("| Input | Reader | Seconds to prepare | Seconds for the first pass |\n|---|---|--:|--:|")
    with start_server() as server, fl.Client(server.address) as client:
        for name in arguments.names or MEASUREMENTS:
            with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as directory:
                MEASUREMENTS[name](client, Path(directory), arguments.scale)


if __name__ == "__main__":
    main()
