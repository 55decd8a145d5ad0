"""JSON Lines to packed tokens, with and without cache(), against Hugging Face streaming.

`make bench SCRIPT=jobs/caching ARGS="[--megabytes N] [--skip PART] [--tcp] [SHAPE...]"`.
It needs the `frameworks` extra.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import BENCHMARK_DIRECTORY, DATA_DIRECTORY, time_call
from workloads.language import PACK_LENGTH, load_tokenizer, write_documents

BATCH_SIZE, FILE_COUNT, JOB_COUNT, END_TOKEN, END_TOKEN_ID = 8, 8, 8, "<|endoftext|>", 50_256
#: The batch size of the peer's `map`, and of the bare tokenizer.
DOCUMENTS_PER_CALL = 1000


def generate_prose(rng: np.random.Generator) -> Iterator[str]:
    """Documents of about 2 KB whose words follow Zipf's law. As in web text, the rarer words take several tokens."""
    vocabulary = json.loads((DATA_DIRECTORY / "gpt2.json").read_text())["model"]["vocab"]
    words = [token[1:] for token in vocabulary if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()]
    suffixes = [token for token in vocabulary if token.isascii() and token.isalpha() and token.islower()]
    pairs = rng.integers(0, [len(words), len(suffixes)], (10**6, 2)).tolist()
    all_words = pa.array(words + [words[first] + suffixes[second] for first, second in pairs])
    while True:
        offsets = np.r_[0, np.maximum(rng.lognormal(5.3, 0.8, 2000), 1).astype(np.int32).cumsum()]
        ranks = (rng.zipf(1.25, offsets[-1]) - 1) % len(all_words)
        yield from pc.binary_join(pa.ListArray.from_arrays(offsets, all_words.take(ranks)), " ").to_pylist()


