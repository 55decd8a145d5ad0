"""Common file formats: one click log as TFRecord, Parquet, CSV and JSON Lines, and samples in tar shards."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import plain
from harness import DATA_DIRECTORY, Workload
from libraries import fl, ray_data, tf, writers

FLOAT_COLUMNS, INTEGER_COLUMNS = [f"f{index}" for index in range(13)], [f"c{index}" for index in range(26)]
SHARD_COUNT, WINDOW = 8, 65_536
#: Each shard is listed this many times, so that no peer starts a new pass while it is timed.
REPEAT_COUNT = 8


def get_shard_paths(suffix: str) -> list[str]:
    return [str(DATA_DIRECTORY / suffix / f"part{index}.{suffix}") for index in range(SHARD_COUNT)]


def make_shard_writer(suffix: str, write: Callable[[Path, np.random.Generator], None]) -> Callable[[], None]:
    def prepare() -> None:
        (DATA_DIRECTORY / suffix).mkdir(exist_ok=True)
        for index, path in enumerate(map(Path, get_shard_paths(suffix))):
            if not path.exists():
                write(temporary_path := path.with_name(".unfinished"), np.random.default_rng(index))
                temporary_path.rename(path)

    return prepare


def generate_clicks(rng: np.random.Generator, row_count: int) -> Any:
    """Returns a table whose ids are drawn from vocabularies of ten to ten million entries."""
    import pyarrow as pa

    floats = {name: rng.random(row_count, np.float32) for name in FLOAT_COLUMNS}
    return pa.table(
        floats | {name: rng.integers(0, 10 ** (1 + index % 7), row_count) for index, name in enumerate(INTEGER_COLUMNS)}
    )


def write_parquet(path: Path, rng: np.random.Generator) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(generate_clicks(rng, 250_000), path)


def write_csv(path: Path, rng: np.random.Generator) -> None:
    import pyarrow.csv

    pyarrow.csv.write_csv(generate_clicks(rng, 50_000), path)


def write_jsonl(path: Path, rng: np.random.Generator) -> None:
    import duckdb

    duckdb.from_arrow(generate_clicks(rng, 25_000)).query("clicks", f"copy clicks to '{path}' (format json)")


def write_tfrecord(path: Path, rng: np.random.Generator) -> None:
    def encode_varint(value: int) -> bytes:
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)

    def encode_field(field_number: int, data: bytes) -> bytes:
        return bytes([8 * field_number + 2]) + encode_varint(len(data)) + data

    def encode_entry(name: str, value: float) -> bytes:
        feature = (
            encode_field(2, encode_field(1, struct.pack("<f", value)))
            if name in FLOAT_COLUMNS
            else encode_field(3, encode_field(1, encode_varint(value)))
        )
        return encode_field(1, encode_field(1, name.encode()) + encode_field(2, feature))

    # Encoding in Python is slow, so each record is assembled from a random pre-encoded entry for each feature.
    entries = [
        np.array([encode_entry(name, value) for value in values], object)
        for name, values in generate_clicks(rng, 2000).to_pydict().items()
    ]
    rows = zip(*(rng.choice(choices, 50_000) for choices in entries), strict=True)
    path.write_bytes(writers.encode_tfrecord(encode_field(1, b"".join(row)) for row in rows))


def write_tar(path: Path, rng: np.random.Generator) -> None:
    samples = ({"bin": rng.bytes(rng.integers(4000, 16_000)), "cls": b"%d" % (index % 10)} for index in range(2000))
    members = ((f"{index:06}.{field}", data) for index, sample in enumerate(samples) for field, data in sample.items())
    path.write_bytes(writers.encode_tar(members))


def make_targets(peers: str) -> dict[str, float]:
    """Returns a target ratio of 2 for each of the space-separated `peers`."""
    return dict.fromkeys(peers.split(), 2)


TF_PEERS = "tf_service tf_local"
TF_BEST_SETTINGS = {"tf_local": ("", "prefetch")}
click_workload = Workload(
    "click",
    1024,
    prepare=make_shard_writer("tfrecord", write_tfrecord),
    target_ratios=make_targets(TF_PEERS) | {"tf_service": 3},
)
table_workload = Workload(
    "table",
    1024,
    prepare=make_shard_writer("parquet", write_parquet),
    target_ratios=make_targets("ray_data plain_loop"),
)
csv_workload = Workload(
    "csv",
    1024,
    prepare=make_shard_writer("csv", write_csv),
    target_ratios=make_targets(f"{TF_PEERS} ray_data plain_loop"),
)
# tf.data has no reader for JSON or tar.
jsonl_workload = Workload(
    "jsonl", 1024, prepare=make_shard_writer("jsonl", write_jsonl), target_ratios=make_targets("ray_data plain_loop")
)
tar_workload = Workload(
    "tar",
    64,
    prepare=make_shard_writer("tar", write_tar),
    target_ratios=make_targets("ray_data torch_loader plain_loop"),
)

click_workload.best_settings["tf_local"] = csv_workload.best_settings["tf_local"] = TF_BEST_SETTINGS["tf_local"]
tar_workload.best_settings["torch_loader"] = ("", "worker a core")

COLUMN_TYPES = dict.fromkeys(FLOAT_COLUMNS, "float32") | dict.fromkeys(INTEGER_COLUMNS, "int64")


def register_feedline(workload: Workload, build_rows: Callable[[], Any]) -> None:
    workload.register("feedline")(lambda: build_rows().batch(workload.batch_size))


def make_repeating_dataset(run_pass: Callable[[], Iterable[Any]]) -> Any:
    """Returns a PyTorch dataset that repeats the batches of `run_pass` indefinitely."""
    from torch.utils.data import IterableDataset

    class RepeatingDataset(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            return itertools.chain.from_iterable(run_pass() for _ in itertools.count())

    return RepeatingDataset()


def register_plain_loop(workload: Workload, run_pass: Callable[[], Iterable[Any]], setting_suffix: str = "") -> None:
    @workload.register("plain", f"PyTorch DataLoader without workers{setting_suffix}")
    def build_loader() -> Any:
        from torch.utils.data import DataLoader

        return DataLoader(make_repeating_dataset(run_pass), batch_size=None, collate_fn=lambda batch: batch)


def build_examples() -> Any:
    features = {name: fl.Feature(dtype) for name, dtype in COLUMN_TYPES.items()}
    return fl.read_tfrecord("tfrecord").shuffle(window=10_000).parse_example(features).repeat()


register_feedline(click_workload, build_examples)


@click_workload.register("tf")
def build_tf_examples() -> Any:
    features = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in COLUMN_TYPES.items()}
    records = (
        tf.data.TFRecordDataset(get_shard_paths("tfrecord"), buffer_size=4 << 20).shuffle(10_000).repeat().batch(1024)
    )
    return records.map(lambda batch: tf.io.parse_example(batch, features), num_parallel_calls=tf.data.AUTOTUNE)


# The 2 M rows take 520 MB when decoded, which is twice the server's cache, so every pass decodes them again.
register_feedline(table_workload, lambda: fl.read_parquet("parquet").shuffle(window=WINDOW).repeat())
register_plain_loop(
    table_workload, lambda: plain.read_tables(get_shard_paths("parquet"), 1024, window=WINDOW), ", over Arrow"
)
table_workload.register("ray")(
    lambda: (ray_data.read_parquet(get_shard_paths("parquet") * REPEAT_COUNT), {"local_shuffle_buffer_size": WINDOW})
)

register_feedline(csv_workload, lambda: fl.read_csv("csv").repeat())
register_plain_loop(csv_workload, lambda: plain.read_tables(get_shard_paths("csv"), 1024), ", over Arrow")
csv_workload.register("ray")(lambda: (ray_data.read_csv(get_shard_paths("csv") * REPEAT_COUNT), {}))


@csv_workload.register("tf")
def build_tf_csv() -> Any:
    defaults = [tf.constant([], dtype) for dtype in COLUMN_TYPES.values()]
    files = tf.data.Dataset.from_tensor_slices(get_shard_paths("csv"))
    lines = files.flat_map(lambda path: tf.data.TextLineDataset(path).skip(1)).repeat().batch(1024)
    return lines.map(lambda batch: tf.io.decode_csv(batch, defaults), num_parallel_calls=tf.data.AUTOTUNE)


register_feedline(jsonl_workload, lambda: fl.read_jsonl("jsonl").repeat())
register_plain_loop(jsonl_workload, lambda: plain.read_tables(get_shard_paths("jsonl"), 1024), ", over Arrow")
jsonl_workload.register("ray")(lambda: (ray_data.read_json(get_shard_paths("jsonl") * REPEAT_COUNT), {}))


def read_samples() -> Any:
    import webdataset

    dataset = webdataset.WebDataset(get_shard_paths("tar"), shardshuffle=False, workersplitter=None)
    return plain.batch_rows(dataset, 64)


register_feedline(tar_workload, lambda: fl.read_webdataset("tar").repeat())
register_plain_loop(tar_workload, read_samples, ", over WebDataset")
tar_workload.register("torch")(lambda: {"dataset": make_repeating_dataset(read_samples), "batch_size": None})
tar_workload.register("ray")(
    lambda: (ray_data.read_webdataset(get_shard_paths("tar") * REPEAT_COUNT, decoder=None), {})
)
