"""Extreme shapes: batches of 1 and 65,536, 1 and 2,000 columns, short and long strings, many files, a large graph."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import inputs
import plain
from harness import Workload
from libraries import fl, ray_data, tf
from workloads.files import TF_BEST_SETTINGS, TF_PEERS, make_targets, register_feedline, register_plain_loop

SOURCE_COUNT = 50


def make_workload(name: str, batch_size: int, shape: str, format: str, peers: str, **options: Any) -> Workload:
    prepare = functools.partial(inputs.prepare_directory, shape, format)
    return Workload(
        name,
        batch_size,
        prepare=prepare,
        target_ratios=make_targets(peers),
        best_settings={**TF_BEST_SETTINGS},
        **options,
    )


@functools.cache
def load_vectors(shape: str = "vectors") -> np.ndarray:
    return np.load(inputs.prepare_paths(shape, "npy")[0])


def build_tf_gather(batch_size: int, shape: str = "vectors") -> Any:
    """Gathers at least 1,024 rows at a time, and generates each permutation in one call."""
    rows, gather_size = tf.constant(load_vectors(shape)), max(batch_size, 1024)
    row_count = len(rows) // gather_size * gather_size
    orders = tf.data.Dataset.range(2**40).map(lambda _: tf.random.shuffle(tf.range(len(rows)))[:row_count])
    indices = orders.prefetch(1).flat_map(
        lambda order: tf.data.Dataset.from_tensor_slices(tf.reshape(order, [-1, gather_size]))
    )
    blocks = indices.map(lambda block_indices: tf.gather(rows, block_indices), num_parallel_calls=tf.data.AUTOTUNE)
    return blocks if gather_size == batch_size else blocks.rebatch(batch_size)


def gather_batches(rows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    order = np.random.default_rng().permutation(len(rows))
    return (
        rows.take(order[start : start + batch_size], axis=0)
        for start in range(0, len(rows) - batch_size + 1, batch_size)
    )


for name, batch_size in (("batch_1", 1), ("batch_65536", 65_536)):
    workload = make_workload(name, batch_size, "vectors", "npy", f"{TF_PEERS} plain_loop")
    register_feedline(workload, lambda: fl.read_npy(inputs.prepare_directory("vectors", "npy")).shuffle().repeat())
    workload.register("tf")(functools.partial(build_tf_gather, batch_size))
    register_plain_loop(workload, lambda batch_size=batch_size: gather_batches(load_vectors(), batch_size))

for name, shape, batch_size in (("columns_1", "narrow", 1000), ("columns_2000", "wide", 256)):
    workload = make_workload(name, batch_size, shape, "parquet", "ray_data plain_loop")
    register_feedline(
        workload, lambda shape=shape: fl.read_parquet(inputs.prepare_directory(shape, "parquet")).repeat()
    )
    workload.register("ray")(
        lambda shape=shape: (ray_data.read_parquet(inputs.prepare_paths(shape, "parquet") * 16), {})
    )
    register_plain_loop(
        workload,
        lambda shape=shape, batch_size=batch_size: plain.read_tables(
            inputs.prepare_paths(shape, "parquet"), batch_size
        ),
    )


def build_tf_lines(shape: str) -> Any:
    return tf.data.TextLineDataset(inputs.prepare_paths(shape, "txt"), buffer_size=4 << 20)


def read_lines(shape: str) -> Iterator[str]:
    return plain.read_lines(inputs.prepare_paths(shape, "txt"))


for name, shape, batch_size in (("short_strings", "short", 1000), ("long_strings", "long", 20)):
    workload = make_workload(name, batch_size, shape, "txt", f"{TF_PEERS} plain_loop")
    register_feedline(workload, lambda shape=shape: fl.read_text(inputs.prepare_directory(shape, "txt")).repeat())
    workload.register("tf")(lambda shape=shape, batch_size=batch_size: build_tf_lines(shape).repeat().batch(batch_size))
    register_plain_loop(
        workload, lambda shape=shape, batch_size=batch_size: plain.batch_rows(read_lines(shape), batch_size)
    )

unique_workload = make_workload(
    "unique_strings", 1024, "keys", "txt", "tf_local plain_loop", rows_per_pass=inputs.SHAPES["keys"].rows_per_file
)
register_feedline(unique_workload, lambda: fl.read_text(inputs.prepare_directory("keys", "txt")).unique())
unique_workload.register("tf")(lambda: build_tf_lines("keys").unique().batch(1024))
unique_workload.register("plain", "a set")(lambda: plain.batch_rows(plain.deduplicate(read_lines("keys")), 1024))

files_workload = make_workload("small_files", 50, "many", "txt", f"{TF_PEERS} plain_loop")
register_feedline(files_workload, lambda: fl.read_files(inputs.prepare_directory("many", "txt")).shuffle().repeat())
register_plain_loop(
    files_workload,
    lambda: plain.batch_rows(plain.read_files(np.random.permutation(inputs.prepare_paths("many", "txt")).tolist()), 50),
)


@files_workload.register("tf")
def build_tf_files() -> Any:
    paths = tf.data.Dataset.from_tensor_slices(inputs.prepare_paths("many", "txt")).shuffle(10_000).repeat()
    return paths.map(lambda path: (path, tf.io.read_file(path)), num_parallel_calls=tf.data.AUTOTUNE).batch(50)


shards_workload = make_workload("small_shards", 1000, "many", "tfrecord", TF_PEERS)
register_feedline(shards_workload, lambda: fl.read_tfrecord(inputs.prepare_directory("many", "tfrecord")).repeat())
shards_workload.register("tf")(
    lambda: tf.data.TFRecordDataset(inputs.prepare_paths("many", "tfrecord")).repeat().batch(1000)
)


def build_graph() -> Any:
    """Returns a mix of 50 sources, each shuffled, mapped and repeated."""
    sources = [fl.range(10_000 * index, 10_000 * (index + 1)).shuffle(seed=index) for index in range(SOURCE_COUNT)]
    mapped = [ds.map({"value": f"value * 3 + {index}"}).repeat() for index, ds in enumerate(sources)]
    return fl.mix(mapped, range(1, SOURCE_COUNT + 1))


def build_tf_graph() -> Any:
    """Shuffles and maps each source as one tensor, which is much faster than per row."""

    def build_source(index: int) -> Any:
        passes = tf.data.Dataset.from_tensors(np.arange(10_000 * index, 10_000 * (index + 1))).repeat()
        return passes.map(lambda values: tf.random.shuffle(values) * 3 + index).unbatch()

    weights = np.arange(1, SOURCE_COUNT + 1)
    return tf.data.Dataset.sample_from_datasets(
        [*map(build_source, range(SOURCE_COUNT))], weights / weights.sum()
    ).batch(1024)


graph_workload = Workload("graph_200", 1024, target_ratios=make_targets(TF_PEERS), best_settings={**TF_BEST_SETTINGS})
register_feedline(graph_workload, build_graph)
graph_workload.register("tf")(build_tf_graph)