def generate_code(rng: np.random.Generator) -> Iterator[str]:
    """Random excerpts of the standard library's source, of about 12 KB."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    text = "".join(path.read_text("utf-8", "ignore") for path in paths if "site-packages" not in path.parts)
    while True:
        start = rng.integers(len(text))
        yield text[start : start + int(rng.lognormal(8.9, 1))]


SHAPES = {"prose": generate_prose, "code": generate_code}


def prepare_files(shape: str, megabytes: int) -> list[Path]:
    directory = DATA_DIRECTORY / "caching" / f"{shape}_{megabytes}"
    if not directory.exists():
        shutil.rmtree(unfinished_directory := directory.with_name(".unfinished"), ignore_errors=True)
        unfinished_directory.mkdir(parents=True)
        texts = SHAPES[shape](np.random.default_rng(0))
        for index in range(FILE_COUNT):
            with open(unfinished_directory / f"{index}.jsonl", "wb") as file:
                while file.tell() < megabytes * 10**6 / FILE_COUNT:
                    file.write(json.dumps({"text": next(texts)}).encode() + b"\n")
        unfinished_directory.rename(directory)
    return sorted(directory.iterdir())


def read_hugging_face(paths: list[Path]) -> int:
    """Streams in Arrow format, without workers: `encode_batch` uses every core. Returns the number of tokens."""
    import datasets

    end_ids = np.array([END_TOKEN_ID])

    def pack_documents(table: pa.Table) -> pa.Table:
        encodings = load_tokenizer().encode_batch(table["text"].to_pylist())
        pieces = [ids for encoding in encodings for ids in (np.from_dlpack(encoding.ids_dlpack), end_ids)]
        tokens = np.concatenate(pieces, dtype=np.int32, casting="unsafe")
        tokens = tokens[: len(tokens) - len(tokens) % PACK_LENGTH]
        return pa.table({"tokens": pa.FixedSizeListArray.from_arrays(tokens, PACK_LENGTH)})

    stream = datasets.load_dataset("json", data_files=[*map(str, paths)], split="train", streaming=True)
    packs = stream.with_format("arrow").map(pack_documents, batched=True, batch_size=DOCUMENTS_PER_CALL)
    return sum(table["tokens"].combine_chunks().flatten().to_numpy().size for table in packs.iter(BATCH_SIZE))


def run_bare_tokenizer(texts: list[str]) -> None:
    for batch in itertools.batched(texts, DOCUMENTS_PER_CALL, strict=False):
        for encoding in load_tokenizer().encode_batch(list(batch)):
            np.from_dlpack(encoding.ids_dlpack)


class Cost(NamedTuple):
    seconds: float
    #: Of the server and this process together.
    cpu_seconds: float


class Trial:
    """The measurements of one input, on one server."""

    def __init__(self, client: fl.Client, server_process: psutil.Process, paths: list[Path]) -> None:
        self._client, self._server_process, self._paths = client, server_process, paths
        self._packs = fl.read_jsonl(paths).tokenize("gpt2.json", end_token=END_TOKEN).pack("tokens", PACK_LENGTH)
        client.create("uncached", self._packs.batch(BATCH_SIZE), replace=True)
        client.create("timer", fl.range(1).apply("get_fill_seconds"))
        self.token_count = self._read_epoch("uncached")  # It also warms up the server's tokenizer.

    def measure_epochs(self) -> dict[str, Cost]:
        costs = {"without `cache()`": self._measure_cost(self._read_epoch, "uncached")}
        # The fill starts when `create` returns, and the epoch starts then too.
        self._client.create("cached", self._packs.cache().batch(BATCH_SIZE))
        costs["first epoch"] = self._measure_cost(self._read_epoch, "cached")
        costs["second epoch"] = self._measure_cost(self._read_epoch, "cached", 1)
        self._client.create("shuffled", self._packs.cache().shuffle().batch(BATCH_SIZE))
        costs["later epoch, shuffled"] = self._measure_cost(self._read_epoch, "shuffled", 2)
        for name in ("cached", "shuffled"):
            self._client.delete(name, force=True)
        return costs

    def measure_peers(self) -> dict[str, Cost]:
        return {
            "Hugging Face streaming": self._measure_cost(read_hugging_face, self._paths),
            "bare tokenizer": self._measure_cost(run_bare_tokenizer, self._texts),
        }

    def warm_up_peers(self) -> None:
        self._texts = [json.loads(line)["text"] for path in self._paths for line in path.read_bytes().splitlines()]
        assert 0.98 * self.token_count < read_hugging_face(self._paths) <= self.token_count

    def measure_jobs(self, job_count: int) -> tuple[float, float]:
        """Returns the CPU seconds of the fill and of the whole server, for concurrent jobs that find no cache."""
        fill_seconds = self._get_fill_cpu_seconds()
        self._client.create("cached", self._packs.cache().batch(BATCH_SIZE))
        server_seconds = self._get_server_cpu_seconds()
        with ThreadPoolExecutor(job_count) as pool:
            assert {*pool.map(self._read_epoch, ["cached"] * job_count)} == {self.token_count}
        result = self._get_fill_cpu_seconds() - fill_seconds, self._get_server_cpu_seconds() - server_seconds
        self._client.delete("cached", force=True)
        return result

    def _measure_cost(self, function: Callable[..., object], *arguments: object) -> Cost:
        start_cpu_seconds = self._get_server_cpu_seconds() + time.process_time()
        seconds = time_call(lambda: function(*arguments))
        return Cost(seconds, self._get_server_cpu_seconds() + time.process_time() - start_cpu_seconds)

    def _read_epoch(self, name: str, epoch: int = 0) -> int:
        return sum(batch["tokens"].size for batch in self._client.stream(name, epoch=epoch))

    def _get_server_cpu_seconds(self) -> float:
        return sum(self._server_process.cpu_times()[:2])

    def _get_fill_cpu_seconds(self) -> float:
        (element,) = self._client.stream("timer")
        return float(element["seconds"])


def print_epochs(trial: Trial, run_count: int, has_peers: bool) -> None:
    """Each ratio is the median of the ratios within the runs."""
    if has_peers:
        trial.warm_up_peers()
    runs = [trial.measure_epochs() | (trial.measure_peers() if has_peers else {}) for _ in range(run_count)]
    baselines = [name for name in runs[0] if name not in ("second epoch", "later epoch, shuffled")]
    print("| | M tokens/s | CPU ns/token |", *(f"Against {baseline} |" for baseline in baselines))
    print("|---|" + "--:|" * (2 + len(baselines)))
    for name in runs[0]:
        seconds, cpu_seconds = np.median([run[name] for run in runs], axis=0) / trial.token_count
        ratios = (np.median([run[baseline].seconds / run[name].seconds for run in runs]) for baseline in baselines)
        print(f"| {name} | {1e-6 / seconds:.1f} | {1e9 * cpu_seconds:.1f} |", *(f"{ratio:.2f}x |" for ratio in ratios))


def print_jobs(trial: Trial, run_count: int) -> None:
    readings = np.array([[trial.measure_jobs(1), trial.measure_jobs(JOB_COUNT)] for _ in range(run_count)])
    print(f"| CPU seconds | 1 job | {JOB_COUNT} jobs | Ratio |\n|---|--:|--:|--:|")
    for title, seconds in (("upstream: the fill's tasks", readings[..., 0]), ("the whole server", readings[..., 1])):
        one_job, all_jobs = np.median(seconds, axis=0)
        print(f"| {title} | {one_job:.2f} | {all_jobs:.2f} | {np.median(seconds[:, 1] / seconds[:, 0]):.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", choices=SHAPES, help="default: all")
    parser.add_argument("--megabytes", type=int, default=128, help="the size of each input")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--skip", action="append", choices=["epochs", "peers", "jobs"], default=[])
    parser.add_argument("--tcp", action="store_true", help="listen on loopback TCP instead of a unix socket")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    DATA_DIRECTORY.mkdir(exist_ok=True)
    write_documents()
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=directory)
        listen = "127.0.0.1:0" if arguments.tcp else f"unix:{directory}/socket"
        plugin_flag = f"--plugin={BENCHMARK_DIRECTORY / 'jobs/fill_timer.py'}"
        with start_server(plugin_flag, listen=listen) as server, fl.Client(server.address) as client:
            for shape in arguments.shapes or SHAPES:
                trial = Trial(client, psutil.Process(server.pid), prepare_files(shape, arguments.megabytes))
                print(f"\n{shape}: {arguments.megabytes} MB, {trial.token_count / 1e6:.1f} M tokens")
                if "epochs" not in arguments.skip:
                    print_epochs(trial, arguments.runs, has_peers="peers" not in arguments.skip)
                if "jobs" not in arguments.skip:
                    print_jobs(trial, arguments.runs)


if __name__ == "__main__":
    main()
