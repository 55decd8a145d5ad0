"""Plans over Parquet files with 40 columns: a projection after a filter and a shuffle, and mixes of many sources.

Every input is a hard link to one file. There are enough links that the decoded rows never fit in the server's cache.
"""

import functools
import shutil
from typing import Any

import numpy as np

from harness import DATA_DIRECTORY, Workload
from libraries import fl

COLUMN_COUNT, ROWS_PER_FILE, BATCH_SIZE = 40, 250_000, 1024
SOURCE_COUNT, FILES_PER_SOURCE = 40, 2
DIRECTORY = DATA_DIRECTORY / "parquet_40_columns"


def write_sources() -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if DIRECTORY.exists():
        return
    shutil.rmtree(temporary_directory := DIRECTORY.with_suffix(".tmp"), ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    rng, original_path = np.random.default_rng(0), temporary_directory / ".original.parquet"
    columns = {
        f"c{index}": rng.random(ROWS_PER_FILE) if index % 2 else rng.integers(0, 10**6, ROWS_PER_FILE)
        for index in range(COLUMN_COUNT)
    }
    pq.write_table(pa.table(columns), original_path)
    # Distinct file names give the sources distinct pins, so that they share no cache entries.
    for source_index in range(SOURCE_COUNT):
        for file_index in range(FILES_PER_SOURCE):
            (temporary_directory / f"source{source_index:02}-{file_index}.parquet").hardlink_to(original_path)
    temporary_directory.rename(DIRECTORY)


def build_projection() -> Any:
    rows = fl.read_parquet(DIRECTORY).filter("c0 % 4 != 0").shuffle(window=65_536)
    return rows.select("c1", "c2").repeat().batch(BATCH_SIZE)


def build_mix(source_count: int) -> Any:
    sources = [fl.read_parquet(f"{DIRECTORY}/source{index:02}-*.parquet").repeat() for index in range(source_count)]
    return fl.mix(sources, [1] * source_count).batch(BATCH_SIZE)


Workload("projection", BATCH_SIZE, prepare=write_sources).register("feedline")(build_projection)
for count in (4, 40):
    Workload(f"mix_{count}", BATCH_SIZE, prepare=write_sources).register("feedline")(
        functools.partial(build_mix, count)
    )
