"""The formats that hold Arrow's tables: how to write each, and its source."""

import pyarrow as pa
import pyarrow.parquet as pq

import feedline as fl


def write_arrow(table, path, create_writer=pa.ipc.new_stream, **options):
    with create_writer(str(path), table.schema) as writer:
        writer.write_table(table, **options)


FORMATS = {
    "parquet": (pq.write_table, fl.read_parquet),
    "stream": (write_arrow, fl.read_arrow),
    "file": (lambda table, path: write_arrow(table, path, pa.ipc.new_file), fl.read_arrow),
}
