"""Detects a CSV file's dialect, and whether it has a header."""

import re
from typing import Any

from feedline.errors import InvalidArgumentError
from feedline.v1 import formats_pb2
from feedline_server.formats.csv.fields import Dialect
from feedline_server.formats.text.lines import HEAD_BYTES
from feedline_server.formats.text.sniffer import SniffResult, sniff_csv

#: The maximum number of lines that are treated as a title.
MAX_TITLE_LINES = 20
#: The delimiters that the sniffer tries.
DELIMITERS = ",\t;|"
_BLANK_LINE = re.compile(rb"[\s,;|]*")
_COLUMN_NAME = re.compile(r"\s*[\w.-]+[\r\n]")
#: Excel's delimiter hint, a comment, or text that a blank line sets apart from the table.
_MARKED_TITLE = re.compile(rb"\A(sep=|#)|\n[ \t\r]*\n\Z")


def get_spec_dialect(spec: formats_pb2.ReadCsv) -> Dialect:
    """Returns the dialect that `spec` declares, whose delimiter may be empty. Raises if a character is invalid."""
    dialect = Dialect(spec.delimiter, spec.quote if spec.HasField("quote") else '"', spec.escape)
    for name, value in dialect._asdict().items():
        if len(value.encode()) > 1 or value in ("\0", "\r", "\n") or (value and dialect.count(value) > 1):
            raise InvalidArgumentError(f"{name} is {value!r}; it must be one ASCII character that has no other role")
    return dialect


def detect_dialect(head: bytes, spec: formats_pb2.ReadCsv) -> tuple[Dialect, int]:
    """Returns the dialect of a file that begins with `head`, and the size in bytes of any title above the table.

    Given one ragged row, the sniffer may treat all rows before it as a title, or choose a delimiter that the file
    lacks. So unless the skipped lines could be a title, the first line decides, and the ragged row is an error.
    """
    dialect = get_spec_dialect(spec)
    lines = _get_sniffable_lines(head)
    if not lines:
        return dialect._replace(delimiter=dialect.delimiter or ","), 0

    def sniff_lines(lines: list[tuple[int, bytes]], **options: Any) -> SniffResult:
        declared = {"delim": dialect.delimiter} if dialect.delimiter else {}
        sniffed = sniff_csv(b"".join(line for _, line in lines), quote=dialect.quote, **declared, **options)
        return sniffed or SniffResult(dialect.delimiter or ",", 0, True, [])

    sniffed = sniff_lines(lines, **({"skip": 0} if spec.HasField("skip_rows") else {}))
    width, titles = len(sniffed.types), lines[: sniffed.skipped_row_count]
    if width < 2 or (
        titles
        and not (
            len(titles) < min(MAX_TITLE_LINES, len(lines))
            and (sniffed.has_header or spec.HasField("header"))
            and all(len(sniff_lines([line]).types) < max(width - 1, 2) for line in titles)
        )
    ):
        sniffed = sniff_lines(lines[:1])._replace(skipped_row_count=0)
    return dialect._replace(delimiter=sniffed.delimiter), lines[sniffed.skipped_row_count][0]


def is_pipe_column(head: bytes, dialect: Dialect, title_size: int, spec: formats_pb2.ReadCsv) -> bool:
    """Whether the detected title is really the name of a single column whose values contain pipes."""
    if dialect.delimiter != "|" or spec.delimiter or (spec.HasField("header") and not spec.header):
        return False
    title = head[:title_size].decode(errors="replace")
    return bool(_COLUMN_NAME.match(title)) and not has_typed_column(head[title_size:], dialect)


def require_unambiguous_title(head: bytes, dialect: Dialect, title_size: int, spec: formats_pb2.ReadCsv) -> None:
    """Above a table of strings, a title could also be the header of one column whose values contain the delimiter."""
    title = head[:title_size]
    if not _get_sniffable_lines(title) or spec.delimiter or _MARKED_TITLE.search(title.lstrip()):
        return
    if not has_typed_column(head[title_size:], dialect, needs_header=spec.header or not spec.HasField("header")):
        raise InvalidArgumentError(
            f"the first line, {title.strip().splitlines()[0].decode(errors='replace')!r:.80}, has fewer fields than "
            f"the lines below; if it is a title, pass skip_rows={len(title.splitlines())}; "
            f"{describe_single_column(head)}"
        )


def describe_single_column(head: bytes) -> str:
    unused = next((delimiter for delimiter in DELIMITERS if delimiter.encode() not in head), "\x1f")
    return f"if the file has one column, pass delimiter={unused!r}"


def has_typed_column(head: bytes, dialect: Dialect, needs_header: bool = True) -> bool:
    """Whether the sniffer finds a column that is not text, which is evidence that the table is real."""
    sniffed = _sniff_table(head, dialect)
    return sniffed is not None and (sniffed.has_header or not needs_header) and {*sniffed.types} != {"VARCHAR"}


def has_header(head: bytes, dialect: Dialect, fields: list[str]) -> bool:
    """Whether the first row, `fields`, differs from the others as a header does. Above only strings, it always may."""
    sniffed = _sniff_table(head, dialect)
    if sniffed is None or sniffed.has_header:
        return True
    # pandas leaves its index column unnamed, and the sniffer treats that field as a missing value.
    index_name, *names = fields
    starts_at_zero = b"".join(head.splitlines()[1:2]).startswith(b"0" + dialect.delimiter.encode())
    is_default_frame = starts_at_zero and names == [*map(str, range(len(names)))]
    return not index_name and all(names) and (is_default_frame or {*sniffed.types[1:]} == {"VARCHAR"})


def _sniff_table(head: bytes, dialect: Dialect) -> SniffResult | None:
    text = b"".join(line for _, line in _get_sniffable_lines(head))
    return sniff_csv(text, delim=dialect.delimiter, quote=dialect.quote, skip=0, ignore_errors=True)


def _get_sniffable_lines(head: bytes) -> list[tuple[int, bytes]]:
    """Returns each complete non-blank line with its offset, as valid UTF-8 that ends with a line feed."""
    lines, offset, non_blank = head.splitlines(keepends=True), 0, []
    for line in lines[:-1] if len(head) > HEAD_BYTES // 2 and len(lines) > 1 else lines:
        if not _BLANK_LINE.fullmatch(line):
            non_blank.append((offset, line.rstrip(b"\r\n").decode(errors="replace").encode() + b"\n"))
        offset += len(line)
    return non_blank
