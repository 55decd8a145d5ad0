"""Parses a column of JSON objects with the decoder of JSON Lines."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline._wire.frames import lengths_to_offsets
from feedline.errors import DataLossError, InvalidArgumentError
from feedline.v1 import formats_pb2, tabular_pb2
from feedline_server.columnar.arrow_arrays import from_arrow, to_arrow
from feedline_server.columnar.block import Block, concat_blocks
from feedline_server.columnar.columns import BinaryColumn, Column
from feedline_server.formats.json.decoder import JsonDecoder
from feedline_server.formats.json.structure import Structure, iter_leaves, set_field_type
from feedline_server.formats.read_policy import ReadPolicy
from feedline_server.kernels.jit import ByteArray, Int64Array
from feedline_server.plan.context import PlanContext


class JsonColumnParser:
    def __init__(self, spec: tabular_pb2.ParseJson, context: PlanContext) -> None:
        structure: Structure = {}
        for name, dtype in sorted(spec.schema.items()):
            structure = set_field_type(structure, name, dtype)
        options = formats_pb2.ReadJsonl(columns=sorted(spec.schema), schema=spec.schema, nan_as_null=True)
        policy = ReadPolicy(context, skips_errors=False)
        self._decoder = JsonDecoder(options, structure, [*iter_leaves(structure)], spec.fill_null, policy)
        self._column, self.schema = spec.column, self._decoder.schema

    def parse_column(self, column: Column, indices: Int64Array) -> Block:
        """A missing or empty text has no fields. `indices` identify the rows in errors."""
        assert isinstance(column, BinaryColumn)
        texts = to_arrow(BinaryColumn(column.starts, np.where(column.lengths > 0, column.lengths, -1), column.data))
        empty, newline, no_fields = (pa.scalar(text, pa.large_binary()) for text in (b"", b"\n", b"{}"))
        lines = from_arrow(pc.binary_join_element_wise(texts.fill_null(no_fields), empty, newline))
        assert isinstance(lines, BinaryColumn)
        data, offsets = lines.concat_values().copy(), lengths_to_offsets(lines.lengths)
        data[(data == ord("\n")) | (data == ord("\r"))] = ord(" ")  # An indented object becomes one line.
        data[offsets[1:] - 1] = ord("\n")
        return self._decode_with_bisection(data, offsets, indices)

    def _decode_with_bisection(self, data: ByteArray, offsets: Int64Array, indices: Int64Array) -> Block:
        try:
            return self._decoder.decode_lines(data, offsets[:-1], offsets[1:])
        except (DataLossError, InvalidArgumentError) as error:
            if len(indices) == 1:
                text = data[offsets[0] : offsets[1] - 1][:80].tobytes().decode(errors="replace")
                error_type = DataLossError if isinstance(error, DataLossError) else InvalidArgumentError
                raise error_type(f"row {indices[0]:,} of column {self._column!r} ({text!r}): {error}") from None
        half = len(indices) // 2
        first = self._decode_with_bisection(data, offsets[: half + 1], indices[:half])
        return concat_blocks([first, self._decode_with_bisection(data, offsets[half:], indices[half:])])
