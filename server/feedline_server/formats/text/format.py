"""Text files, with one row for each line."""

import numpy as np
import pyarrow as pa

from feedline.v1 import formats_pb2
from feedline_server.columnar.arrow_arrays import to_arrow
from feedline_server.columnar.block import Block
from feedline_server.columnar.columns import BinaryColumn
from feedline_server.formats.base import FormatContext
from feedline_server.formats.decoded_stream import DecodedStream, normalize_encoding
from feedline_server.formats.records.boundaries import FileLayout
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.text.converter import RowMajorFields, TextConverter
from feedline_server.formats.text.lines import compute_line_lengths, detect_line_splitter
from feedline_server.formats.text.values import cast_to_strings, validate_schema_types
from feedline_server.kernels.jit import ByteArray, Int64Array


class TextFormat(RecordFormat):
    has_lines = True

    def __init__(self, spec: formats_pb2.ReadText, context: FormatContext) -> None:
        super().__init__(context)
        self.encoding, self._skip_blank = normalize_encoding(spec.encoding), spec.skip_blank
        dtypes = {"text": "string"} | validate_schema_types(spec.schema, ["text"])
        self._converter = TextConverter(dtypes, spec.fill_null)
        self.schema = self._converter.schema

    def get_layout(self, stream: DecodedStream) -> FileLayout[Block]:
        return FileLayout(*detect_line_splitter(stream, self.policy, self._skip_blank), self._decode_lines)

    def _decode_lines(self, data: ByteArray, starts: Int64Array, stops: Int64Array) -> Block:
        lines = BinaryColumn(starts, compute_line_lengths(data, starts, stops), data)
        if self.schema["text"].dtype != "string":
            return self._converter.convert([RowMajorFields(["text"], to_arrow(lines))])
        # Line terminators are ASCII, so all lines can be validated as one string, without a copy.
        buffers = pa.py_buffer(np.array([starts[0], stops[-1]])), pa.py_buffer(data)
        cast_to_strings("text", pa.Array.from_buffers(pa.large_binary(), 1, [None, *buffers]))
        return Block(len(lines), {"text": lines})
