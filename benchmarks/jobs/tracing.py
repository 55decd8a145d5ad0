"""Times get_provenance and get_progress early and late in a run: `make bench SCRIPT=jobs/tracing [ARGS="STEP..."]`."""

import functools
import statistics
import sys
from collections import deque
from itertools import islice

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import time_call
from workloads.language import PACK_LENGTH, write_documents

BATCH_SIZE = 8
WEIGHTS = {"web": 0.6, "code": 0.3, "books": 0.1}


def build_pipelines() -> dict[str, fl.Dataset]:
    documents = fl.read_parquet("documents.parquet", ["tokens"])
    corpora = {name: documents.shuffle(seed=seed).filter("len(tokens) > 16") for seed, name in enumerate(WEIGHTS)}
    options = {"mode": "best_fit", "on_overlong": "split", "window": 1000}
    return {
        "pack, then mix": fl.mix(
            {name: corpus.repeat().pack("tokens", PACK_LENGTH) for name, corpus in corpora.items()}, WEIGHTS
        ),
        "best fit, repeat, then mix": fl.mix(
            {name: corpus.pack("tokens", PACK_LENGTH, **options).repeat() for name, corpus in corpora.items()}, WEIGHTS
        ),
        "mix, then pack": fl.mix({name: corpus.repeat() for name, corpus in corpora.items()}, WEIGHTS).pack(
            "tokens", PACK_LENGTH
        ),
    }


def main(steps: list[int]) -> None:
    write_documents()
    print("| Pipeline | Step | `get_provenance` | `get_progress` |\n|---|--:|--:|--:|")
    with start_server() as server, fl.Client(server.address) as client:
        for title, packs in build_pipelines().items():
            client.create("ds", packs.batch(BATCH_SIZE), replace=True)
            state = None
            for previous_step, step in zip([0, *steps], steps, strict=False):
                with client.stream("ds", state=state) as stream:
                    deque(islice(stream, step - previous_step), maxlen=0)
                    state = stream.state_dict()
                calls = (
                    functools.partial(client.get_provenance, "ds", step),
                    functools.partial(client.get_progress, "ds", state),
                )
                durations = (statistics.median(time_call(call) for _ in range(3)) for call in calls)
                print(f"| {title} | {step:,} |", *(f"{1000 * seconds:.0f} ms |" for seconds in durations), flush=True)


if __name__ == "__main__":
    main([*map(int, sys.argv[1:])] or [300, 30_000])
