"""Grouped columns must give the same results as separate ones."""

import gc
import pickle
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline._wire.frames import align_size
from feedline.schema import ColumnType
from feedline_server.columnar import column_map
from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.columnar.column_group import ColumnGroup
from feedline_server.columnar.column_map import GroupedColumns, group_columns
from feedline_server.columnar.columns import BinaryColumn, NumericColumn
from feedline_server.wire.frame_encoder import encode_frame
from support.in_process import InProcessServer
from support.values import to_python

DTYPES = ["int64", "float32", "bool", "int16", "float64", "uint8", "float16", "uint32"] * 3


def make_table(first_row, row_count):
    """Each value depends on its row and its column."""
    numbers = np.arange(first_row, first_row + row_count)
    columns = {
        f"c{index}": ((numbers * 7 + index) % 251 if index else numbers).astype(dtype)
        for index, dtype in enumerate(DTYPES)
    }
    return {"text": np.array([f"row {index}" for index in numbers], object), **columns}


def make_block(columns):
    texts = BinaryColumn.from_values([text.encode() for text in columns["text"]])
    return Block(
        len(texts), group_columns({name: texts if name == "text" else NumericColumn(columns[name]) for name in columns})
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_operation_sequence_matches_numpy(seed):
    generator = np.random.default_rng(seed)

    def generate_block(depth):
        if not depth:
            columns = make_table(generator.integers(10_000), generator.integers(1, 300))
            return make_block(columns), columns
        block, columns = generate_block(depth - 1)
        match generator.integers(4):
            case 0:
                rows = generator.integers(0, block.row_count, generator.integers(1, 2 * block.row_count + 1))
            case 1:
                rows = np.arange(generator.integers(block.row_count), block.row_count)
            case 2:
                rows = np.roll(np.arange(block.row_count), 17)
            case 3:
                other, other_columns = generate_block(depth - 1)
                return concat_blocks([block, other, block]), {
                    index: np.r_[columns[index], other_columns[index], columns[index]] for index in columns
                }
        return block.take(rows), {name: values[rows] for name, values in columns.items()}

    block, columns = generate_block(5)
    assert isinstance(block.columns, GroupedColumns)
    schema = {name: ColumnType("string" if name == "text" else array.dtype.name) for name, array in columns.items()}
    for variant, compact in ((block, False), (block, True), (pickle.loads(pickle.dumps(block)), False)):
        elements = [*encode_frame(variant, schema, b"", compact).decode_elements(schema)]
        for name, values in columns.items():
            assert [element[name] for element in elements] == values.tolist()


def test_frame_padding_is_zeroed():
    columns = make_table(0, 37)
    schema = {name: ColumnType("string" if name == "text" else array.dtype.name) for name, array in columns.items()}
    frame, contents = encode_frame(make_block(columns), schema, b"", False), []
    for stale_byte in (0, 255):
        frame.write_into(data := np.full(sum(map(align_size, frame.header.buffers)), stale_byte, np.uint8))
        contents.append(data.tobytes())
    assert contents[0] == contents[1]


def test_sparse_selection_releases_source_arrays():
    tables = [make_table(0, 1000) for _ in range(40)]
    references = [weakref.ref(table["c0"]) for table in tables]
    taken = make_block(tables[0]).take(np.array([5, 1]))
    concatenated = concat_blocks([make_block(table).slice(3, 5) for table in tables])
    del tables
    gc.collect()
    assert all(reference() is None for reference in references)
    assert taken.columns["c0"].values.tolist() == [5, 1]
    assert concatenated.columns["c0"].values.tolist() == [3, 4] * 40


@pytest.mark.parametrize("row_id", [-1, 10, 1 << 40])
def test_row_id_outside_chunks_raises(row_id):
    group = ColumnGroup.from_arrays([np.arange(10)])
    with pytest.raises(IndexError):
        ColumnGroup(group.chunks, np.array([3, row_id]), group.item_sizes).get_member(0)


def make_reordered_dataset():
    return fl.from_arrays(dict(reversed(make_table(5000, 90).items())))


PIPELINES = {
    "window": lambda dataset: dataset.shuffle(window=150).repeat(2).batch(32),
    "whole": lambda dataset: dataset.shuffle().batch(7, drop_remainder=True),
    "unbatched": lambda dataset: dataset.skip(3).take(200),
    "computed": lambda dataset: (
        dataset.filter("c0 % 7 != 0").map({"c1": "c1 + c4", "more": "c3 * 2"}).unique("c0").batch(50)
    ),
    "selective filter": lambda dataset: dataset.filter("c0 % 50 == 0").enumerate().shuffle(window=9).batch(4),
    "selected": lambda dataset: dataset.shuffle(window=100).select("c3", "text", "c1").batch(16),
    "renamed": lambda dataset: dataset.rename({"c0": "c1", "c1": "c0", "text": "name"}).shuffle(window=100).batch(16),
    "batches of batches": lambda dataset: dataset.batch(3, drop_remainder=True).shuffle(window=20).batch(4),
    "lists of lists": lambda dataset: dataset.batch(11).shuffle().batch(2),
    "rebatched": lambda dataset: dataset.batch(11).shuffle(window=5).unbatch().batch(64),
    "padded": lambda dataset: dataset.batch(11).batch(3, pad=0),
    "concatenated": lambda dataset: dataset.concatenate(make_reordered_dataset()).concatenate(dataset).batch(100),
    "mixed": lambda dataset: (
        fl.mix([dataset.repeat(), make_reordered_dataset().repeat(), dataset.shuffle().repeat()], [2, 1, 1])
        .take(999)
        .batch(40)
    ),
    "zipped": lambda dataset: fl.zip(dataset, fl.range(700)).shuffle(window=64).batch(10),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("stream_options", [{}, {"rank": 2, "world_size": 3, "tail": "pad", "start": 1}])
@pytest.mark.parametrize("compact", [False, True])
def test_grouping_does_not_change_stream(tmp_path, monkeypatch, name, stream_options, compact):
    for index in range(2):
        pq.write_table(pa.table(make_table(350 * index, 350)), tmp_path / f"{index}.parquet", row_group_size=120)
    dataset = PIPELINES[name](fl.read_parquet("*.parquet"))
    if not compact:
        monkeypatch.setattr("feedline_server.wire.frame_encoder._MAX_DOWNCAST_COLUMNS", 0)
    actual = InProcessServer(tmp_path, block_bytes=9000).read_elements(dataset, **stream_options)
    monkeypatch.setattr(column_map, "_MIN_GROUPED_ROW_BYTES", 10**9)
    expected = InProcessServer(tmp_path).read_elements(dataset, **stream_options)
    assert len(actual) > 0
    assert [[*element] for element in actual] == [[*element] for element in expected]
    assert [*map(to_python, actual)] == [*map(to_python, expected)]
