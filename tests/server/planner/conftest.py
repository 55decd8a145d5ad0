from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import to_python


@pytest.fixture
def unoptimized(tmp_path):
    """Like `local`, with the optimizer disabled."""
    return InProcessServer(tmp_path, optimize=False)


@pytest.fixture
def build_plan(local):
    def build_plan(dataset, server=local):
        return server.build_plan(dataset)

    return build_plan


@pytest.fixture
def check_equivalence(tmp_path):
    """Asserts equal descriptions and elements with and without the optimizer, and that states resume on the other."""

    def check_equivalence(dataset, epoch=0, **settings):
        servers = [InProcessServer(tmp_path, optimize=optimize, **settings) for optimize in (False, True)]
        infos = [server.create("dataset", dataset) for server in servers]
        assert infos[0] == infos[1]
        expected, actual = ([*map(to_python, server.stream("dataset", epoch=epoch))] for server in servers)
        assert [[*element.items()] for element in actual] == [[*element.items()] for element in expected]
        for first, second in (servers, servers[::-1]):
            stream, position = first.stream("dataset", epoch=epoch), 0
            for _ in range(3):
                position += len([*islice(stream, len(expected) // 3)])
                assert [*map(to_python, second.stream("dataset", state=stream.state_dict()))] == expected[position:]
        return expected

    return check_equivalence


@pytest.fixture
def write_parquet(tmp_path):
    def write_parquet(name, ids, column_count=4, corrupt_column=None):
        """Column `c{n}` holds `ids + 1000 * n`. The first row group of `corrupt_column` fails its checksum."""
        table = pa.table({f"c{index}": np.array(ids, np.int64) + 1000 * index for index in range(column_count)})
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path, row_group_size=30, write_page_checksum=True, use_dictionary=False)
        if corrupt_column is not None:
            chunk = pq.read_metadata(path).row_group(0).column(corrupt_column)
            data = bytearray(path.read_bytes())
            data[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
            path.write_bytes(data)
        return fl.read_parquet(name)

    return write_parquet
