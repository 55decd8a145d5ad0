"""Parses tf.train.Example and SequenceExample records into columns, and infers their features."""

import copy
from collections.abc import Iterator, Sequence, Set
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import ColumnType
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, Column, NumericColumn
from feedline_server.formats.tfrecord import example_wire as wire
from feedline_server.formats.tfrecord.example_features import (
    INVALID_EXAMPLE,
    STORED_DTYPES,
    FeatureReader,
    create_name_conflict_error,
    decode_lists,
    split_steps,
)
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.kernels.memory import as_bytes


class _FeatureLocations(NamedTuple):
    #: For each name, the start and stop of its value in each record. Both are 0 if the record lacks it.
    spans: Int64Array
    #: Names outside the table, each with the position of a record that has it.
    unknown_names: dict[bytes, int]
    has_feature_lists: bool


class _NameTable:
    def __init__(self, names: Sequence[bytes]) -> None:
        self._data = np.frombuffer(b"".join(names) + bytes(8), np.uint8)
        self._offsets = lengths_to_offsets(np.array([len(name) for name in names], np.int64))
        self._table = wire.build_name_table(self._data, self._offsets)

    def locate_features(
        self, records: BinaryColumn, positions: Int64Array, max_unknown_names: int, map_tag: int
    ) -> _FeatureLocations:
        """Searches the map with `map_tag` in each record. Raises DataLossError if a record is malformed."""
        spans = np.empty((len(self._offsets) - 1, 2 * len(records)), np.int64)
        unknown = np.empty(3 * max_unknown_names, np.int64)
        starts, sizes = np.ascontiguousarray(records.starts), np.ascontiguousarray(records.lengths)
        malformed_row, unknown_size, has_feature_lists = wire.locate_features(
            records.data, starts, sizes, map_tag, self._data, self._offsets, self._table, spans.ravel(), unknown
        )
        if malformed_row >= 0:
            raise DataLossError(f"record {positions[malformed_row]} {INVALID_EXAMPLE}")
        entries = unknown[:unknown_size].reshape(-1, 3).tolist()
        names = {records.data[start:stop].tobytes(): int(positions[row]) for row, start, stop in entries}
        return _FeatureLocations(spans, names, has_feature_lists)


