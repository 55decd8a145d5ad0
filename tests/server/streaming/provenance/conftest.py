import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl


@pytest.fixture
def corpora(tmp_path):
    """Two sources of documents. All tokens of the first are 1, and all of the second are 2."""
    for token, (name, row_count, max_length) in enumerate([("a", 23, 5), ("b", 11, 14)], 1):
        lengths = np.random.default_rng(token).integers(1, max_length, row_count)
        table = pa.table({"tokens": [[token] * length for length in lengths], "number": range(row_count)})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=7)
    return fl.read_parquet("a.parquet"), fl.read_parquet("b.parquet")
