"""Raw chats to packed batches, against datasets.map with apply_chat_template and TRL's packing.

`make bench SCRIPT=training/chat ARGS="[--chats N] [--runs N] [--search] [--first-batch-only]"`.
It needs .venv/trainers, which has transformers, TRL and their release of tokenizers.
Feedline is timed with that release and with its own.
"""

import argparse
import functools
import json
import os
import pydoc_data.topics
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import feedline as fl
from contestants.feedline_tcp import start_server
from harness import BENCHMARK_DIRECTORY, DATA_DIRECTORY, time_call

CHAT_DIRECTORY = DATA_DIRECTORY / "chat"
OVERLAY = BENCHMARK_DIRECTORY.parent / ".venv" / "trainers"
TEMPLATE_DIRECTORY = BENCHMARK_DIRECTORY.parent / "tests" / "support" / "chat_templates"
#: Each shape's template with generation tags, which transformers needs for a mask. Feedline gets it without them.
SHAPES = {"plain": "chatml.jinja", "tools": "qwen.jinja"}
#: TRL packs each batch of `map` separately, and such a batch has 1,000 rows.
PACK_LENGTH, PACK_WINDOW, BATCH_SIZE = 2048, 1000, 8
LARGE_FILE_BYTES = 10**9
#: Whether `map` is batched, and whether it has a process for each core. Without --search, only the first runs.
PEER_SETTINGS = ["batched, num_proc", "num_proc", "batched"]


def generate_chat(generator: random.Random, words: list[str], has_tools: bool) -> dict:
    """It has 1 to 4 exchanges, with text from Python's manual."""

    def generate_text(log_word_count: float) -> str:
        start = generator.randrange(len(words))
        return " ".join(words[start : start + 1 + min(int(generator.lognormvariate(log_word_count, 0.7)), 250)])

    messages = []
    for _ in range(generator.randint(1, 4)):
        messages.append({"role": "user", "content": generate_text(3.3)})
        if has_tools:
            function = {"name": "search", "arguments": json.dumps({"query": generate_text(1.5)})}
            messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": function}]})
            messages.append({"role": "tool", "content": generate_text(3.3)})
        messages.append({"role": "assistant", "content": generate_text(4.6 - has_tools)})
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": generate_text(2)}}}
    tools = [{"type": "function", "function": {"name": "search", "parameters": parameters}}]
    return {"id": generator.randrange(10**9), "messages": messages} | ({"tools": tools} if has_tools else {})


def write_inputs(chat_count: int) -> None:
    from huggingface_hub import hf_hub_download

    words = " ".join(pydoc_data.topics.topics.values()).split()
    for shape, template_name in SHAPES.items():
        source = (TEMPLATE_DIRECTORY / template_name).read_text()
        untagged = source.replace("{%- generation -%}", "{#- -#}").replace("{%- endgeneration -%}", "{#- -#}")
        for variant, template in {"tagged": source, "untagged": untagged}.items():
            (directory := CHAT_DIRECTORY / f"{shape}-{variant}").mkdir(parents=True, exist_ok=True)
            (directory / "chat_template.jinja").write_text(template)
            for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
                path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_files_only=True)
                shutil.copyfile(path, directory / name)
        if not (path := CHAT_DIRECTORY / f"{shape}-{chat_count}.jsonl").exists():
            generator = random.Random(0)
            chats = (generate_chat(generator, words, shape == "tools") for _ in range(chat_count))
            path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    if not (path := CHAT_DIRECTORY / "large.jsonl").exists():
        lines = (CHAT_DIRECTORY / f"plain-{chat_count}.jsonl").read_bytes()
        with path.open("wb") as file:
            while file.tell() < LARGE_FILE_BYTES:
                file.write(lines)


def build_dataset(shape: str, file_name: str) -> fl.Dataset:
    chats = fl.read_jsonl(f"chat/{file_name}").tokenize_chat(f"chat/{shape}-untagged", max_length=PACK_LENGTH)
    packs = chats.pack(["tokens", "labels"], PACK_LENGTH, mode="best_fit", window=PACK_WINDOW, segments="lengths")
    return packs.batch(BATCH_SIZE)


def time_feedline(shape: str, file_name: str) -> dict:
    """Times `create` and the whole stream on a new server."""
    with start_server() as server, fl.Client(server.address) as client:
        start_time = time.perf_counter()
        client.create("bench", build_dataset(shape, file_name))
        token_count = sum(int(batch["segment_lengths"].values.sum()) for batch in client.stream("bench"))
        return {"seconds": time.perf_counter() - start_time, "tokens": token_count}


