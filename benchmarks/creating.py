"""Times `create` on 100,000 files, here and at another commit: `make bench SCRIPT=creating ARGS=COMMIT`."""

import json
import random
import statistics
import sys

import feedline as fl
from compare_commits import export_commit, run_in_checkout
from contestants.feedline_tcp import start_server
from harness import BENCHMARK_DIRECTORY, DATA_DIRECTORY, time_call

FILE_COUNT = 100_000
PAIR_COUNT = 5
#: For each case: the suffix and contents of its files, and the function that builds its source.
CASES = {
    "files of 200 B": (".jpg", random.Random(0).randbytes(200), lambda path: fl.read_files(path, label="folder")),
    "files of 2.5 KB": (".jpg", random.Random(0).randbytes(2500), lambda path: fl.read_files(path, label="folder")),
    "files of 40 KB": (".jpg", random.Random(0).randbytes(40_000), lambda path: fl.read_files(path, label="folder")),
    "text files": (".txt", b"a line of text\n" * 20, fl.read_text),
    "text files, skipping": (".txt", b"a line\n" * 20, lambda path: fl.read_text(path, on_error="skip")),
    "JSON Lines files": (".jsonl", b'{"id": 1, "text": "words"}\n' * 20, fl.read_jsonl),
    "CSV files": (".csv", b"id,text\n" + b"1,words\n" * 20, fl.read_csv),
}


def write_files(case: str) -> None:
    suffix, content, _ = CASES[case]
    if not (directory := DATA_DIRECTORY / "creating" / case).exists():
        for index in range(FILE_COUNT):
            (directory / f"{index % 100}").mkdir(parents=True, exist_ok=True)
            (directory / f"{index % 100}/{index}{suffix}").write_bytes(content)


def time_create(case: str) -> float:
    with start_server() as server, fl.Client(server.address) as client:
        _, _, build_source = CASES[case]
        return time_call(lambda: client.create("bench", build_source(f"creating/{case}")))


def main(commit: str, *cases: str) -> None:
    checkouts = export_commit(commit), BENCHMARK_DIRECTORY.parent
    print(f"| {FILE_COUNT:,} | seconds at {commit} | seconds now | ratio |\n|---|--:|--:|--:|")
    for case in cases or CASES:
        write_files(case)
        pairs = [
            [run_in_checkout(checkout, __file__, "--one", case)["seconds"] for checkout in checkouts]
            for _ in range(PAIR_COUNT)
        ]
        before, after = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {case} | {before:.2f} | {after:.2f} | {after / before:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(json.dumps({"seconds": time_create(sys.argv[2])}))
    else:
        main(*sys.argv[1:])
