"""Times the changes to a running job, early and late in a run: `make bench SCRIPT=jobs/migrating`.

`ARGS=STEP` sets the late step, by default 10,000.
"""

import json
import statistics
import sys
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import DATA_DIRECTORY, time_call

SOURCE_COUNT, DOCUMENTS_PER_SHARD, PACK_LENGTH, BATCH_SIZE = 10, 2000, 2048, 8
EARLY_STEP, REPETITIONS = 100, 3

type Shape = Callable[[dict[str, fl.Dataset], dict[str, int]], fl.Dataset]
SHAPES: dict[str, Shape] = {
    "mix, window, pack": lambda inputs, weights: (
        fl.mix(inputs, weights).shuffle(window=1000).pack("tokens", PACK_LENGTH)
    ),
    "pack, mix": lambda inputs, weights: fl.mix(
        {name: ds.pack("tokens", PACK_LENGTH) for name, ds in inputs.items()}, weights
    ),
}


def write_shard(path: Path) -> None:
    random = np.random.default_rng([*path.name.encode(), *path.parent.name.encode()])
    offsets = np.r_[0, random.integers(50, 1000, DOCUMENTS_PER_SHARD).cumsum()]
    tokens = pa.ListArray.from_arrays(offsets, random.integers(0, 50_000, offsets[-1], np.int32))
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"tokens": tokens}), path, compression="none", use_dictionary=False)


def create_version(client: fl.Client, directory: Path, shape: Shape, first_weight: int) -> None:
    inputs = {str(index): fl.read_parquet(directory / str(index)).shuffle().repeat() for index in range(SOURCE_COUNT)}
    client.create("run", shape(inputs, dict.fromkeys(inputs, 10) | {"0": first_weight}).batch(BATCH_SIZE), replace=True)


def read_steps(client: fl.Client, state: Any, step_count: int, **options: Any) -> dict[str, Any]:
    with client.stream("run", state=state, **options) as stream:
        deque(islice(stream, step_count), 0)
        return stream.state_dict()


def time_operations(client: fl.Client, directory: Path, shape: Shape, state: Any) -> tuple[dict[str, float], Any]:
    """Returns the median seconds of each operation, and the state after all of them."""
    samples: dict[str, list[float]] = {}

    def time_migration(title: str, first_weight: int) -> None:
        nonlocal state

        def migrate() -> None:
            nonlocal state
            state = client.migrate_state("run", state)

        def change_run() -> None:
            create_version(client, directory, shape, first_weight)
            samples.setdefault(f"{title}: `migrate_state` alone", []).append(time_call(migrate))
            read_steps(client, state, 1)

        samples.setdefault(f"{title}: create, migrate and resume", []).append(time_call(change_run))
        state = read_steps(client, state, 20)

    for index in range(REPETITIONS):
        time_migration("New weights", first_weight := 11 + index)
        write_shard(directory / "0" / f"{state['row']}.parquet")
        time_migration("New shard", first_weight)
        for title, operation in {
            "Resume with `skip=10`": lambda state=state: read_steps(client, state, 1, skip=10),
            "`get_provenance`": lambda state=state: client.get_provenance("run", 5, state=state),
        }.items():
            samples.setdefault(title, []).append(time_call(operation))
    return {title: statistics.median(seconds) for title, seconds in samples.items()}, state


def main(late_step: int = 10_000) -> None:
    print(f"| Pipeline | Operation | Step {EARLY_STEP:,} | Step {late_step:,} |\n|---|---|--:|--:|")
    for name, shape in SHAPES.items():
        with (
            TemporaryDirectory(dir=DATA_DIRECTORY) as directory_name,
            start_server() as server,
            fl.Client(server.address) as client,
        ):
            directory = Path(directory_name).resolve()
            for index in range(SOURCE_COUNT):
                write_shard(directory / str(index) / "0.parquet")
            create_version(client, directory, shape, 10)
            early, state = time_operations(client, directory, shape, read_steps(client, None, EARLY_STEP))
            state = read_steps(client, state, late_step - state["row"] // BATCH_SIZE)
            late, state = time_operations(client, directory, shape, state)
        for title, seconds in early.items():
            print(f"| {name} | {title} | {1000 * seconds:,.0f} ms | {1000 * late[title]:,.0f} ms |", flush=True)
        print(f"| {name} | State after {4 * REPETITIONS} migrations | | {len(json.dumps(state)):,} bytes |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
