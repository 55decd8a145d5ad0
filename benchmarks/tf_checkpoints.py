"""Measures saving and restoring a tf.data iterator in the trainer. resuming.py runs it in the peers' environment."""

import json
import tempfile
import time
from itertools import islice
from pathlib import Path

import tensorflow as tf

from workloads.core import build_tf_slices


def measure_checkpoint(ds: tf.data.Dataset, batch_count: int) -> tuple[int, float, float]:
    """Returns the checkpoint's bytes, the seconds to save it, and the seconds to restore it and read one batch."""
    iterator, restored_iterator = iter(ds), iter(ds)
    list(islice(iterator, batch_count))
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        path = tf.train.Checkpoint(iterator=iterator).write(f"{directory}/state")
        save_end = time.perf_counter()
        tf.train.Checkpoint(iterator=restored_iterator).read(path).assert_consumed()
        next(restored_iterator)
        restore_end = time.perf_counter()
        return sum(file.stat().st_size for file in Path(directory).iterdir()), save_end - start, restore_end - save_end


tokens = measure_checkpoint(build_tf_slices("tokens.npy").shuffle(10_000).repeat().batch(32), 100)
unique = measure_checkpoint(build_tf_slices("ids.npy").unique().batch(1000), 1000)
print(json.dumps({"tokens": tokens, "unique": unique}))
