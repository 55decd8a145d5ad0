import hashlib

import numpy as np
import pytest

import feedline as fl
from feedline.schema import ColumnType
from feedline_server.columnar.columns import ListColumn, NumericColumn, column_from_buffers
from feedline_server.operators.cache import chunks
from feedline_server.operators.cache.records import decode_buffers, encode_records
from support.caching import get_cache_directory, list_chunk_paths, wait_for_fills


def generate_values(rng, dtype):
    """Returns values near the limits of each encoding, or arithmetic sequences that may wrap around."""
    count = rng.choice([0, 1, 3, 4, 15, 16, 17, 64, 65, 200, 1000])
    if rng.random() < 0.5:
        high = rng.choice([2, 2**16, 2**16 + 1, 2**32, 2**32 + 1])
        return rng.integers(rng.choice([-100, 0, high - 2]), high, count).astype(dtype)
    lengths = np.diff(np.sort(rng.integers(0, count + 1, rng.integers(5))), prepend=0, append=count)
    runs = [rng.choice([0, -5, 2**31 - 20]) + rng.choice([0, 1, -3]) * np.arange(length) for length in lengths]
    return np.concatenate(runs).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64", "uint64", "float32"])
def test_records_decode_to_their_rows_in_any_order(dtype):
    rng = np.random.default_rng(0)
    rows = [generate_values(rng, dtype) for _ in range(300)]
    column = ListColumn.from_counts(np.array([*map(len, rows)]), NumericColumn(np.concatenate(rows)))
    data, offsets = encode_records([column], len(rows))

    indices = rng.integers(0, len(rows), 600)
    decoded = column_from_buffers(ColumnType(dtype, (None,)), len(indices), decode_buffers(data, offsets[indices]))
    assert decoded.counts.tolist() == [len(rows[index]) for index in indices]
    assert decoded.items.values.tobytes() == b"".join(rows[index].tobytes() for index in indices)
    assert encode_records([column.slice(7, 90)], 83).data.tobytes() == data[offsets[7] : offsets[90]].tobytes()


def test_pack_takes_little_more_than_two_bytes_per_token():
    tokens = np.random.default_rng(0).integers(0, 50_257, (4, 2048), np.int32)
    segment_ids, positions = np.divmod(np.tile(np.arange(2048, dtype=np.int32), (4, 1)), np.int32(500))
    records = encode_records(map(NumericColumn, (tokens, segment_ids + 1, positions)), 4)
    assert len(records.data) < 2.1 * tokens.size


def test_stored_bytes_change_only_with_format_number(local):
    """Servers of different releases share a store, so new bytes need new keys."""
    tokens = np.arange(640, dtype=np.int32).reshape(10, 64)
    columns = {"runs": tokens, "narrow": tokens**2 % 999, "wide": tokens.astype(np.int64) ** 2, "text": [*"abcdefghij"]}
    local.create("ds", fl.from_arrays(columns).cache())
    wait_for_fills(local)
    paths = [*list_chunk_paths(local), *get_cache_directory(local).glob("*/manifest")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
    assert (chunks.FORMAT, len(paths), digest) == (1, 4, "d0b75c53657f98ab")
