"""Grouping the indices of an array by value."""

from typing import NamedTuple

import numpy as np

from feedline_server.kernels.jit import Int64Array


class IndexGroups(NamedTuple):
    """`order[offsets[i] : offsets[i + 1]]` are the ascending indices at which `keys[i]` occurs."""

    order: Int64Array
    #: Distinct and ascending.
    keys: Int64Array
    offsets: Int64Array

    def split(self) -> list[Int64Array]:
        """Returns the indices of each key."""
        return np.split(self.order, self.offsets[1:-1]) if len(self.keys) else []


def group_indices(keys: Int64Array) -> IndexGroups:
    order = np.argsort(keys, kind="stable")
    keys, is_boundary = keys[order], np.ones(len(keys) + 1, bool)
    is_boundary[1:-1] = keys[1:] != keys[:-1]
    offsets = np.flatnonzero(is_boundary)
    return IndexGroups(order, keys[offsets[:-1]], offsets)
