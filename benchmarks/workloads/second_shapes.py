"""A second input shape for each of `dense`, `batch_65536` and `long_strings`."""

import functools

import numpy as np

import inputs
from harness import DATA_DIRECTORY, Workload
from libraries import fl
from workloads import core, sidecar, wide

write_array = core.make_array_writer("dense_256.npy", lambda rng: rng.random((400, 256, 256, 3), np.float32))
dense = Workload("dense_256", 24, prepare=write_array)
dense.register("feedline")(lambda: fl.read_npy("dense_256.npy").shuffle().repeat().batch(24))
dense.register("tf", "gather")(lambda: core.build_tf_gather("dense_256.npy", 24))
dense.register("tf", "slices")(lambda: core.build_tf_slices("dense_256.npy").shuffle(400).repeat().batch(24))
dense.register("ray")(functools.partial(sidecar.build_ray_blocks, DATA_DIRECTORY / "dense_256.npy", 400))

vectors = wide.make_workload("batch_65536_long", 65_536, "long vectors", "npy", "tf_service")
vectors.register("feedline")(lambda: fl.read_npy(vectors.prepare()).shuffle().repeat().batch(65_536))
vectors.register("tf")(lambda: wide.build_tf_gather(65_536, "long vectors"))

strings = wide.make_workload("longer_strings", 8, "longer", "txt", "tf_service")
strings.register("feedline")(lambda: fl.read_text(inputs.prepare_directory("longer", "txt")).repeat().batch(8))
strings.register("tf")(lambda: wide.build_tf_lines("longer").repeat().batch(8))
