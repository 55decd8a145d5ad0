"""Converts elements to PyTorch tensors that share their memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from feedline._wire.values import Element, Ragged, Sparse
from feedline.schema import Array

type ArrayConverter = Callable[[Array], Any]

#: The columns of a padding-free batch that attention kernels take as Python integers.
_HOST_INTEGERS = ("max_length_q", "max_length_k")


def to_torch(element: Element, pin_memory: bool = False) -> Element:
    """Returns `element` with numeric arrays as tensors (sparse COO for Sparse, jagged for Ragged) and text as lists.

    No data is copied, unless `pin_memory` requests a copy in pinned memory.
    """
    return convert_element(element, _to_pinned_tensor if pin_memory else to_tensor)


def convert_element(element: Element, convert_array: ArrayConverter) -> Element:
    """As `to_torch`, with `convert_array` making a tensor of each numeric array."""
    return {
        name: int(value)
        if name in _HOST_INTEGERS and isinstance(value, np.integer)
        else _convert_value(value, convert_array)
        for name, value in element.items()
    }


def to_tensor(array: Array) -> Any:
    if array.dtype.kind == "V":  # bfloat16, whose NumPy dtype PyTorch does not support.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_pinned_tensor(array: Array) -> Any:
    return to_tensor(array).pin_memory()


def _convert_value(value: Any, convert_array: ArrayConverter) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.tolist() if value.dtype.kind == "O" else convert_array(np.asarray(value))
    if isinstance(value, Sparse):
        if value.values.dtype == object:
            return value
        indices, values = convert_array(value.indices), convert_array(value.values)
        return torch.sparse_coo_tensor(indices.T, values, value.dense_shape, check_invariants=False)
    if isinstance(value, Ragged):
        if isinstance(value.values, Ragged) or value.values.dtype == object:  # A jagged tensor can hold neither.
            return [_convert_value(value[row], convert_array) for row in range(len(value))]
        return torch.nested.nested_tensor_from_jagged(convert_array(value.values), convert_array(value.offsets))
    return value
