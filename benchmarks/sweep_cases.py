"""The cases of sweep.py: every source and operator, on a small and a large input. Also the plugin for `apply`."""

import functools
import json
import os
import shutil
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

import feedline as fl
import inputs
import plain
from harness import DATA_DIRECTORY, WORKLOADS
from workloads import bigtable, core, language, media, vision, wide


class Case(NamedTuple):
    #: Builds the pipeline, without the final `repeat` and `batch`.
    build: Callable[[], fl.Dataset]
    #: None if the pipeline already batches.
    batch_size: int | None
    #: One pass of a plain loop that does the same job.
    plain_loop: Callable[[], Iterable[plain.Batch]] | None = None


def build_pipeline(case: Case) -> fl.Dataset:
    return case.build().repeat().batch(case.batch_size) if case.batch_size else case.build().repeat()


CASES: dict[str, Case] = {}
EXPORT_DIRECTORY = DATA_DIRECTORY / "shapes/exports"

_READERS = {
    "parquet": fl.read_parquet,
    "arrow": fl.read_arrow,
    "csv": fl.read_csv,
    "jsonl": fl.read_jsonl,
    "txt": fl.read_text,
    "tfrecord": fl.read_tfrecord,
    "examples": fl.read_tfrecord,
    "tar": fl.read_webdataset,
    "npy": fl.read_npy,
    "megatron": fl.read_megatron,
}
_BATCH_SIZES = {
    "tiny": 1,
    "narrow": 65_536,
    "wide": 256,
    "short": 1024,
    "long": 32,
    "many": 256,
    "lists": 256,
    "medium": 1000,
}


def read_input(shape: str, format: str = "arrow", **options: Any) -> fl.Dataset:
    return _READERS[format](inputs.prepare_directory(shape, format), **options)


def _run_table_loop(shape: str, format: str) -> Iterable[plain.Batch]:
    paths, batch_size = inputs.prepare_paths(shape, format), _BATCH_SIZES[shape]
    return (
        plain.batch_rows(plain.read_lines(paths), batch_size)
        if format == "txt"
        else plain.read_tables(paths, batch_size)
    )


def _read_exported(shape: str) -> fl.Dataset:
    from feedline_server import embedded
    from feedline_server.exports.writing import export

    if not (EXPORT_DIRECTORY / shape / "parts").exists():
        with embedded(data_root=DATA_DIRECTORY) as client:
            export(client, client.create(shape, read_input(shape).take(200_000)).name, EXPORT_DIRECTORY / shape)
    return fl.read_export(EXPORT_DIRECTORY / shape)


def _with_preparation(prepare: Callable[[], None], build: Callable[[], fl.Dataset]) -> Callable[[], fl.Dataset]:
    return lambda: prepare() or build()


