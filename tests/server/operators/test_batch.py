import numpy as np
import pytest

import feedline as fl
from support.in_process import InProcessServer
from support.values import flatten_batches, to_python


def make_zeros(*shape, dtype="int32"):
    return fl.from_arrays({"value": np.zeros(shape, dtype)})


def get_type_names(local, dataset):
    return {name: str(column_type) for name, column_type in local.describe(dataset).schema.items()}


def concatenate_rows(*arrays):
    first, *others = (fl.from_arrays({"x": np.asarray(array)[None]}) for array in arrays)
    for other in others:
        first = first.concatenate(other)
    return first


def test_batch_is_ragged_if_only_first_dimension_varies(local):
    (batch,) = local.read_elements(make_zeros(1, 2, 3).concatenate(make_zeros(2, 1, 3)).batch(3))
    assert isinstance(batch["value"], fl.Ragged)
    assert (batch["value"].values.shape, batch["value"].offsets.tolist()) == ((4, 3), [0, 2, 3, 4])


def test_batch_error_names_both_unequal_shapes(local):
    dataset = make_zeros(2, 2, 2).concatenate(make_zeros(2, 2, 3))
    assert [batch["value"].shape for batch in local.read_elements(dataset.batch(2))] == [(2, 2, 2), (2, 2, 3)]
    with pytest.raises(fl.InvalidArgumentError, match=r"\(batch\).*\[2,2\] and \[2,3\].*pad="):
        local.read(dataset.batch(3))


def test_batch_size_may_exceed_input_length(local):
    assert flatten_batches(local.read_elements(fl.range(3).batch(10**15))) == [0, 1, 2]


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_padded_lists_have_length_columns(drop_remainder, local, write_table):
    dataset = write_table(t=[[1, 2, 3], [], [4], [5, 6]], s=[["a"], ["b", None], [], []], n=[0, 1, 2, 3])
    size = 2 if drop_remainder else "?"
    padded = dataset.batch(2, pad={"t": -1, "s": "<pad>"}, drop_remainder=drop_remainder)
    assert get_type_names(local, padded) == {
        "t": f"int64[{size},?]",
        "t_length": f"int64[{size}]",
        "s": f"string[{size},?]",
        "s_length": f"int64[{size}]",
        "n": f"int64[{size}]",
    }
    first, second = local.read(padded)
    assert (first["t"], first["t_length"], second["t"]) == ([[1, 2, 3], [-1, -1, -1]], [3, 0], [[4, -1], [5, 6]])
    assert (first["s"], second["s"], second["s_length"]) == ([["a", "<pad>"], ["b", None]], [[], []], [0, 0])

    fixed = dataset.batch(2, pad=0, pad_to=3, drop_remainder=drop_remainder)
    assert get_type_names(local, fixed)["t"] == f"int64[{size},3]"
    assert flatten_batches(local.read_elements(fixed), "t") == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [5, 6, 0]]
    assert flatten_batches(local.read_elements(fixed), "s")[0] == ["a", "", ""]
    assert isinstance(local.read_elements(dataset.batch(2, pad={"s": ""}))[0]["t"], fl.Ragged)


@pytest.mark.parametrize("seed", range(12))
def test_padding_matches_numpy_for_unequal_shapes(seed, local):
    random = np.random.default_rng(seed)
    rank = seed % 4 + 1
    arrays = [random.random(random.integers(seed % 3 > 0, 4, rank), np.float32) for _ in range(7)]
    batches = local.read_elements(concatenate_rows(*arrays).batch(3, pad=np.nan))
    for index, batch in enumerate(batches):
        rows = arrays[3 * index : 3 * index + 3]
        shapes = np.array([array.shape for array in rows])
        pad_widths = shapes.max(axis=0) - shapes
        expected = [
            np.pad(a, [(0, n) for n in widths], constant_values=np.nan)
            for a, widths in zip(rows, pad_widths, strict=True)
        ]
        np.testing.assert_array_equal(batch["x"], np.stack(expected), strict=True)
        assert to_python(batch.get("x_shape", batch.get("x_length"))) in (shapes.tolist(), shapes[:, 0].tolist())
    assert len(batches) == 3


def test_padding_sparse_column_changes_only_its_shape(local):
    dataset = fl.from_sparse([[0, 3]], [1], [1, 4]).concatenate(fl.from_sparse([[0, 7]], [2], [1, 10**9]))
    assert local.read(dataset.batch(2, pad=0)) == [
        {
            "value": {"indices": [[0, 3], [1, 7]], "values": [1, 2], "dense_shape": [2, 10**9]},
            "value_shape": [[4], [10**9]],
        }
    ]


def test_padded_final_batch_resumes_on_other_ranks_with_tail_padding(local, write_table):
    dataset = write_table(t=[[n] * (n % 3) for n in range(7)])
    stream = local.stream(local.describe(dataset.batch(2, pad=9)).name)
    next(stream)
    options = {"state": stream.state_dict(), "world_size": 2, "tail": "pad"}
    assert [local.read(dataset.batch(3, pad=9), rank=rank, **options) for rank in range(2)] == [
        [{"t": [[2, 2], [9, 9], [4, 9]], "t_length": [2, 0, 1], "_valid": [True] * 3}],
        [{"t": [[5, 5], [9, 9], [9, 9]], "t_length": [2, 0, 0], "_valid": [True, True, False]}],
    ]
    with pytest.raises(fl.FailedPreconditionError):
        local.read(dataset.batch(3, pad=0), **options)


def test_oversized_padding_is_rejected_before_allocation(tmp_path):
    dataset = concatenate_rows(np.zeros((1, 10**5)), np.zeros((10**5, 1))).batch(2, pad=0)
    with pytest.raises(fl.ResourceExhaustedError, match=r"149.01 GiB.*--max-element-bytes"):
        InProcessServer(tmp_path).read_elements(dataset)
    with pytest.raises(fl.ResourceExhaustedError, match="--max-element-bytes"):
        InProcessServer(tmp_path).describe(concatenate_rows([1], [1, 2]).batch(2, pad_to=10**12))
