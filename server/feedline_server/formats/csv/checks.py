"""Checks a detected table against the first and last rows of its file.

The checks run only at creation, and reject a table whose structure is ambiguous. Each error names the options that
resolve the ambiguity.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from feedline.errors import InvalidArgumentError
from feedline_server.formats.csv.dialect import DELIMITERS, describe_single_column, has_typed_column
from feedline_server.formats.csv.fields import AMBIGUOUS_QUOTES, Dialect
from feedline_server.formats.csv.quotes import QUOTED_ROWS, is_quoting_conventional

_NUMBER = re.compile(r"[-+(]?[$€£]?\.?\d[\d.,' ]*(e[-+]?\d+)?[%)]?|-?(nan|inf)", re.IGNORECASE)
_TOTAL_LABEL = re.compile(
    r"\W*(All|(?i:(grand |sub)?totals?|sum|average|summe|gesamt|totale|totaal|итого|合计|总计|合計|합계))\W*"
)
_OTHER_FORMATS = {
    re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:'): "JSON, which is unsupported here; use read_jsonl",
    re.compile(rb"\s*<(\?xml|!doctype|html)\b", re.IGNORECASE): "XML or HTML, which is unsupported; use read_files",
}


class Row(NamedTuple):
    fields: list[str]
    #: The number of lines before the row, and up to its end.
    start_line: int
    stop_line: int


def parse_rows(text: bytes, dialect: Dialect) -> list[Row]:
    """Returns the non-blank rows, with whitespace stripped from their fields."""
    reader = csv.reader(
        io.StringIO(text.decode(errors="replace"), newline=""),
        delimiter=dialect.delimiter,
        quotechar=dialect.quote or None,
        escapechar=dialect.escape or None,
    )
    rows, start_line = [], 0
    for fields in reader:
        if "".join(fields).strip():
            rows.append(Row([field.strip() for field in fields], start_line, reader.line_num))
        start_line = reader.line_num
    return rows


def check_format(head: bytes) -> None:
    for pattern, description in _OTHER_FORMATS.items():
        if pattern.match(head):
            raise InvalidArgumentError(f"the file is {description}")


def check_delimiter(head: bytes, dialect: Dialect, width: int, skipped_line_count: int) -> None:
    """Between a title and a footer, no delimiter fits every line, and the sniffer then reports the wrong one."""
    rows = parse_rows(head, dialect)
    if width > 1 and 2 * sum(len(row.fields) == width for row in rows) > len(rows):
        return
    for delimiter in (other for other in DELIMITERS if width == 1 or other != dialect.delimiter):
        if delimiter in (dialect.quote, dialect.escape):
            continue
        candidate = dialect._replace(delimiter=delimiter)
        rows = parse_rows(head, candidate)
        counts = Counter(len(row.fields) for row in rows if len(row.fields) > 1)
        table_width, row_count = counts.most_common(1)[0] if counts else (0, 0)
        if row_count < max(2, len(rows) / 3):
            continue
        table = [row for row in rows if len(row.fields) == table_width]
        first_index, last_index = rows.index(table[0]), rows.index(table[-1])
        lines = head.splitlines(keepends=True)
        text = b"".join(line for row in table for line in lines[row.start_line : row.stop_line])
        # Pipes and semicolons are common inside the values of a single column, so they need more evidence.
        is_contiguous = last_index - first_index + 1 == row_count
        if delimiter in "\t," or (delimiter == ";" and is_contiguous) or has_typed_column(text, candidate):
            raise InvalidArgumentError(
                f"some lines form a table with the delimiter {delimiter!r}, but not all; to read that table, pass "
                f"delimiter={delimiter!r}, skip_rows={skipped_line_count + table[0].start_line}, "
                f"skip_footer={len(rows) - last_index - 1}; {describe_single_column(head)}"
            )


def check_spaces(head: bytes) -> None:
    """The sniffer never tries the space as a delimiter, so it reads the output of numpy.savetxt as one column."""
    lines = [line.split() for line in head.decode(errors="replace").splitlines() if line.strip()][1:]
    if len(widths := {len(fields) for fields in lines}) == 1 and 1 < len(_find_numeric_columns(lines, [])) == max(
        widths
    ):
        raise InvalidArgumentError(
            "the lines are numbers separated by spaces; pass delimiter=' ' to read them as columns; "
            f"{describe_single_column(head)}"
        )


def check_quotes(body: bytes, dialect: Dialect, width: int) -> None:
    """Rejects quotes that may be either plain text or field delimiters. `body` has the first rows below the header."""
    if b'"' not in body or width == 1:
        return
    if not is_quoting_conventional(dialect):
        fields = re.findall(rb'"(?:[^"]|"")*"|[^%s\r\n]+' % re.escape(dialect.delimiter.encode()), body)
        if {field.lstrip().startswith(b'"') for field in fields if b'"' in field} == {
            True,
            False,
        } and not dialect.escape:
            raise InvalidArgumentError(
                f"some fields begin with a quote, and others contain an unquoted one; {AMBIGUOUS_QUOTES}"
            )
    elif body.count(b'"') % 2 == 0 and any(row.stop_line - row.start_line > 1 for row in parse_rows(body, dialect)):
        lines = [row.fields for row in parse_rows(body, dialect._replace(quote=""))]
        if all(len(fields) == width for fields in lines) and _find_numeric_columns(lines, [""]):
            raise InvalidArgumentError(QUOTED_ROWS)


def check_header_rows(rows: Sequence[list[str]], null_markers: Collection[str], text_columns: Collection[int]) -> None:
    """Rejects `rows`, which follow the header, if the first has text above numeric columns and so may be a header."""

    def is_label(field: str) -> bool:
        return field not in null_markers and not field[0].isdigit() and not _NUMBER.fullmatch(field)

    for extra_row_count in (2, 1):
        leading_rows, other_rows = rows[:extra_row_count], rows[extra_row_count:]
        columns = [index for index in _find_numeric_columns(other_rows, null_markers) if index not in text_columns]
        if len(columns) * len(other_rows) < 2:
            continue
        has_numbers = any(
            row[index] not in null_markers and not is_label(row[index]) for row in leading_rows for index in columns
        )
        # pandas ends a header of several rows with one that has only the name of the index.
        label_rows = leading_rows[:1] if not any(leading_rows[-1][1:]) else leading_rows
        if not has_numbers and all(any(is_label(row[index]) for index in columns) for row in label_rows):
            raise InvalidArgumentError(
                f"the row below the header, {leading_rows[0]!r:.200}, has text in numeric columns; pass "
                f"header_rows={extra_row_count + 1} if it is part of the header, or header_rows=1 if it is data"
            )


def check_footer(last_row: list[str], rows: Sequence[list[str]], null_markers: Collection[str]) -> None:
    """Rejects a file's `last_row` if it looks like a total or a note, compared with the table's other `rows`."""
    index, label = next((index, field) for index, field in enumerate(last_row) if field)
    if label in null_markers or _NUMBER.fullmatch(label) or any(row[index] == label for row in rows):
        return
    is_total = _TOTAL_LABEL.fullmatch(label) and any(map(_NUMBER.fullmatch, last_row))
    first_fields = [row[:1] for row in rows]
    is_misplaced = "" in last_row and len(rows) > 1 and index == 0 and _find_numeric_columns(first_fields, null_markers)
    is_note = " " in label and len(last_row) > 2 and not any(last_row[1:]) and all(any(row[1:]) for row in rows)
    if is_total or is_misplaced or is_note:
        raise InvalidArgumentError(
            f"the last row, {last_row!r:.200}, looks like a footer; pass skip_footer=1 to drop it from each file, "
            "or skip_footer=0 if it is data"
        )


def _find_numeric_columns(rows: Sequence[list[str]], null_markers: Collection[str]) -> list[int]:
    columns = ([field for field in column if field not in null_markers] for column in zip(*rows, strict=True))
    return [index for index, fields in enumerate(columns) if fields and all(map(_NUMBER.fullmatch, fields))]
