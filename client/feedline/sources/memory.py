"""The sources of ranges, in-memory arrays and sparse matrices."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from feedline._builder.tensors import to_tensor
from feedline.dataset import Dataset
from feedline.errors import InvalidArgumentError
from feedline.sources.files import Path


def range(start: int, stop: int | None = None, step: int = 1, dtype: Any = "int64") -> Dataset:
    """Produces the integers of Python's `range(start, stop, step)` as `dtype`, in the column `value`."""
    if stop is None:
        start, stop = 0, start
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    return Dataset("range", start=start, stop=stop, step=step, dtype=name)


def from_arrays(arrays: Mapping[str, Any]) -> Dataset:
    """Slices `arrays`, a dict of columns, along their first axis. The arrays are sent to the server in the spec."""
    if not hasattr(arrays, "items"):
        raise InvalidArgumentError("from_arrays takes a dict of columns, such as {'x': array}")
    columns = [to_tensor(array, name, description=f"from_arrays: column {name!r}") for name, array in arrays.items()]
    return Dataset("from_arrays", columns=columns)


def from_sparse(indices: Any, values: Any, dense_shape: Iterable[int]) -> Dataset:
    """Produces the rows of a sparse tensor, in the column `value`.

    Args:
        indices: The coordinates of the entries, of shape [entries, rank].
        values: The values of the entries, of shape [entries].
        dense_shape: The shape of the tensor, whose first dimension is the number of rows.
    """
    return Dataset(
        "from_sparse",
        indices=to_tensor(indices, description="from_sparse: indices"),
        values=to_tensor(values, description="from_sparse: values"),
        dense_shape=list(dense_shape),
    )


def read_sparse(path: Path) -> Dataset:
    """Reads the rows of the matrix that `scipy.sparse.save_npz` wrote to `path`, in the column `value`."""
    return Dataset("read_sparse", path=os.fspath(path))
