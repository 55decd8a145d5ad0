"""A run that anneals its mixture, gains a shard, skips ten steps and traces one. It needs only the client.

Start `feedline serve --data-root DIRECTORY`, and then run this script with the same directory. You can kill either
process at any time: when both run again, the run continues from its last checkpoint, and ends with the same result.
"""

import argparse
import json
import time
import zlib
from itertools import islice
from pathlib import Path
from random import Random

import feedline as fl

CHECKPOINT_INTERVAL, STEP_COUNT = 10, 60
ANNEAL_STEP, NEW_SHARD_STEP, SKIP_STEP, TRACE_STEP = 10, 20, 30, 44
SKIPPED_STEP_COUNT = 10


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (temporary_path := path.with_name(f".{path.name}")).write_text(text)
    temporary_path.replace(path)


def write_shard(directory: Path, name: str, document_count: int) -> None:
    """Stands for the job that delivers data. It never rewrites a file."""
    if not (path := directory / name).exists():
        random = Random(name)
        documents = ([random.randrange(50_000) for _ in range(random.randint(4, 40))] for _ in range(document_count))
        write_atomically(path, "".join(json.dumps({"tokens": tokens}) + "\n" for tokens in documents))


def build_pipeline(directory: Path, step: int) -> fl.Dataset:
    inputs = {name: fl.read_jsonl(directory / name).shuffle().repeat() for name in ("web", "math")}
    weights = {"web": 0.9, "math": 0.1} if step < ANNEAL_STEP else {"web": 0.4, "math": 0.6}
    return fl.mix(inputs, weights).shuffle(window=32).pack("tokens", 64).batch(4)


def train_interval(client: fl.Client, directory: Path, checkpoint: dict, step_seconds: float) -> dict:
    """Trains from one checkpoint, and returns the next. What it does depends only on the checkpoint."""
    step, state, checksum, name = checkpoint["step"], checkpoint["data"], checkpoint["checksum"], directory.name
    if step == NEW_SHARD_STEP:
        write_shard(directory, "math/day-2.jsonl", 200)
    client.create(name, build_pipeline(directory, step), replace=True)
    state = state and client.migrate_state(name, state)  # It returns a state of the newest version as it is.
    if step <= TRACE_STEP < step + CHECKPOINT_INTERVAL:
        origins = client.get_provenance(name, TRACE_STEP - step, state=state)
        checkpoint["trace"] = [f"{Path(origin.path).relative_to(directory)}:{origin.row_index}" for origin in origins]
        print(f"step {TRACE_STEP} has", *checkpoint["trace"], flush=True)
    with client.stream(name, state=state, skip=SKIPPED_STEP_COUNT if step == SKIP_STEP else 0) as stream:
        for batch in islice(stream, CHECKPOINT_INTERVAL):
            checksum = zlib.crc32(batch["tokens"].tobytes(), checksum)  # It stands for the model's update.
            time.sleep(step_seconds)
            print(f"step {(step := step + 1)}", flush=True)
        return checkpoint | {"step": step, "data": stream.state_dict(), "checksum": checksum}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="where to write the data and the checkpoint")
    parser.add_argument("--server", default="127.0.0.1:7311")
    parser.add_argument("--step-seconds", type=float, default=0.1)
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    write_shard(directory, "web/day-1.jsonl", 1000)
    write_shard(directory, "math/day-1.jsonl", 200)

    path = directory / "checkpoint.json"
    checkpoint = json.loads(path.read_text()) if path.exists() else {"step": 0, "data": None, "checksum": 0}
    with fl.Client(arguments.server) as client:
        while checkpoint["step"] < STEP_COUNT:
            checkpoint = train_interval(client, directory, checkpoint, arguments.step_seconds)
            write_atomically(path, json.dumps(checkpoint))
    print(f"checksum {checkpoint['checksum']:08x}")


if __name__ == "__main__":
    main()
