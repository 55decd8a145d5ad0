import numpy as np
import pytest
import scipy.sparse

import feedline as fl
from support.values import get_column


def test_rows_are_sorted_and_keep_entry_order_and_duplicates(local):
    ds = fl.from_sparse([[2, 3], [0, 1], [2, 0], [2, 3]], ["c", "a", "d", "e"], [4, 5])
    assert [(row["indices"], row["values"]) for row in get_column(local.read(ds))] == [
        ([[1]], ["a"]),
        ([], []),
        ([[3], [0], [3]], ["c", "d", "e"]),
        ([], []),
    ]
    (batch,) = get_column(local.read(ds.batch(9)))
    assert batch == {"indices": [[0, 1], [2, 3], [2, 0], [2, 3]], "values": [*"acde"], "dense_shape": [4, 5]}


def test_memory_use_depends_on_the_entries_and_not_the_shape(local):
    last = 10**18 - 1
    ds = fl.from_sparse([[last, last, 5]], np.array([1j], np.complex64), [10**18] * 3)
    assert local.describe(ds).cardinality == 10**18
    empty, nonempty = (element["value"] for element in local.read_elements(ds, start=last - 1))
    assert (empty.indices.shape, empty.values.dtype, empty.dense_shape) == ((0, 2), np.complex64, (10**18,) * 2)
    assert (nonempty.indices.tolist(), nonempty.values.tolist()) == ([[last, 5]], [1j])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 0]], [1, 2], [2, 2]), r"indices has shape \[1,2\]; for 2 values"),
        (([[0, 0, 0]], [1], [2, 2]), r"rank 2 it must be \[1,2\]"),
        (([], [1], [2, 2]), "for 1 values"),
        (([], [], []), r"dense_shape is \[\]"),
        (([], [], [2, -1]), "none may be negative"),
        (([[0, 0], [1, -1]], [1, 2], [2, 2]), r"entry 1 has the index \[1, -1\]"),
        (([[0, 0], [0, 1], [2, 0]], [1, 2, 3], [2, 2]), r"entry 2 has the index \[2, 0\], outside dense_shape \[2,2\]"),
        (([[0.5, 0]], [1], [2, 2]), "must hold integers"),
        (([[0, 0]], [[1]], [2, 2]), "values has shape"),
    ],
)
def test_invalid_arguments_are_rejected(local, arguments, message):
    with pytest.raises(fl.InvalidArgumentError, match=r"node 0 \(from_sparse\).*" + message):
        local.describe(fl.from_sparse(*arguments))


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("compressed", [True, False])
def test_every_scipy_format_is_read(local, tmp_path, sparse_format, compressed):
    matrix = scipy.sparse.random_array((600, 8), density=0.02, dtype=np.float32, rng=0)
    matrix = matrix.tobsr((2, 4)) if sparse_format == "bsr" else matrix.asformat(sparse_format)
    scipy.sparse.save_npz(tmp_path / "m.npz", matrix, compressed)
    tensors = [batch["value"] for batch in local.read_elements(fl.read_sparse("m.npz").batch(500))]
    dense = [
        scipy.sparse.coo_array((tensor.values, tensor.indices.T), tensor.dense_shape).toarray() for tensor in tensors
    ]
    assert np.array_equal(np.concatenate(dense), matrix.toarray())


def test_invalid_files_are_rejected_by_name(local, tmp_path):
    np.savez(tmp_path / "other.npz", x=[1])
    np.savez(tmp_path / "outside.npz", format="csr", shape=[1, 2], data=[1, 1], indices=[0, 7], indptr=[0, 2])
    np.savez(tmp_path / "pickled.npz", format="coo", shape=[1, 1], data=np.array([{}]), row=[0], col=[0])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "outside.npz").read_bytes()[:300])
    for name, message in [("other", "save_npz"), ("outside", "entry 1"), ("pickled", "pickle"), ("cut", "corrupt")]:
        with pytest.raises(fl.FeedlineError, match=rf"{name}\.npz.*{message}"):
            local.describe(fl.read_sparse(f"{name}.npz"))
