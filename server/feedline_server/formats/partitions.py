"""Hive partition columns, whose values come from directories named key=value."""

import itertools
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

import numpy as np

from feedline.schema import ColumnType, Schema
from feedline.v1.store_pb2 import Pins
from feedline_server.columnar.columns import BinaryColumn, Column, NumericColumn
from feedline_server.fs.hive import INTEGER_PATTERN, split_partitions
from feedline_server.kernels.jit import Int64Array
from feedline_server.plan.context import PlanContext

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"


class PartitionColumns:
    """A column is int64 if every file has a canonical decimal integer for it, and string otherwise."""

    def __init__(self, pins: Pins, is_enabled: bool) -> None:
        self.schema: Schema = {}
        #: One value for each distinct directory.
        self._values: dict[str, NumericColumn | BinaryColumn] = {}
        # The partition directories that all files share are at the end of the base directory.
        self._base_partitions = split_partitions(pins.base)[1]
        if not is_enabled or not (self._base_partitions or any("=" in name for name in pins.names)):
            return
        directories: dict[str, int] = {}
        self._directory_indices = np.array(
            [directories.setdefault(name.rpartition("/")[0], len(directories)) for name in pins.names]
        )
        partitions = [_parse_partitions([*self._base_partitions, *directory.split("/")]) for directory in directories]
        for key in dict.fromkeys(itertools.chain(*partitions)):
            values = [partition.get(key, _NULL_VALUE) for partition in partitions]
            if all(map(INTEGER_PATTERN.fullmatch, values)):
                self.schema[key] = ColumnType("int64")
                self._values[key] = NumericColumn(np.array(values).astype(np.int64))
            else:
                self.schema[key] = ColumnType("string")
                self._values[key] = BinaryColumn.from_values(
                    [None if value == _NULL_VALUE else value.encode() for value in values]
                )

    def pin_base_partitions(self, names: Iterable[str], context: PlanContext) -> None:
        """Adds the base directory's partitions to the fingerprint, which omits that path, if `names` has one."""
        if _parse_partitions(self._base_partitions).keys() & names:
            context.get_or_pin("partitions", "/".join(self._base_partitions).encode)

    def take_columns(self, names: Iterable[str], file_indices: Int64Array) -> dict[str, Column]:
        return {name: self._values[name].take(self._directory_indices[file_indices]) for name in names}


def _parse_partitions(directory_names: Sequence[str]) -> dict[str, str]:
    pairs = (name.partition("=") for name in directory_names)
    return {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}