def time_first_batch(earlier_file_name: str = "") -> dict:
    """Times `create` and the first batch of the large file. The server has read another file first, if one is named."""

    def read_first_batch(shape: str, file_name: str) -> None:
        client.create(shape, build_dataset(shape, file_name))
        with client.stream(shape) as stream:
            next(stream)

    start_time = time.perf_counter()
    with start_server() as server, fl.Client(server.address) as client:
        start_seconds = time.perf_counter() - start_time
        if earlier_file_name:
            read_first_batch("tools", earlier_file_name)
        return {"seconds": time_call(lambda: read_first_batch("plain", "large.jsonl")), "start_seconds": start_seconds}


def time_peer(shape: str, file_name: str, setting: str) -> dict:
    """Imports and the loading of the tokenizer are not timed. Batches stay in Arrow's format, which is the fastest."""
    import datasets
    import pyarrow.compute as pc
    from transformers import AutoTokenizer
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(CHAT_DIRECTORY / f"{shape}-tagged")
    apply_template = functools.partial(tokenizer.apply_chat_template, return_assistant_tokens_mask=True)

    def tokenize_rows(rows: dict) -> dict:
        if "tools" in rows and "batched" in setting:  # One call takes only one list of tools.
            outputs = [apply_template(*arguments) for arguments in zip(rows["messages"], rows["tools"], strict=True)]
            return {name: [output[name] for output in outputs] for name in ("input_ids", "assistant_masks")}
        output = apply_template(rows["messages"], rows.get("tools"))
        return {name: output[name] for name in ("input_ids", "assistant_masks")}

    options = {"batched": "batched" in setting, "num_proc": os.process_cpu_count() if "num_proc" in setting else None}
    with tempfile.TemporaryDirectory(dir=DATA_DIRECTORY) as cache_directory:
        start_time = time.perf_counter()
        chats = datasets.Dataset.from_json(str(CHAT_DIRECTORY / file_name), cache_dir=cache_directory)
        rows = chats.map(tokenize_rows, remove_columns=chats.column_names, new_fingerprint="unhashed", **options)
        batches = pack_dataset(rows, PACK_LENGTH).with_format("arrow").iter(BATCH_SIZE)
        token_count = sum(pc.sum(pc.list_flatten(batch["seq_lengths"])).as_py() for batch in batches)
        return {"seconds": time.perf_counter() - start_time, "tokens": token_count}


def run_contestant(uses_overlay: bool, *arguments: str) -> dict:
    paths = [str(OVERLAY)] * uses_overlay + os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "HF_HUB_OFFLINE": "1"}
    return json.loads(subprocess.check_output([sys.executable, __file__, "--one", *arguments], env=environment))


def compare_contestants(contestants: dict[str, tuple], run_count: int) -> dict[str, dict]:
    """Returns each contestant's result with the median times of interleaved runs."""
    runs = [[run_contestant(*arguments) for arguments in contestants.values()] for _ in range(run_count)]
    return {
        name: results[0]
        | {key: statistics.median(result[key] for result in results) for key in results[0] if "seconds" in key}
        for name, results in zip(contestants, zip(*runs, strict=True), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--search", action="store_true", help="Time every setting of the peer.")
    parser.add_argument("--first-batch-only", action="store_true")
    options = parser.parse_args()
    write_inputs(options.chats)
    print("| chats | contestant | tokenizers | seconds | M tokens/s | ratio |\n|---|---|---|--:|--:|--:|")
    for shape in () if options.first_batch_only else SHAPES:
        inputs = shape, f"{shape}-{options.chats}.jsonl"
        settings = PEER_SETTINGS if options.search else PEER_SETTINGS[:1]
        peers = {f"datasets ({setting})": (True, "peer", *inputs, setting) for setting in settings}
        ours = {
            "Feedline": (False, "feedline", *inputs),
            "Feedline beside TRL": (True, "feedline", *inputs),
        }
        results = compare_contestants(peers | ours, options.runs)
        assert len({result["tokens"] for result in results.values()}) == 1, results
        peer_seconds = min(results[name]["seconds"] for name in peers)
        for name, result in results.items():
            seconds = result["seconds"]
            figures = f"{seconds:.2f} | {result['tokens'] / seconds / 1e6:.2f} | {peer_seconds / seconds:.1f}x"
            print(f"| {shape} | {name} | {result['version']} | {figures} |", flush=True)
    print("\n| first batch of 1 GB | tokenizers | seconds | server start, seconds |\n|---|---|--:|--:|")
    for server, arguments in {"new server": (), "used server": (f"tools-{options.chats}.jsonl",)}.items():
        contestants = {str(overlay): (overlay, "first", *arguments) for overlay in (False, True)}
        for result in compare_contestants(contestants, options.runs).values():
            figures = f"{result['seconds']:.2f} | {result['start_seconds']:.2f}"
            print(f"| {server} | {result['version']} | {figures} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        import tokenizers

        measure = {"feedline": time_feedline, "first": time_first_batch, "peer": time_peer}[sys.argv[2]]
        print(json.dumps(measure(*sys.argv[3:]) | {"version": tokenizers.__version__}))
    else:
        main()
