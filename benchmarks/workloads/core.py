"""The basic operators, and arrays from .npy files."""

from collections.abc import Callable
from typing import Any

import numpy as np

from harness import DATA_DIRECTORY, Workload
from libraries import fl, ray_data, tf


def make_array_writer(file_name: str, generate: Callable[[np.random.Generator], np.ndarray]) -> Callable[[], None]:
    def prepare() -> None:
        if not (DATA_DIRECTORY / file_name).exists():
            np.save(DATA_DIRECTORY / file_name, generate(np.random.default_rng(0)))

    return prepare


def generate_ids(rng: np.random.Generator) -> np.ndarray:
    """Returns 4 M ids, of which 1.7 M are distinct, from the whole range of int64."""
    return rng.integers(-(2**63), 2**63, 2_000_000)[rng.integers(0, 2_000_000, 4_000_000)]


def write_sparse_matrix() -> None:
    import scipy.sparse

    if not (DATA_DIRECTORY / "sparse.npz").exists():
        rng = np.random.default_rng(0)
        offsets = np.concatenate([[0], rng.integers(0, 40, 200_000).cumsum()])
        csr_arrays = rng.random(offsets[-1], np.float32), rng.integers(0, 2**20, offsets[-1]), offsets
        matrix = scipy.sparse.csr_array(csr_arrays, (200_000, 2**20))
        matrix.sum_duplicates()
        scipy.sparse.save_npz(DATA_DIRECTORY / "sparse.npz", matrix, compressed=False)


single_workload = Workload("single", target_ratios={"tf_service": 50})
range_workload = Workload("range", 1024, target_ratios={"tf_service": 20})
unique_workload = Workload(
    "unique",
    rows_per_pass=4_000_000,
    prepare=make_array_writer("ids.npy", generate_ids),
    target_ratios={"tf_service": 20},
)
sparse_workload = Workload("sparse", 512, prepare=write_sparse_matrix, target_ratios={"tf_service": 10})
tokens_workload = Workload(
    "tokens",
    32,
    prepare=make_array_writer("tokens.npy", lambda rng: rng.integers(0, 50_000, (32_768, 2048), np.int32)),
    target_ratios={"tf_service": 2},
)
dense_workload = Workload(
    "dense",
    32,
    prepare=make_array_writer("dense.npy", lambda rng: rng.random((512, 224, 224, 3), np.float32)),
    target_ratios={"tf_service": 2},
)
single_workload.best_settings["tf_service"] = ("", "plain")
range_workload.best_settings["tf_service"] = unique_workload.best_settings["tf_service"] = ("", "untuned")
for workload in (single_workload, range_workload, unique_workload, sparse_workload):
    workload.target_ratios["tf_local"] = 2
range_workload.target_ratios["ray_data"] = 2
sparse_workload.best_settings["tf_local"] = ("slices", "prefetch")
sparse_workload.best_settings["tf_service"] = ("slices", "compressed")
tokens_workload.best_settings["tf_service"] = ("gather", "untuned")
dense_workload.best_settings["tf_service"] = ("slices", "untuned")


def load_tf_matrix() -> Any:
    import scipy.sparse

    matrix = scipy.sparse.load_npz(DATA_DIRECTORY / "sparse.npz").tocoo()
    return tf.SparseTensor(np.column_stack(matrix.coords).astype(np.int64), matrix.data, matrix.shape)


def build_tf_slices(file_name: str) -> Any:
    return tf.data.Dataset.from_tensor_slices(np.load(DATA_DIRECTORY / file_name))


def build_tf_gather(file_name: str, batch_size: int = 32) -> Any:
    rows = tf.constant(np.load(DATA_DIRECTORY / file_name))
    batches = tf.data.Dataset.range(len(rows)).shuffle(len(rows)).repeat().batch(batch_size)
    return batches.map(lambda indices: tf.gather(rows, indices), num_parallel_calls=tf.data.AUTOTUNE)


single_workload.register("feedline")(lambda: fl.range(10**12))
single_workload.register("tf")(lambda: tf.data.Dataset.range(10**12))

range_workload.register("feedline")(lambda: fl.range(10**6).concatenate(fl.range(10**12)).batch(1024))
range_workload.register("tf")(
    lambda: tf.data.Dataset.range(10**6).concatenate(tf.data.Dataset.range(10**12)).batch(1024)
)
range_workload.register("ray")(lambda: (ray_data.range(10**8), {}))

unique_workload.register("feedline")(lambda: fl.read_npy("ids.npy").unique().batch(1024))
unique_workload.register("tf")(lambda: build_tf_slices("ids.npy").unique().batch(1024))

sparse_workload.register("feedline")(lambda: fl.read_sparse("sparse.npz").repeat().batch(512))
sparse_workload.register("tf", "slices")(
    lambda: tf.data.Dataset.from_tensor_slices(load_tf_matrix()).repeat().batch(512)
)
sparse_workload.register("tf", "sparse slices")(
    lambda: (
        tf.compat.v1.data.Dataset.from_sparse_tensor_slices(load_tf_matrix()).map(tf.SparseTensor).repeat().batch(512)
    )
)

for workload, file_name, buffer_size in ((tokens_workload, "tokens.npy", 10_000), (dense_workload, "dense.npy", 512)):
    workload.register("feedline")(lambda file_name=file_name: fl.read_npy(file_name).shuffle().repeat().batch(32))
    workload.register("tf", "slices")(
        lambda file_name=file_name, buffer_size=buffer_size: (
            build_tf_slices(file_name).shuffle(buffer_size).repeat().batch(32)
        )
    )
    workload.register("tf", "gather")(lambda file_name=file_name: build_tf_gather(file_name))
