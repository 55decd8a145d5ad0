"""Times seeks in a sequential pipeline: `make bench SCRIPT=jobs/seeking`.

`ARGS=STEP` sets the step, by default 30,000.
"""

import statistics
import sys
from collections import deque
from itertools import islice
from typing import Any

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import time_call
from workloads.language import PACK_LENGTH, write_documents

BATCH_SIZE, SKIPPED_STEPS = 8, 10
SEEK_COUNT = 9
DATASET = (
    fl.read_parquet("documents.parquet", ["tokens"], shuffle_parts=True)
    .repeat()
    .filter("len(tokens) >= 64")
    .pack("tokens", PACK_LENGTH)
    .batch(BATCH_SIZE)
)


def read_element(client: fl.Client, **options: Any) -> dict[str, Any]:
    with client.stream("seek", **options) as stream:
        return next(stream)


def time_seek(client: fl.Client, **options: Any) -> float:
    """Returns the seconds until the first element has arrived."""
    return time_call(lambda: read_element(client, **options))


def main(target_step: int = 30_000) -> None:
    write_documents()
    rows: dict[str, float] = {}
    # Each seek goes to another step, in descending order, so that none begins at a state that an earlier seek recorded.
    steps = [target_step - index * target_step // 1000 for index in range(SEEK_COUNT)]
    with start_server() as server, fl.Client(server.address) as client:
        client.create("seek", DATASET)
        with client.stream("seek") as stream:
            deque(islice(stream, target_step // 100), 0)
            early_state = stream.state_dict()
        rows["`start=` without recorded states"] = time_seek(client, start=target_step, epoch=1)
        with client.stream("seek") as stream:
            read_seconds = rows["reading to the step"] = time_call(lambda: deque(islice(stream, target_step), 0))
            state, expected = stream.state_dict(), next(stream)
        rows["`start=`"] = statistics.median(time_seek(client, start=step) for step in steps)
        rows["`peek(start=)`"] = statistics.median(
            time_call(lambda step=step: client.peek("seek", start=step - target_step // 10, limit=1)) for step in steps
        )
        for title, saved_state in ((f"step {target_step // 100:,}", early_state), ("the step", state)):
            rows[f"`skip={SKIPPED_STEPS}` at {title}"] = statistics.median(
                time_seek(client, state=saved_state, skip=SKIPPED_STEPS) for _ in steps
            )
        assert (read_element(client, start=target_step)["tokens"] == expected["tokens"]).all()
        # The second server has only the store, as after a restart. Its first stream loads the plan and its libraries.
        with start_server(f"--store={server.store_directory}") as replica, fl.Client(replica.address) as replica_client:
            read_element(replica_client)
            rows["`start=` on a new server process"] = statistics.median(
                time_seek(replica_client, start=step - target_step // 20) for step in steps
            )
    print(f"| Step {target_step:,} | Milliseconds | Faster than reading to it |\n|---|--:|--:|")
    for title, seconds in rows.items():
        print(f"| {title} | {1000 * seconds:,.1f} | {read_seconds / seconds:,.1f}x |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
