"""Decodes one feature of Examples, or one feature list of SequenceExamples, into a column."""

import math

import numpy as np

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, Array, ColumnType, format_shape, to_numpy_dtype
from feedline.v1 import formats_pb2
from feedline.v1.tensor_pb2 import Tensor
from feedline_server.columnar.block import Block, gather_from_sources
from feedline_server.columnar.columns import BinaryColumn, Column, ListColumn, NumericColumn
from feedline_server.columnar.tensors import read_tensor
from feedline_server.formats.tfrecord import example_wire as wire
from feedline_server.kernels.jit import ByteArray, Int64Array

_LIST_KINDS = dict.fromkeys(BINARY_DTYPES, wire.BYTES_LIST) | dict.fromkeys(FLOAT_DTYPES, wire.FLOAT_LIST)
_LIST_KINDS |= dict.fromkeys((*INTEGER_DTYPES, "bool"), wire.INT64_LIST)
STORED_DTYPES = {wire.BYTES_LIST: "bytes", wire.FLOAT_LIST: "float32", wire.INT64_LIST: "int64"}
INVALID_EXAMPLE = "is corrupt, or is not a tf.train.Example"


def decode_lists(data: ByteArray, spans: Int64Array, kind: int) -> tuple[Int64Array, Int64Array]:
    """Returns each span's number of values, and all values in the encoding of `wire.decode_values`."""
    counts, out = np.empty(len(spans) // 2, np.int64), np.empty(int(spans[1::2].sum() - spans[::2].sum()), np.int64)
    return counts, out[: wire.decode_values(data, spans, kind, counts, out)]


def split_steps(data: ByteArray, spans: Int64Array, positions: Int64Array) -> tuple[Int64Array, Int64Array]:
    """Returns each FeatureList's number of steps, and the spans of all steps. Raises DataLossError if malformed."""
    counts, out = np.empty(len(spans) // 2, np.int64), np.empty(int(spans[1::2].sum() - spans[::2].sum()), np.int64)
    size = wire.split_steps(data, spans, counts, out)
    if (is_malformed := counts < 0).any():
        raise DataLossError(f"record {positions[is_malformed.argmax()]} {INVALID_EXAMPLE}")
    return counts, out[:size]


class FeatureReader:
    def __init__(self, spec: formats_pb2.Feature) -> None:
        self.name, self._description = spec.name, f"feature {spec.name!r}"
        if spec.dtype not in _LIST_KINDS:
            raise InvalidArgumentError(
                f"{self._description} has dtype {spec.dtype!r}; it must be one of {', '.join(_LIST_KINDS)}"
            )
        shape = tuple(None if size == -1 else size for size in spec.shape)
        self._kind = _LIST_KINDS[spec.dtype]
        self._is_ragged = shape == (None, None)
        is_filled = self._kind == wire.INT64_LIST and spec.HasField("default")
        self.column_type = ColumnType(spec.dtype, shape, "ragged" if self._is_ragged else "dense", is_filled=is_filled)
        self._item_size, self._is_variable = math.prod(self.column_type.dims), None in shape
        has_inner_variable_size = None in shape[1:] and not self._is_ragged
        if (
            has_inner_variable_size
            or min(self.column_type.dims, default=1) < 1
            or self._item_size >= 2**48
            or len(shape) > 30
        ):
            raise InvalidArgumentError(
                f"{self._description} has shape {format_shape(shape)}; sizes must be positive, and only the "
                "first may be variable, except in the shape [?,?] of a feature list"
            )
        if self._is_ragged and spec.HasField("default"):
            raise InvalidArgumentError(f"{self._description} has shape [?,?], which takes no default; omit default")
        self._default = self._read_default(spec.default) if spec.HasField("default") else None

    def _read_default(self, tensor: Tensor) -> NumericColumn | BinaryColumn:
        tensor_type, column = read_tensor(tensor, description := f"the default of {self._description}")
        column = column.reshape(count := math.prod(column.shape))
        if count % self._item_size if self._is_variable else count not in (1, self._item_size):
            raise InvalidArgumentError(
                f"{description} has {count} values, which do not match the shape {format_shape(self.column_type.shape)}"
            )
        if not count:
            return self._create_column(np.empty(0, np.uint8), np.empty(0, np.int64))
        if (tensor_type.dtype in BINARY_DTYPES) == (self._kind == wire.BYTES_LIST):
            if isinstance(column, BinaryColumn):
                return column
            with np.errstate(invalid="ignore"):
                values = column.values.astype(to_numpy_dtype(self.column_type.dtype))
            if self._kind == wire.FLOAT_LIST or (values == column.values).all():
                return NumericColumn(values)
        raise InvalidArgumentError(f"{description} is {tensor_type.dtype}, and does not fit {self.column_type.dtype}")

    def _create_column(self, data: ByteArray, words: Int64Array) -> NumericColumn | BinaryColumn:
        if self._kind == wire.BYTES_LIST:
            return BinaryColumn(words[::2].copy(), words[1::2].copy(), data)
        values: Array = words.astype(np.uint32).view(np.float32) if self._kind == wire.FLOAT_LIST else words
        return NumericColumn(values.astype(to_numpy_dtype(self.column_type.dtype), copy=self._kind == wire.INT64_LIST))

    def read_feature(self, data: ByteArray, spans: Int64Array, positions: Int64Array) -> Column:
        """Decodes the Features at `spans`. `positions` identifies the records in errors."""
        counts, words = decode_lists(data, spans, self._kind)
        if self._is_ragged:
            if (is_present := counts != wire.ABSENT).any():
                raise InvalidArgumentError(
                    f"in record {positions[is_present.argmax()]}, {self._description} is not a feature list; "
                    "set shape=(None,) in its fl.Feature"
                )
            return ListColumn.from_counts(
                np.zeros_like(counts), ListColumn.from_counts(words, self._create_column(data, words))
            )
        is_absent = None
        if self._is_variable or not (counts == self._item_size).all():
            is_absent = counts == wire.ABSENT
            self._check_counts(counts, is_absent, positions)
            counts[is_absent] = 0
        flat = self._create_column(data, words)
        if self.column_type.dtype != STORED_DTYPES[self._kind]:
            self._check_values(flat, words, counts, positions)
        if is_absent is not None and self._default is not None and is_absent.any():
            default = self._default
            if not self._is_variable and len(default) < self._item_size:
                default = default.take(np.zeros(self._item_size, np.int64))
            starts = np.where(is_absent, len(flat), lengths_to_offsets(counts)[:-1])
            counts[is_absent] = len(default)
            flat = type(flat).concat([flat, default]).take_ranges(starts, counts)  # type: ignore[list-item]
        items = flat.reshape(len(flat) // self._item_size, *self.column_type.dims)
        return ListColumn.from_counts(counts // self._item_size, items) if self._is_variable else items

    def read_feature_or_list(
        self, data: ByteArray, spans: Int64Array, list_spans: Int64Array, positions: Int64Array
    ) -> Column:
        """Decodes each record's feature list if it has one, and its context feature otherwise."""
        is_in_list = list_spans[1::2] > 0
        if (is_in_both := is_in_list & (spans[1::2] > 0)).any():
            raise create_name_conflict_error(self.name, f"record {positions[is_in_both.argmax()]}")

        def read_rows(is_list: int, rows: Int64Array) -> Block:
            read, source = (self._read_steps, list_spans) if is_list else (self.read_feature, spans)
            return Block(len(rows), {"": read(data, source.reshape(-1, 2)[rows].ravel(), positions[rows])})

        return gather_from_sources(is_in_list.astype(np.int64), np.arange(len(positions)), read_rows).columns[""]

    def _read_steps(self, data: ByteArray, spans: Int64Array, positions: Int64Array) -> Column:
        """Decodes feature lists. The first dimension counts the steps, and the others are each step's shape."""
        step_counts, step_spans = split_steps(data, spans, positions)
        step_positions, shape = np.repeat(positions, step_counts), self.column_type.shape or (1,)
        counts, words = decode_lists(data, step_spans, self._kind)
        counts[counts == wire.ABSENT] = 0
        if (is_invalid := counts < 0).any():
            self._check_counts(counts[is_invalid], np.zeros(1, bool), step_positions[is_invalid])
        if shape[0] is not None and (is_mismatch := step_counts != shape[0]).any():
            row = is_mismatch.argmax()
            raise InvalidArgumentError(
                f"in record {positions[row]}, {self._description} has {step_counts[row]} steps, "
                f"not {shape[0]}; for any number, set the first size of its fl.Feature to None"
            )
        if not self._is_ragged and (is_mismatch := counts != self._item_size // (shape[0] or 1)).any():
            raise InvalidArgumentError(
                f"in record {step_positions[is_mismatch.argmax()]}, {self._description} has a step of "
                f"{counts[is_mismatch.argmax()]} values, which does not fit the shape "
                f"{format_shape(self.column_type.shape)}; "
                "for any number in each step, set shape=(None, None) in its fl.Feature"
            )
        flat = self._create_column(data, words)
        if self.column_type.dtype != STORED_DTYPES[self._kind]:
            self._check_values(flat, words, counts, step_positions)
        if self._is_ragged:
            return ListColumn.from_counts(step_counts, ListColumn.from_counts(counts, flat))
        items = flat.reshape(len(flat) // self._item_size, *self.column_type.dims)
        return ListColumn.from_counts(step_counts, items) if self._is_variable else items

    def _check_counts(self, counts: Int64Array, is_absent: Array, positions: Int64Array) -> None:
        is_valid = (counts >= 0) & (counts % self._item_size == 0) if self._is_variable else counts == self._item_size
        is_valid |= is_absent & (self._is_variable or self._default is not None)
        if is_valid.all():
            return
        count, record = counts[is_valid.argmin()], f"record {positions[is_valid.argmin()]}"
        if count == wire.MALFORMED:
            raise DataLossError(f"{record} {INVALID_EXAMPLE}, in {self._description}")
        if count == wire.ABSENT:
            raise InvalidArgumentError(f"{record} lacks {self._description}; set default= in its fl.Feature")
        if count == wire.OTHER_KIND:
            raise InvalidArgumentError(
                f"in {record}, {self._description} is not a list of {STORED_DTYPES[self._kind]}; "
                "change the dtype of its fl.Feature"
            )
        raise InvalidArgumentError(
            f"in {record}, {self._description} has {count} values, which do not match the shape "
            f"{format_shape(self.column_type.shape)}; for any number, set shape=(None,) in its fl.Feature"
        )

    def _check_values(
        self, column: NumericColumn | BinaryColumn, words: Int64Array, counts: Int64Array, positions: Int64Array
    ) -> None:
        if isinstance(column, BinaryColumn):
            invalid_index = _find_invalid_utf8(column)
        else:
            is_changed = column.values != words if self._kind == wire.INT64_LIST else np.zeros(0, bool)
            invalid_index = int(is_changed.argmax()) if is_changed.any() else -1
        if invalid_index >= 0:
            row = np.searchsorted(counts.cumsum(), invalid_index, "right")
            raise InvalidArgumentError(
                f"in record {positions[row]}, {self._description} has a value "
                f"that does not fit {self.column_type.dtype}; read it as {STORED_DTYPES[self._kind]}"
            )


def create_name_conflict_error(name: str, location: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"in {location}, {name!r} is both a context feature and a feature list; pass feature_lists=False to "
        "parse_example to read only the context, or omit this feature"
    )


def _find_invalid_utf8(column: BinaryColumn) -> int:
    """Returns the index of a value that is not UTF-8, or -1.

    All values are valid if their concatenation is, and none begins in the middle of a character.
    """
    non_empty = np.flatnonzero(column.lengths)
    mid_character = non_empty[column.data[column.starts[non_empty]] & 0xC0 == 0x80]
    try:
        str(column.concat_values().data, "utf-8")
    except UnicodeDecodeError as error:
        return int(np.searchsorted(column.lengths.cumsum(), error.start, "right"))
    return int(mid_character[0]) if len(mid_character) else -1
