"""Lazy numeric buffers must give the same values as NumPy, and must not retain much more memory than they use."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import feedline as fl
from feedline.schema import ColumnType
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import NumericColumn
from feedline_server.wire.frame_encoder import encode_frame
from support.in_process import InProcessServer


def encode_and_decode(column, compact):
    schema = {"x": ColumnType(column._array.dtype.name, column.shape[1:])}
    frame = encode_frame(Block(len(column), {"x": column}), schema, b"", compact)
    return frame.header, np.array([element["x"] for element in frame.decode_elements(schema)]).reshape(column.shape)


@pytest.mark.parametrize("seed", range(60))
def test_gather_buffer_random_operation_sequence_matches_numpy(seed):
    generator = np.random.default_rng(seed)
    dtype = generator.choice(["int16", "uint32", "int64", "float32"])
    row_shape = int(generator.choice([3, 700, 3001])), 2

    def generate_column(depth):
        if not depth:
            maximum, row_count = generator.choice([100, 30_000]), generator.integers(1, 60)
            array = generator.integers(0, maximum, (row_count, *row_shape)).astype(dtype)
            return NumericColumn(array), array
        column, array = generate_column(depth - 1)
        indices = generator.integers(0, len(array), generator.integers(1, 80))
        match generator.integers(4):
            case 0:
                return Block(len(array), {"x": column}).take_lazy(indices).columns["x"], array[indices]
            case 1:
                return column.take(indices), array[indices]
            case 2:
                return column.slice(indices[0], len(array)), array[indices[0] :]
        other, other_array = generate_column(depth - 1)
        columns = [column, column.slice(0, 0), other][:: generator.integers(1, 3)]
        return NumericColumn.concat(columns), np.vstack([array, other_array])

    column, array = generate_column(4)
    assert (column.shape, column.nbytes) == (array.shape, array.nbytes)
    for shape in (array.shape, (1, *array.shape), (len(array), 2 * row_shape[0])):
        for compact in (True, False):
            assert np.array_equal(encode_and_decode(column.reshape(*shape), compact)[1], array.reshape(shape))
    assert np.array_equal(column.values, array)


@pytest.mark.parametrize("seed", range(60))
def test_chunked_buffer_random_operation_sequence_matches_numpy(seed):
    generator = np.random.default_rng(seed)
    dtype, row_shape = generator.choice(["bool", "int16", "int64", "float32"]), [(), (3,), (2, 2)][seed % 3]
    maxima = generator.choice([2, 100, 30_000], generator.integers(2, 24))
    arrays = [
        generator.integers(0, maximum, (generator.integers(0, 4000), *row_shape)).astype(dtype)[:: 1 + maximum % 3]
        for maximum in maxima
    ]
    column, array = NumericColumn(arrays[0]), arrays[0]
    for next_array in arrays[1:]:
        start = int(generator.integers(len(array) // 4 + 1))
        stop = len(array) + len(next_array) - int(generator.integers(len(next_array) // 4 + 1))
        column = NumericColumn.concat([column, NumericColumn(next_array)]).slice(start, stop)
        array = np.r_[array, next_array][start:stop]
        assert (column.shape, column.nbytes) == (array.shape, array.nbytes)
        for compact in (True, False):
            assert np.array_equal(encode_and_decode(column.reshape(1, -1), compact)[1], array.reshape(1, -1))
    assert column.slice(5, 5).values.shape == (0, *row_shape)
    assert np.array_equal(column.take(order := generator.permutation(len(array))).values, array[order])


@pytest.mark.parametrize("seed", range(30))
def test_sequence_buffer_random_operation_sequence_matches_numpy(seed):
    generator = np.random.default_rng(seed)

    def generate_column():
        offsets = np.unique(np.r_[0, generator.integers(0, 6000, generator.choice([0, 5, 3000])), 6000])
        firsts = generator.integers(0, generator.choice([1, 200, 65_000, 10**6]), len(offsets) - 1)
        steps = generator.integers(0, 2, len(firsts))
        runs = [
            first + step * np.arange(length)
            for first, step, length in zip(firsts, steps, np.diff(offsets), strict=True)
        ]
        start, stop = sorted(generator.choice(61, 2, replace=False))
        column = NumericColumn.from_sequences(offsets, firsts, steps, (60, 100))
        return column.slice(start, stop), np.concatenate(runs).reshape(60, 100)[start:stop]

    columns, arrays = zip(generate_column(), generate_column(), generate_column(), strict=True)
    column, array = NumericColumn.concat(columns).reshape(-1, 50), np.concatenate(arrays).reshape(-1, 50)
    for compact in (True, False):
        assert np.array_equal(encode_and_decode(column.slice(1, len(column)), compact)[1], array[1:])
    assert np.array_equal(NumericColumn.concat([column, NumericColumn(column.values)]).values, np.r_[array, array])


def test_concat_of_many_small_slices_releases_source_arrays():
    blocks = [np.arange(1 << 16) for _ in range(20)]
    references = [*map(weakref.ref, blocks)]
    column = NumericColumn.concat([NumericColumn(block).slice(0, 1000) for block in blocks])
    del blocks
    assert all(reference() is None for reference in references)
    assert np.array_equal(column.values, np.tile(np.arange(1000), 20))


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("outlier", [255, 256, 65_535, 65_536, 2**32 - 1, 2**32, -1])
def test_downcast_width_fits_single_outlier(dtype, outlier):
    array = np.ones((3, 1000), dtype)
    array[2, 777] = np.array(outlier).astype(dtype)
    header, received = encode_and_decode(NumericColumn(array), compact=True)
    expected_width = next(width for width in (1, 2, 4, 8) if int(array.view(f"u{array.itemsize}").max()) < 256**width)
    assert np.array_equal(received, array)
    assert [*header.buffers] == [expected_width * array.size]


def test_non_temporal_copy_of_unaligned_rows_is_exact():
    array = np.random.default_rng(0).integers(0, 256, (40, 300_007), np.uint8)
    order = np.random.default_rng(1).permutation(40)
    assert np.array_equal(NumericColumn(array).take(order).values, array[order])


def test_sparse_selection_neither_retains_nor_pickles_source_array():
    array = np.zeros((4000, 1024), np.uint8)
    reference, column = (
        weakref.ref(array),
        NumericColumn.concat([NumericColumn(array), NumericColumn(np.ones((4000, 1024), np.uint8))]),
    )
    assert len(pickle.dumps(column.slice(0, 2))) < 4096
    selections = [
        column.take(np.array([5, 1])),
        NumericColumn.concat([column.slice(0, 2), NumericColumn(np.ones((400, 1024), np.uint8))]),
    ]
    del array, column
    gc.collect()
    assert reference() is None
    assert [len(selection) for selection in selections] == [2, 402]


@pytest.mark.parametrize(("world_size", "tail"), [(1, None), (3, "uneven"), (3, "drop"), (3, "pad")])
@pytest.mark.parametrize("width", [300, 5000])
def test_lazily_gathered_rows_reach_the_right_rank(tmp_path, world_size, tail, width):
    for index in range(3):
        np.save(
            tmp_path / f"{index}.npy",
            np.arange(101 * index, 101 * (index + 1), dtype="f4").repeat(width).reshape(-1, width),
        )
    local = InProcessServer(tmp_path, block_bytes=20 * width * 4, threads=3)
    for rank in range(world_size):
        rows, numbers = (
            local.read_elements(
                source.shuffle().repeat(2).batch(7), rank=rank, world_size=world_size, tail=tail, start=2
            )
            for source in (fl.read_npy("*.npy"), fl.range(303))
        )
        assert len(rows) == len(numbers) > 20
        for batch, expected in zip(rows, numbers, strict=True):
            assert np.array_equal(batch["value"], expected["value"][:, None].repeat(width, 1))
