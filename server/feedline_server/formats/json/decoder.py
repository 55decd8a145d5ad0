"""Decodes JSON lines into blocks.

The fast path takes uniform lines, and Arrow's parser takes most others. Python's json module defines the result: it
takes the few lines that Arrow rejects or may have rounded, and reports all errors.
"""

import json
from collections.abc import Mapping, Sequence, Set
from typing import Any

import pyarrow as pa
import pyarrow.json

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.schema import BINARY_DTYPES, FLOAT_DTYPES
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn, ListColumn, NumericColumn
from feedline_server.formats.arrow.columns import BatchConverter, LeafField
from feedline_server.formats.json.fast_path import FastPathDecoder
from feedline_server.formats.json.sampling import MAX_FALLBACK_LINES, SURROGATE, parse_objects
from feedline_server.formats.json.structure import (
    Path,
    Structure,
    iter_leaves,
    iter_objects,
    prune_structure,
    to_arrow_type,
)
from feedline_server.formats.read_policy import ReadPolicy
from feedline_server.formats.text.converter import select_fill_values
from feedline_server.formats.text.values import ARROW_TYPES, create_type_mismatch_error, may_be_rounded, parse_values
from feedline_server.kernels.jit import ByteArray, Int64Array

#: `ReadPolicy` features. They are pinned, so their wording must not change.
NAN_IN_TEXT_FEATURE, SURROGATES_FEATURE = "NaN in text", "unpaired surrogates"
#: Arrow parses fastest in blocks that fit the CPU cache, unless such a block holds only a few lines.
_ARROW_BLOCK_BYTES, _MIN_ARROW_BLOCK_LINES = 1 << 20, 512


