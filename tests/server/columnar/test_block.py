"""Block's operations, which must behave the same whether or not its columns are grouped."""

import weakref

import numpy as np
import pytest

from feedline_server.columnar.block import Block, gather_from_chunks, gather_from_sources
from feedline_server.columnar.columns import BinaryColumn, ListColumn, NumericColumn, TensorColumn
from feedline_server.columnar.grouping import group_indices


@pytest.fixture(params=[2, 20], ids=["ungrouped", "grouped"])
def block(request):
    columns = {f"c{index}": NumericColumn(np.arange(3) + index) for index in range(request.param)}
    columns["text"] = BinaryColumn.from_values([b"a", None, b"bc"])
    return Block.from_table(3, columns).with_origins(np.arange(3))


def to_lists(block):
    return {name: [buffer.tolist() for buffer in column.get_buffers()] for name, column in block.columns.items()}


def test_with_columns_replaces_in_position_and_appends(block):
    result = block.with_columns({"new": NumericColumn(np.ones(3)), "c0": NumericColumn(np.zeros(3))})
    assert [*to_lists(result).items()] == [*(to_lists(block) | {"c0": [[0, 0, 0]], "new": [[1, 1, 1]]}).items()]
    assert result.origins is block.origins
    assert to_lists(block)["c0"] == [[0, 1, 2]]


def test_rename_swaps_names_and_keeps_other_columns(block):
    names = {"c0": "text", "text": "c0"}
    result = block.rename(names)
    assert [*to_lists(result).items()] == [(names.get(name, name), value) for name, value in to_lists(block).items()]
    assert result.origins is block.origins


def test_select_keeps_only_named_columns(block):
    result = block.select(["text", "c1"])
    assert to_lists(result) == {name: to_lists(block)[name] for name in ("text", "c1")}
    assert result.origins is block.origins


def test_compact_releases_source_buffers():
    numbers, data = np.arange(1000), np.full(2000, ord("x"), np.uint8)
    lists = ListColumn(np.arange(1001), NumericColumn(numbers))
    columns = {f"c{index}": NumericColumn(numbers) for index in range(20)}
    columns |= {"text": BinaryColumn.from_lengths(np.full(1000, 2), data), "tensor": TensorColumn(lists, lists)}
    block = Block.from_table(1000, columns).slice(5, 8)
    expected, compacted, references = to_lists(block), block.compact(), [weakref.ref(numbers), weakref.ref(data)]
    del numbers, data, lists, columns, block
    assert [reference() for reference in references] == [None, None]
    assert to_lists(compacted) == expected


@pytest.mark.parametrize("source_indices", [[4], [2, 2, 0, 1], [1, 0, 1], [3, 1] * 50])
def test_gather_from_sources_reads_each_source_once(source_indices):
    calls = []

    def take(source_index, row_indices):
        calls.append(source_index)
        return Block(len(row_indices), {"x": NumericColumn(1000 * source_index + row_indices)})

    source_indices, row_indices = np.array(source_indices), np.arange(len(source_indices))[::-1]
    block = gather_from_sources(source_indices, row_indices, take)
    assert np.array_equal(block.columns["x"].values, 1000 * source_indices + row_indices)
    assert sorted(calls) == np.unique(source_indices).tolist()


def test_gather_from_chunks_skips_empty_chunks():
    def take(chunk_index, indices):
        return Block(len(indices), {"x": NumericColumn(100 * chunk_index + indices)})

    block = gather_from_chunks(np.array([0, 3, 3, 5]), np.array([3, 0, 6, 2]), take)
    assert block.columns["x"].values.tolist() == [200, 0, 301, 2]


@pytest.mark.parametrize(("keys", "expected"), [([], {}), ([7], {7: [0]}), ([5, -1, 5, -1], {-1: [1, 3], 5: [0, 2]})])
def test_group_indices_is_stable(keys, expected):
    groups = group_indices(np.array(keys, np.int64))
    assert groups.keys.tolist() == [*expected]
    assert [indices.tolist() for indices in groups.split()] == [*expected.values()]
