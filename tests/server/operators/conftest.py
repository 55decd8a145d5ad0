import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl


@pytest.fixture
def write_table(tmp_path):
    """Writes its keyword arguments as the columns of a new Parquet file, and returns a Dataset that reads it."""
    file_indices = itertools.count()

    def write_table(**columns):
        path = tmp_path / f"{next(file_indices)}.parquet"
        pq.write_table(pa.table(columns), path, row_group_size=100)
        return fl.read_parquet(path)

    return write_table
