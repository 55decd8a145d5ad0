"""Row origins: the source, the file and the index in that file that each row was read from.

A consumer asks for them by opening its input with `ExecutionContext.tracks_origins`. Blocks then carry an int64
array with four numbers for each row. Without the flag, nothing is computed or carried.
"""

import os

import numpy as np

from feedline.schema import Array
from feedline.v1.store_pb2 import Pins
from feedline_server.fs.hive import split_partitions
from feedline_server.kernels.jit import Int64Array

#: The columns of an origin array: the source's index in the plan, the file's index in its pins (0 without files), the
#: row's index in the file, and a number that distinguishes the rows that unbatch has made from one row.
SOURCE, FILE, ROW, ITEM = range(4)
#: A format 1 state lacks the row indices of its open files. Their rows are then numbered from this value.
UNKNOWN_ROW = 1 << 62
_ITEM_MULTIPLIER = 0x2545F4914F6CDD1D


def make_origins(source_index: int, file_indices: Int64Array | int, row_indices: Int64Array) -> Array:
    origins = np.zeros((len(row_indices), 4), np.int64)
    origins[:, SOURCE], origins[:, FILE], origins[:, ROW] = source_index, file_indices, row_indices
    return origins


def make_item_origins(origins: Array, row_indices: Int64Array, item_indices: Int64Array) -> Array:
    """Returns the origins of item `item_indices[i]` of row `row_indices[i]`, for each i."""
    items = origins[row_indices]
    items[:, ITEM] = items[:, ITEM] * _ITEM_MULTIPLIER + item_indices  # Wraps around, for an unbatch after another.
    return items


def count_earlier_duplicates(origins: Array, groups: Int64Array) -> Int64Array:
    """Returns, for each row, how many earlier rows of its group have the same origin."""
    keys = np.column_stack([origins, groups])
    order = np.lexsort(keys.T)
    positions, keys = np.arange(len(order)), keys[order]
    is_first = np.r_[True, (keys[1:] != keys[:-1]).any(axis=1)]
    counts = np.empty_like(order)
    counts[order] = positions - np.maximum.accumulate(positions * is_first)
    return counts


def get_relative_names(pins: Pins) -> list[str]:
    """Returns each file's path below the deepest base directory that contains it, or else below its parent directory.

    Enclosing key=value directories are always included, so a partition has the same names as in its whole table.
    """
    bases, prefixes = set(pins.base_directories), dict[str, str]()
    names = []
    for path in pins.names:
        subdirectory, _, name = path.rpartition("/")
        if subdirectory not in prefixes:
            base = directory = os.path.join(pins.base, subdirectory).rstrip("/")
            while base and base not in bases:
                base = base.rpartition("/")[0]
            base = "" if not base and "/" in bases else base or directory
            prefixes[subdirectory] = f"{directory}/"[len(split_partitions(base)[0]) + 1 :]
        names.append(prefixes[subdirectory] + name)
    return names
