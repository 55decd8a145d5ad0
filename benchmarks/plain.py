"""Plain loops that run in the trainer and use only NumPy and Arrow. Each makes one pass over its input."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

Batch = dict[str, Any]

_TABLE_READERS = {
    ".parquet": lambda path: pq.ParquetFile(path).read(),
    ".arrow": lambda path: pa.ipc.open_file(path).read_all(),
    ".csv": pyarrow.csv.read_csv,
    ".jsonl": pyarrow.json.read_json,
}


def read_tables(paths: Iterable[str], batch_size: int, window: int = 0) -> Iterator[Batch]:
    """Reads one whole file at a time, and shuffles within windows. Each file's last batch may be incomplete."""
    for path in paths:
        table = _TABLE_READERS[Path(path).suffix](path)
        columns = {name: column.to_numpy() for name, column in zip(table.column_names, table.columns, strict=True)}
        if window:
            order = np.arange(len(table))
            for start in range(0, len(table), window):
                np.random.default_rng().shuffle(order[start : start + window])
            columns = {name: values.take(order) for name, values in columns.items()}
        for start in range(0, len(table), batch_size):
            yield {name: values[start : start + batch_size] for name, values in columns.items()}


def batch_rows(rows: Iterable[Any], batch_size: int) -> Iterator[Batch]:
    rows = iter(rows)
    while batch := [*itertools.islice(rows, batch_size)]:
        yield {"value": batch}


def read_lines(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        yield from Path(path).read_text().splitlines()


def read_files(paths: Iterable[str]) -> Iterator[bytes]:
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            yield file.read()


def deduplicate(rows: Iterable[Any]) -> Iterator[Any]:
    seen = set()
    for row in rows:
        if row not in seen:
            seen.add(row)
            yield row