class JsonDecoder:
    def __init__(
        self,
        spec: formats_pb2.ReadJsonl,
        structure: Structure,
        leaves: Sequence[LeafField],
        fill_null: Mapping[str, int],
        policy: ReadPolicy,
    ) -> None:
        """Decodes `leaves`, a subset of `structure`. Keys outside `structure` are errors, unless `spec` has columns."""
        self._spec, self._full_structure, self._leaves, self._policy = spec, structure, leaves, policy
        self._structure = prune_structure(structure, {leaf.path for leaf in leaves})
        self._arrow_schema = pa.schema(to_arrow_type(self._structure))
        self._converter = BatchConverter(leaves, fill_null)
        self.schema = self._converter.schema
        self._inferred_floats = [
            name for name, column in self.schema.items() if column.dtype == "float64" and name not in spec.schema
        ]
        #: The fields of each object, by path. None if other keys are allowed.
        self._known_fields: dict[Path, dict[str, Structure]] | None
        if spec.columns:
            self._known_fields, self._fast_path = None, FastPathDecoder(leaves, fill_null, None)
            self._parse_options = pyarrow.json.ParseOptions(self._arrow_schema, unexpected_field_behavior="ignore")
        else:
            self._known_fields = dict(iter_objects(structure))
            self._fast_path = FastPathDecoder(leaves, fill_null, {leaf.path for leaf in iter_leaves(structure)})
            # Arrow can only detect unknown keys if it parses all known ones.
            full_schema = pa.schema(to_arrow_type(structure))
            self._parse_options = pyarrow.json.ParseOptions(full_schema, unexpected_field_behavior="error")

    def with_projection(self, columns: Set[str]) -> JsonDecoder:
        leaves = [leaf for leaf in self._leaves if leaf.name in columns]
        fill_null = select_fill_values(self._spec.fill_null, columns)
        return JsonDecoder(self._spec, self._full_structure, leaves, fill_null, self._policy)

    def decode_lines(self, data: ByteArray, starts: Int64Array, stops: Int64Array) -> Block:
        """A `RecordDecoder`."""
        block = self._decode_natively(data, starts, stops) if (data[starts] == ord("{")).all() else None
        if block is None:
            if len(starts) > MAX_FALLBACK_LINES:
                raise DataLossError  # The caller bisects the lines.
            rows = self._parse_in_python(data, starts, stops)
            return self._converter.convert(pa.RecordBatch.from_pylist(rows, self._arrow_schema))
        if any(_has_large_floats(block.columns[name]) for name in self._inferred_floats):
            self._parse_in_python(data, starts, stops)  # Raises if an integer was rounded.
        return block

    def _decode_natively(self, data: ByteArray, starts: Int64Array, stops: Int64Array) -> Block | None:
        """Returns None if both the fast path and Arrow reject the lines."""
        if (block := self._fast_path.decode(data, starts, stops)) is not None:
            return block
        lengths = stops - starts
        text = BinaryColumn(starts, lengths, data).concat_values()
        block_size = min(max(_ARROW_BLOCK_BYTES, _MIN_ARROW_BLOCK_LINES * int(lengths.max())), len(text) + 1)
        read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=block_size)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(text)), read_options, self._parse_options)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            return None
        if table.num_rows != len(starts):
            return None
        return self._converter.convert(table.select(self._arrow_schema.names).combine_chunks().to_batches()[0])

    def _parse_in_python(self, data: ByteArray, starts: Int64Array, stops: Int64Array) -> list[dict[str, Any]]:
        return [
            self._coerce_value(row, self._structure, ()) for row in parse_objects(data, starts, stops, self._policy)
        ]

    def _coerce_value(self, value: Any, structure: Structure, path: Path) -> Any:
        """Returns `value` in the form that Arrow accepts for `structure`. Raises if it does not fit."""
        name = ".".join(path)
        if value is None or (value != value and self._is_nan_missing(structure, name)):
            return None
        if isinstance(structure, dict) and isinstance(value, dict):
            if self._known_fields and (unknown_keys := value.keys() - self._known_fields[path].keys()):
                raise InvalidArgumentError(
                    f"there is a column {'.'.join((*path, min(unknown_keys)))!r}, which the lines sampled for "
                    "inference lack; declare its type in schema=, or list the columns to read in columns="
                )
            return {key: self._coerce_value(value.get(key), field, (*path, key)) for key, field in structure.items()}
        if isinstance(structure, list) and isinstance(value, list):
            return [self._coerce_value(item, structure[0], path) for item in value]
        if not isinstance(structure, str):
            raise create_type_mismatch_error(name, value, "an object" if isinstance(structure, dict) else "a list")
        if structure in BINARY_DTYPES:
            return self._encode_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), name)
        return _coerce_scalar(value, structure, name, is_inferred=name not in self._spec.schema)

    def _is_nan_missing(self, structure: Structure, name: str) -> bool:
        """Python's json module writes the missing values of a pandas column as NaN, whatever the column's type."""
        if structure in FLOAT_DTYPES:
            return False
        if self._spec.HasField("nan_as_null"):
            return self._spec.nan_as_null
        if structure in BINARY_DTYPES and not self._policy.is_pinned(NAN_IN_TEXT_FEATURE):
            raise InvalidArgumentError(
                f"the string column {name!r} has NaN, which the lines sampled for inference lack; pass "
                "nan_as_null=True to read it as a missing value"
            )
        return True

    def _encode_text(self, text: str, name: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            message = f"column {name!r} has an unpaired surrogate"
        if self._spec.HasField("replace_surrogates"):
            if not self._spec.replace_surrogates:
                raise DataLossError(message)
        elif self._policy.skips_errors and not self._policy.is_pinned(SURROGATES_FEATURE):
            raise InvalidArgumentError(
                f"{message}, which the lines sampled for inference lack; pass replace_surrogates=True to read it as "
                "U+FFFD, or replace_surrogates=False to drop the row"
            )
        return SURROGATE.sub("\ufffd", text).encode()


def _coerce_scalar(value: Any, dtype: str, name: str, is_inferred: bool) -> Any:
    """A declared type also accepts strings, and floats that it must round. An inferred type accepts neither."""
    try:
        if isinstance(value, str) and not is_inferred:
            if (parsed := parse_values(pa.array([value], pa.large_string()), dtype, False, [""])) is not None:
                return parsed.cast(ARROW_TYPES[dtype])[0]
        elif isinstance(value, bool) != (dtype == "bool") or not isinstance(value, int | float):
            pass
        elif dtype.startswith("float"):
            if float(value) == value or value != value or not is_inferred:
                return float(value)
        elif isinstance(value, int) or (value.is_integer() and abs(value) < 2**53):
            return pa.scalar(value if dtype == "bool" else int(value), ARROW_TYPES[dtype])
    except OverflowError, UnicodeEncodeError, pa.ArrowInvalid:
        pass
    raise create_type_mismatch_error(name, value, dtype)


def _has_large_floats(column: object) -> bool:
    while isinstance(column, ListColumn):
        column = column.items
    return isinstance(column, NumericColumn) and may_be_rounded(column.values)
