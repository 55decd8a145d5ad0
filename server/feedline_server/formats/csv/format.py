"""CSV and TSV files. Each file's header is matched to the dataset's columns by name."""

import copy
import functools
import json
from collections import Counter
from collections.abc import Hashable, Mapping, Set
from typing import Any, Self

import pyarrow.compute as pc

from feedline.errors import InvalidArgumentError
from feedline.v1 import formats_pb2
from feedline_server.columnar.block import Block
from feedline_server.formats.base import FormatContext
from feedline_server.formats.csv.dialect import get_spec_dialect
from feedline_server.formats.csv.header import Header, HeaderFinder
from feedline_server.formats.csv.inference import TypeInferrer
from feedline_server.formats.csv.quotes import add_quote_check, is_quoting_conventional
from feedline_server.formats.decoded_stream import DecodedStream, normalize_encoding
from feedline_server.formats.records.boundaries import FileLayout, RecordDecoder, RecordSplitter
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.records.sampling import iter_samples
from feedline_server.formats.text.converter import RowMajorFields, TextConverter
from feedline_server.formats.text.field_buffers import FieldGroup
from feedline_server.formats.text.lines import split_without_footer
from feedline_server.formats.text.values import NULL_MARKERS, NumberFormat, validate_schema_types
from feedline_server.kernels.jit import ByteArray, Int64Array