def _build_sparse(row_count: int) -> fl.Dataset:
    indices = np.column_stack([np.arange(8 * row_count) // 8, np.arange(8 * row_count) % 8 * 1000])
    return fl.from_sparse(indices, np.ones(8 * row_count, np.float32), (row_count, 10_000))


def _get_table_name() -> str:
    return os.environ["FEEDLINE_ALLOW_BIGTABLE"]


def _build_scan(**options: Any) -> fl.Dataset:
    return fl.bigtable_scan(_get_table_name(), as_of=10**6, **options)


def _build_lookup(**options: Any) -> fl.Dataset:
    return _build_scan(**options).bigtable_lookup(_get_table_name(), {"text": "f:text"}, as_of=10**6)


def _map_rows(function: Callable[[Any], Any], rows: Iterable[Any]) -> Iterable[plain.Batch]:
    return plain.batch_rows(map(function, rows), 8)


def _make_decode_case(size: int) -> Case:
    def run_loop() -> Iterable[plain.Batch]:
        import cv2

        return _map_rows(lambda path: cv2.resize(cv2.imread(path), (size, size)), DATA_DIRECTORY.glob("jpegs/*/*.jpg"))

    return Case(
        _with_preparation(vision.write_jpegs, lambda: fl.read_files("jpegs").decode_image("data", size=size)),
        8,
        run_loop,
    )


def _make_tokenize_case(shape: str, batch_size: int) -> Case:
    def run_loop() -> Iterable[plain.Batch]:
        encode = language.load_tokenizer().encode_batch
        return ({"tokens": encode(batch["text"].tolist())} for batch in _run_table_loop(shape, "arrow"))

    return Case(
        _with_preparation(language.write_documents, lambda: read_input(shape).tokenize("gpt2.json")),
        batch_size,
        run_loop,
    )


def _make_media_case(name: str, add_nodes: Callable[[fl.Dataset], fl.Dataset] | None = None) -> Case:
    """With `add_nodes`, the case has those instead of the decoder."""
    job = media.INPUTS[name][0]

    def run_loop() -> Iterable[plain.Batch]:
        return ({"rows": [job.decode(row)]} for row in media.read_rows(name))

    def build() -> fl.Dataset:
        WORKLOADS[name].prepare()
        files = fl.read_arrow(name) if job is media.MASKS else fl.read_files(name)
        return (add_nodes or job.add_nodes)(files)

    return Case(build, 1, None if add_nodes else run_loop)


def _read_delta_table(shape: str) -> fl.Dataset:
    import deltalake
    import pyarrow.parquet as pq

    if not (path := DATA_DIRECTORY / f"shapes/{shape}_delta").exists():
        deltalake.write_deltalake(path, pq.read_table(inputs.prepare_directory(shape, "parquet")))
    return fl.read_delta(path)


def _load_named_files(shape: str) -> fl.Dataset:
    return fl.from_arrays({"path": inputs.prepare_paths(shape, "txt")}).shuffle().load_files("path")


def _parse_json_lines(shape: str, schema: dict[str, str]) -> fl.Dataset:
    return fl.read_text(inputs.prepare_paths(shape, "jsonl")).rename({"text": "json"}).parse_json("json", schema)


def _build_chats() -> fl.Dataset:
    from huggingface_hub import try_to_load_from_cache

    directory = DATA_DIRECTORY / "shapes/chats"
    if not directory.exists():
        tokenizer_path = try_to_load_from_cache("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
        shutil.copytree(
            os.path.dirname(tokenizer_path), directory / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors")
        )
        texts = inputs.generate_words(np.random.default_rng(0), 4000, 50, 500).to_pylist()
        chats = ([{"role": role, "content": text} for role in ("user", "assistant")] for text in texts)
        (directory / "0.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return fl.read_jsonl(directory / "0.jsonl").tokenize_chat(directory / "tokenizer")


def _run_scan_loop() -> Iterable[plain.Batch]:
    return ({"rows": rows} for rows in bigtable.read_rows(newest_only=False))


@fl.function(version=1)
def double_row(row: dict[str, Any]) -> dict[str, Any]:
    return {"c0": 2 * row["c0"]}


@fl.function(version=1, inputs=["c0"], per="block")
def double_block(block: dict[str, Any]) -> dict[str, Any]:
    return {"c0": 2 * block["c0"]}


for format in ("parquet", "arrow", "csv", "jsonl", "txt", "tfrecord", "tar"):
    is_table = format in ("parquet", "arrow", "csv", "jsonl")
    for shape in ("tiny", "narrow", "wide", "medium") * is_table + ("short", "long", "many"):
        loop = functools.partial(_run_table_loop, shape, format) if is_table or format == "txt" else None
        CASES[f"{format} {shape}"] = Case(functools.partial(read_input, shape, format), _BATCH_SIZES[shape], loop)

#: The operators that accept any table whose first column is `c0`.
_TABLE_OPERATORS: dict[str, Callable[[fl.Dataset], fl.Dataset]] = {
    "concatenate": lambda ds: ds.concatenate(ds),
    "mix": lambda ds: fl.mix([ds, ds], [1, 2]),
    "zip": lambda ds: fl.zip(ds, fl.range(10**9)),
    "shuffle": lambda ds: ds.shuffle(),
    "shuffle window": lambda ds: ds.shuffle(window=5000),
    "unique": lambda ds: ds.unique("c0"),
    "split": lambda ds: ds.split({"train": 0.9, "test": 0.1})["train"],
    "skip take": lambda ds: ds.skip(7).take(10**6),
    "shard": lambda ds: ds.shard(3, 1),
    "select": lambda ds: ds.select("c0"),
    "map": lambda ds: ds.map({"c0": "c0 % 1000 + 1"}),
    "filter": lambda ds: ds.filter("c0 % 3 != 0"),
    "rename enumerate": lambda ds: ds.rename({"c0": "id"}).enumerate(),
    "unbatch": lambda ds: ds.batch(48).unbatch(),
    "vocabulary": lambda ds: ds.vocabulary("c0", range(0, 10**6, 10)),
    "cache": lambda ds: ds.cache(),
    "join": lambda ds: ds.map({"id": "c0 % 100_000"}).join(
        fl.range(100_000).map({"x": "value / 3"}), "id", other_on="value"
    ),
    "sample": lambda ds: ds.sample(weights="c0"),
    "window": lambda ds: ds.window(4, stride=4),
    "random": lambda ds: ds.map({"c0": "randint(1000)"}),
    "apply row": lambda ds: ds.apply("double_row"),
    "apply block": lambda ds: ds.apply("double_block"),
}
for name, operator in _TABLE_OPERATORS.items():
    for shape in ("tiny", "narrow", "wide"):
        CASES[f"{name} {shape}"] = Case(
            lambda operator=operator, shape=shape: operator(read_input(shape)), _BATCH_SIZES[shape]
        )

CASES |= {
    "range tiny": Case(lambda: fl.range(100), 1),
    "range large": Case(lambda: fl.range(10**15), 65_536),
    "from_arrays tiny": Case(lambda: fl.from_arrays({"x": np.ones((100, 4))}), 1),
    "from_arrays wide": Case(
        lambda: fl.from_arrays({f"c{n}": np.ones(2048) for n in range(inputs.WIDE_COLUMN_COUNT)}), 256
    ),
    "from_sparse tiny": Case(lambda: _build_sparse(100), 1),
    "from_sparse large": Case(lambda: _build_sparse(200_000), 65_536),
    "read_sparse batch 1": Case(_with_preparation(core.write_sparse_matrix, lambda: fl.read_sparse("sparse.npz")), 1),
    "read_sparse shuffled": Case(
        _with_preparation(core.write_sparse_matrix, lambda: fl.read_sparse("sparse.npz").shuffle()), 65_536
    ),
    "npy batch 1": Case(lambda: read_input("vectors", "npy").shuffle(), 1),
    "npy shuffled": Case(lambda: read_input("vectors", "npy").shuffle(), 65_536),
    "npy many": Case(lambda: read_input("few vectors", "npy"), 256),
    "npy many shuffled": Case(lambda: read_input("few vectors", "npy").shuffle(), 256),
    "parquet many shuffled": Case(lambda: read_input("many", "parquet").shuffle(), 256),
    "parquet interleaved": Case(lambda: read_input("narrow", "parquet", shuffle_parts=True, interleave=4), 1024),
    "parquet lists": Case(lambda: read_input("lists", "parquet"), 256),
    "tfrecord many shuffled": Case(lambda: read_input("many", "tfrecord").shuffle(), 256),
    "txt many interleaved": Case(lambda: read_input("many", "txt", shuffle_parts=True, interleave=64), 256),
    "files many": Case(
        lambda: fl.read_files(inputs.prepare_directory("many", "txt")).shuffle(),
        64,
        lambda: plain.batch_rows(plain.read_files(inputs.prepare_paths("many", "txt")), 64),
    ),
    "files large": Case(
        lambda: fl.read_files(inputs.prepare_directory("long", "txt")),
        1,
        lambda: plain.batch_rows(plain.read_files(inputs.prepare_paths("long", "txt")), 1),
    ),
    "megatron documents": Case(lambda: read_input("lists", "megatron").shuffle(), 1),
    "megatron windows": Case(lambda: read_input("lists", "megatron", length=8192).shuffle(), 64),
    "export short": Case(lambda: _read_exported("short"), 1024),
    "export wide": Case(lambda: _read_exported("wide"), 256),
    "parse_example tiny": Case(lambda: read_input("tiny", "examples").parse_example(), 1),
    "parse_example narrow": Case(lambda: read_input("narrow", "examples").parse_example(), 65_536),
    "parse_example wide": Case(lambda: read_input("wide", "examples").parse_example(), 256),
    "parse_example lists": Case(lambda: read_input("lists", "examples").parse_example(), 256),
    "shuffle short": Case(lambda: read_input("short").shuffle(), 1024),
    "shuffle window short": Case(lambda: read_input("short", "txt").shuffle(window=100_000), 1024),
    "shuffle window long": Case(lambda: read_input("long", "txt").shuffle(window=500), 32),
    "unique keys": Case(
        lambda: read_input("keys", "txt").unique(),
        1024,
        lambda: plain.batch_rows(plain.deduplicate(plain.read_lines(inputs.prepare_paths("keys", "txt"))), 1024),
    ),
    "unique long": Case(lambda: read_input("long").unique(), 32),
    "filter short": Case(lambda: read_input("short").filter("len(text) > 10"), 1024),
    "map long": Case(lambda: read_input("long").map({"text": "hash(text)"}), 32),
    "vocabulary short": Case(lambda: read_input("short").vocabulary("text", [f"w{n}w" for n in range(100_000)]), 1024),
    "to_sparse tiny": Case(lambda: read_input("tiny").to_sparse("c0", 10**6), 1),
    "to_sparse lists": Case(lambda: read_input("lists").to_sparse("tokens", 100_000), 4096),
    "unbatch lists": Case(lambda: read_input("lists").unbatch(), 65_536),
    "batch padded": Case(lambda: read_input("lists").batch(64, pad=0), None),
    "bucket 1": Case(lambda: read_input("lists").bucket("tokens", 1), None),
    "bucket large": Case(lambda: read_input("lists").bucket("tokens", max_tokens=65_536), None),
    "pack 16": Case(lambda: read_input("lists").pack("tokens", 16), 1),
    "pack 32,768": Case(lambda: read_input("lists").pack("tokens", 32_768), 8),
    "pack best fit": Case(lambda: read_input("lists").pack("tokens", 4096, mode="best_fit"), 32),
    "tokenize short": _make_tokenize_case("short", 1024),
    "tokenize long": _make_tokenize_case("long", 1),
    "decode_image 16": _make_decode_case(16),
    "decode_image 512": _make_decode_case(512),
    "decode_audio flac": _make_media_case("audio_flac"),
    "decode_audio mp3": _make_media_case("audio_mp3"),
    "decode_video small": _make_media_case("video_small"),
    "decode_video large": _make_media_case("video_large"),
    "decode_image masks": _make_media_case("masks_small"),
    "probe_audio": _make_media_case("audio_flac", lambda ds: ds.probe_audio("data")),
    "probe_image": _make_media_case("masks_small", lambda ds: ds.probe_image("image")),
    "delta tiny": Case(lambda: _read_delta_table("tiny"), 1),
    "delta narrow": Case(lambda: _read_delta_table("narrow"), 65_536, lambda: _run_table_loop("narrow", "parquet")),
    "load_files many": Case(
        lambda: _load_named_files("many"),
        64,
        lambda: plain.batch_rows(plain.read_files(inputs.prepare_paths("many", "txt")), 64),
    ),
    "load_files large": Case(
        lambda: _load_named_files("long"),
        1,
        lambda: plain.batch_rows(plain.read_files(inputs.prepare_paths("long", "txt")), 1),
    ),
    "parse_json narrow": Case(
        lambda: _parse_json_lines("narrow", {"c0": "int64"}), 65_536, lambda: _run_table_loop("narrow", "jsonl")
    ),
    "parse_json long": Case(
        lambda: _parse_json_lines("long", {"text": "string"}), 32, lambda: _run_table_loop("long", "jsonl")
    ),
    "regex short": Case(lambda: read_input("short").map({"text": "regex_replace(text, '[aeiou]+', '')"}), 1024),
    "tokenize_chat": Case(_build_chats, 1),
    "graph 200": Case(wide.build_graph, 1024),
    "chain 200": Case(
        lambda: functools.reduce(lambda ds, _: ds.map({"c0": "c0 + 1"}).skip(1), range(100), read_input("narrow")), 1024
    ),
    "bigtable_scan few": Case(lambda: _build_scan(prefix="row000000"), 1),
    "bigtable_scan all": Case(lambda: _build_scan(columns={"text": "f:text"}), 1024, _run_scan_loop),
    "bigtable_lookup few": Case(lambda: _build_lookup(prefix="row000000"), 1),
    "bigtable_lookup all": Case(_build_lookup, 256, _run_scan_loop),
    "bigtable_sample_keys": Case(lambda: fl.bigtable_sample_keys(_get_table_name()), 1),
    "bigtable_key_ranges": Case(lambda: fl.bigtable_key_ranges(_get_table_name()), 1),
}
