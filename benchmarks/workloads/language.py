"""Tokenizing and packing. A row is 2,048 tokens."""

import functools
import itertools
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness import DATA_DIRECTORY, Workload
from libraries import fl

PACK_LENGTH, BATCH_SIZE = 2048, 32


def write_documents() -> None:
    """Writes the standard library's source as documents of varied length (mean: 600 tokens), as text and as tokens."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from huggingface_hub import hf_hub_download

    if (DATA_DIRECTORY / "documents.parquet").exists():
        return
    shutil.copy(
        hf_hub_download("openai-community/gpt2", "tokenizer.json", local_files_only=True), DATA_DIRECTORY / "gpt2.json"
    )
    paths = sorted(
        path for path in Path(sysconfig.get_path("stdlib")).rglob("*.py") if "site-packages" not in path.parts
    )
    text = " ".join(" ".join(path.read_text("utf-8", "ignore").split()) for path in paths)
    offsets = np.random.default_rng(0).lognormal(7, 1, len(text) // 1000).astype(int).cumsum()
    texts = [text[start:stop] for start, stop in itertools.pairwise(offsets[offsets < len(text)].tolist())]
    tokens = pa.array([encoding.ids for encoding in load_tokenizer().encode_batch(texts)], pa.list_(pa.int32()))
    pq.write_table(
        pa.table({"text": texts, "tokens": tokens}), DATA_DIRECTORY / "documents.parquet", row_group_size=2048
    )


@functools.cache
def load_tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(DATA_DIRECTORY / "gpt2.json").compile()


def read_documents(column: str) -> Any:
    import pyarrow.parquet as pq

    return pq.read_table(DATA_DIRECTORY / "documents.parquet", columns=[column])[column].to_numpy()


def run_tokenizer() -> Iterator[None]:
    """Runs `encode_batch` on all cores over in-memory strings. Yields once for each full batch of tokens."""
    tokenizer, texts, token_count = load_tokenizer(), read_documents("text").tolist(), 0
    for start in itertools.cycle(range(0, len(texts), 2048)):
        encodings = tokenizer.encode_batch(texts[start : start + 2048])
        # DLPack is the fastest way to access the ids.
        token_count += sum(len(np.from_dlpack(encoding.ids_dlpack)) for encoding in encodings)
        del encodings
        batch_count, token_count = divmod(token_count, BATCH_SIZE * PACK_LENGTH)
        yield from itertools.repeat(None, batch_count)


def build_tokenize() -> Any:
    texts = fl.read_parquet("documents.parquet", ["text"]).repeat()
    return texts.tokenize("gpt2.json", end_token="<|endoftext|>").pack("tokens", PACK_LENGTH).batch(BATCH_SIZE)


tokenize_workload = Workload("tokenize", BATCH_SIZE, prepare=write_documents, target_ratios={"grain_local": 2})
tokenize_workload.register("feedline")(build_tokenize)
tokenize_workload.register("plain", "ceiling: the bare tokenizer")(run_tokenizer)


def build_pack(**options: Any) -> Any:
    return (
        fl.read_parquet("documents.parquet", ["tokens"])
        .repeat()
        .pack("tokens", PACK_LENGTH, **options)
        .batch(BATCH_SIZE)
    )


def build_grain_tokens(max_length: int | None = None) -> Any:
    import grain

    return grain.MapDataset.source([{"tokens": tokens[:max_length]} for tokens in read_documents("tokens")])


def build_grain_tokenize() -> Any:
    import grain

    return grain.MapDataset.source(read_documents("text").tolist()).map(encode_text)


def encode_text(text: str) -> dict[str, np.ndarray]:
    return {"tokens": np.from_dlpack(load_tokenizer().encode(text).ids_dlpack)}


def build_grain_pack(rows: Any, packer: str = "ConcatThenSplitIterDataset", **options: Any) -> Any:
    import grain

    rows = rows.repeat().to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return getattr(grain.experimental, packer)(rows, length_struct={"tokens": PACK_LENGTH}, **options).batch(BATCH_SIZE)


pack_workload = Workload("pack", BATCH_SIZE, prepare=write_documents, target_ratios={"grain_local": 10})
pack_workload.register("feedline")(build_pack)
pack_workload.register("grain")(lambda: build_grain_pack(build_grain_tokens()))
tokenize_workload.register("grain")(lambda: build_grain_pack(build_grain_tokenize()))

best_fit_workload = Workload("pack_best_fit", BATCH_SIZE, prepare=write_documents, target_ratios={"grain_local": 10})
best_fit_workload.register("feedline")(lambda: build_pack(mode="best_fit", on_overlong="truncate"))
best_fit_workload.register("grain")(
    lambda: build_grain_pack(build_grain_tokens(PACK_LENGTH), "BestFitPackIterDataset", num_packing_bins=128)
)
