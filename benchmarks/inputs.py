"""Tables of extreme shapes, in every format. Each is written on first use."""

import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from harness import DATA_DIRECTORY
from libraries import writers

WIDE_COLUMN_COUNT = 2000


def generate_words(rng: np.random.Generator, count: int, min_length: int, max_length: int) -> pa.Array:
    """Returns `count` strings of random letters and occasional spaces."""
    offsets = np.r_[0, rng.integers(min_length, max_length + 1, count).cumsum()].astype(np.int32)
    letters = rng.choice(np.frombuffer(b"abcdefghijklmnopqrstuvwxyz   ", np.uint8), offsets[-1])
    letters[offsets[:-1]] = letters[offsets[1:] - 1] = ord("w")
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(letters))


def _generate_keys(rng: np.random.Generator, row_count: int) -> pa.Array:
    return generate_words(rng, row_count // 2, 12, 36).take(rng.integers(0, row_count // 2, row_count))


def _generate_lists(rng: np.random.Generator, row_count: int) -> pa.Array:
    offsets = np.r_[0, np.minimum(rng.lognormal(4, 1, row_count).astype(int) + 1, 2000).cumsum()]
    return pa.ListArray.from_arrays(offsets, rng.integers(0, 100_000, offsets[-1], np.int32))


def _generate_wide_columns(rng: np.random.Generator, row_count: int) -> dict[str, np.ndarray]:
    return {
        f"c{index}": rng.integers(0, 10**6, row_count) if index % 4 == 0 else rng.random(row_count, np.float32)
        for index in range(WIDE_COLUMN_COUNT)
    }


class Shape(NamedTuple):
    file_count: int
    rows_per_file: int
    generate_columns: Callable[[np.random.Generator, int], dict[str, Any]]


SHAPES = {
    "tiny": Shape(1, 100, lambda rng, row_count: {"c0": rng.integers(0, 10**6, row_count)}),
    "narrow": Shape(4, 500_000, lambda rng, row_count: {"c0": rng.integers(0, 10**12, row_count)}),
    "wide": Shape(4, 4096, _generate_wide_columns),
    "short": Shape(4, 500_000, lambda rng, row_count: {"text": generate_words(rng, row_count, 3, 12)}),
    "long": Shape(4, 500, lambda rng, row_count: {"text": generate_words(rng, row_count, 10_000, 90_000)}),
    "longer": Shape(4, 60, lambda rng, row_count: {"text": generate_words(rng, row_count, 200_000, 600_000)}),
    "keys": Shape(1, 4_000_000, lambda rng, row_count: {"text": _generate_keys(rng, row_count)}),
    "lists": Shape(4, 50_000, lambda rng, row_count: {"tokens": _generate_lists(rng, row_count)}),
    "many": Shape(10_000, 20, lambda rng, row_count: {"text": generate_words(rng, row_count, 50, 150)}),
    "medium": Shape(100, 20_000, lambda rng, row_count: {f"c{index}": rng.random(row_count) for index in range(4)}),
    "vectors": Shape(
        1, 4_000_000, lambda rng, row_count: {"x": _to_vector_array(rng.random((row_count, 16), np.float32))}
    ),
    "long vectors": Shape(
        1, 1_000_000, lambda rng, row_count: {"x": _to_vector_array(rng.random((row_count, 50), np.float32))}
    ),
    "few vectors": Shape(
        10_000, 20, lambda rng, row_count: {"x": _to_vector_array(rng.random((row_count, 16), np.float32))}
    ),
}


def _to_vector_array(values: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _get_texts(table: pa.Table) -> list[bytes]:
    return table["text"].cast(pa.binary()).to_pylist()


def _write_arrow(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, 65_536)


def _write_npy(table: pa.Table, path: Path) -> None:
    np.save(path, table["x"].chunk(0).values.to_numpy().reshape(len(table), -1))


def _write_examples(table: pa.Table, path: Path) -> None:
    """Encoding in Python is slow, so the file repeats the table's first rows."""
    sample_rows = table.slice(0, max(100_000 // table.num_columns // 10, 20)).to_pylist()
    path.write_bytes(
        writers.encode_tfrecord(map(writers.serialize_example, sample_rows))
        * max(len(table) // len(sample_rows) // 2, 1)
    )


def _write_tar(table: pa.Table, path: Path) -> None:
    path.write_bytes(
        writers.encode_tar((f"{index:06}.txt", text) for index, text in enumerate(_get_texts(table.slice(0, 20_000))))
    )


def _write_megatron(table: pa.Table, path: Path) -> None:
    writers.write_megatron(path, [[tokens] for tokens in table["tokens"].to_numpy()], "int32")


_WRITERS: dict[str, Callable[[pa.Table, Path], Any]] = {
    "parquet": pq.write_table,
    "arrow": _write_arrow,
    "csv": pyarrow.csv.write_csv,
    "jsonl": lambda table, path: path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist())),
    "txt": lambda table, path: path.write_bytes(b"\n".join(_get_texts(table)) + b"\n"),
    "tfrecord": lambda table, path: path.write_bytes(writers.encode_tfrecord(_get_texts(table))),
    "examples": _write_examples,
    "tar": _write_tar,
    "npy": _write_npy,
    "megatron": _write_megatron,
}


@functools.cache
def prepare_directory(shape: str, format: str) -> Path:
    """Returns the directory of that shape and format, and writes its files if they do not exist."""
    path = DATA_DIRECTORY / "shapes" / f"{shape.replace(' ', '_')}_{format}"
    if not path.exists():
        shutil.rmtree(temporary_directory := path.with_name(".unfinished"), ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        (file_count, row_count, generate_columns), rng = SHAPES[shape], np.random.default_rng(7)
        for index in range(file_count):
            _WRITERS[format](pa.table(generate_columns(rng, row_count)), temporary_directory / f"{index:05}.{format}")
        temporary_directory.rename(path)
    return path


def prepare_paths(shape: str, format: str) -> list[str]:
    return sorted(map(str, prepare_directory(shape, format).iterdir()))