class ExampleParser:
    """A stage that replaces the column of serialized records with one column for each feature."""

    def __init__(
        self,
        features: Sequence[formats_pb2.Feature],
        column: str,
        rejects_unknown_features: bool,
        feature_lists: bool | None = False,
    ) -> None:
        """Feature lists are read if `feature_lists` is True, ignored if it is False, and an error if it is None."""
        self._column, self._feature_lists = column, feature_lists
        self._rejects_unknown_features = rejects_unknown_features
        self._all_readers = [*map(FeatureReader, features)]
        self._name_table = _NameTable([feature.name.encode() for feature in features])
        self._select_features({feature.name for feature in features})

    def with_projection(self, columns: Set[str]) -> Self:
        """Returns a parser that decodes only the features in `columns`. It still rejects unknown features."""
        parser = copy.copy(self)
        parser._select_features(columns & self.schema.keys())
        return parser

    def __call__(self, block: Block, positions: Int64Array, epoch: int) -> Block:
        columns = dict(block.columns)
        records = columns.pop(self._column)
        assert isinstance(records, BinaryColumn)
        spans, _, has_lists = self._locate_features(records, positions, wire.FEATURES_TAG)
        list_spans = self._locate_lists(records, positions) if has_lists and self._feature_lists is not False else {}
        data, scalars = records.data, dict(self._read_scalars(records.data, spans))
        for index, reader in self._readers.items():
            if index in list_spans:
                columns[reader.name] = reader.read_feature_or_list(data, spans[index], list_spans[index], positions)
            elif index in scalars:
                columns[reader.name] = scalars[index]
            else:
                columns[reader.name] = reader.read_feature(data, spans[index], positions)
        return Block.from_table(block.row_count, columns)

    def _select_features(self, names: Set[str]) -> None:
        #: The features to decode, by their index in the name table.
        self._readers = {index: reader for index, reader in enumerate(self._all_readers) if reader.name in names}
        self.schema = {reader.name: reader.column_type for reader in self._readers.values()}
        self._scalar_indices = {
            kind: [index for index, reader in self._readers.items() if reader.column_type == ColumnType(dtype)]
            for kind, dtype in STORED_DTYPES.items()
            if kind != wire.BYTES_LIST
        }

    def _locate_features(self, records: BinaryColumn, positions: Int64Array, map_tag: int) -> _FeatureLocations:
        locations = self._name_table.locate_features(records, positions, int(self._rejects_unknown_features), map_tag)
        for name, position in locations.unknown_names.items():
            raise InvalidArgumentError(
                f"record {position} has a feature {name.decode(errors='replace')!r}, which the records sampled for "
                "inference lack; pass the features to read to parse_example"
            )
        return locations

    def _locate_lists(self, records: BinaryColumn, positions: Int64Array) -> dict[int, Int64Array]:
        """Returns the spans of each feature that is a feature list in some record, by the feature's index."""
        spans = self._locate_features(records, positions, wire.FEATURE_LISTS_TAG).spans
        indices = np.flatnonzero(spans.any(axis=1)).tolist()
        if indices and not self._feature_lists:
            position = positions[np.flatnonzero(spans[indices[0]])[0] // 2]
            raise InvalidArgumentError(
                f"record {position} has {self._all_readers[indices[0]].name!r} as a feature list, which was not seen "
                "when the dataset was created; pass feature_lists=True to parse_example"
            )
        return {index: spans[index] for index in indices}

    def _read_scalars(self, data: ByteArray, spans: Int64Array) -> Iterator[tuple[int, Column]]:
        """Yields the numeric features of which every record has exactly one value, with their indices."""
        for kind, indices in self._scalar_indices.items():
            if indices:
                values = np.empty((len(indices), spans.shape[1] // 2), STORED_DTYPES[kind])
                is_scalar = np.empty(len(indices), np.uint8)
                wire.decode_scalars(data, spans.ravel(), np.array(indices), kind, is_scalar, as_bytes(values))
                yield from compress(zip(indices, map(NumericColumn, values), strict=True), is_scalar.tolist())


def find_list_names(records: BinaryColumn) -> set[str]:
    """Returns the names of the feature lists in `records`."""
    return {name.decode(errors="replace") for name in _locate_all_features(records, wire.FEATURE_LISTS_TAG)}


def infer_features(records: BinaryColumn, feature_lists: bool = False) -> list[formats_pb2.Feature]:
    """A dimension is fixed if it is equal in every record or step. The number of steps is always variable."""
    context = _locate_all_features(records, wire.FEATURES_TAG)
    features = [_infer_feature(name, records.data, spans, []) for name, spans in context.items()]
    for name, spans in _locate_all_features(records, wire.FEATURE_LISTS_TAG).items() if feature_lists else ():
        if name in context:
            raise create_name_conflict_error(name.decode(errors="replace"), "the first records")
        step_spans = split_steps(records.data, spans, np.arange(len(records)))[1]
        features.append(_infer_feature(name, records.data, step_spans, [-1]))
    return features


def _locate_all_features(records: BinaryColumn, map_tag: int) -> dict[bytes, Int64Array]:
    """Returns the spans of every name in the map with `map_tag`, sorted by name."""
    names: list[bytes] = []
    positions = np.arange(len(records))
    while True:
        spans, unknown_names, _ = _NameTable(names).locate_features(records, positions, 4096 + 2 * len(names), map_tag)
        if not unknown_names:
            return dict(zip(names, spans, strict=True))
        names = sorted([*names, *unknown_names])


def _infer_feature(name: bytes, data: ByteArray, spans: Int64Array, outer_shape: list[int]) -> formats_pb2.Feature:
    counts = {kind: decode_lists(data, spans, kind)[0] for kind in STORED_DTYPES}
    kind = max(counts, key=lambda kind: np.count_nonzero(counts[kind] >= 0))
    min_count, max_count = (counts[kind].min(), counts[kind].max()) if len(spans) else (1, 1)
    shape = [-1] if min_count != max_count or min_count < 1 else [] if min_count == 1 else [int(min_count)]
    return formats_pb2.Feature(name=name.decode(errors="replace"), dtype=STORED_DTYPES[kind], shape=outer_shape + shape)
