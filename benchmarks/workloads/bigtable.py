"""A scan of two columns of a table in Google's emulator, compared with the client library's `read_rows`."""

import atexit
import functools
import itertools
import os
import random
from collections.abc import Iterator
from typing import Any

from harness import Workload
from libraries import bigtable_support, fl

ROW_COUNT, BATCH_SIZE = 40_000, 1024


def start_emulator() -> None:
    """Starts the emulator, writes the table, and sets the environment variables by which subprocesses find it."""
    emulator, rng = bigtable_support.Emulator(), random.Random(0)
    atexit.register(emulator.stop)
    table = emulator.create_table()
    for start in range(0, ROW_COUNT, 5000):
        indices = range(start, start + 5000)
        cells = ({"f:label": index.to_bytes(8), "f:text": rng.randbytes(100)} for index in indices)
        emulator.write(table, dict(zip((b"row%08d" % index for index in indices), cells, strict=True)))
    os.environ.update(BIGTABLE_EMULATOR_HOST=emulator.address, FEEDLINE_ALLOW_BIGTABLE=table)


workload = Workload(
    "bigtable", rows_per_pass=ROW_COUNT - BATCH_SIZE, prepare=start_emulator, target_ratios={"plain_loop": 1}
)


@workload.register("feedline")
def build_scan() -> Any:
    columns = {"label": fl.Cell("f:label", "int64"), "text": "f:text"}
    return fl.bigtable_scan(os.environ["FEEDLINE_ALLOW_BIGTABLE"], columns).batch(BATCH_SIZE)


def read_rows(newest_only: bool) -> Iterator[Any]:
    from google.cloud.bigtable.data import BigtableDataClient, ReadRowsQuery, row_filters

    _, project, _, instance, _, name = os.environ["FEEDLINE_ALLOW_BIGTABLE"].split("/")
    query = ReadRowsQuery(row_filter=row_filters.CellsColumnLimitFilter(1) if newest_only else None)
    rows = BigtableDataClient(project=project).get_table(instance, name).read_rows_stream(query)
    values = ((row.row_key, int(row.cells[0]), row.cells[1].value) for row in rows)
    while batch := [*itertools.islice(values, BATCH_SIZE)]:
        yield batch


workload.register("plain", "read_rows, no filter")(functools.partial(read_rows, False))
workload.register("plain", "read_rows, newest cells")(functools.partial(read_rows, True))
