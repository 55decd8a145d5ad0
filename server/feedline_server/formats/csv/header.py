"""Finds the header of each CSV file."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from feedline.errors import DataLossError, InvalidArgumentError
from feedline.v1 import formats_pb2
from feedline_server.formats.csv import checks
from feedline_server.formats.csv.dialect import (
    MAX_TITLE_LINES,
    detect_dialect,
    has_header,
    is_pipe_column,
    require_unambiguous_title,
)
from feedline_server.formats.csv.fields import Dialect
from feedline_server.formats.decoded_stream import DecodedStream
from feedline_server.formats.records.format import RecordFormat
from feedline_server.formats.text.lines import HEAD_BYTES, detect_line_splitter, find_footer, read_text_head

#: The search for footers covers this many files, and decompresses this many bytes of them in all.
_FOOTER_FILE_COUNT, _FOOTER_DECODED_BYTES = 256, 32 << 20
_TAIL_BYTES = 8 << 10


class Header(NamedTuple):
    """It is pinned as a JSON list, so the order of its fields must not change."""

    dialect: Dialect
    #: The offset of the first data row.
    data_offset: int
    #: A field is empty if its column has no name. There are no fields if the file has no rows.
    fields: list[str]
    #: Whether a space follows each delimiter, and so is not part of the fields.
    has_initial_space: bool = False

    @property
    def names(self) -> list[str]:
        return [field or f"column{index}" for index, field in enumerate(self.fields)]


class HeaderFinder:
    """Pins `first_header`, that of the first non-empty file. A file that begins with the same bytes reuses it."""

    def __init__(self, spec: formats_pb2.ReadCsv, format: RecordFormat, null_markers: Collection[str]) -> None:
        self._spec, self._format, self._null_markers = spec, format, null_markers
        self.is_headerless = spec.HasField("header") and not spec.header
        if spec.HasField("header_rows") and (self.is_headerless or not spec.header_rows):
            raise InvalidArgumentError(
                f"header_rows is {spec.header_rows}; it must be at least 1, and cannot be combined with header=False"
            )
        text, (dialect, *fields) = json.loads(
            format.context.plan_context.get_or_pin("header", self._infer_first_header)
        )
        self.first_header, self._first_header_bytes = Header(Dialect(*dialect), *fields), text.encode("latin-1")

    def find_header(self, stream: DecodedStream) -> Header:
        if size := len(self._first_header_bytes):
            head = stream.read_window(0, size + 1).data.tobytes()
            if head.startswith(self._first_header_bytes) and head[size - 1 :] != b"\r\n":
                return self.first_header
        return self._detect_header(stream, is_first=False)

    def find_first_row(self, stream: DecodedStream, header: Header) -> int:
        """Returns the offset of the first data row. Without a header or a title, leading blank rows are data."""
        if self.is_headerless:
            offset = self._apply_skip_rows(stream)
            above = stream.read_window(offset, header.data_offset - offset).data.tobytes()
            return header.data_offset if above.replace(header.dialect.delimiter.encode(), b"").strip() else offset
        return header.data_offset

    def has_blank_row_above(self, stream: DecodedStream, header: Header) -> bool:
        """Whether a line above the data has only delimiters, which shows that the writer pads blank lines."""
        above = stream.read_window(0, self.find_first_row(stream, header)).data.tobytes()
        delimiters = header.dialect.delimiter.encode() * (len(header.fields) - 1)
        return bool(delimiters) and delimiters in above.splitlines()

    def _infer_first_header(self) -> bytes:
        files = self._format.context.files
        for index in range(len(files)):
            header = self._detect_header(stream := self._format.open_file(index), is_first=True)
            if header.fields:
                text = stream.read_window(0, header.data_offset).data.tobytes().decode("latin-1")
                self._check_table(stream, header, index)
                is_reusable = text.endswith(("\n", "\r")) and any(header.fields)
                return json.dumps([text if is_reusable else "", header]).encode()
        raise InvalidArgumentError(f"{files.get_path(0)} is empty, and no other file has a header either")

    def _detect_header(self, stream: DecodedStream, is_first: bool) -> Header:
        """Only the first file is checked for ambiguity, since the other headers must match its names."""
        spec, offset = self._spec, self._apply_skip_rows(stream)
        head = self._read_head(stream, offset)
        dialect, title_size = detect_dialect(head, spec)
        if not self._format.policy.is_format_1 and is_pipe_column(head, dialect, title_size, spec):
            dialect, title_size = dialect._replace(delimiter=","), 0
        if is_first:
            with _name_file_in_errors(stream):
                checks.check_format(head)
                if dialect.delimiter in (dialect.quote, dialect.escape):
                    raise InvalidArgumentError(f"quote or escape is the detected delimiter, {dialect.delimiter!r}")
                require_unambiguous_title(head, dialect, title_size, spec)
        rows = self._iter_rows(stream, dialect, offset + title_size)
        if spec.header_rows > 1:
            return _join_header_rows(dialect, offset, [*itertools.islice(rows, spec.header_rows)])
        first_row = None
        for start, stop, fields in itertools.islice(rows, MAX_TITLE_LINES):
            if self.is_headerless:
                return Header(dialect, start, [""] * len(fields))
            first_row = first_row or (start, stop, fields)
            # A spreadsheet pads a title with empty fields to the table's width.
            if spec.HasField("skip_rows") or len(fields) == 1 or "".join(fields[1:]).strip():
                break
        else:
            if first_row is None:
                return Header(dialect, offset, [])
            start, stop, fields = first_row
        names = [field.strip() for field in fields]
        if not (spec.HasField("header") or spec.header_rows):
            self._require_header(stream, dialect, start, names)
        return Header(dialect, stop, names, _has_initial_spaces(fields))

    def _apply_skip_rows(self, stream: DecodedStream) -> int:
        """Returns the offset after the byte-order mark and the first `skip_rows` lines."""
        remaining_lines, policy = self._spec.skip_rows, self._format.policy
        if not remaining_lines:
            return read_text_head(stream, policy)[0]
        offset, split = detect_line_splitter(stream, policy, skip_blank=False)
        for start, _, records in self._format.iter_boundaries(stream, split, offset, HEAD_BYTES):
            if remaining_lines <= len(records.stops):
                return start + int(records.stops[remaining_lines - 1])
            remaining_lines, offset = remaining_lines - len(records.stops), start + records.consumed_bytes
        return offset

    def _read_head(self, stream: DecodedStream, offset: int) -> bytes:
        """Returns the bytes from `offset` that detection examines, without the footer."""
        data, is_last, _ = stream.read_window(offset, HEAD_BYTES)
        return data[: find_footer(data, self._spec.skip_footer) if is_last else None].tobytes()

    def _read_whole_lines(self, stream: DecodedStream, offset: int) -> bytes:
        head = self._read_head(stream, offset)
        return head if len(head) < HEAD_BYTES else head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]

    def _iter_rows(self, stream: DecodedStream, dialect: Dialect, offset: int) -> Iterator[tuple[int, int, list[str]]]:
        """Yields each record's start, stop and fields. Splitting errors are left for the data reader to report."""
        for window_offset, data, records in self._format.iter_boundaries(
            stream, dialect.split_records, offset, HEAD_BYTES
        ):
            for start, stop in zip(records.starts.tolist(), records.stops.tolist(), strict=True):
                try:
                    yield window_offset + start, window_offset + stop, dialect.parse_row(data[start:stop])
                except DataLossError as error:
                    raise self._format.add_error_location(error, stream, window_offset + start) from None

    def _require_header(self, stream: DecodedStream, dialect: Dialect, start: int, fields: list[str]) -> None:
        unnamed_count = max(index for index, field in enumerate(["x", *fields]) if field) - sum(map(bool, fields))
        is_padded = fields.count("") > max(len(fields) // 2, 1)
        if unnamed_count > 1 or is_padded or not has_header(self._read_head(stream, start), dialect, fields):
            error = InvalidArgumentError(
                f"the first row, {fields!r:.200}, does not look like a header; pass header=True if it is one, "
                "header=False if the file has none, skip_rows= if it is a title, or header_rows=2 if the header "
                "continues on the next row"
            )
            raise self._format.add_error_location(error, stream, start)

    def _check_table(self, stream: DecodedStream, header: Header, file_index: int) -> None:
        """Each check is disabled by the option that its error would suggest."""
        spec, dialect, width = self._spec, header.dialect, len(header.fields)
        body = self._read_whole_lines(stream, header.data_offset)
        rows = [row.fields for row in checks.parse_rows(body, dialect) if len(row.fields) == width]
        with _name_file_in_errors(stream):
            if not spec.delimiter:
                head = self._read_whole_lines(stream, self._apply_skip_rows(stream))
                checks.check_delimiter(head, dialect, width, spec.skip_rows)
                if width == 1:
                    checks.check_spaces(head)
            if not spec.HasField("quote"):
                checks.check_quotes(body, dialect, width)
            if not (self.is_headerless or spec.header_rows):
                names = enumerate(header.names)
                text_columns = [index for index, name in names if spec.schema.get(name) in ("string", "bytes")]
                checks.check_header_rows(rows, self._null_markers, text_columns)
        if width > 1 and not spec.HasField("skip_footer"):
            self._check_footers(header, rows[:-1], file_index)

    def _check_footers(self, header: Header, rows: list[list[str]], file_index: int) -> None:
        remaining_bytes = _FOOTER_DECODED_BYTES
        for index in range(len(self._format.context.files))[file_index:][:_FOOTER_FILE_COUNT]:
            stream = self._format.open_file(index)
            if stream.is_seekable:
                tail = stream.read_window(max(stream.file.size - _TAIL_BYTES, 0), _TAIL_BYTES)
            elif stream.file.size <= remaining_bytes // 4:
                tail = stream.read_window(0, remaining_bytes)
                remaining_bytes -= len(tail.data)
            else:
                continue
            text = tail.data[-_TAIL_BYTES:].tobytes()
            line = re.split(rb"[\r\n]", text.rstrip(b"\r\n "))[-1]
            if tail.is_last and not tail.corruption_error and len(line) < len(text) - 2 and line.count(b'"') % 2 == 0:
                for fields, _, _ in checks.parse_rows(line, header.dialect):
                    if len(fields) == len(header.fields) and fields != header.fields:
                        with _name_file_in_errors(stream):
                            checks.check_footer(fields, rows, self._null_markers)


@contextlib.contextmanager
def _name_file_in_errors(stream: DecodedStream) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{stream.file.path}: {error}") from None


def _has_initial_spaces(fields: list[str]) -> bool:
    return len(fields) > 1 and all(field[:1] == " " for field in fields[1:])


def _join_header_rows(dialect: Dialect, offset: int, rows: list[tuple[int, int, list[str]]]) -> Header:
    """Joins the rows' names with dots. In an upper row, a name extends over the empty fields to its right."""
    if not rows:
        return Header(dialect, offset, [])
    *upper_rows, last_row = ([field.strip() for field in fields] for _, _, fields in rows)
    for fields in upper_rows:
        for index in range(1, len(fields)):
            fields[index] = fields[index] or fields[index - 1]
    names = [".".join(filter(None, parts)) for parts in itertools.zip_longest(*upper_rows, last_row)]
    return Header(dialect, rows[-1][1], names, _has_initial_spaces(rows[-1][2]))