class CsvFormat(RecordFormat):
    has_lines = True

    def __init__(self, spec: formats_pb2.ReadCsv, context: FormatContext) -> None:
        super().__init__(context)
        self._spec, self.encoding = spec, normalize_encoding(spec.encoding)
        self.can_concatenate_files = not get_spec_dialect(spec).escape
        #: The layouts that all files with the first file's header share, by `is_typed`.
        self._shared_layouts: dict[bool, FileLayout[Any]] = {}
        #: The typed decoder for each dialect and list of columns. Files that share one can be decoded together.
        self._shared_decoders: dict[Hashable, RecordDecoder[Any]] = {}
        self._number_format = NumberFormat(spec.decimal, spec.thousands)
        self._number_format.check_separators()
        #: The fields that are null in a string column, and those that are null in any other column.
        self._string_nulls = [*spec.null_values] or [""]
        self._null_markers = ["", *spec.null_values] if spec.null_values else [*NULL_MARKERS]
        self._header_finder = HeaderFinder(spec, self, self._null_markers)
        names = self._header_finder.first_header.names
        #: The columns that every file must have, whether or not a projection omits them.
        self._required_columns = context.select_columns(names)
        self._declared_types = validate_schema_types(spec.schema, names)
        dtypes = json.loads(context.plan_context.get_or_pin("types", self._infer_types))
        self._required_columns = [*dtypes]
        inferred_columns = dtypes.keys() - self._declared_types
        self._converter = TextConverter(
            dtypes, spec.fill_null, inferred_columns, self._null_markers, self._number_format
        )
        self.schema = self._converter.schema

    def with_projection(self, columns: Set[str]) -> Self:
        projected = copy.copy(self)
        projected._converter = self._converter.with_projection(columns)
        projected._shared_layouts, projected._shared_decoders = {}, {}
        projected.schema = projected._converter.schema
        return projected

    def get_layout(self, stream: DecodedStream) -> FileLayout[Block]:
        return self._get_layout(stream, is_typed=True)

    def align_offset(self, stream: DecodedStream, offset: int) -> int:
        """An offset may be inside a CRLF, whose line feed would be read as a blank row of a single column."""
        return offset + (offset > 0 and stream.read_window(offset - 1, 2).data.tobytes() == b"\r\n")

    def _get_layout(self, stream: DecodedStream, is_typed: bool) -> FileLayout[Any]:
        """The layout's decoder returns a block if `is_typed`, and otherwise each column's fields as strings."""
        header = self._header_finder.find_header(stream)
        layouts = self._shared_layouts if header is self._header_finder.first_header else {}
        if is_typed not in layouts:
            self._check_columns(header, stream.file.path)
            decode = self._create_decoder(header, is_typed)
            if is_typed:
                key = header.dialect, header.has_initial_space, *header.fields
                decode = self._shared_decoders.setdefault(key, decode)
            data_offset = self._header_finder.find_first_row(stream, header)
            layouts[is_typed] = FileLayout(data_offset, self._create_splitter(stream, header), decode)
        return layouts[is_typed]

    def _create_decoder(self, header: Header, is_typed: bool) -> RecordDecoder[Any]:
        groups = self._converter.column_groups if is_typed else {(*self._required_columns,): True}
        tokenize = self._create_tokenizer(header, groups)
        if not self._spec.HasField("quote"):
            tokenize = add_quote_check(tokenize, header.dialect, len(header.fields), self.context.skips_errors)
        convert = self._converter.convert if is_typed else lambda groups: groups[0].split_columns()
        return lambda *records: convert(tokenize(*records))

    def _check_columns(self, header: Header, path: str) -> None:
        """Raises InvalidArgumentError if a column is missing, duplicated or unexpected."""
        names = header.names
        counts = Counter(names)
        for name in self._required_columns if names else ():
            if counts[name] != 1:
                raise InvalidArgumentError(
                    f"{path} has {counts[name] or 'no'} columns named {name!r}; columns are matched by name, "
                    "so rename it, omit it from columns=, or pass header_rows= if the header has several rows"
                )
        # In a file without a header, an additional column has no name but still holds data.
        includes_unnamed = self._header_finder.is_headerless and not self.policy.is_format_1
        present = names if includes_unnamed else filter(None, header.fields)
        if not self._spec.columns and (unexpected := {*present} - {*self._header_finder.first_header.names}):
            raise InvalidArgumentError(
                f"{path} has a column {min(unexpected)!r}, which the first file lacks; "
                "list the columns to read in columns="
            )

    def _create_splitter(self, stream: DecodedStream, header: Header) -> RecordSplitter:
        spec = self._spec
        has_skip_blank = spec.HasField("skip_blank")
        drops_blank = spec.skip_blank if has_skip_blank else self._header_finder.has_blank_row_above(stream, header)
        split = functools.partial(
            header.dialect.split_records,
            blank_width=0 if drops_blank else len(header.fields),
            keeps_blank=has_skip_blank,
            may_be_unquoted=not (spec.HasField("quote") or is_quoting_conventional(header.dialect)),
        )
        if spec.skip_footer:
            return functools.partial(split_without_footer, split=split, line_count=spec.skip_footer)
        return split

    def _create_tokenizer(
        self, header: Header, column_groups: Mapping[tuple[str, ...], bool]
    ) -> RecordDecoder[list[RowMajorFields]]:
        """`column_groups` is as in `TextConverter`. The fields of other columns are counted, but not copied."""
        indices, width = {name: index for index, name in enumerate(header.names)}, len(header.fields)
        sorted_groups = {
            (*sorted(names, key=indices.__getitem__),): is_string for names, is_string in column_groups.items() if width
        }
        string_nulls = [*self._string_nulls, *(" " + null for null in self._string_nulls if header.has_initial_space)]
        nulls = [*string_nulls, *self._null_markers]
        field_groups = [
            FieldGroup([indices[name] for name in names], len(string_nulls if is_string else nulls))
            for names, is_string in sorted_groups.items()
        ]

        def tokenize_records(data: ByteArray, starts: Int64Array, stops: Int64Array) -> list[RowMajorFields]:
            arrays = header.dialect.tokenize_records(data, starts, stops, width, field_groups, nulls)
            if header.has_initial_space:
                arrays = [pc.ascii_ltrim(array, " ") for array in arrays]
            return [*map(RowMajorFields, sorted_groups, arrays, strict=True)]

        return tokenize_records

    def _infer_types(self) -> bytes:
        """Returns the dtype of each column, as JSON."""
        inferrer = TypeInferrer(self._required_columns, self._declared_types, self._null_markers, self._number_format)
        get_layout, max_bytes = functools.partial(self._get_layout, is_typed=False), self.settings.max_inference_bytes
        dtypes = inferrer.infer_types(
            lambda: iter_samples(self, get_layout, max_bytes, lambda columns, _: inferrer.accepts_sample(columns))
        )
        # A delimiter at the end of every line does not add a column.
        header, populated = self._header_finder.first_header, inferrer.populated_columns
        last_name = header.names[-1]
        if populated and not (
            header.fields[-1] or self._spec.columns or last_name in {*populated, *self._declared_types}
        ):
            del dtypes[last_name]
        return json.dumps(dtypes).encode()
